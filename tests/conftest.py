import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from sandfleet_store.runtime import log_setup
from tests.support.bases import shared_bases

# The files of each of these folders share a fleet or VMs, so one process runs them all. The longest come
# first, so that no process is left to run one alone at the end.
FOLDER_GROUPS = [
    "testhost/deploy",
    "testhost",
    "acceptance/policy",
    "integration/workers",
    "acceptance/templates",
    "acceptance/dockerfiles",
    "acceptance/inspect",
    "acceptance/packages",
    "acceptance/e2b",
    "conformance",
]
SLOW_TIMEOUT = 3600  # The first test of a file may wait for many builds, beside the VMs of other files.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tier")
    parser.addoption("--accel", choices=["kvm", "tcg"], help="run the conformance suite with this one only")
    parser.addoption("--vmm", choices=["qemu", "firecracker"], help="likewise")


def pytest_configure(config):
    config.add_cleanup(shared_bases())
    # `&` and nohup start us with these ignored, and the programs that tests interrupt would inherit that.
    # A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _logging_stays_as_it_is():
    """A command that runs in this process would set it up for good, and hide later tests' warnings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_setup, "configure", lambda level, form: None)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """A fleet leaves gigabytes, which pytest keeps for later runs. So a fixture's large files go with it."""
    if "tmp_path_factory" not in fixturedef.argnames:
        return (yield)
    factory, folders = request.getfixturevalue("tmp_path_factory"), []
    make = factory.mktemp

    def make_and_note(*arguments, **options):
        folders.append(make(*arguments, **options))
        return folders[-1]

    request.addfinalizer(lambda: remove_large_files(folders))  # the first to be added runs last
    with mock.patch.object(factory, "mktemp", make_and_note):
        return (yield)


def remove_large_files(folders):
    large = ["-xdev", "-type", "f", "-size", "+256k", "!", "-name", "*.log"]
    if used := [folder for folder in folders if folder.is_dir() and any(folder.iterdir())]:
        subprocess.run(["find", *used, *large, "-delete"], stderr=subprocess.DEVNULL)


def group_of(item):
    file = item.path.relative_to(Path(__file__).parent)
    return next((folder for folder in FOLDER_GROUPS if file.is_relative_to(folder)), str(file))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    places = {name: place for place, name in enumerate(FOLDER_GROUPS)}
    items.sort(key=lambda item: places.get(group_of(item), len(places)))
    if config.pluginmanager.hasplugin("xdist"):  # the test host lacks it
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    if config.getoption("--full"):
        for item in items:
            if item.get_closest_marker("full") and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(SLOW_TIMEOUT))
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]
