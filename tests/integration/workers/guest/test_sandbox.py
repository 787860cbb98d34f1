"""What a long-lived VM needs of its agent. The tests share one, as a sandbox's users would."""

import asyncio
import contextlib
import io
import random
import re
import signal
import tarfile

import pytest

from sandfleet_workers.guest import Exit, GuestContext, GuestError, GuestStat
from tests.support.snapshots import recorder, snapshotter
from tests.support.vms import ENV, ROOT, SMALL, chunks, finish, holding, run, shell, spawn, started, stock

PAYLOAD = random.Random(5).randbytes(2 << 20)
SERVER = """
import os, socket, struct, sys, threading

def serve(peer):
    with peer:
        verb = peer.recv(1)
        if verb == b"e":
            while data := peer.recv(1 << 16):
                peer.sendall(data)
        elif verb == b"h":
            peer.shutdown(socket.SHUT_WR)
            with open("/tmp/heard", "wb") as heard:
                while data := peer.recv(1 << 16):
                    heard.write(data)
        elif verb == b"r":
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

def accept(listener):
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]]).start()

four = socket.create_server(("127.0.0.1", 8004))
six = socket.create_server(("::1", 8006), family=socket.AF_INET6)
if os.fork():
    os._exit(0)
threading.Thread(target=accept, args=[four]).start()
accept(six)
"""


@pytest.fixture(scope="module")
async def vm(machines):
    async with holding(machines.restore(stock("code"), SMALL)) as machine:
        await shell(machine, ["python3", "-c", SERVER])
        yield machine


async def converse(vm, command, context=ROOT, **options):
    return await vm.guest.spawn(context, ["sh", "-c", command], env=ENV, pids=64, **options)


async def expect(process, text):
    seen = b""
    async for stream, data in process.output():
        assert stream == 1
        seen += data
        if text in seen:
            return
    pytest.fail(f"{text} is not in {seen}")


async def joined(parts):
    return b"".join([part async for part in parts])


async def test_an_interactive_command_answers_each_line_until_its_input_is_closed(vm):
    process = await converse(vm, "cat", interactive=True)
    for line in (b"one\n", b"two\n"):
        await process.write(line)
        await expect(process, line)
    process.close_input()
    assert (await finish(process)).exit == Exit(0)
    with pytest.raises(GuestError, match="has been closed"):
        await process.write(b"late")


async def test_a_write_does_not_wait_for_a_command_that_closed_its_input(vm):
    process = await converse(vm, "exec <&-; sleep 1000", interactive=True)
    await process.write(PAYLOAD)
    await process.signal(signal.SIGTERM)
    assert (await finish(process)).exit == Exit(143, 15)
    await process.write(b"late")
    await process.signal(signal.SIGTERM)
    assert process.input_offset == len(PAYLOAD) + 4


async def test_a_terminal_controls_its_command_and_can_be_resized(vm):
    script = "stty size </dev/tty >&2; read line; stty size; exec cat"
    process = await converse(vm, script, GuestContext("/", "nobody"), terminal=(24, 80))
    await expect(process, b"24 80\r\n")
    await process.resize(50, 132)
    await process.write(b"\n")
    await expect(process, b"50 132\r\n")
    await process.write(b"\x03")
    assert (await finish(process)).exit == Exit(130, 2)


async def test_a_terminal_gives_all_output_and_ends_its_input_within_a_line(vm):
    process = await converse(vm, "cat >/dev/null; seq 20000", terminal=(24, 80))
    await process.write(b"typed")
    process.close_input()
    outcome = await finish(process)
    assert outcome.stdout == b"typed" + b"".join(b"%d\r\n" % n for n in range(1, 20001))


async def test_bad_terminal_requests_are_refused(vm):
    with pytest.raises(GuestError, match="cannot start the command"):
        await finish(await converse(vm, "true", terminal=(1 << 20, 80)))
    missing = await finish(await vm.guest.spawn(ROOT, ["nothing"], env=ENV, pids=8, terminal=(24, 80)))
    assert (missing.stdout, missing.exit) == (b"nothing: command not found\n", Exit(127))
    plain = await converse(vm, "cat", interactive=True)
    with pytest.raises(GuestError, match="has none"):
        await plain.resize(24, 80)
    plain.close()


@pytest.mark.parametrize("port", [8004, 8006])
async def test_a_connection_carries_both_directions_at_once(vm, port):
    with contextlib.closing(await vm.guest.connect(port)) as connection:
        echo = asyncio.create_task(joined(connection.output()))
        await connection.write(b"e" + PAYLOAD)
        connection.close_input()
        assert await echo == PAYLOAD


