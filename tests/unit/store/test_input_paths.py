import pytest

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.input_paths import path_conflict


def folder(path, **fields):
    return {"source": "s3://bucket/folder/", "path": path, **fields}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"files": {"a": "", "a.txt": "", "ab/c": "", "/a/b": ""}}, None),
        ({"inputs": [folder("."), folder("tests", read_only=True)], "files": {"tests.txt": ""}}, None),
        ({"files": {"a": "", "./a/b/c": ""}}, "a cannot be both a file and a folder"),
        ({"files": {"a": ""}, "inputs": [folder("a")]}, "a cannot be both a file and a folder"),
        ({"files": {"/app": ""}, "cwd": "/app/x"}, "/app cannot be both a file and a folder"),
        ({"files": {"out/": ""}}, "out/ is a folder, so no file can be written there"),
        ({"inputs": [folder("/", read_only=True)]}, "a read-only input cannot be placed at /"),
        (
            {"inputs": [folder("in", read_only=True)], "files": {"in/a": ""}},
            "the input at in/a would be hidden by the read-only one at in",
        ),
    ],
)
def test_paths_that_can_never_be_placed_are_named(fields, cause):
    assert path_conflict(JobSpec.parse({"command": "true", **fields})) == cause


def test_what_depends_on_the_working_folder_is_found_once_that_is_known():
    spec = JobSpec.parse({"command": "true", "files": {"a": "", "/workspace/a/b": ""}})
    assert (path_conflict(spec), path_conflict(spec, "/workspace")) == (
        None,
        "a cannot be both a file and a folder",
    )
