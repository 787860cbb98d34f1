"""The examples run as their headers say."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
HUMANEVAL = CHECKOUT.parent / "shared/data/HumanEval.jsonl.gz"


def test_the_job_file_runs_from_any_folder(embedded, tmp_path):
    done = embedded.cli("run", "-f", CHECKOUT / "examples/job.yaml", "--out", "out", cwd=tmp_path, check=True)
    assert done.stdout.startswith(b"Hello from Linux")
    assert (tmp_path / "out/report.txt").read_text().startswith("Counted 27 words")


@pytest.mark.skipif(not HUMANEVAL.exists(), reason=f"the HumanEval data is not at {HUMANEVAL}")
def test_humaneval_passes_reference_solutions_and_fails_wrong_ones(embedded):
    argv = [sys.executable, CHECKOUT / "examples/humaneval.py", HUMANEVAL, "--every", "41"]
    done = subprocess.run(argv, env=embedded.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "reference solutions: 4 succeeded of 4" in done.stdout
    assert "wrong solutions: 4 failed of 4" in done.stdout
