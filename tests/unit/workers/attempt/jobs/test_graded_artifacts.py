import io
import tarfile

import pytest

from sandfleet import Artifact
from sandfleet_workers.attempt.jobs.graded_artifacts import ArtifactPlaces
from sandfleet_workers.guest import GuestError


def paths(places):
    return sorted(each.path for each in places.remaining())


async def in_pieces(data):
    for start in range(0, len(data), 300):
        yield data[start : start + 300]


@pytest.mark.parametrize(
    ("patterns", "path", "outside", "place"),
    [
        (["out"], "out/a", None, "work/out/a"),
        (["."], "usr/bin/python3", None, "work/usr/bin/python3"),
        (["**/*.py"], "a/b/c.py", None, "work/a/b/c.py"),
        (["**/*.py"], "c.py", None, "work/c.py"),
        (["/work/out"], "out", None, "work/out"),
        ([".", "/app/*.txt"], "app/a.txt", True, "app/a.txt"),
        ([".", "/app/*.txt"], "app/a.txt", None, "work/app/a.txt"),
        (["../app"], "app/a", True, "app/a"),
        (["/app"], "app/a", None, "app/a"),
        # What no honest guest sends.
        (["solution.py"], "conftest.py", None, None),
        (["."], "usr/bin/python3", True, None),
        ([".", "/usr/*.log"], "usr/bin/python3", True, None),
        (["src/*.py"], "src", None, None),
        (["/"], "work/a", True, None),
    ],
)
def test_an_artifact_goes_back_only_to_where_a_pattern_could_have_found_it(patterns, path, outside, place):
    places = ArtifactPlaces([Artifact(path=path, outside=outside)], patterns, "/work")
    assert (paths(places), places.left_out) == (([place], []) if place else ([], [path]))


async def test_artifacts_give_way_to_the_graders_files_and_stay_beside_them():
    left = [
        Artifact(path="tests", kind="folder"),
        Artifact(path="tests/mine.py"),
        Artifact(path="tests/a.py", kind="link", target="b.py"),
        Artifact(path="tests/data", kind="link", target="/usr/lib"),
        Artifact(path="tests/b.py/inner"),
        Artifact(path="run.sh"),
        Artifact(path="solution.py"),
    ]
    places, archive = ArtifactPlaces(left, ["."], "/w"), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in ("./a.py", "b.py", f"data/{'x' * 120}"):
            (info := tarfile.TarInfo(name)).size = 700
            tar.addfile(info, io.BytesIO(bytes(700)))
    passed = [chunk async for chunk in places.giving_way("tests", in_pieces(archive.getvalue()))]
    places.give_way("/w/run.sh", is_folder=False)
    assert b"".join(passed) == archive.getvalue()
    assert paths(places) == ["w/solution.py", "w/tests", "w/tests/mine.py"]


async def test_a_graders_archive_that_is_none_is_its_own_error():
    with pytest.raises(GuestError, match="not a plain tar"):
        async for _ in ArtifactPlaces([], [], "/w").giving_way("tests", in_pieces(b"x" * 600)):
            pass
