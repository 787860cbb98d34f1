"""The JavaScript SDK, and the older versions that users pin. `infra/test --full` installs them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import scaled

pytestmark = pytest.mark.full

PROGRAMS, INSTALLED = Path(__file__).parent / "programs", Path(sys.prefix) / "tools/e2b"
EXPECTED = ["héllo1", "['in.txt']", "3", "True", "['paused']", "héllo", "True False"]


def output(*argv):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=scaled(600))
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def installed(name):
    if not (INSTALLED / name).exists():
        pytest.skip(f"E2B's SDK for {name} is not installed; `infra/test --full` does that")
    return INSTALLED / name


@pytest.mark.parametrize("version", ["2.20", "2.31"])
def test_an_older_python_sdk(version, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed(f"python-{version}")))
    script = "import importlib.metadata as m; print(m.version('e2b'))"
    assert output(sys.executable, "-c", script)[0].startswith(f"{version}.")
    assert output(sys.executable, PROGRAMS / "tour.py") == EXPECTED


@pytest.mark.parametrize("version", ["2.20", "2.31", "2.52"])
def test_the_javascript_sdk(version, tmp_path):
    (tmp_path / "node_modules").symlink_to(installed(f"node-{version}") / "node_modules")
    assert output("node", shutil.copy(PROGRAMS / "tour.mjs", tmp_path)) == EXPECTED
