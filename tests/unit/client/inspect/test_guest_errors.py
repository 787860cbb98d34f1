"""Inspect's errors follow the types and subcodes of the fleet's, whatever their words."""

import asyncio

import pytest
from inspect_ai.util import SandboxUserUnsupportedError

from sandfleet import Conflict, ExecResult, InvalidRequest, NotFound
from sandfleet.inspect._guest import InspectCommands, Place
from sandfleet.inspect._provider import _running


class RefusingSandbox:
    """It starts no command. Its only user is root, and its services other than `up` have stopped."""

    def __init__(self, reason="in any words"):
        self.reason = reason

    async def exec(self, argv, **_):
        return ExecResult(126, b"", b"", reason=self.reason)

    async def stat(self, path, service):
        if service not in (None, "up"):
            raise InvalidRequest(f"about {service}")
        if path != "/":
            raise NotFound(path)

    async def user(self, name, service):
        if name not in (None, "root"):
            raise InvalidRequest(f"about {name}").with_subcode("no_user")


def commands(place, *reason):
    return InspectCommands(RefusingSandbox(*reason), place, asyncio.Semaphore())


@pytest.mark.parametrize(("place", "user"), [(Place(), "ada"), (Place("up", user="ada"), None)])
async def test_a_user_whom_the_image_lacks_is_unsupported(place, user):
    with pytest.raises(SandboxUserUnsupportedError, match="about ada"):
        await commands(place).read("file", user)


async def test_words_alone_do_not_make_a_user_unsupported():
    with pytest.raises(OSError, match="file: the image has no /bin/sh"):
        await commands(Place(), "the image has no /bin/sh").read("file", "root")


async def test_only_a_service_that_cannot_be_entered_is_a_conflict():
    call = ["true"], None, None, {}, None, None
    with pytest.raises(Conflict, match="about gone"):
        await commands(Place("gone")).exec(*call)
    assert (await commands(Place("up"), "cannot enter the service").exec(*call)).returncode == 126


async def test_a_service_that_has_stopped_is_no_environment_and_must_not_be_the_default():
    places = {name: Place(name) for name in ("up", "gone")}
    assert list(await _running(RefusingSandbox(), places)) == ["up"]
    with pytest.raises(InvalidRequest, match="about gone"):
        await _running(RefusingSandbox(), dict(reversed(places.items())))
