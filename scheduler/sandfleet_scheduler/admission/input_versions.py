"""What a job's `s3://` inputs hold now, so that a continued batch sees which have changed."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from sandfleet.errors import Forbidden, InvalidRequest, NotFound
from sandfleet.models.spec.inputs import S3
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.jobs.submission import Submission
from sandfleet_store.objects import ObjectStore
from sandfleet_store.runtime.aio import for_each_concurrently

_AT_ONCE = 8
_MOST_OBJECTS = 20_000  # more than a worker takes from one folder, even with a marker for each


async def with_input_versions(store: ObjectStore, submissions: Sequence[Submission]) -> list[Submission]:
    """They must have passed the policy, since this reads with the server's credentials."""
    versions: dict[str, str | None] = {}

    async def look(source: str) -> None:
        versions[source] = await _version(store, source)

    await for_each_concurrently(_AT_ONCE, look, {source for each in submissions for source in _sources(each)})
    return [
        replace(each, input_versions=[versions[source] for source in _sources(each)]) for each in submissions
    ]


def _sources(submission: Submission) -> list[str]:
    assert isinstance(submission.spec, JobSpec)
    inputs = [] if submission.occurrence is None else submission.spec.all_inputs
    return [item.source for item in inputs if item.source.startswith(S3)]


async def _version(store: ObjectStore, source: str) -> str | None:
    """None if this server may not look, which workers still might."""
    name, _, key = source.removeprefix(S3).partition("/")
    found = []
    try:
        bucket = store.foreign(name)
        if source.endswith("/"):
            async with aclosing(bucket.list(key)) as objects:
                async for each in objects:
                    found.append(each)
                    if len(found) > _MOST_OBJECTS:
                        return None
        elif one := await bucket.stat(key):
            found.append(one)
    except NotFound:  # of the bucket; the job will say so
        pass
    except (Forbidden, InvalidRequest):
        return None
    facts = sorted((each.key, each.size, each.etag or str(each.modified)) for each in found)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
