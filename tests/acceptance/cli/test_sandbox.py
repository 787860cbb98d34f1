"""The `sandbox` and `snapshot` commands, against the embedded fleet."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import termios
from contextlib import contextmanager

import pytest

from tests.support.cluster import SANDFLEET, SMALL_FLAGS, Embedded
from tests.support.processes import scaled, wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("home"), share_bases=True, pool_size=0) as fleet:
        yield fleet


def words(fleet, *arguments, **options):
    return fleet.cli(*arguments, check=True, **options).stdout.decode().split()


@pytest.fixture(scope="module")
def box(fleet):
    (box,) = words(fleet, "sandbox", "create", *SMALL_FLAGS, "-e", "OWN=box", "-l", "role=shared")
    return box


@contextmanager
def running(fleet, *arguments, prefix=(), **streams):
    with subprocess.Popen([*prefix, *SANDFLEET, "sandbox", *arguments], env=fleet.env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


class Screen:
    def __init__(self, descriptor):
        self.descriptor, self._unread = descriptor, b""

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def expect(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.descriptor], [], [], scaled(120))[0], f"no {text!r} in {self._unread}"
            self._unread += os.read(self.descriptor, 4096)
        self._unread = self._unread.partition(text.encode())[2]


@contextmanager
def shell(fleet, source):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    before, streams = termios.tcgetattr(theirs), dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    try:
        with running(fleet, "shell", source, prefix=("setsid", "--ctty"), **streams) as process:
            yield process, Screen(ours)
        assert termios.tcgetattr(theirs) == before
    finally:
        os.close(ours)
        os.close(theirs)


def test_exec_behaves_like_the_command(fleet, box):
    done = fleet.cli("sandbox", "exec", box, "--", "sh", "-c", r"printf $OWN'\377'; printf b >&2; exit 3")
    assert (done.stdout, done.stderr, done.returncode) == (b"box\xff", b"b", 3)
    data = bytes(range(256)) * 8192
    assert fleet.cli("sandbox", "exec", "-i", box, "cat", input=data, check=True).stdout == data
    late = fleet.cli("sandbox", "exec", box, "--timeout", "0.1", "--json", "-c", "sleep 600")
    assert (late.returncode, json.loads(late.stdout)["timed_out"]) == (124, True)


def test_sigterm_kills_the_command(fleet, box):
    with running(fleet, "exec", box, "-c", "echo up; sleep 600", stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait(scaled(60)) == 130
    assert fleet.json("sandbox", "ps", box)[-1]["exit_code"] == 137


def test_cp_goes_both_ways(fleet, box, tmp_path):
    (tmp_path / "note").write_text("text")
    fleet.cli("sandbox", "cp", tmp_path, f"{box}:/srv/copy", check=True)
    fleet.cli("sandbox", "cp", f"{box}:/srv/copy/note", tmp_path / "back", check=True)
    assert (tmp_path / "back").read_text() == "text"
    refused = fleet.cli("sandbox", "cp", "a", "b")
    assert (refused.returncode, b"ID:PATH" in refused.stderr) == (125, True)


def test_forward_reaches_a_detached_server(fleet, box):
    (server,) = words(fleet, "sandbox", "exec", "-d", box, "-c", "echo up; nc -ll -p 7000 -e echo hello")
    wait_until(
        lambda: ":7000" in " ".join(words(fleet, "sandbox", "exec", box, "--", "netstat", "-ltn")), "nc"
    )
    with running(fleet, "forward", box, "0:7000", stdout=subprocess.PIPE, text=True) as process:
        host, port = process.stdout.readline().split()[0].split(":")
        assert host == "127.0.0.1"
        with socket.create_connection((host, int(port)), scaled(60)) as peer:
            assert peer.makefile().read() == "hello\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(scaled(60)) == 0
    assert not fleet.json("sandbox", "kill", box, server)["running"]
    assert words(fleet, "sandbox", "logs", box, server) == ["up"]


def test_the_shell_is_a_terminal_that_resizes_and_outlasts_a_freeze(fleet, box):
    with shell(fleet, box) as (process, screen):
        screen.type("kept=$((6 * 7)); stty size\r")
        screen.expect("30 100")
        screen.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo resized-$kept\r")
        termios.tcsetwinsize(screen.descriptor, (40, 120))
        screen.expect("resized-42")
        screen.type("sh -c 'echo asleep-$((1 + 1)); exec sleep 600'\r")
        screen.expect("asleep-2")
        fleet.cli("sandbox", "freeze", box, check=True)
        screen.type("\x03")
        screen.expect("# ")
        screen.type("exit $kept\r")
        assert process.wait(scaled(60)) == 42


def test_the_shell_opens_a_failed_job_as_it_was_and_leaves_no_sandbox(fleet):
    failing = ("--after", "freeze-on-failure", "-c", "echo evidence > /tmp/clue; exit 1")
    job = json.loads(fleet.cli("run", *SMALL_FLAGS, "--json", *failing).stdout)["id"]
    with shell(fleet, job) as (process, screen):
        screen.type("cat /tmp/clue; exit\r")
        screen.expect("evidence")
        assert process.wait(scaled(60)) == 0
    assert fleet.json("sandbox", "list")[0]["state"] == "destroyed"


def test_the_life_cycle(fleet, box):
    assert words(fleet, "sandbox", "shell", box, input=b"echo one > file; echo piped\n") == ["piped"]
    assert words(fleet, "sandbox", "freeze", box) == ["frozen"]
    frozen = fleet.json("sandbox", "show", box)
    assert fleet.json("sandbox", "list", "--state", "frozen", "-l", "role=shared") == [frozen]
    sooner, later = (fleet.json("sandbox", "extend", box, time)["expires_at"] for time in ("1d", "3d"))
    assert sooner < later < frozen["expires_at"]  # which was 30 days after its last use
    assert words(fleet, "sandbox", "resume", box) == ["running"]
    (child,) = words(fleet, "sandbox", "fork", box)
    (snapshot,) = words(fleet, "sandbox", "snapshot", child)
    assert words(fleet, "sandbox", "destroy", child) == ["destroyed"]
    assert words(fleet, "run", "--from", snapshot, "--", "cat", "file") == ["one"]
    assert snapshot in words(fleet, "snapshot", "list")
    fleet.cli("snapshot", "remove", snapshot, check=True)
    assert snapshot not in words(fleet, "snapshot", "list")
    gone = fleet.cli("sandbox", "exec", child, "true")
    assert (gone.returncode, b"destroyed" in gone.stderr) == (125, True)
