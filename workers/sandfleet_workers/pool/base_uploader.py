"""Stores what a VM starts from before it is frozen, so that a first freeze has only its changes to store."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from sandfleet_store.chunks.names import FLEET
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import log_and_continue

from ..fleet_builds.kit import kit_key
from ..fleet_builds.publisher import BuildPublisher
from ..parts.pins import Pins
from ..snapshots.manifest import SnapshotTemplate
from ..vm.layout import BASE, BASE_DISK, BASE_MEMORY, IMAGE, TOOLS
from ..vm.machine import Machine

log = structlog.get_logger()

_LOOK_EVERY = 1.0
_AFTER_A_FAILURE = 5.0


@dataclass
class _Upload:
    users: int = 0
    is_unused: asyncio.Event = field(default_factory=asyncio.Event)
    task: "asyncio.Task[None]" = field(init=False)


class BaseUploader:
    """Nothing waits for it. What it fails to store, the freeze stores."""

    def __init__(self, builds: BuildPublisher) -> None:
        self._builds, self._parts, self._kit = builds, builds.parts, kit_key(builds)
        self._uploads: dict[tuple[str, Path], _Upload] = {}  # by owner, and folder of the base or VM

    def expect(self, template: str) -> None:
        """A VM that will be frozen is about to start."""
        self._builds.hurry(self._kit)
        self._builds.hurry(template)

    @contextmanager
    def storing(self, machine: Machine, tenant: str) -> Iterator[None]:
        """The parts are kept in the store while any such block lasts."""
        template, folder = SnapshotTemplate.model_validate(machine.image), machine.spec.folder
        owner = FLEET if template.shares_base else tenant
        shared = {TOOLS: True} | ({} if IMAGE in machine.spec.lazy else {IMAGE: template.shares_image})
        if has_base := BASE_DISK in machine.spec.disk:
            shared = dict.fromkeys((BASE_MEMORY, BASE_DISK), template.shares_base) | shared
        key = owner, (folder / BASE).resolve() if has_base else folder
        if not (upload := self._uploads.get(key)):
            files = {name: ((folder / name).resolve(), is_shared) for name, is_shared in shared.items()}
            upload = self._uploads[key] = _Upload()
            upload.task = asyncio.create_task(self._keep_stored(key, files))
        upload.users += 1
        upload.is_unused.clear()
        try:
            yield
        finally:
            upload.users -= 1
            if not upload.users:
                upload.is_unused.set()

    async def run(self, kept_warm: Callable[[], Iterable[Machine]]) -> None:
        """Also store the shared bases that the pool keeps whatever the demand, once it has made them."""
        try:
            while True:
                with ExitStack() as stack:
                    for machine in kept_warm():
                        if not machine.image.starts_up:
                            self.expect(machine.image.ref)
                            stack.enter_context(self.storing(machine, FLEET))
                    await asyncio.sleep(_LOOK_EVERY)
        finally:
            await asyncio.gather(*(stop(each.task) for each in self._uploads.values()))

    async def _keep_stored(self, key: tuple[str, Path], files: dict[str, tuple[Path, bool]]) -> None:
        upload, loop, due = self._uploads[key], asyncio.get_running_loop(), 0.0
        is_stored = False
        try:
            with Pins(self._parts.cache, key[0]) as pins:
                while upload.users:
                    if loop.time() >= due:
                        due = loop.time() + _AFTER_A_FAILURE
                        with log_and_continue("storing a base snapshot"):
                            for role, (path, is_shared) in files.items():
                                part = await pins.add(path, shared=is_shared, lasting=True)
                                await self._parts.upload(pins, role, part)
                            due = loop.time() + self._parts.renew_every
                            if not is_stored:
                                log.info("base snapshot stored", folder=key[1].name)
                            is_stored = True
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(due):
                            await upload.is_unused.wait()
        finally:
            del self._uploads[key]
