"""The kernels, as plain processes under the host's own interpreters."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from sandfleet_templates.interpreter import kernel_command
from sandfleet_templates.interpreter.requests import CellRequest, cell_line
from sandfleet_workers.sandbox.code.framing import Splitter, new_mark

# As Node leaves a pipe that it shares, while its reader is behind.
FILL = """
import os
os.set_blocking(1, False)
try:
    while True:
        os.write(1, b"x" * 4096)
except BlockingIOError:
    pass
"""


class Kernel:
    def __init__(self, language, folder, stack):
        command, self._mark = kernel_command(language), new_mark()
        self._language, self._folder = language, str(folder)
        program, *arguments = ("17" if each == "21" else each for each in command.argv)  # Debian 12's JDK
        if not shutil.which(program := sys.executable if language == "python" else program):
            pytest.skip(f"this host has no {program}")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = stack.enter_context(
            subprocess.Popen([program, *arguments], env=os.environ | command.env, bufsize=0, **pipes)
        )
        stack.callback(self.process.kill)

    def run(self, code, *, is_behind=True):
        """The messages on stdout, which a reader that `is_behind` reads only once the cell has ended."""
        request = CellRequest(self._mark, 1, code, self._folder, {}, {})
        self.process.stdin.write(cell_line(self._language, request))
        if is_behind:
            self._messages(self.process.stderr)
        return self._messages(self.process.stdout)

    def _messages(self, pipe):
        splitter, found = Splitter(self._mark), []
        while not (found and found[-1][0] == "end"):
            data = pipe.read(65536)
            assert data, "the kernel ended"
            found += [each for each in splitter.feed(data) if isinstance(each, tuple) and each != ("ready",)]
        return found


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda language: Kernel(language, tmp_path, stack)


def test_a_bash_cell_ends_though_a_program_has_made_its_output_non_blocking(start):
    assert start("bash").run(f"{sys.executable} -c '{FILL}'") == [("end",)]


@pytest.mark.skipif(not find_spec("IPython"), reason="this Python has no IPython")
def test_a_python_result_arrives_though_a_program_has_made_its_output_non_blocking(start):
    value, end = start("python").run('import os; os.set_blocking(1, False); "x" * 3_000_000', is_behind=False)
    assert (len(value[2]), end) == (3_000_002, ("end",))


def test_a_javascript_error_shows_its_causes(start):
    kernel = start("javascript")
    [(_, name, value, stack)] = kernel.run(
        'throw new Error("a", {cause: new AggregateError([new RangeError("b")])})'
    )
    assert (name, value) == ("Error", "a")
    causes = [line for line in stack.splitlines() if not line.startswith(" ")]
    assert causes == ["Error: a", "Caused by: AggregateError", "Caused by: RangeError: b"]
    [(*_, stack)] = kernel.run('const own = new Error("own"); own.cause = own; throw own')
    assert stack.count("Caused by") == 8


def test_a_javascript_cell_ends_whatever_it_declares_or_throws(start):
    kernel = start("javascript")
    assert kernel.run("const Object = 1, Error = 2, String = 3") == [("end",)]
    assert kernel.run("throw 4") == [("end", "Error", "4", "Uncaught 4\n")]
    [(_, _, value, _)] = kernel.run("throw { get message() { throw 5 } }")
    assert value == "what was thrown cannot be shown"


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("jshell"), reason="this host has no JDK")
def test_a_java_exception_shows_its_causes(start):
    [(_, name, value, stack)] = start("java").run('throw new RuntimeException("a", new IOException("b"));')
    assert (name, value) == ("java.lang.RuntimeException", "a")
    assert "\nCaused by: java.io.IOException: b\n" in stack
