"""`sandfleet run` behaves like the command itself."""

import json
import os
import platform
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import SMALL_FLAGS
from tests.support.embedded import notices, running

WAITS = "echo $SANDFLEET_JOB_ID; sleep 6000"
PROJECT_TESTS = """\
import unittest
from calc import double

class Double(unittest.TestCase):
    def test_numbers(self):
        self.assertEqual(double(21), 42)

    def test_text(self):
        self.assertEqual(double("a"), "aa")
"""


def test_python_prints_42_under_a_kernel_of_its_own(embedded):
    done = embedded.cli("run", "--", "python3", "-c", "print(6*7)")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"42\n", b"")
    kernel = embedded.cli("run", "cat", "/proc/sys/kernel/osrelease", "/proc/sys/kernel/random/boot_id")
    release, boot = kernel.stdout.decode().split()
    assert "cloud" in release
    with open("/proc/sys/kernel/random/boot_id") as ours:
        assert (release, boot) != (platform.release(), ours.read().strip())


def test_a_project_goes_in_its_tests_run_and_its_report_comes_out(embedded, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "calc.py").write_text("def double(x):\n    return 2 * x\n")
    (project / "test_calc.py").write_text(PROJECT_TESTS)
    flags = ["--input", ".", "--artifact", "report.txt", "--out", "out"]
    embedded.cli("run", *flags, "-c", "python3 -m unittest -v 2> report.txt", cwd=project, check=True)
    report = (project / "out/report.txt").read_text()
    assert "Ran 2 tests" in report
    assert report.endswith("OK\n")
    assert sorted(os.listdir(project)) == ["calc.py", "out", "test_calc.py"]


def test_input_both_streams_and_the_exit_code_pass_unchanged(embedded):
    data = os.urandom(200_000)
    done = embedded.cli("run", *SMALL_FLAGS, "-i", "-c", r"cat; printf '\377\r\n' >&2; exit 7", input=data)
    assert (done.returncode, done.stdout, done.stderr) == (7, data, b"\xff\r\n")


def test_without_i_the_command_gets_no_input_and_keeps_its_own_flags(embedded):
    done = embedded.cli("run", *SMALL_FLAGS, "sh", "-c", 'cat; echo "$0"', "--json", input=b"not for it")
    assert (done.returncode, done.stdout) == (0, b"--json\n")


def test_json_is_all_that_standard_output_holds(embedded):
    done = embedded.cli("run", *SMALL_FLAGS, "--json", "-c", "echo out; echo err >&2; exit 2")
    result = json.loads(done.stdout)
    assert (done.returncode, result["exit_code"]) == (2, 2)
    assert (result["state"], result["stdout"], result["stderr"]) == ("failed", "out\n", "err\n")


def test_a_timeout_exits_124_and_says_so(embedded):
    done = embedded.cli("run", *SMALL_FLAGS, "--timeout", "1", "sleep", "6000")
    (message,) = notices(done)
    assert (done.returncode, "timed out" in message) == (124, True)


def test_a_further_attempt_is_announced(embedded):
    done = embedded.cli("run", *SMALL_FLAGS, "--retries", "1", "-c", "echo $SANDFLEET_ATTEMPT; exit 1")
    assert (done.returncode, done.stdout) == (1, b"1\n2\n")
    assert "sandfleet: starting again as attempt 2, after: exit code 1" in notices(done)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_output_is_live_and_a_signal_cancels_the_job(embedded, sdk, number):
    with running(embedded, "run", *SMALL_FLAGS, "-c", WAITS) as process:
        job = sdk.job(process.stdout.readline().decode().strip())
        assert job.status().state == "running"
        process.send_signal(number)
        assert process.wait() == 130
        assert b"Traceback" not in process.stderr.read()
    assert job.wait(timeout=120).state == "cancelled"


def test_a_cancel_from_elsewhere_exits_130(embedded):
    with running(embedded, "run", *SMALL_FLAGS, "-c", WAITS) as process:
        job_id = process.stdout.readline().decode().strip()
        assert embedded.cli("cancel", job_id, check=True).stdout == b"cancelled\n"
        assert process.wait() == 130


def test_a_closed_pipe_cancels_the_job_and_exits_as_sigpipe_would(embedded, sdk):
    script = "while echo $SANDFLEET_JOB_ID; do sleep 0.2; done"
    with running(embedded, "run", *SMALL_FLAGS, "-c", script) as process:
        job = sdk.job(process.stdout.readline().decode().strip())
        process.stdout.close()
        assert process.wait() == 141
        assert b"Broken" not in process.stderr.read()
    assert job.wait(timeout=120).state == "cancelled"


def test_it_loads_no_module_that_it_does_not_need(embedded):
    script = "import atexit, sys\natexit.register(lambda: print(*filter(sys.modules.get, sys.modules)))\n"
    argv = [sys.executable, "-c", script + "import sandfleet_cli.__main__", "run", *SMALL_FLAGS, "true"]
    loaded = set(subprocess.check_output(argv, env=embedded.env, text=True).split())
    assert {name for name in loaded if ".commands." in name} == {"sandfleet_cli.commands.run"}
    libraries = {"rich", "pygments", "click", "yaml", "asyncio", "redis", "celery", "boto3", "fastapi"}
    assert not loaded & {*libraries, "sandfleet_store", "sandfleet.sandboxes", "sandfleet.models.sandboxes"}
