"""The clients' calls about volumes. Their files are reached only through a sandbox that mounts them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from pathlib import Path
from urllib.parse import quote

import sandfleet

from . import models
from .keywords import Pathlike
from .transport.connections import iter_sync, run_sync
from .transport.session import ApiSession

OnWaiting = Callable[[str], object] | None


def volume_route(name: str) -> str:
    mount = models.volumes.VolumeMount.parse({"name": name, "path": "."})
    return f"/v1/volumes/{quote(mount.name)}"


class AsyncVolumeCalls:
    _session: ApiSession

    def volumes(self, *, limit: int | None = None) -> AsyncGenerator[sandfleet.Volume, None]:
        """The tenant's volumes and caches, newest first."""
        return self._session.pages("volumes", sandfleet.Volume, limit)

    async def volume(self, name: str) -> sandfleet.Volume:
        """A volume as it is now, with its size and its holder."""
        return await self._session.fetch(sandfleet.Volume, "GET", volume_route(name))

    async def remove_volume(self, name: str) -> sandfleet.Volume:
        """Delete a volume with its files. Raises Conflict while a job or a sandbox holds it."""
        return await self._session.fetch(sandfleet.Volume, "DELETE", volume_route(name))

    async def upload_to_volume(
        self,
        name: str,
        source: Pathlike,
        path: str = ".",
        *,
        user: str | None = None,
        template: str = "base",
        on_waiting: OnWaiting = None,
    ) -> None:
        """Copy a local file, or a folder's content, to `path` in a volume, and return once it is saved."""
        from .volume_copy import copy_in

        await copy_in(self._session, name, source, path, {"user": user, "template": template}, on_waiting)

    async def download_from_volume(
        self,
        name: str,
        path: str,
        target: Pathlike,
        *,
        outside_links: bool = False,
        template: str = "base",
        on_waiting: OnWaiting = None,
    ) -> Path:
        """Copy a file, or a folder's content, from a volume's last saved version, and return where it is."""
        from .volume_copy import copy_out

        return await copy_out(self._session, name, path, target, outside_links, template, on_waiting)


class VolumeCalls:
    _async: AsyncVolumeCalls

    def volumes(self, *, limit: int | None = None) -> Generator[sandfleet.Volume, None, None]:
        """The tenant's volumes and caches, newest first."""
        return iter_sync(self._async.volumes(limit=limit))

    def volume(self, name: str) -> sandfleet.Volume:
        """A volume as it is now, with its size and its holder."""
        return run_sync(self._async.volume(name))

    def remove_volume(self, name: str) -> sandfleet.Volume:
        """Delete a volume with its files. Raises Conflict while a job or a sandbox holds it."""
        return run_sync(self._async.remove_volume(name))

    def upload_to_volume(
        self,
        name: str,
        source: Pathlike,
        path: str = ".",
        *,
        user: str | None = None,
        template: str = "base",
        on_waiting: OnWaiting = None,
    ) -> None:
        """Copy a local file, or a folder's content, to `path` in a volume, and return once it is saved.

        It makes the volume if that is new, and raises `Undelivered` if the save fails. The files belong to
        `user`. The copy runs in a sandbox of `template`, and `on_waiting` is told why that must wait.
        """
        run_sync(
            self._async.upload_to_volume(
                name, source, path, user=user, template=template, on_waiting=on_waiting
            )
        )

    def download_from_volume(
        self,
        name: str,
        path: str,
        target: Pathlike,
        *,
        outside_links: bool = False,
        template: str = "base",
        on_waiting: OnWaiting = None,
    ) -> Path:
        """Copy a file, or a folder's content, from a volume's last saved version, and return where it is.

        It does not wait for the volume's holder.
        """
        return run_sync(
            self._async.download_from_volume(
                name, path, target, outside_links=outside_links, template=template, on_waiting=on_waiting
            )
        )
