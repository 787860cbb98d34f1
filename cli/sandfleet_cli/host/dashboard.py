"""`dashboard`."""

import html
import os
import secrets
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from sandfleet import AsyncClient, Client, InvalidRequest

from ..console.interrupts import stop_on_signals
from ..console.output import Json, notice, report
from ..installation import require_whole_product

commands = typer.Typer()

_PAGES = {"job": "jobs", "sbx": "sandboxes", "bat": "batches"}


def _page(id: str | None) -> str:
    if id is None:
        return "/"
    kind, _, rest = id.partition("_")
    if kind not in _PAGES or not (rest.isascii() and rest.isalnum()):
        raise InvalidRequest(f"{id!r:.80} is not the id of a job, a batch or a sandbox")
    return f"/{_PAGES[kind]}/{id}"


def _open_browser(link: str, folder: Path) -> None:
    """Through a private file, because other users can read a browser's arguments."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        return  # `webbrowser` would give the terminal to a text browser
    page = folder / "dashboard.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">')
    # Where BROWSER names a program, `open` waits for it to exit.
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()


@commands.command(epilog="Example: sandfleet dashboard --port 8701 --no-open")
def dashboard(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A job, batch or sandbox to show.")] = None,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="On 127.0.0.1. Default: any free one.")
    ] = 0,
    no_open: Annotated[bool, typer.Option("--no-open", help="Only print the link.")] = False,
    json: Json = False,
) -> None:
    """Open the dashboard in a browser, signed in as you. The link works until Ctrl-C."""
    require_whole_product("`sandfleet dashboard`", otherwise="open /dashboard/ on your server in a browser")
    from sandfleet_scheduler.dashboard import bridge
    from sandfleet_store.runtime.http_server import listen

    page, token = _page(id), secrets.token_urlsafe(32)
    stop_on_signals()
    with listen(f"127.0.0.1:{port}") as listener, tempfile.TemporaryDirectory(prefix="sandfleet-") as folder:
        Client().ping()
        # A browser sends a fragment to nobody.
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/dashboard/#{page}?token={token}"
        with suppress(KeyboardInterrupt):
            report({"url": link}, link, json)
            sys.stdout.flush()
            notice("whoever has this link acts as you, until Ctrl-C")
            if not (no_open or json):  # a browser may write to standard output
                _open_browser(link, Path(folder))
            bridge.serve(bridge.make_bridge(AsyncClient().send_request, token), listener)
