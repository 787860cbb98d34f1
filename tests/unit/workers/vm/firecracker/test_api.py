import asyncio
import socket
from types import SimpleNamespace

import pytest

from sandfleet_workers.vm.driver import VmFault
from sandfleet_workers.vm.firecracker.api import ApiClient, ApiClosed, ApiRefused
from sandfleet_workers.vm.firecracker.requests import ApiRequest

DONE = b"HTTP/1.1 204 \r\nServer: Firecracker API\r\nConnection: keep-alive\r\n\r\n"


def refusal(body):
    return b"HTTP/1.1 400 \r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


@pytest.fixture
async def ends():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    reader, writer = await asyncio.open_connection(sock=theirs)
    yield SimpleNamespace(api=(api := ApiClient(ours, 1)), reader=reader, writer=writer)
    await api.close()
    writer.close()


async def test_it_sends_exactly_what_a_request_encodes_and_takes_nothing_else(ends):
    ends.writer.write(DONE)
    await ends.api.call(ApiRequest.THROTTLE_DISK, rate=5)
    assert await ends.reader.read(4096) == ApiRequest.THROTTLE_DISK.encode(rate=5)
    with pytest.raises(KeyError):
        await ends.api.call(SimpleNamespace(name="OTHER", value=("PUT", "/balloon", None)))


async def test_a_cancelled_call_does_not_leave_its_answer_to_the_next(ends):
    cancelled = asyncio.create_task(ends.api.call(ApiRequest.PAUSE))
    await ends.reader.readexactly(len(ApiRequest.PAUSE.encode()))
    cancelled.cancel()
    later = asyncio.create_task(ends.api.call(ApiRequest.RESUME))
    ends.writer.write(DONE)
    await ends.reader.readexactly(len(ApiRequest.RESUME.encode()))
    ends.writer.write(refusal(b'{"fault_message": "no"}'))
    with pytest.raises(ApiRefused, match="could not resume: no"):
        await later


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (refusal(b"\x1b[31m"), ApiRefused, r"could not pause: \\x1b"),
        (refusal(b"[" * 9999), ApiRefused, r"could not pause: \[\["),
        (refusal(bytes(1 << 17)), VmFault, "too long"),
        (b"nonsense\r\n\r\n", VmFault, "not valid"),
        (DONE[:-2], ApiClosed, "ended before it could pause"),
    ],
    ids=["escape", "deep", "long", "nonsense", "cut"],
)
async def test_a_bad_answer_is_a_fault(ends, answer, kind, words):
    ends.writer.write(answer)
    ends.writer.write_eof()
    with pytest.raises(kind, match=words):
        await ends.api.call(ApiRequest.PAUSE)


async def test_too_many_cpus_are_named(ends):
    with pytest.raises(VmFault, match="cpus from 1 to 32, not 64"):
        await ends.api.call(ApiRequest.SET_MACHINE, cpus=64, memory=128)
