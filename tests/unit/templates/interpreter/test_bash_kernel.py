"""The kernel for bash, under the host's own bash."""

import os
import signal
import subprocess

import pytest

from sandfleet_templates.interpreter import kernel_command
from sandfleet_templates.interpreter.requests import CellRequest, cell_line
from sandfleet_workers.sandbox.code.framing import Splitter, new_mark


@pytest.fixture
def run(tmp_path):
    """Gives a cell's output, and its error's name and value. One that prints `stop` is interrupted."""
    command, mark = kernel_command("bash"), new_mark()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = {"PATH": os.defpath, **command.env}

    def run_cell(code, env=None, cell_env=None):
        kernel.stdin.write(
            cell_line("bash", CellRequest(mark, 1, code, str(tmp_path), env or {}, cell_env or {}))
        )
        splitter, output = Splitter(mark), b""
        while data := kernel.stdout.read(65536):
            for part in splitter.feed(data):
                if part == b"stop\n":
                    os.killpg(kernel.pid, signal.SIGINT)
                elif isinstance(part, bytes):
                    output += part
                elif part[0] == "end":
                    return output.decode(), *part[1:3]
        return output.decode(), "the kernel ended", kernel.wait()

    with subprocess.Popen(command.argv, env=variables, bufsize=0, start_new_session=True, **pipes) as kernel:
        yield run_cell
        kernel.kill()


def test_cells_share_variables_functions_and_the_folder(run, tmp_path):
    assert run("declare x=1; f() { echo f; }; mkdir below; cd below") == ("",)
    assert run("echo $x $(f) $PWD") == (f"1 f {tmp_path}/below\n",)


def test_any_text_arrives_as_it_is(run):
    text = "a,b \\x41 %41 \\n 'é' \t\n"
    assert run('printf %s "$A$B"', {"A": text, "no.name": "1"}, {"B": text}) == (text * 2,)


def test_only_variables_that_changed_are_set_again(run):
    run("A=own", {"A": "1", "B": "1", "C": "1"})
    assert run("echo $A $B ${C-gone} $D", {"A": "1", "B": "2"}, {"B": "3", "D": "4"}) == ("own 3 gone 4\n",)
    assert run("echo $B ${D-gone}", {"A": "1", "B": "2"}) == ("2 gone\n",)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("cat; false", "1"),
        ("if then", "2"),
        ("set -u; return 3", "3"),
        ("set -e; test -e absent && echo there", "1"),
        ("set -e; ! true", "1"),
    ],
)
def test_a_status_is_an_error_and_the_shell_goes_on(run, code, status):
    assert run(code) == ("", "ExitStatus", status)
    assert run("echo next$unset; break") == ("next\n",)


@pytest.mark.parametrize("failing", ["false", "f() { false; echo no; }; f"])
def test_set_e_stops_a_cell_at_its_first_failure(run, failing):
    assert run(f"set -e; echo yes\n{failing}\necho no") == ("yes\n", "the kernel ended", 1)


def test_an_interrupt_leaves_every_function_and_keeps_the_state(run):
    code = "x=1; f() { echo stop; while :; do :; done; }; g() { f; echo no; }; g; echo no"
    assert run(code) == ("", "Interrupted", "the cell was interrupted")
    assert run("echo $x") == ("1\n",)
