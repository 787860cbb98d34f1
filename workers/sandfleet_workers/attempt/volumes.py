"""An attempt's volumes: mounts them in its VM, and stages their new versions for its commit or its freeze."""

import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.results import NOT_SAVED
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.units import MIB
from sandfleet.models.volumes import VolumeMount
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.connection import new_id
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.ledger.storage.volumes import NewVersion
from sandfleet_store.runtime.aio import in_bulk_thread
from sandfleet_store.runtime.retries import retry_while_unavailable

from ..guest import Guest, GuestError, GuestLost
from ..host.lease_gate import LeaseGate
from ..masking import Masker, Masks
from ..parts.lazy_file import LazyFile
from ..parts.pins import Pins
from ..parts.store import PartStore
from ..vm.driver import VmFault
from ..volumes.images import next_image
from ..volumes.metrics import count_failed_save
from ..volumes.secrets import VolumeSecrets
from ..volumes.version import VolumeVersion
from .host_state import HostState, MountedVolume
from .vm import AttemptVm

_READ_WITHIN = 3600.0  # a guest that trickles its changes must not keep its VM for ever
_END_OF_ARCHIVE = 1024  # bytes


class VolumesNotSaved(Exception):
    """By the guest's doing. None of its exclusive volumes has a new version."""


@dataclass
class _Changes:
    mount: VolumeMount
    last: VolumeVersion | None  # that they are laid over
    mark: str | None
    archive: IO[bytes]
    secrets: VolumeSecrets | None  # all that its VM was given, if they contain any of those


