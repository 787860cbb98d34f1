"""Where paths start, as in E2B's daemon."""

from types import SimpleNamespace

import pytest

from sandfleet import InvalidRequest, NotFound, Unauthorized
from sandfleet_scheduler.e2b.inside.target import Target
from sandfleet_scheduler.e2b.templates.marks import MARKS, Marks

LABELS = {"app@1": {MARKS: str(Marks(workdir="/srv"))}, "plain@1": {MARKS: str(Marks())}, "native@1": {}}


class Fleet:
    async def template(self, ref):
        if ref not in LABELS:
            raise NotFound(ref)
        return SimpleNamespace(config={"labels": LABELS[ref]})

    async def user(self, name):
        if name == "stranger":
            raise InvalidRequest("in any words").with_subcode("no_user")
        return SimpleNamespace(home=f"/home/{name or 'user'}")


def target(template, user):
    return Target(SimpleNamespace(fleet=Fleet()), Fleet(), SimpleNamespace(template=template), user)


@pytest.mark.parametrize(
    ("template", "user", "empty", "relative"),
    [
        ("app@1", None, ".", "/home/user/a"),
        ("app@1", "ada", ".", "/home/ada/a"),
        *((each, None, ".", "a") for each in ("plain@1", "native@1", "removed@1", "e2b@1")),
        *((each, "ada", "/home/ada", "/home/ada/a") for each in ("plain@1", "native@1", "e2b@1")),
    ],
)
async def test_a_working_folder_is_for_every_user_and_only_for_an_empty_path(template, user, empty, relative):
    assert [await target(template, user).path(each) for each in ("", "a", "/a")] == [empty, relative, "/a"]


async def test_a_user_who_does_not_exist_is_known_by_the_subcode():
    with pytest.raises(Unauthorized, match="invalid username 'stranger'"):
        await target("e2b@1", "stranger").file_path("/a")
