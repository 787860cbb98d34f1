import json

import pytest

from sandfleet.errors import HostError
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from tests.support.ledger import join, start, submit


async def test_the_archive_keeps_every_field_and_counts_a_stored_tail(ledger, redis):
    job = await submit(ledger, after="freeze")
    token = await start(ledger, job, "w", await join(ledger, "w"))
    await ledger.attempts.append_log(job, token, 100, 0, b"tail")
    data = (await ledger.jobs.find("default", job, whole=True)).to_archive({1: 4})
    stored = {name.decode(): value.decode() for name, value in redis.hgetall(f"sf:job:{job}").items()}
    assert json.loads(data) == stored | {"archived": "1", "log:1": f"{token} 104"}
    archived = JobRecord.from_archive(data)
    assert (archived.archived, archived.log_bytes, archived.after) == (True, 104, "freeze")


def test_a_record_of_a_newer_format_is_refused_before_its_fields_are_read():
    with pytest.raises(HostError, match="job_1 was stored by a newer version"):
        JobRecord.from_archive(b'{"format": "2", "id": "job_1"}')


async def test_a_submit_returns_what_a_read_would(ledger):
    job = await ledger.jobs.enter(
        "default", Submission(JobSpec(command="true", cpus=2), "base@1"), SubmitSettings()
    )
    stored = await ledger.jobs.find("default", job.id)
    assert (job.status(), job.lane) == (stored.status(), stored.lane)