@dataclass
class AttemptVolumes:
    _claim: Claim[Any]
    _ledger: Ledger
    _parts: PartStore
    _spool: Path
    _gate: LeaseGate
    _scale: float
    notice: Callable[[str], None] = field(default=lambda text: None)
    _latest: dict[str, VolumeVersion] = field(default_factory=dict)  # at its start, or as it has staged them
    _staged: dict[str, NewVersion] = field(default_factory=dict)
    _read: list[_Changes] = field(default_factory=list)
    _secrets: dict[str, VolumeSecrets] = field(default_factory=dict)  # of `_latest`

    @property
    def are_exclusive(self) -> bool:
        return any(mount.mode == "exclusive" for mount in self._claim.spec.volumes)

    async def open(self) -> None:
        claim = self._claim
        for mount in claim.spec.volumes:
            if found := claim.volumes.get(mount.name):
                self._latest[mount.name] = version = VolumeVersion.parse(mount.name, found.document)
                if version.secrets:
                    fetch = partial(VolumeSecrets.fetch, self._parts, claim.tenant, version.secrets)
                    self._secrets[mount.name] = await retry_while_unavailable("opening a volume", fetch)
            elif mount.mode == "read_only" and mount.name not in claim.volumes and not claim.resumes:
                raise GuestError(f"there is no volume {mount.name} to read")

    def add_secrets_to(self, state: HostState) -> None:
        """Those that their files may hold. A VM that goes on has them already."""
        for each in () if self._claim.resumes else self._secrets.values():
            state.masked += each.values
            state.minted = list(dict.fromkeys([*each.minted, *state.minted]))

    async def mount(self, vm: AttemptVm) -> None:
        """What a VM has from its snapshot stays mounted. Unless that is its own, none of it is saved."""
        if self._claim.resumes:
            return
        vm.state.volumes, mounts = {}, []
        for mount in self._claim.spec.volumes:
            version = self._latest.get(mount.name)
            vm.state.volumes[mount.name] = own = MountedVolume(id=secrets.token_hex(8), version=version)
            request = {"id": own.id, "path": mount.path, "writable": mount.mode != "read_only"}
            mounts.append((request, await self._open_image(version) if version else None))
            if mount.mode == "cache":
                found = self._claim.volumes.get(mount.name)
                self.notice(
                    f"the cache {mount.name} starts " + (f"from {found.volume}" if found else "empty")
                )
        if mounts:
            await vm.machine.mount_volumes(vm.defaults.context(), vm.defaults.env.get("HOME"), mounts)

    async def read_changes(
        self, vm: AttemptVm, masks: Masks, still: AsyncExitStack, *, with_caches: bool = False
    ) -> None:
        """Take from the guest all that `stage` needs. Its commands stand still until `still` is closed."""
        self.close()
        guest, spec = vm.machine.guest, self._claim.spec
        modes = (
            ("exclusive", "cache") if with_caches else ("exclusive",)
        )  # no cache may use up the room first
        saved = [each for mode in modes for each in spec.volumes if each.mode == mode and each.save]

        async def read_all() -> None:
            await still.enter_async_context(guest.commands_held())
            if isinstance(spec, SandboxSpec):  # a mark must not be ahead of the disk
                await guest.sync(own_disk=True)
            for mount in saved:
                await self._unless_refused(mount, self._read_one(guest, vm.state, mount, masks))

        try:
            if saved and not await self._gate.limit(
                _READ_WITHIN * self._scale, read_all(), guest.channel.starved
            ):
                raise GuestError("the guest took too long")
        except (GuestError, GuestLost) as error:
            self.close()
            for mount in saved:
                self._give_up(mount, error)

    async def stage(self) -> None:
        """Store what `read_changes` has read. It takes effect with the next commit or freeze."""
        claim = self._claim
        if not any(mount.is_saved for mount in claim.spec.volumes):
            return
        try:
            while True:
                versions: dict[str, tuple[VolumeVersion, list[str]]] = {}
                for changes in self._read:
                    await self._unless_refused(changes.mount, self._store(changes, versions))
                staged = self._staged | {
                    name: NewVersion(new_id("ver"), version.model_dump_json(), parts)
                    for name, (version, parts) in versions.items()
                }
                stage = partial(self._ledger.volumes.stage, claim.job, claim.token, staged)
                if await retry_while_unavailable("saving volumes", stage) != "missing":
                    break
            self._staged = staged
            self._latest |= {name: version for name, (version, _) in versions.items()}
            self._secrets |= {each.mount.name: each.secrets for each in self._read if each.secrets}
        finally:
            self.close()

    async def note_failure(self, cause: str) -> None:
        """For a sandbox, which goes on without saving."""
        note = partial(self._ledger.volumes.note_failure, self._claim.job, self._claim.token, cause)
        await retry_while_unavailable("saving volumes", note)

    def close(self) -> None:
        while self._read:
            self._read.pop().archive.close()

    async def _unless_refused(self, mount: VolumeMount, step: Awaitable[None]) -> None:
        try:
            await step
        except (GuestError, InvalidRequest, TooLarge) as error:
            self._give_up(mount, error)
        except (VmFault, OSError) as error:  # the fleet's fault, but no job runs again for a cache's sake
            if mount.mode != "cache":
                count_failed_save(mount.mode, by_guest=False)
                raise
            self._give_up(mount, error)

    def _give_up(self, mount: VolumeMount, cause: object) -> None:
        count_failed_save(mount.mode, by_guest=not isinstance(cause, VmFault | OSError))
        if mount.mode != "cache":
            raise VolumesNotSaved(f"the volume {mount.name} {NOT_SAVED}: {cause}")
        self.notice(f"the cache {mount.name} {NOT_SAVED}: {cause}")

    async def _read_one(self, guest: Guest, state: HostState, mount: VolumeMount, masks: Masks) -> None:
        own, latest, spec = state.volumes[mount.name], self._latest.get(mount.name), self._claim.spec
        since, mark = (
            latest.mark if latest else None,
            secrets.token_hex(8) if isinstance(spec, SandboxSpec) else None,
        )
        # With room for the headers, and for a renamed folder, which comes again with all its stored files.
        room = 2 * spec.disk * MIB + sum(
            each.version.image.size for each in state.volumes.values() if each.version
        )
        room -= sum(each.archive.tell() for each in self._read)
        with ExitStack() as on_failure:
            archive = on_failure.enter_context(tempfile.TemporaryFile(dir=self._spool))
            async with guest.volume_changes(own.id, since, mark) as (has_mark, chunks):
                has_secret = await self._spool_changes(chunks, archive, room, Masker(masks))
            on_failure.pop_all()
        given = VolumeSecrets(values=state.masked, minted=state.minted) if has_secret else None
        self._read.append(_Changes(mount, latest if has_mark else own.version, mark, archive, given))

    async def _spool_changes(
        self, chunks: AsyncIterator[bytes], archive: IO[bytes], room: int, masker: Masker
    ) -> bool:
        """Return whether they contain a secret."""
        batch = bytearray()

        def write() -> None:
            archive.write(batch)
            masker.feed(bytes(batch))
            batch.clear()

        async for chunk in chunks:
            batch += chunk
            if archive.tell() + len(batch) > room:
                raise TooLarge("its changes are larger than the VM's `disk`, as a sparse file can be")
            if len(batch) >= MIB:
                await self._parts.cache.space.make_room(len(batch))
                await in_bulk_thread(write)
        await in_bulk_thread(write)
        masker.flush()
        return masker.found

    async def _store(self, changes: _Changes, versions: dict[str, tuple[VolumeVersion, list[str]]]) -> None:
        mount, last, tenant = changes.mount, changes.last, self._claim.tenant
        found = self._claim.volumes.get(mount.name)
        if changes.archive.seek(0, 2) == _END_OF_ARCHIVE:
            is_new_cache = last and found and found.volume != mount.name
            if not (is_new_cache or (mount.mode != "cache" and last != self._latest.get(mount.name))):
                return
        if mount.mode == "cache" and changes.secrets:
            raise InvalidRequest("it contains a secret")
        if mount.mode == "cache":
            ask = partial(self._ledger.accounts.stored_quota_error, tenant, changes.archive.tell())
            if full := await retry_while_unavailable("reading a quota", ask):
                raise TooLarge(str(full))

        async def store() -> None:
            image = await next_image(
                self._parts, tenant, await self._open_image(last) if last else None, changes.archive
            )
            part, records = None, [image.record]
            if held := changes.secrets or self._secrets.get(mount.name):
                part, record = await held.store(self._parts, tenant)
                records.append(record)
            versions[mount.name] = (
                VolumeVersion(
                    image=image.part, mark=changes.mark, secrets=part, size=image.size, files=image.files
                ),
                records,
            )

        await retry_while_unavailable("saving a volume", store)

    async def _open_image(self, version: VolumeVersion) -> LazyFile:
        with Pins(self._parts.cache, self._claim.tenant) as pins:
            file = await retry_while_unavailable(
                "opening a volume", lambda: self._parts.open(pins, "volume", version.image)
            )
        assert isinstance(file, LazyFile)
        return file
