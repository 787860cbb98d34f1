"""The sandbox that a request is for, and the user as whom it acts there."""

import base64
import posixpath
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from sandfleet import AsyncSandbox, SandboxStatus, SandboxUser
from sandfleet.errors import Conflict, InvalidRequest, NotFound, Unauthorized
from sandfleet_templates.stock import STOCK

from .. import waking
from ..context import Current, Session
from ..errors import SandboxGone
from ..templates.marks import Marks


@dataclass(frozen=True)
class Target:
    session: Session
    box: AsyncSandbox
    status: SandboxStatus  # when the request came
    user: str | None  # None for the sandbox's own
    _accounts: list[SandboxUser] = field(default_factory=list, init=False)  # the user's, once looked up
    _workdirs: list[str] = field(default_factory=list, init=False)  # the template's, likewise

    @asynccontextmanager
    async def unless_gone(self) -> AsyncIterator[None]:
        """Around calls to the sandbox, which may be paused or destroyed meanwhile."""
        try:
            yield
        except Conflict:
            _check_runs(await self.box.status())
            raise

    async def path(self, given: str) -> str:
        """As the native API takes it.

        On E2B a relative path starts at the user's home, and only an empty one is the template's folder.
        In a template that was not built for E2B, the sandbox's own user starts at its folder for both.
        """
        if given == "~" or given.startswith("~/"):
            return posixpath.join((await self.account()).home, given[2:].lstrip("/"))
        if given.startswith("/") or not (given or self.user):
            return given or "."
        if given and self.user:
            return posixpath.join((await self.account()).home, given)
        if await self._has_workdir():
            return posixpath.join((await self.account()).home, given) if given else "."
        return given or (await self.account()).home

    async def _has_workdir(self) -> bool:
        """Whether its template was built for E2B, with a working folder."""
        if not self._workdirs:
            marks = None
            if self.status.template.partition("@")[0] not in STOCK:  # which spares a request
                with suppress(NotFound):  # it was removed since
                    marks = Marks.of(await self.session.fleet.template(self.status.template))
            self._workdirs.append(marks.workdir if marks else "")
        return bool(self._workdirs[0])

    async def file_path(self, given: str) -> str:
        """As `path`, for a call that acts as root and so would not notice a user who does not exist."""
        if self.user:
            await self.account()
        return await self.path(given)

    async def account(self) -> SandboxUser:
        if not self._accounts:
            try:
                self._accounts.append(await self.box.user(self.user))
            except InvalidRequest as error:
                if error.subcode != "no_user":
                    raise
                raise Unauthorized(f"invalid username {self.user!r:.80}: {error}") from None
        return self._accounts[0]


def _check_runs(status: SandboxStatus) -> None:
    if status.paused:
        raise SandboxGone("it is paused, until you connect to it")
    if status.state in ("destroyed", "lost"):
        raise SandboxGone(status.reason or status.state)


def user_of(request: Request) -> str | None:
    if match := re.fullmatch(r"(?i)basic +(\S+)", request.headers.get("authorization", "")):
        with suppress(ValueError):
            return base64.b64decode(match[1]).decode().partition(":")[0] or None
        raise InvalidRequest("the header Authorization does not hold a user's name")
    return request.query_params.get("username") or None


async def find_target(request: Request, session: Session, *, wake: bool = True) -> Target:
    box = await session.fleet.get_sandbox(request.scope["sandbox"], check=False)
    try:
        status = await box.status()
    except NotFound:
        raise SandboxGone("there is no record of it") from None
    if wake and waking.resumes_on_use(status):
        status = await waking.resume(session, box, waking.DEFAULT_TIMEOUT)
    _check_runs(status)
    return Target(session, box, status, user_of(request))


async def _target(request: Request, session: Current) -> Target:
    return await find_target(request, session)


Inside = Annotated[Target, Depends(_target)]
