"""Like `test_fleet`, for what the first release did not have."""

import json
import subprocess
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from sandfleet_scheduler.e2b.templates import marks
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.ledger.storage.shared_builds import SharedBuildsView
from sandfleet_workers.fleet_builds.transfer import SharedBuildDocument
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.kept_disk import DiskRecord
from sandfleet_workers.volumes.version import VolumeVersion
from tests.compatibility.freeze_fleet import SECRET, TENANT
from tests.compatibility.freeze_later_features import MARKS, NOTE, NOTES, cpu_time
from tests.compatibility.samples import (
    RELEASES,
    SETTINGS,
    STORED,
    filled_store,
    known_part,
    parse_whole,
    read,
)
from tests.support.backups import database, restored, settings_for
from tests.support.cluster import SMALL
from tests.support.snapshots import part_store

pytestmark = pytest.mark.parametrize("old", RELEASES[1:], indirect=True, scope="module")


async def test_usage_is_as_it_was_counted(old):
    assert await old.fleet.usage.objects(TENANT), "some of it is in the store"
    assert await cpu_time(old.fleet, TENANT) == old.cpu_time
    assert old.cpu_time["tools"] > 0


async def test_a_volume_has_its_files(old, tmp_path):
    job = old.client.submit("true", volumes=[NOTES], **SMALL)
    attempt = await old.worker.claim(job.id)
    version = parse_whole(VolumeVersion, attempt.claim.volumes["notes"].document)
    pins, fleet = Pins(PartCache(tmp_path), TENANT), old.fleet
    parts = part_store(pins.parts, fleet.store, fleet.ledger.parts, fleet.keys.load)
    image = await parts.fetch(pins, "volume", version.image)
    assert subprocess.run(["debugfs", "-R", "cat note", image], capture_output=True).stdout == NOTE
    await attempt.end()


async def test_a_job_that_waits_starts_when_its_parent_has_ended(old):
    assert old.queued in old.client.job(old.waiting).status().waiting
    await old.worker.run(old.queued)
    attempt = await old.worker.claim(old.waiting)
    assert attempt.claim.spec.inputs[0].source == f"job://{old.graded}/answer"


def test_a_graded_job_has_its_score(old):
    result = old.client.job(old.graded).wait()
    assert (result.score, result.grade.stdout) == ({"tests": 0.5, "style": 1}, b"42\n")


def test_an_artifact_link_opens(old):
    with old.cluster.servers[0].http() as http:
        assert http.get(old.link, follow_redirects=False).content == b"42\n"


async def test_a_preview_url_leads_to_its_sandbox(old):
    preview = await old.fleet.ledger.links.preview(old.preview)
    assert (preview.sandbox, preview.port) == (old.sandbox, 8000)


async def test_the_published_builds_are_whole(old):
    builds = (await old.fleet.ledger.shared_builds.read(SharedBuildsView())).builds
    assert {each.is_kit for each in builds} == {True, False}
    assert all(parse_whole(SharedBuildDocument, each.document).parts for each in builds)


def test_a_disk_that_a_worker_kept_is_understood(old):
    stored = read(old.release, "documents.json")
    assert parse_whole(DiskRecord, stored["record.json"]).template.name == "base"
    run, then = TypeAdapter(SandboxRun).validate_json(stored["run.json"]), json.loads(stored["run.json"])
    assert known_part(asdict(run), then) == then


def test_the_marks_of_an_e2b_build_are_whole(old):
    config = {"labels": {marks.MARKS: read(old.release, "documents.json")["marks"]}}
    assert marks.Marks.of(SimpleNamespace(config=config)) == MARKS


async def test_its_backup_is_restored(old, tmp_path):
    await (await filled_store(old.release, tmp_path)).close()
    settings = settings_for(database(old.cluster.redis, 1), tmp_path, **SETTINGS)
    async with restored(STORED / old.release / "backup.zip", settings) as fleet:
        job = await fleet.records.status(await fleet.records.get(TENANT, old.graded))
        assert job.score == {"tests": 0.5, "style": 1}
        assert await cpu_time(fleet, TENANT) == old.cpu_time
        [secret] = await fleet.vault.get(TENANT, ["PLAIN"])
        assert secret.value(await fleet.keys.load()) == SECRET
