"""The quickstart's failures. benchmarks/quickstart.py runs it to its end, on fresh systems."""

import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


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
