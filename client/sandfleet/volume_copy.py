"""Copy files into and out of a volume, through a sandbox that lives only as long as the copy."""

import asyncio
import math
import posixpath
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .errors import InvalidRequest, NotFound, SandfleetError, Undelivered
from .keywords import Pathlike
from .models.guest.processes import ExecResult
from .models.results import NOT_SAVED
from .models.spec.machine import MachineSpec
from .models.spec.units import MIB
from .models.volumes import Volume
from .sandboxes.asynchronous import AsyncSandbox, queue_sandbox, wait_until_running
from .transport.connections import BlockingTransport, run_sync
from .transport.session import ApiSession
from .volumes import OnWaiting, volume_route

# Seconds for which the sandbox outlives a killed client. A living one keeps extending it.
_LIFETIME = 60.0
_SLOWEST_MIB_A_SECOND = 10  # of a copy within the guest, which must have the time to finish
_STAGING = "/mnt/.incoming"  # no volume has such a name
_ENTRY_BYTES = 20 * 1024  # a part-filled block, and the disk that ext4 needs to have one more inode
_SPARE_MIB = 256


def _top(name: str) -> str:
    return f"/mnt/{name}"


def _in_guest(name: str, path: str) -> str:
    if ".." in path.split("/"):
        raise InvalidRequest(f"the path {path!r:.200} in volume {name} has a `..` part")
    return posixpath.join(_top(name), path.lstrip("/"))


def _mib_on_disk(source: Path) -> float:
    try:
        sizes = [source.stat().st_size, *(each.lstat().st_size for each in source.rglob("*"))]
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    return (sum(sizes) + len(sizes) * _ENTRY_BYTES) / MIB


def _disk_for(mib: float) -> int | None:
    """Room for two copies, or None if the default has it. Few sizes, as each is booted and cached anew."""
    needed = 2.25 * mib + _SPARE_MIB
    return None if needed <= MachineSpec().disk else 1 << math.ceil(math.log2(needed))


def _keep_alive(session: ApiSession, sandbox_id: str, lifetime: float, done: threading.Event) -> None:
    box = AsyncSandbox(session, sandbox_id)
    while not done.wait(_LIFETIME / 4):
        with suppress(SandfleetError):  # if the sandbox ends for that, the copy fails
            run_sync(box.extend(lifetime))
    run_sync(session.transport.close())


@asynccontextmanager
async def _queued(
    session: ApiSession, name: str, mode: str, machine: Mapping[str, Any], lifetime: float
) -> AsyncIterator[AsyncSandbox]:
    """The caller destroys the sandbox, unless it raises."""
    mount = {"name": name, "path": _top(name), "mode": mode}
    fields = {**machine, "volumes": [mount], "lifetime": lifetime, "idle_timeout": 0}
    box, done = await queue_sandbox(session, fields), threading.Event()
    try:
        arguments = session.with_transport(BlockingTransport), box.id, lifetime, done
        threading.Thread(target=_keep_alive, args=arguments, daemon=True).start()
        yield box
    except BaseException:
        with suppress(SandfleetError):
            await box._request("DELETE", deadline=0)
        raise
    finally:
        done.set()


async def copy_in(
    session: ApiSession,
    name: str,
    source: Pathlike,
    path: str,
    machine: Mapping[str, Any],
    on_waiting: OnWaiting,
) -> None:
    target, local = _in_guest(name, path), Path(source).expanduser()
    mib = await session.transport.blocking(partial(_mib_on_disk, local))
    machine, lifetime = {**machine, "disk": _disk_for(mib)}, _LIFETIME + mib / _SLOWEST_MIB_A_SECOND
    async with _queued(session, name, "exclusive", machine, lifetime) as box:
        if on_waiting and (holder := await _holder(session, name)) not in (None, box.id):
            on_waiting(f"waiting for volume {name}, which {holder} holds")
        await wait_until_running(box, on_waiting)
        if local.is_dir():
            await _put_folder(box, local, name, target)
        else:
            await box.upload(local, target)  # a file is replaced in one step
            await _check_inside(box, name, target)
        reason = (await box.destroy()).reason or ""
    if NOT_SAVED in reason:
        raise Undelivered(f"nothing was copied to volume {name}: {reason}")


async def _holder(session: ApiSession, name: str) -> str | None:
    try:
        return (await session.fetch(Volume, "GET", volume_route(name))).holder
    except NotFound:
        return None


async def _put_folder(box: AsyncSandbox, local: Path, name: str, target: str) -> None:
    """Whatever ends the sandbox saves the volume, so an upload that may break off goes beside it first."""
    await box.upload(local, _STAGING)
    _output_of(await box.exec(["mkdir", "-p", target]), name)
    await _check_inside(box, name, target)
    placing = await box.spawn(["cp", "-af", f"{_STAGING}/.", f"{target}/"], user="root")
    try:
        _output_of(await placing.wait(), name)
    except (KeyboardInterrupt, asyncio.CancelledError):
        await placing.wait()  # or a file would be saved half written
        raise


async def _check_inside(box: AsyncSandbox, name: str, target: str) -> None:
    """What a link in the volume leads elsewhere would go with the sandbox."""
    real = _output_of(await box.exec(["realpath", target], user="root"), name).removesuffix("\n")
    if not f"{real}/".startswith(f"{_top(name)}/"):
        raise Undelivered(f"nothing was copied, as {target} leads out of volume {name} by a link")


def _output_of(end: ExecResult, name: str) -> str:
    if end.exit_code != 0:
        cause = end.stderr.decode(errors="replace").strip()[:500] or end.reason
        raise Undelivered(f"not all was copied to volume {name}: {cause}")
    return end.stdout.decode(errors="replace")


async def copy_out(
    session: ApiSession,
    name: str,
    path: str,
    target: Pathlike,
    outside_links: bool,
    template: str,
    on_waiting: OnWaiting,
) -> Path:
    source, machine = _in_guest(name, path), {"template": template, "user": "root"}
    async with _queued(session, name, "read_only", machine, _LIFETIME) as box:
        await wait_until_running(box, on_waiting)
        written = await box.download(source, target, outside_links=outside_links)
        await box.destroy()
    return written