async def test_a_peer_that_has_closed_its_side_still_gets_all_input(vm):
    await shell(vm, "mkfifo /tmp/heard")
    with contextlib.closing(await vm.guest.connect(8004)) as connection:
        await connection.write(b"h")
        assert await joined(connection.output()) == b""
        await connection.write(PAYLOAD[:400_000])
        connection.close_input()
    assert (await run(vm, "cat /tmp/heard")).stdout == PAYLOAD[:400_000]


async def test_a_refused_or_reset_connection_says_so(vm):
    with pytest.raises(GuestError, match="port 8005 of the guest: Connection refused"):
        await vm.guest.connect(8005)
    with contextlib.closing(await vm.guest.connect(8004)) as connection:
        await connection.write(b"r")
        with pytest.raises(GuestError, match="reset"):
            await joined(connection.output())


async def test_a_file_is_described_and_read_through_a_link(vm):
    await vm.guest.write_file(ROOT, "read/data", chunks(PAYLOAD), mode=0o640)
    await shell(vm, "cd read; ln -s data link; ln -s nowhere dangling; mkfifo fifo")
    assert await vm.guest.stat(ROOT, "read/link") == GuestStat("file", len(PAYLOAD), 0o640)
    assert [(await vm.guest.stat(ROOT, path)).kind for path in ("read", "read/fifo")] == ["folder", "other"]
    assert await vm.guest.stat(ROOT, "read/dangling") is None
    assert await joined(vm.guest.read_file(ROOT, "read/link")) == PAYLOAD
    assert b"MemTotal" in await joined(vm.guest.read_file(ROOT, "/proc/meminfo"))
    for path, cause in {"read": "a folder", "read/fifo": "not a regular", "read/none": "No such"}.items():
        with pytest.raises(GuestError, match=f"cannot read {path}: .*{cause}"):
            await joined(vm.guest.read_file(ROOT, path))


async def test_a_folder_is_packed_with_its_links_and_modes(vm):
    long = "é" * 120
    await vm.guest.write_file(ROOT, f"pack/{long}/data", chunks(PAYLOAD[:100_001]), mode=0o750)
    await shell(vm, f"cd pack; mkdir empty; mkfifo fifo; ln -s {long} link")
    with tarfile.open(fileobj=io.BytesIO(await joined(vm.guest.pack(ROOT, "pack")))) as tar:
        assert tar.getnames() == ["empty", "link", long, f"{long}/data"]
        assert tar.getmember("link").linkname == long
        assert tar.getmember(f"{long}/data").mode == 0o750
        assert tar.extractfile(f"{long}/data").read() == PAYLOAD[:100_001]


async def test_a_write_that_breaks_off_leaves_the_old_file_and_nothing_else(vm):
    async def broken():
        yield PAYLOAD
        assert await shell(vm, "cd /; cat /workspace/write/file") == "old"
        raise ConnectionError

    await shell(vm, "mkdir write; cd write; echo old > file; ln -s file link")
    with pytest.raises(ConnectionError):
        await vm.guest.write_file(ROOT, "write/file", broken())
    assert (await shell(vm, "ls -A write; cat write/file")).split() == ["file", "link", "old"]
    await vm.guest.write_file(ROOT, "write/link", chunks(b"new"))
    assert await shell(vm, "cat write/file") == "new"


async def test_a_mounted_file_is_written_in_place(vm):
    hosts = await joined(vm.guest.read_file(ROOT, "/etc/hosts"))
    await vm.guest.write_file(ROOT, "/etc/hosts", chunks(hosts, b"127.0.0.2 db.test\n"))
    assert await shell(vm, "tail -1 /etc/hosts") == "127.0.0.2 db.test"


async def test_a_new_name_brings_a_new_machine_id(vm):
    before = await shell(vm, "cat /etc/machine-id")
    vm.guest.settle()
    assert await shell(vm, "cat /etc/machine-id") == before
    vm.guest.settle("other")
    after = await shell(vm, "cat /etc/machine-id")
    assert after != before
    assert re.fullmatch("[0-9a-f]{64}", before + after)


async def test_a_sync_leaves_nothing_unwritten(vm):
    process = await started(vm, "sleep 1000")
    await vm.guest.write_file(ROOT, "unsynced", chunks(PAYLOAD))
    await vm.guest.sync()
    assert int(await shell(vm, "awk '/^Dirty/ {print $2}' /proc/meminfo")) < 512
    process.close()


