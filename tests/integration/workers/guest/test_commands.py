import asyncio

import pytest

from sandfleet_workers.guest import Exit, GuestContext, GuestError, GuestLost
from tests.support.vms import ENV, USUAL, Outcome, chunks, finish, holding, run, shell, spawn, started, stock

SLEEPERS = "ps -o comm,args | grep -c '[s]leep 600' || true"


async def test_streams_are_separate_and_exact(machine):
    outcome = await run(machine, r"printf '\377\000\n'; cat >&2 <<EOF" + "\na  $((6 * 7))\nEOF\nexit 124")
    assert outcome == Outcome(b"\xff\0\n", b"a  42\n", Exit(124))


async def test_a_command_ends_with_its_process_and_kill_ends_what_is_left(machine):
    process = await spawn(machine, "setsid sleep 600 & (yes &) >&2; echo hi")
    outcome = await finish(process)
    assert (outcome.stdout, outcome.exit) == (b"hi\n", Exit(0))
    await shell(machine, "until pidof sleep && pidof yes; do :; done")
    await process.kill()
    assert await shell(machine, SLEEPERS) == "0"


async def test_kill_keeps_the_output_and_spares_other_commands(machine):
    neighbour = await started(machine, "until [ -e go ]; do sleep 0.05; done; echo spared")
    process = await spawn(machine, "printf partial; touch ready; sleep 600; touch late")
    await shell(machine, "until [ -e ready ]; do :; done")
    await process.kill()
    assert await finish(process) == Outcome(b"partial", b"", Exit(137, 9))
    assert await shell(machine, "touch go; ls") == "go\nready"
    assert (await finish(neighbour)).stdout == b"spared\n"


async def test_input_is_closed_unless_given(machine):
    assert await run(machine, ["cat"]) == Outcome(b"", b"", Exit(0))
    data = bytes(range(256)) * 8192
    assert (await run(machine, ["cat"], stdin=chunks(b"", data, b"end"))).stdout == data + b"end"


async def test_a_command_need_not_read_its_input(machine):
    async def endless():
        while True:
            yield b"y" * 50_000

    assert await shell(machine, "head -c 3", stdin=endless()) == "yyy"


async def test_a_broken_source_of_input_does_not_pass_for_its_end(machine):
    async def broken():
        yield b"half"
        raise ConnectionError("store is gone")

    with pytest.raises(ConnectionError, match="store is gone"):
        await run(machine, "cat; touch complete", stdin=broken())
    assert await shell(machine, "ls") == ""


async def test_signals_have_their_default_effect(machine):
    assert (await run(machine, "kill -TERM $$")).exit == Exit(143, 15)
    assert (await run(machine, "kill -INT $$")).exit == Exit(130, 2)
    assert await run(machine, "yes | head -1") == Outcome(b"y\n", b"", Exit(0))


async def test_programs_that_cannot_start_fail_as_in_a_shell(machine):
    await machine.guest.write_file(GuestContext("/opt", "root"), "plain", chunks(b"#!/bin/sh\n"))
    assert await run(machine, ["nope"]) == Outcome(b"", b"nope: command not found\n", Exit(127))
    assert (await run(machine, ["./nope"])).exit == Exit(127)
    assert (await run(machine, ["/opt"])).exit == Exit(126)
    outcome = await run(machine, ["plain"], env={"PATH": "/opt"})
    assert outcome == Outcome(b"", b"plain: Permission denied\n", Exit(126))


async def test_a_command_finds_an_ordinary_system(machine):
    script = """set -e
        umask; pwd; stat -c %U:%G . ..; echo "$HOME $A"; id -un; ls /proc/self/fd | wc -l
        echo out > /dev/stdout; echo err > /dev/stderr; cat /dev/stdin
        touch /tmp/a /dev/shm/a; ls /dev/pts/ptmx /dev/fd/1 /sys/kernel > /dev/null
        cat /sys/class/net/lo/flags; hostname -i"""
    context = GuestContext("/new/folder", "nobody")
    output = await shell(machine, script, context=context, env={**ENV, "A": "ä"}, stdin=chunks(b"in\n"))
    owners = ["nobody:nogroup"] * 2
    assert output.splitlines() == [
        *("0022", "/new/folder", *owners, "/nonexistent ä", "nobody", "4", "out", "in", "0x9", "127.0.1.1")
    ]
    await shell(machine, "ping -c1 localhost")


