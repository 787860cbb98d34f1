"""The seeded fault run of benchmarks/, cut short."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.faults import chaos, network
from tests.support.s3 import find_tool


@pytest.mark.full
def test_every_kind_of_fault_leaves_each_job_one_right_result_and_nothing_else():
    if not find_tool("weed"):
        pytest.skip("needs SeaweedFS, since moto's server keeps nothing when it is killed")
    if subprocess.run([*network.unshare(), "true"]).returncode:
        pytest.skip("this user may not make a network namespace")
    argv = [sys.executable, "-m", "benchmarks.faults", "--jobs", "66", "--seed", "1", "--json"]
    with subprocess.Popen(argv, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE) as run:
        try:
            report = json.load(run.stdout)
        except BaseException:
            run.terminate()
            raise
    assert (report["problems"], run.returncode) == ([], 0)
    assert sum(report["states"].values()) == 66
    assert report["faults"] == dict.fromkeys(chaos.KINDS, 1)
    assert report["repeated_attempts"] > 0
    assert report["acknowledged_files"] > report["rescues"] > 0