@pytest.mark.parametrize("terminal", [None, (24, 80)])
async def test_a_daemon_lives_on_and_may_write_to_its_old_output(vm, terminal):
    script = """rm -f ask; mkfifo ask; trap '' HUP
        (read line <ask; seq 50000 && seq 50000 >&2 && echo alive >ask) &"""
    process = await converse(vm, script, terminal=terminal)
    assert await process.wait() == Exit(0)
    process.close()
    assert await shell(vm, "echo >ask; cat ask") == "alive"


async def test_calls_that_nobody_reads_hold_up_no_other_and_can_be_dropped(vm):
    before = set(vm.guest.channel.calls)
    await vm.guest.write_file(ROOT, "stalled", chunks(PAYLOAD))
    reading = vm.guest.read_file(ROOT, "stalled")
    await anext(reading)
    connection = await vm.guest.connect(8004)
    writing = asyncio.create_task(connection.write(b"e" + PAYLOAD * 16))
    floods = [await started(vm, "exec yes") for _ in range(4)]
    kept = await converse(vm, "cat", interactive=True)
    assert await shell(vm, "echo served") == "served"
    vm.guest.drop_calls({kept.number})
    for dropped in (writing, joined(reading), *map(finish, floods)):
        with pytest.raises(GuestError, match="cancelled"):
            await dropped
    await kept.write(b"still here")
    kept.close_input()
    assert (await finish(kept)).stdout == b"still here"
    assert set(vm.guest.channel.calls) <= before


async def test_many_commands_write_at_once(vm):
    processes = [await spawn(vm, ["head", "-c", str(200_000 + n), "/dev/zero"]) for n in range(40)]
    outcomes = await asyncio.gather(*map(finish, processes))
    assert [len(outcome.stdout) for outcome in outcomes] == [200_000 + n for n in range(40)]


@pytest.mark.parametrize("rounds", [30, pytest.param(1000, marks=pytest.mark.full)])
async def test_commands_leave_nothing_behind(vm, rounds):
    async def census():
        """Open files, terminals, cgroups (with those removed but not yet freed), and KiB of processes."""
        script = """cut -f1 /proc/sys/fs/file-nr; cat /proc/sys/kernel/pty/nr
            awk '/^nr_(dying_)?descendants/ {n += $2} END {print n}' /sys/fs/cgroup/cgroup.stat
            awk '/^AnonPages/ {print $2}' /proc/meminfo"""
        return [int(number) for number in (await shell(vm, script)).split()]

    before = await census()
    for n in range(rounds):
        await shell(vm, f"echo >/tmp/cached-{n}", stdin=chunks(b"unread"))
        await finish(await converse(vm, ":", terminal=(24, 80)))
        (await vm.guest.connect(8004)).close()
    files, terminals, cgroups, memory = (now - then for now, then in zip(await census(), before, strict=True))
    assert files < 30
    assert terminals <= 0
    assert cgroups < 30
    assert memory < 2048


async def test_commands_and_daemons_go_on_after_a_restore(vm, machines):
    wait = "until [ -e /tmp/go ]; do sleep 0.1; done"
    data = PAYLOAD[:1_000_000]
    fed = await spawn(vm, f"{wait}; cat", stdin=chunks(b"all of it"))
    halfway = await spawn(vm, f"{wait}; cat", stdin=chunks(data))
    terminal = await converse(vm, "echo ready; read line; stty size", terminal=(24, 80))
    await expect(terminal, b"ready\r\n")
    snapshot = await recorder(machines, vm).capture(lambda: b"", keep_running=True)
    for process in (fed, halfway, terminal):
        process.close()
    try:
        async with holding(snapshotter(machines).resume(snapshot)) as clone:
            guest = clone.guest
            guest.drop_calls({fed.number, halfway.number, terminal.number})
            await shell(clone, "touch /tmp/go")
            assert (await finish(guest.process(fed.number, stdin=chunks()))).stdout == b"all of it"
            offset = guest.process(halfway.number).input_offset
            assert 0 < offset < len(data)
            assert (await finish(guest.process(halfway.number, stdin=chunks(data[offset:])))).stdout == data
            terminal = guest.process(terminal.number)
            await terminal.resize(30, 100)
            await terminal.write(b"\n")
            assert (await finish(terminal)).stdout == b"\r\n30 100\r\n"
            connection = await guest.connect(8004)
            await connection.write(b"ealive")
            connection.close_input()
            assert await joined(connection.output()) == b"alive"
    finally:
        snapshot.release()


async def test_a_limit_that_one_command_met_is_not_blamed_on_the_next(vm):
    assert "processes" in (await run(vm, "sleep 0 | sleep 0", pids=1)).exit.reason
    for _ in range(3):
        process = await spawn(vm, "exit 1")
        assert (await finish(process)).exit == Exit(1)
        await process.kill()
