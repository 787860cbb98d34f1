"""Commands and terminals through E2B's stock Python SDK."""

import pytest
from e2b import (
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)

from tests.support.processes import wait_until


def test_a_command_has_its_variables_and_folder_and_streams_both_outputs(box):
    seen = []
    done = box.commands.run("echo $A; pwd; echo é >&2", envs={"A": "a b"}, cwd="/tmp", on_stdout=seen.append)
    assert (done.stdout, done.stderr, done.exit_code) == ("a b\n/tmp\n", "é\n", 0)
    assert "".join(seen) == done.stdout


def test_a_failure_is_the_exception_with_its_code(box):
    with pytest.raises(CommandExitException) as raised:
        box.commands.run("echo no >&2; exit 137")
    assert (raised.value.exit_code, raised.value.stderr) == (137, "no\n")


def test_output_past_what_a_worker_keeps_arrives_whole(box):
    assert box.commands.run("seq 500000", timeout=0).stdout.split() == [str(n + 1) for n in range(500000)]


def test_a_background_command_is_listed_by_its_real_pid_and_takes_input(box):
    handle = box.commands.run("echo $$ >/tmp/pid; exec cat", background=True, stdin=True, envs={"B": "1"})
    [listed] = [each for each in box.commands.list() if each.pid == handle.pid]
    assert (listed.cmd, listed.args[-1], listed.envs) == (
        "/bin/bash",
        "echo $$ >/tmp/pid; exec cat",
        {"B": "1"},
    )
    box.commands.send_stdin(handle.pid, "one\n")
    handle.close_stdin()
    assert handle.wait().stdout == "one\n"
    assert box.commands.run("cat /tmp/pid").stdout == f"{handle.pid}\n"


def test_a_command_whose_client_has_left_writes_on_and_can_be_joined_again(box):
    script = "read go; seq 700000; touch /tmp/written; read last; echo got $last"
    handle = box.commands.run(script, background=True, stdin=True, timeout=0)
    handle.disconnect()
    box.commands.send_stdin(handle.pid, "\n")
    wait_until(lambda: box.commands.run("ls /tmp").stdout.count("written"), "the command to write all")
    again = box.commands.connect(handle.pid)
    box.commands.send_stdin(handle.pid, "it\n")
    assert again.wait().stdout.endswith("got it\n")


def test_a_killed_command_is_gone(box):
    handle = box.commands.run("sleep 600", background=True)
    assert handle.kill()
    with pytest.raises(CommandExitException) as raised:
        handle.wait()
    assert (raised.value.exit_code, raised.value.error) == (-1, "signal: killed")
    assert not box.commands.kill(handle.pid)
    with pytest.raises(NotFoundException):
        box.commands.connect(999_999)


def test_a_timeout_raises_and_kills(box):
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 601", timeout=1)
    wait_until(lambda: all("sleep 601" not in each.args for each in box.commands.list()), "its end")


def test_a_command_that_cannot_start_says_why(box):
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        box.commands.run("true", cwd="/nowhere")
    with pytest.raises(InvalidArgumentException, match="nobody-here"):
        box.commands.run("true", cwd="/", user="nobody-here")


def test_input_for_a_command_without_stdin_is_refused(box):
    handle = box.commands.run("sleep 600", background=True)
    with pytest.raises(InvalidArgumentException, match="stdin"):
        box.commands.send_stdin(handle.pid, "lost")
    handle.kill()


def test_a_terminal_takes_keys_and_a_new_size(box):
    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"31 101" in b"".join(shown)


def test_a_denial_by_the_default_network_says_so(box):
    with pytest.raises(CommandExitException, match=r"denied api\.example\.test.*allow_out"):
        box.commands.run("getent hosts api.example.test")


def test_a_template_without_bash_runs_commands_too(create):
    assert create(envs={"A": "1"}).commands.run("echo $A").stdout == "1\n"
