"""The base snapshots of one worker: each made once, published whole, and kept while it is of use."""

import asyncio
import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sandfleet_store.objects.folder import flush
from sandfleet_store.runtime.aio import in_thread, uncancellable
from sandfleet_templates.models import Image
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.formats import sparse
from sandfleet_workers.vm.layout import DISK
from sandfleet_workers.vm.warm_shapes import BaseKey, WarmShapes

_MANIFEST = "manifest.json"


class BasePlatform(BaseModel, frozen=True):
    """What a snapshot needs of the worker that loads it."""

    vmm: str
    version: str
    accel: str
    cpu_model: str
    fingerprint: str
    kit: str


class BaseManifest(BaseModel):
    format: Literal[1]
    platform: BasePlatform
    key: BaseKey
    channel: ChannelState
    serves_larger: bool = False
    primed: tuple[str, ...] = ()


Make = Callable[["BaseSnapshot"], Awaitable[ChannelState]]
"""Fills a base's folder with a snapshot."""


@dataclass(eq=False)
class BaseSnapshot:
    """A folder is a base only once its manifest is there, and never changes after that."""

    key: BaseKey
    folder: Path
    channel: ChannelState | None = None  # known once it is made
    serves_larger: bool = False  # clones with a larger disk; likewise
    primed: tuple[str, ...] = ()  # the command that has warmed it
    hurry: asyncio.Event = field(default_factory=asyncio.Event)  # a job waits for it
    users: int = 0
    making: asyncio.Task[None] | None = field(default=None, repr=False)


