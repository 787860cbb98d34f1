"""The commands that point E2B's SDKs at this fleet."""

import os
import shlex
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from sandfleet import Client, Conflict, NotFound
from sandfleet.models.http.e2b import TEMPLATE_SIZES, key_of_token
from sandfleet.models.local import config

from ..console.output import Json, notice, report
from ..options.common import group

commands = group("e2b", "Run programs that are written for E2B's SDKs.", 'eval "$(sandfleet e2b env)"')

_TEMPLATES = {"e2b": "Sandbox", "e2b-code": "the code interpreter"}
_STILL_VALID_FOR = timedelta(days=7)


def _token_file() -> Path:
    return config.home() / "e2b.token"


def _stored_token() -> tuple[str, str]:
    """The embedded fleet's, with its id. Both are empty if there is none."""
    with suppress(OSError, IndexError):
        return (token := _token_file().read_text()), token.split("_")[1]
    return "", ""


def _embedded_token(fleet: Client) -> str:
    """The same in every shell, for as long as it has some days left."""
    (token, id), soon = _stored_token(), datetime.now(UTC) + _STILL_VALID_FOR
    if not any(each.id == id and each.expires_at > soon for each in fleet.tokens()):
        token = fleet.create_token(roles=["templates"], note="for E2B's SDKs").token
        with open(_token_file(), "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(token)
    return token


def _prepare(fleet: Client) -> None:
    """Building one takes longer than E2B's SDKs wait for a sandbox."""
    for template, user in _TEMPLATES.items():
        size = TEMPLATE_SIZES.get(template, {})  # each size has a base snapshot of its own
        job = fleet.submit("true", template=template, labels={"purpose": "e2b env"}, **size)
        try:
            job.wait_status(10)
        except TimeoutError:
            notice(f"building the template {template} for {user}, which takes a few minutes the first time")
        if (status := job.wait_status()).state != "succeeded":
            notice(f"the template {template} does not work: {status.reason or status.state}")


@commands.command(epilog='Example: eval "$(sandfleet e2b env)"')
def env(
    no_build: Annotated[
        bool, typer.Option("--no-build", help="Do not wait until E2B's default templates are built.")
    ] = False,
    json: Json = False,
) -> None:
    """Print the variables for E2B's SDKs. On the embedded fleet, this turns the front on, on loopback."""
    fleet, url, token = Client(), config.setting("url"), config.setting("token")
    if not url:
        url, token = fleet.e2b(enabled=True).url, _embedded_token(fleet)
    elif not fleet.e2b().enabled:
        raise Conflict(
            "this fleet's E2B front is off; its operator turns it on with the servers' setting `e2b`"
        )
    if not no_build:
        _prepare(fleet)
    assert url and token  # noqa: PT018
    url = url.strip().rstrip("/")
    variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key_of_token(token.strip())}
    report(
        variables, "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()), json
    )


@commands.command(epilog="Example: sandfleet e2b off")
def off(json: Json = False) -> None:
    """Turn the embedded fleet's front off, and revoke its key. Its sandboxes live on until their timeouts."""
    status = (fleet := Client()).e2b(enabled=False)
    if id := _stored_token()[1]:
        with suppress(NotFound):
            fleet.revoke_token(id)
        _token_file().unlink()
    report(status, None, json)
