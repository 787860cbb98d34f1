"""The quickstart. benchmarks/quickstart.py runs it on further systems, and as a plain user."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]


@pytest.mark.full
def test_a_failure_shows_its_last_lines_and_names_the_log(tmp_path):
    shutil.copytree(CHECKOUT / "infra", tmp_path / "infra")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(CHECKOUT / name, tmp_path)
    env = {**os.environ, "TMPDIR": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    done = subprocess.run([tmp_path / "infra/quickstart"], env=env, capture_output=True, text=True)
    *shown, last = done.stderr.splitlines()
    log = Path(last.rpartition(" ")[2]).read_text()
    assert (done.returncode, done.stdout) == (1, "")
    assert shown == [
        f"==> Making the virtual environment {tmp_path}/.venv",
        f"==> Installing Sandfleet into {tmp_path}/.venv",
        *log.splitlines()[-5:],
    ]
    assert "No matching distribution found for hatchling" in log


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() != 0, reason="making and entering a fresh system needs root")
def test_it_runs_its_job_as_root_on_a_fresh_debian_13():
    argv = [sys.executable, "-m", "benchmarks.quickstart", "--system", "debian-13", "--user", "root"]
    done = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.endswith("| ok |\n")) == (0, True), done.stdout + done.stderr