class BaseSnapshots:
    """Keeps one for each of tenants' warm shapes, and up to `limit` others."""

    def __init__(self, folder: Path, platform: BasePlatform, limit: int) -> None:
        self._folder = folder
        self._platform = platform
        self._limit = limit
        self.shapes = WarmShapes(folder.with_name("shapes.json"))
        self._current: dict[BaseKey, BaseSnapshot] = {}  # least recently used first
        self._retired: set[BaseSnapshot] = set()  # to be removed when their last user has gone
        for path in sorted(folder.glob(f"*/{_MANIFEST}"), key=os.path.getmtime):
            with contextlib.suppress(OSError, ValidationError):
                manifest = BaseManifest.model_validate_json(path.read_bytes())
                if manifest.platform == platform:
                    self._current[manifest.key] = BaseSnapshot(
                        manifest.key, path.parent, manifest.channel, manifest.serves_larger, manifest.primed
                    )

    def key_for(self, image: Image, shape: Shape) -> BaseKey:
        """Of the base to clone for such a VM, which may have to be made."""
        least = BaseKey.of(image, shape)
        if not (image.startup.start or image.startup.ready or image.startup.systemd):
            return least
        # What its services need is not known, so they start on no smaller disk than some job has asked for.
        own = least.with_disk(shape.disk)
        smaller = [
            key
            for key, base in self._current.items()
            if base.serves_larger and key.shape.disk < shape.disk and key.warm_shape() == least
        ]
        return own if self.has(own) else max(smaller, key=lambda key: key.shape.disk, default=own)

    def has(self, key: BaseKey) -> bool:
        return key in self._current and self._current[key].channel is not None

    def lacks_priming(self, key: BaseKey, command: tuple[str, ...]) -> bool:
        return self.has(key) and self._current[key].primed != command

    def ready(self) -> list[BaseKey]:
        return [key for key, base in self._current.items() if base.channel]

    def owns(self, folder: Path) -> bool:
        return any(base.folder == folder for base in (*self._current.values(), *self._retired))

    async def acquire(self, key: BaseKey, make: Make, *, in_a_hurry: bool = True) -> BaseSnapshot:
        """Return a base that stays until it is released."""
        base = self._current.pop(key, None) or BaseSnapshot(key, self._folder / secrets.token_hex(8))
        self._current[key] = base
        if not (base.channel or base.making):
            # A task of its own, so that it belongs to none of the callers who wait for it.
            base.making = asyncio.create_task(self._make(base, make))
            base.making.add_done_callback(lambda task: task.cancelled() or task.exception())
        if in_a_hurry:
            base.hurry.set()
        base.users += 1
        try:
            if base.making:
                await asyncio.shield(base.making)
        except BaseException:
            if base.making and base.users == 1:  # or its boot would count against no job's capacity
                self.retire(base)
                base.making.cancel()
                await uncancellable(asyncio.wait([base.making]))
            await self.release(base)
            raise
        return base

    async def replace(self, key: BaseKey, make: Make) -> None:
        """Make a base again. The old one is handed out until then."""
        old, new = self._current.get(key), BaseSnapshot(key, self._folder / secrets.token_hex(8), users=1)
        self._retired.add(new)
        try:
            await self._make(new, make)
            if old and self._current.get(key) is old:
                self._retired ^= {old, new}
                self._current[key] = new
        finally:
            await uncancellable(self.release(new))

    async def release(self, base: BaseSnapshot) -> None:
        base.users -= 1
        await self.trim()

    def retire(self, base: BaseSnapshot) -> None:
        """Hand this base out no more."""
        if self._current.get(base.key) is base:
            self._retired.add(self._current.pop(base.key))

    async def trim(self) -> None:
        made = [base for base in self._current.values() if base.channel]
        latest = {base.key.warm_shape(): base for base in made}
        kept = {base for shape, base in latest.items() if shape in self.shapes}
        ready = [base for base in made if base not in kept]
        idle = [base for base in ready if not base.users]
        for base in idle[: max(0, len(ready) - self._limit)]:
            self.retire(base)
        if unused := {base for base in self._retired if not base.users}:
            self._retired -= unused
            await in_thread(remove_folders, *(base.folder for base in unused))

    async def forget(self, identities: Container[str]) -> None:
        """Remove those of these versions, or digests of stock, each once its last clone has ended."""
        self.shapes.forget(lambda key: (key.identity or key.image) in identities)
        for base in [
            base for key, base in self._current.items() if (key.identity or key.image) in identities
        ]:
            self.retire(base)
        await self.trim()

    async def shrink(self, size: int) -> bool:
        """Remove an idle one: nobody's, or else the least recently used of the tenant that has most."""
        shares: dict[BaseKey, int] = {}
        made = {key.warm_shape() for key in self.ready()}
        for keys in self.shapes.of_tenants():
            share = len(made.intersection(keys))
            shares |= {key: min(share, shares.get(key, share)) for key in keys}
        if idle := [base for base in self._current.values() if base.channel and not base.users]:
            self.retire(max(idle, key=lambda base: shares.get(base.key.warm_shape(), math.inf)))
            await self.trim()
        return bool(idle)

    async def close(self) -> None:
        """Give up the bases that are still being made."""
        tasks = [base.making for base in self._current.values() if base.making]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _make(self, base: BaseSnapshot, make: Make) -> None:
        try:
            channel = await make(base)
            roomy = await in_thread(_is_mostly_unwritten, base.folder / DISK)
            manifest = BaseManifest(
                format=1,
                platform=self._platform,
                key=base.key,
                channel=channel,
                serves_larger=roomy,
                primed=base.primed,
            )
            await in_thread(_publish, base.folder, manifest)
            base.channel, base.serves_larger = channel, roomy
        except BaseException:
            self.retire(base)
            raise
        finally:
            await self.trim()
            base.making = None


def remove_folders(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            (folder / _MANIFEST).unlink()  # first, so that half a base is never taken for a whole one
        shutil.rmtree(folder, ignore_errors=True)


def _is_mostly_unwritten(disk: Path) -> bool:
    """Otherwise its services may have run out of space and carried on, which a larger disk must mend."""
    with open(disk, "rb") as file:
        written = sum(end - start for start, end in sparse.extents(file.fileno(), sparse.PAGE))
    return 2 * written <= disk.stat().st_size


def _publish(folder: Path, manifest: BaseManifest) -> None:
    draft = folder / f"{_MANIFEST}.draft"
    draft.write_text(manifest.model_dump_json(indent=2))
    # After a power cut, a manifest beside memory that never reached the disk would corrupt guests silently.
    for path in folder.iterdir():
        flush(path)
    draft.rename(folder / _MANIFEST)
