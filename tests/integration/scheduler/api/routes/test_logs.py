import base64
import json
import random

import httpx
import pytest

from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.log_format import SEGMENT, STDERR
from tests.support.stand_in import StandIn

LONG = random.Random(0).randbytes(2 * SEGMENT + 1000)


def decoded(line):
    event = json.loads(line)
    return {**event, "data": base64.b64decode(event["data"])}


async def events(api, job, **params):
    found = [decoded(line) for line in (await api.get(f"/v1/jobs/{job}/logs", params=params)).iter_lines()]
    assert found.pop()["stream"] == "end"
    return found


def joined(found, stream="stdout"):
    return b"".join(event["data"] for event in found if event["stream"] == stream)


async def raw(api, job, stream="stdout", **params):
    response = await api.get(f"/v1/jobs/{job}/logs", params={"stream": stream, **params})
    return response.raise_for_status().content


@pytest.mark.parametrize("ended", [False, True], ids=["live", "stored"])
async def test_a_long_log_resumes_at_any_cursor_or_offset(api, worker, ended):
    job = await api.submit()
    attempt = await worker.claim(job)
    await attempt.write(LONG[:SEGMENT])
    await attempt.write(b"between", STDERR)
    await attempt.write(LONG[SEGMENT:])
    if ended:
        await attempt.end()
    found = await events(api, job)
    assert (joined(found), joined(found, "stderr")) == (LONG, b"between")
    for count, event in enumerate(found, 1):
        assert joined(found[:count] + await events(api, job, cursor=event["cursor"])) == LONG
    for offset in (0, SEGMENT - 1, SEGMENT, len(LONG) - 1, len(LONG), len(LONG) + 1):
        assert await raw(api, job, offset=offset) == LONG[offset:]
    assert await raw(api, job, "stderr", offset=2) == b"tween"


async def test_each_attempt_keeps_its_log_even_one_whose_worker_was_lost(api, worker, fleet):
    job = await api.submit(retries=1)
    await worker.run(job, b"first", outcome=Outcome("failed", exit_code=3))
    await (await worker.claim(job)).write(b"second")
    await worker.leave()
    await (await StandIn(fleet, "next").join()).run(job, b"third")
    assert [await raw(api, job, attempt=n) for n in (1, 2, 3)] == [b"first", b"second", b"third"]
    assert (joined(await events(api, job)), joined(await events(api, job, attempt=2))) == (
        b"third",
        b"second",
    )
    assert [(event["attempt"], event["data"]) for event in await events(api, job, cursor="1:0")] == [
        (1, b"first"),
        (2, b"starting again as attempt 2, after: exit code 3"),
        (2, b"second"),
        (3, b"starting again as attempt 3, after: worker stand-in was stopped"),
        (3, b"third"),
    ]


async def test_following_explains_the_wait_then_gives_each_byte_once_as_it_comes(api, fleet):
    job = await api.submit(retries=1)
    async with api.stream("GET", f"/v1/jobs/{job}/logs?follow=true") as response:
        lines = (decoded(line) async for line in response.aiter_lines())

        async def read(stream, size=0):
            data = b""
            async for event in lines:
                if event["stream"] == stream and len(data := data + event["data"]) >= size:
                    return data
            return None

        assert await read("notice") == b"queued: no worker is online"
        worker = await StandIn(fleet).join()
        attempt = await worker.claim(job)
        for piece in (b"live", LONG, b"more"):
            await attempt.write(piece)
            assert await read("stdout", len(piece)) == piece
        await attempt.end(Outcome("failed", exit_code=1))
        await worker.run(job, b"again")
        assert (await read("stdout"), await read("end"), await read("end")) == (b"again", b"", None)


@pytest.mark.full
async def test_revoking_a_token_ends_its_open_streams(cluster, api, fleet):
    async with api.stream("GET", f"/v1/jobs/{await api.submit()}/logs?follow=true") as response:
        await fleet.ledger.tokens.revoke(api.token.id)
        with pytest.raises(httpx.RemoteProtocolError):
            await response.aread()
    assert [event for event in cluster.servers[0].events() if event["level"] == "error"] == []
