"""Installed outside the checkout, with only its declared dependencies, Sandfleet runs a job."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import Embedded
from tests.support.embedded import borrow_bases

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.full


def call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("sandfleet-*.whl"))


def git_url(_):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this checkout is not a git repository")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_setup_and_run_work_after_an_install(embedded, tmp_path, source):
    programs = tmp_path / "venv/bin"
    call(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        programs / "python",
        "install",
        "--no-compile",
        source(tmp_path),
    )
    borrow_bases(embedded, tmp_path / "home")
    with Embedded(tmp_path / "home", pool_size=0) as fleet:
        fleet.env.pop("PYTHONPATH", None)
        options = {"env": fleet.env, "cwd": tmp_path}
        where = call(programs / "python", "-c", "import sandfleet; print(sandfleet.__file__)", **options)
        assert where.startswith(str(programs.parent))
        call(programs / "sandfleet", "setup", "--yes", **options)
        assert call(programs / "sandfleet", "run", "--", "python3", "-c", "print(6*7)", **options) == "42\n"


def test_the_inspect_extra_resolves_without_a_search_among_botos():
    options = ["--dry-run", "--ignore-installed", "--no-cache-dir"]
    output = call(sys.executable, "-m", "pip", "install", *options, f"{CHECKOUT}[inspect]")
    tried = set(re.findall(r"\b(?:aiobotocore|botocore|boto3)-[\d.]+(?=-py3)", output))
    assert 3 <= len(tried) <= 10, tried