async def test_users_come_from_the_image_as_it_is_now(machine):
    ada = GuestContext("/", "ada")
    with pytest.raises(GuestError, match="no user 'ada'"):
        await run(machine, "id", context=ada)
    await shell(machine, "echo ada:x:7:8::/home/ada:/bin/sh >> /etc/passwd; echo ops:x:9:ada >> /etc/group")
    assert await shell(machine, "echo $(id -u) $(id -G) $HOME", context=ada) == "7 8 9 /home/ada"
    assert (
        await shell(machine, "echo $(id -u) $(id -G)", context=GuestContext("/", "1000:2000")) == "1000 2000"
    )
    assert await shell(machine, "grep CapPrm /proc/self/status", context=ada) == "CapPrm:\t" + "0" * 16


async def test_many_commands_run_at_once(machine):
    barrier = "touch {0}; until [ $(ls | wc -l) = 8 ]; do sleep 0.1; done; echo {0}"
    outputs = await asyncio.gather(*(shell(machine, barrier.format(number)) for number in range(8)))
    assert outputs == list("01234567")


async def test_unread_output_holds_up_only_its_own_command(machine):
    flood = await spawn(machine, ["yes"])
    await shell(machine, "until grep -q pipe_write /proc/$(pidof yes)/wchan; do sleep 0.05; done")
    await flood.kill()
    assert await flood.wait() == Exit(137, 9)
    output = (await finish(flood)).stdout
    assert 0 < len(output) < 1 << 20
    assert output.replace(b"y\n", b"") in (b"", b"y")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tail /dev/zero", "out of memory"),
        ("while :; do sleep 600 & done", "limit of 32 processes"),
        ("cat /dev/zero > big", "disk is full"),
    ],
)
async def test_a_command_that_hits_a_limit_fails_with_that_reason(machine, command, cause):
    process = await spawn(machine, command, pids=32)
    exit = (await finish(process)).exit
    assert exit.code != 0
    assert cause in exit.reason
    await process.kill()
    assert await shell(machine, SLEEPERS) == "0"


@pytest.mark.full
async def test_a_hog_that_evicts_its_own_code_is_killed_and_not_left_to_thrash(machines):
    async with holding(machines.restore(stock("code"), USUAL)) as machine:
        outcome = await run(machine, ["python3", "-c", "a = []\nwhile True: a.append(b'x' * 10**6)"])
    assert (outcome.exit.code, outcome.exit.reason[:13]) == (137, "out of memory")


async def test_a_fork_bomb_can_be_killed(machine):
    bomb = await spawn(machine, "b() { while :; do (b &) 2>/dev/null; done; }; b & wait", pids=64)
    await shell(machine, "until grep -qv 'max 0' /sys/fs/cgroup/commands/*/pids.events; do sleep 0.1; done")
    await bomb.kill()
    assert await shell(machine, "ps | grep -c '[b]() ' || true") == "0"


async def test_killing_every_process_spares_the_agent(machine):
    victim = await started(machine, "sleep 600")
    await run(machine, "kill -9 -1; kill -9 1")
    assert await victim.wait() == Exit(137, 9)
    assert await shell(machine, "echo still here") == "still here"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("reboot -f", "the guest rebooted"),
        ("poweroff -f", "the guest powered off"),
        ("echo b > /proc/sysrq-trigger", "the guest rebooted"),
        ("echo c > /proc/sysrq-trigger", "the guest's kernel panicked: sysrq triggered crash"),
    ],
)
async def test_a_guest_that_goes_down_is_lost_with_the_reason(machine, command, reason):
    with pytest.raises(GuestLost, match=reason):
        await run(machine, command)
    assert not machine.alive
    with pytest.raises(GuestLost, match=reason):
        await run(machine, "true")
