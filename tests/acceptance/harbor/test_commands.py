"""The parts of the Harbor environment that need no Harbor, on a real VM."""

import asyncio
import logging

import pytest

from sandfleet import AsyncClient
from sandfleet.harbor import _lease
from sandfleet.harbor._commands import run_command
from tests.support.cluster import SMALL
from tests.support.processes import scaled

LOG = logging.getLogger(__name__)


@pytest.fixture(scope="module")
async def fleet(embedded):
    async with embedded.client(AsyncClient) as client:
        yield client


@pytest.fixture(scope="module")
async def box(fleet):
    async with fleet.sandbox(**SMALL) as box:
        yield box


async def test_output_is_streamed_while_the_command_runs_and_in_whole_characters(box):
    seen = []

    async def callback(text, stream):
        seen.append((stream, text))
        await box.write("/tmp/seen", "")

    script = r"printf 'a\303'; until [ -e /tmp/seen ]; do sleep 0.1; done; printf '\251'; echo b >&2; exit 3"
    assert await run_command(box, ["sh", "-c", script], callback) == ("aé", "b\n", 3)
    assert sorted(seen) == [("stderr", "b\n"), ("stdout", "a"), ("stdout", "é")]


async def test_a_timeout_raises_and_a_failed_callback_kills_the_command(box):
    async def callback(*_):
        raise ZeroDivisionError

    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        await run_command(box, ["sleep", "600"], None, timeout=0.2)
    with pytest.raises(ZeroDivisionError):
        await run_command(box, ["sh", "-c", "echo; sleep 600"], callback)
    assert not [each for each in await box.processes() if each.running]


async def test_a_leased_sandbox_is_renewed_until_it_is_released(fleet, monkeypatch):
    monkeypatch.setattr(_lease, "_RENEW_EVERY", 0.05)
    lease = await _lease.LeasedSandbox.create(fleet, SMALL, LOG)
    expiries = set()
    async with asyncio.timeout(scaled(30)):
        while len(expiries) < 3:
            expiries.add((status := await lease.box.status()).expires_at)
    assert (status.expires_at - status.created_at).total_seconds() < 3600
    await lease.release(keep=False)
    assert (await lease.box.status()).state == "destroyed"
