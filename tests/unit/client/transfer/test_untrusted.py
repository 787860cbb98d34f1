from types import SimpleNamespace

import pytest

from sandfleet import Forbidden, InvalidRequest, JobSpec
from sandfleet.transfer.untrusted import check_target, confine, scoped
from sandfleet.transfer.uploads import with_uploads
from tests.support.checkouts import git, repository


def sent(**fields):
    return confine("app#12", JobSpec.parse({"command": "true", **fields})).request_body()


def test_a_cache_is_only_read_and_names_are_the_origins_own():
    cache = {"name": "pip", "path": "/c", "mode": "cache", "fallback": "p"}
    data = {"name": "data", "path": "/d", "mode": "read_only"}
    assert sent(volumes=[cache | {"save": "true"}, data], group="main", idempotency_key="k") == {
        "command": "true",
        "volumes": [cache | {"save": False}, data],
        "group": "untrusted:app#12:main",
        "idempotency_key": "untrusted:app#12:k",
    }
    assert sent() == {"command": "true"}


def test_an_exclusive_volume_is_refused():
    with pytest.raises(InvalidRequest, match="app#12 is not trusted, so it cannot write the volume data"):
        sent(volumes=[{"name": "data", "path": "/d"}])


def test_no_name_of_one_origin_is_that_of_another_however_long_they_are():
    long = "x" * 255
    pairs = [("a", "b:c"), ("a:b", "c"), ("a", "untrusted:b:c"), ("b", "c"), ("a", long + "1")]
    pairs += [("a", long + "2"), (long + "1", "c"), (long + "2", "c")]
    names = {scoped(*pair) for pair in pairs}
    assert (len(names), max(map(len, names))) == (len(pairs), 256)
    assert all(scoped(origin, scoped(origin, name)) == scoped(origin, name) for origin, name in pairs)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the runner's")
    monkeypatch.chdir(project := repository(tmp_path / "project", {"source": "42"}))
    (project / "up").symlink_to("..")
    git(project, "init", "--bare", "buried")
    return project


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("../token", "outside the working folder"),
        ("up/token", "outside the working folder"),
        ("up", "outside the working folder"),
        (".git/config", r"inside \.git"),
        ({"source": "..", "checkout": True}, "outside the working folder"),
        ({"source": "buried/refs", "checkout": True}, "may pose as a git repository"),
    ],
)
async def test_the_callers_own_files_are_refused_before_any_request(project, source, says):
    with pytest.raises(InvalidRequest, match=says):
        await with_uploads(
            SimpleNamespace(untrusted="app#12"), JobSpec, {"command": "true", "inputs": [source]}
        )


def test_artifacts_follow_no_link_in_the_working_folder(project):
    check_target("app#12", project / "out/new")
    check_target("app#12", project.parent / "elsewhere")
    for folder in (project / "up", (project / "up/job").relative_to(project)):
        with pytest.raises(Forbidden, match="do not follow the link"):
            check_target("app#12", folder)
