import asyncio
import contextlib
import os
import socket

import pytest

from sandfleet_templates.agent.link import GuestLink, HostLink
from sandfleet_workers.vm.firecracker.pinned_socket import PinnedSocket
from sandfleet_workers.vm.firecracker.vsock import VsockRelay


async def test_it_calls_until_it_is_answered_and_a_cut_frame_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls, line, host, guest = asyncio.Queue(), VsockRelay(), HostLink(), GuestLink()
    server = await asyncio.start_unix_server(lambda *ends: calls.put_nowait(ends), "vsock")
    from_line, to_line = await asyncio.open_connection(sock=line.channel)

    async def answer():
        reader, writer = await calls.get()
        assert await reader.readline() == b"CONNECT 583\n"
        writer.write(b"OK 1073741824\n")
        guest.send_hello()
        writer.write(guest.transmit())
        # The host hears the greeting at once, and begins a new epoch.
        heard = host.frames_heard
        while host.frames_heard == heard:
            assert host.receive(await from_line.read(1 << 20)) == b""
        to_line.write(sync := host.transmit())
        guest.receive(await reader.readexactly(len(sync)))
        return writer, guest.transmit() + guest.transmit()

    with contextlib.closing(PinnedSocket(os.getpid(), "vsock")) as doorway:
        line.open(doorway.connect)
        (await calls.get())[1].close()
        guest.send(message := bytes(range(256)) * 100)
        writer, frames = await answer()
        writer.write(frames[:1000])
        writer.close()
        writer, frames = await answer()
        writer.write(frames)
        assert host.receive(await from_line.readexactly(len(frames))) == message
        await line.close()
    for end in (writer, to_line, server):
        end.close()


def test_a_doorway_leads_to_the_socket_that_was_there_first_and_follows_no_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as other:
        for listener, name in ((first, "door"), (other, "other")):
            listener.bind(name)
            listener.listen()
        with contextlib.closing(PinnedSocket(os.getpid(), "door")) as doorway:
            os.unlink("door")
            os.symlink(tmp_path / "other", "door")
            with doorway.connect() as connection:
                assert connection.getpeername() == "door"
        with pytest.raises(OSError, match="non-socket"):
            PinnedSocket(os.getpid(), "door")
