import subprocess
import sys

import pytest

from sandfleet_cli.console import interrupts
from sandfleet_cli.console.interrupts import Interrupts


def interrupts_on(step):
    try:
        step()
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize(("same_stop", "again"), [(3600, False), (-1, True)], ids=["a volley", "later"])
def test_only_a_later_signal_breaks_off_the_cleaning_up(monkeypatch, same_stop, again):
    monkeypatch.setattr(interrupts, "_SAME_STOP", same_stop)
    signals = Interrupts()
    assert [interrupts_on(signals.arrived) for _ in range(2)] == [True, again]


def test_a_held_signal_arrives_on_release():
    signals = Interrupts()
    steps = signals.hold, signals.release, signals.hold, signals.arrived, signals.release
    assert list(map(interrupts_on, steps)) == [False, False, False, False, True]


# Runs one statement, in which SIGTERM arrives by `stop`.
STOPPED = """
import signal, weakref
from pydantic_core import SchemaValidator
from sandfleet_cli.console.interrupts import stop_on_signals, unwrapped_interrupt

def stop(*_):
    signal.raise_signal(signal.SIGTERM)

class Word(str):
    __hash__, __repr__ = str.__hash__, stop

class Attribute:
    __set_name__ = stop

class Garbage:
    __del__ = stop

stop_on_signals()
try:
    with unwrapped_interrupt():
        {}
        print("went on")
except KeyboardInterrupt:
    print("stopped")
except Exception as error:
    print(type(error).__name__)
"""


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("SchemaValidator({'type': 'literal', 'expected': [Word('a')]})", "stopped"),
        ("class Model: field = Attribute()", "stopped"),
        ("Garbage()", "stopped"),
        ("watched = Attribute(); watcher = weakref.ref(watched, stop); del watched", "stopped"),
        ("1 / 0", "ZeroDivisionError"),
    ],
    ids=["building a model", "making a class", "a finalizer", "a weak reference's callback", "no signal"],
)
def test_a_stop_signal_stops_the_command_wherever_it_lands(statement, outcome):
    done = subprocess.run([sys.executable, "-c", STOPPED.format(statement)], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (outcome, "")


# Runs the command line, and sends it SIGINT on entering one function of one file.
INTERRUPTED = """
import runpy, signal, sys

file, function = sys.argv.pop(1).split(":")

def interrupt(frame, event, _):
    if event == "call" and frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner in the background ignores it
sys.setprofile(interrupt)
runpy.run_module("sandfleet_cli", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("place", "quiet"),
    [
        ("typer/__init__.py:<module>", False),  # before any code of ours can catch it
        ("sandfleet_cli/main.py:_version", True),
        ("commands/run.py:<module>", True),
        ("options/repeats.py:parse_args", True),
    ],
    ids=["importing the program", "parsing its flags", "importing a command", "parsing a command's flags"],
)
def test_ctrl_c_before_a_command_begins_exits_130(place, quiet):
    command = [sys.executable, "-c", INTERRUPTED, place, "run", "--help"]
    done = subprocess.run(["sh", "-c", '"$@"; exit $?', "sh", *command], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "")
    assert not (quiet and done.stderr.strip())
