"""The first release itself, from this repository's history."""

import io
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from sandfleet.models.local import config
from tests.support.guides import CHECKOUT

RELEASE = "25f3a46"
PACKAGES = ("client", "store", "scheduler", "templates", "workers", "cli")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Its `tree`, and the `variables` with which Python finds its packages before ours.

    It builds its guests in a cache of its own, so that nothing which it made is there after the upgrade.
    """
    archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tree := tmp_path_factory.mktemp("release"), filter="data")
    variables = {
        "PYTHONPATH": ":".join(str(tree / package) for package in PACKAGES),
        "SANDFLEET_CACHE": str(config.cache() / f"release-{RELEASE}"),
    }
    return SimpleNamespace(tree=tree, variables=variables)
