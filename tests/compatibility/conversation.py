"""One conversation with a guest: held with a real one to record its frames, and later with the recording."""

import io
import tarfile

import pytest

from sandfleet_templates.agent import link, messages
from sandfleet_workers.guest import Exit, GuestError, once
from sandfleet_workers.guest.files import GuestStat
from tests.compatibility.samples import to_json, write_table
from tests.support.vms import ENV, ROOT, SMALL, Outcome, archive, finish, holding, open_machines, stock


def limits():
    """Both ends must agree on these, and no frame says them."""
    names = ("WINDOW", "FEE", "CREDIT_AFTER", "MAX_CHUNK", "MAX_REQUEST")
    return {"MAX_PAYLOAD": link.MAX_PAYLOAD, **{name: getattr(messages, name) for name in names}}


async def _joined(chunks):
    return b"".join([chunk async for chunk in chunks])


async def _spawn(guest, script, **options):
    return await guest.spawn(ROOT, ["sh", "-c", script], env=ENV, pids=64, **options)


async def files(guest):
    await guest.write_file(ROOT, "out/a", once(b"\xffa"), mode=0o600)
    assert await guest.stat(ROOT, "out/a") == GuestStat("file", 2, 0o600)
    assert await guest.stat(ROOT, "absent") is None
    assert await _joined(guest.read_file(ROOT, "out/a")) == b"\xffa"
    with pytest.raises(GuestError, match="No such file"):
        await _joined(guest.read_file(ROOT, "absent"))
    await guest.unpack(ROOT, "out", once(archive(("b", b"b", {}))))
    assert await guest.check_out(ROOT, "out", once(archive(("c", b"c", {}))), 1e9) == 1e9
    with tarfile.open(fileobj=io.BytesIO(await _joined(guest.pack(ROOT, "out")))) as tar:
        assert {"a", "b", "c"} <= set(tar.getnames())
    entries = guest.collect(ROOT, ["out/b", "absent"], max_entries=9, max_bytes=99)
    found = {(each.path, each.kind, await _joined(each.chunks())) async for each in entries}
    assert found == {("out/b", "file", b"b"), ("absent", "skipped", b"")}
    await guest.sync()


async def commands(guest):
    process = await _spawn(guest, "cat; echo err >&2; exit 3", stdin=once(b"in"))
    assert await finish(process) == Outcome(b"in", b"err\n", Exit(3))
    process = await _spawn(guest, "read line; stty size", terminal=(24, 80))
    await process.resize(30, 100)
    await process.write(b"\n")
    assert (await finish(process)).stdout == b"\r\n30 100\r\n"
    for end, status in (("signal", Exit(143, 15)), ("kill", Exit(137, 9)), ("disown", Exit(0))):
        process = await _spawn(guest, "echo; exec sleep 9999")
        await anext(process.output())
        await getattr(process, end)(*[15] * (end == "signal"))
        assert (await finish(process)).exit == status
    process = await _spawn(guest, "sleep 9999")
    process.close()


async def ports(guest):
    listen = "nc -l -p 8000 -e cat >/dev/null 2>&1 & until netstat -ltn | grep -q :8000; do :; done"
    await finish(await _spawn(guest, listen))
    connection = await guest.connect(8000)
    await connection.write(b"echo")
    connection.close_input()
    assert await _joined(connection.output()) == b"echo"


async def upkeep(guest):
    guest.settle("sample")
    await guest.ping()
    await guest.unmount_machine_id()
    with tarfile.open(fileobj=io.BytesIO(await _joined(guest.changes(["/etc"])))) as tar:
        assert any(name.endswith("workspace/out/a") for name in tar.getnames())
    with pytest.raises(GuestError, match="cannot"):
        await guest.mount_spare("/spare")  # the drive is blank


# A recording is replayed with the topics that it has. So add topics, and change none.
TOPICS = {topic.__name__: topic for topic in (files, commands, ports, upkeep)}


async def freeze(folder, scratch):
    machines, recording = await open_machines(scratch), {"limits": limits()}
    try:
        async with holding(machines.restore(stock("base"), SMALL)) as machine:
            for name, topic in TOPICS.items():
                recording[name] = await _record(machine.guest, topic)
    finally:
        await machines.close()
    write_table(folder / "guest.json", recording)


async def _record(guest, topic):
    """It begins as after a restore: with the host's saved state, and a new epoch."""
    await guest.sync()
    state, wire, host = guest.channel.save(), [], guest.channel._link
    transmit, receive = host.transmit, host.receive

    def note(side, data):
        if wire and wire[-1][0] == side:
            wire[-1][1] += data
        elif data:
            wire.append([side, data])
        return data

    host.transmit = lambda: note("host", transmit())
    host.receive = lambda data: receive(note("guest", data))
    host.resync()
    await topic(guest)
    await guest.sync()
    del host.transmit, host.receive
    return {"state": state.model_dump_json(), "login": guest._login, "wire": to_json(wire)}
