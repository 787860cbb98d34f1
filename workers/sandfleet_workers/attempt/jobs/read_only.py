"""A job's read-only inputs, as one file system for the drive that the host opens only to read."""

import json
import os
import posixpath
import shutil
import stat
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from io import BytesIO
from pathlib import Path

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.spec.inputs import Input
from sandfleet.models.spec.units import MIB, format_size
from sandfleet_store.runtime.aio import in_bulk_thread, in_cancellable_thread
from sandfleet_templates.agent import messages
from sandfleet_templates.agent.files import repositories
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import MAX_SIZE
from sandfleet_templates.rootfs.nodes import walk

from ...guest import GuestError

MOUNT = "/.sandfleet/inputs"
_MOST_ENTRIES = 1_000_000


class ReadOnlyDrive:
    def __init__(self, folder: Path, builder: ImageBuilder, cancel: threading.Event, most: int) -> None:
        self._spool, self._builder, self._cancel, self._most = folder / "spool", builder, cancel, most
        self._places: dict[str, str] = {}

    def name_for(self, place: str) -> str:
        """The name on the drive of what will appear at this absolute path."""
        return self._places.setdefault(place, str(len(self._places)))

    async def add(self, item: Input, name: str, chunks: AsyncGenerator[bytes, None]) -> None:
        with self._spool.open("w+b") as file:
            async with aclosing(chunks):
                async for chunk in chunks:
                    await in_bulk_thread(file.write, chunk)
                    if file.tell() > self._most * MIB:
                        raise _too_large(self._most)
            file.seek(0)
            if item.archive:
                await self._build(lambda: self._builder.add_tar(file, beneath=name, what=item.path))
            else:
                mode = 0o755 if item.executable else 0o644
                await self._build(lambda: self._builder.add_file(name, file, mode=mode))

    async def finish(self) -> None:
        await self._build(self._finish)

    def _finish(self) -> None:
        places, markers = {name: place for place, name in self._places.items()}, []
        for parts, node in walk(
            self._builder.names.root
        ):  # they are root's, and the command may be anybody's
            runs = stat.S_ISDIR(node.mode) or node.mode & stat.S_IXUSR
            node.mode = node.mode & ~(stat.S_ISUID | stat.S_ISGID) | (0o555 if runs else 0o444)
            node.uid = node.gid = 0
            name, *rest = map(os.fsdecode, parts)
            if posixpath.basename(path := posixpath.join(places[name], *rest)) in repositories.MARKERS:
                markers.append(path)
        listed = json.dumps(markers[: repositories.MAX_MARKERS]).encode()
        self._builder.add_file(messages.REPOSITORY_MARKERS, BytesIO(listed))
        outermost_first = [[name, place] for place, name in sorted(self._places.items())]
        self._builder.add_file(messages.PLACES, BytesIO(json.dumps(outermost_first).encode()))
        self._builder.finish()

    async def _build(self, step: Callable[[], None]) -> None:
        try:
            await in_cancellable_thread(step, self._cancel)
        except TooLarge as error:
            raise GuestError(f"the read-only inputs must fit the job's `disk`: {error}") from None
        except InvalidRequest as error:
            raise GuestError(f"cannot unpack a read-only input: {error}") from None


def _too_large(most: int) -> GuestError:
    return GuestError(f"the read-only inputs must fit the job's `disk` of {format_size(most)}")


@asynccontextmanager
async def open_drive(folder: Path, most: int) -> AsyncIterator[tuple[ReadOnlyDrive, Path]]:
    """Yield a drive of at most `most` MiB, and the file that its `finish` makes. `folder` lasts as long."""
    folder.mkdir()
    cancel, image = threading.Event(), folder / "drive"
    try:
        with ImageBuilder(
            image, ImageLimits(min(most * MIB, MAX_SIZE), _MOST_ENTRIES), cancel=cancel
        ) as builder:
            yield ReadOnlyDrive(folder, builder, cancel, most), image
    finally:
        await in_bulk_thread(shutil.rmtree, folder)
