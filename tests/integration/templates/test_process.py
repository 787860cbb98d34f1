import os
import select
import subprocess
import sys

import pytest

from sandfleet_templates import process


def ends(pid):
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    with open(descriptor, "rb") as handle:
        return bool(select.select([handle], [], [], 120)[0])


def test_a_failure_carries_the_exit_code_and_the_last_output():
    with pytest.raises(process.ProgramFailed, match="sh failed with exit code 3: out / no newline"):
        process.run(["sh", "-c", "echo out; printf 'no newline' >&2; exit 3"])


def test_what_a_program_leaves_running_ends_with_it():
    [pid] = process.run(["sh", "-c", "sleep 600 & echo $!"])
    assert ends(int(pid))


def test_grandchildren_end_when_the_caller_is_killed():
    code = """
from sandfleet_templates import process
process.run(["sh", "-c", "sleep 600 & echo $!; wait"], on_line=lambda line: print(line, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    assert ends(pid)


def test_a_program_ends_when_its_caller_raises():
    def interrupt(line):
        raise KeyboardInterrupt(int(line))

    with pytest.raises(KeyboardInterrupt) as raised:
        process.run(["sh", "-c", "echo $$; exec sleep 600"], on_line=interrupt)
    assert ends(raised.value.args[0])
