"""The workers of one test run share their base snapshots, which never change, to spare each a boot."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

_VARIABLE = "TESTS_SHARED_BASES"
_BASES = "worker/machines/bases"


def shared_bases():
    """Make the folder for this process and those that it starts, and return what removes it."""
    if _VARIABLE in os.environ:
        return lambda: None
    folder = tempfile.TemporaryDirectory(prefix="sandfleet-test-bases-")
    os.environ[_VARIABLE] = folder.name
    return folder.cleanup


def borrow_bases(home):
    if _VARIABLE in os.environ:
        _link(Path(os.environ[_VARIABLE]), home / _BASES)


def lend_bases(home):
    if _VARIABLE in os.environ:
        _link(home / _BASES, Path(os.environ[_VARIABLE]))


def _link(source, target):
    for manifest in source.glob("*/manifest.json"):
        with suppress(OSError):  # it is there already, or on another file system
            target.mkdir(parents=True, exist_ok=True)
            (folder := target / manifest.parent.name).mkdir()
            for file in sorted(manifest.parent.iterdir(), key=lambda file: file == manifest):
                os.link(file, folder / file.name)
