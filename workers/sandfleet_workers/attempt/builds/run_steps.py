"""Gives the layer of a RUN: from the cache, or from a VM that has the step's mounts."""

import mmap
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sandfleet.errors import InvalidRequest
from sandfleet.models.dockerfile.mounts import SecretMount, TmpfsMount
from sandfleet.models.spec.units import MIB, format_size
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.runtime.aio import in_bulk_thread
from sandfleet_templates.agent.messages import BUILD_AREA
from sandfleet_templates.dockerfile import RunLayer, RunStep
from sandfleet_templates.dockerfile.files import chain_key
from sandfleet_templates.models import Image

from ...guest import GuestContext, once
from ...parts.pins import Pins
from ..secrets import OpenedSecret
from ..vm import AttemptVm
from .layer_cache import LayerCache
from .step_vms import StepFailed, StepVms, spool

_LARGEST_CACHE = 4096 * MIB
_EMPTY_TAR = 1024
_NOT_CACHED = "not cached: the tenant has used up its `build_cache`"


class RunSteps:
    def __init__(self, vms: StepVms, layers: LayerCache, pins: Pins, proxies: Mapping[str, str]) -> None:
        self._vms, self._layers, self._pins, self._proxies = vms, layers, pins, proxies
        self._claim, self._spec = vms.attempt.claim, vms.attempt.claim.spec
        self._notice = vms.output.notice
        self._caches: dict[str, Path] = {}  # the content of cache mounts, by their keys

    async def layer(self, run: RunStep) -> RunLayer:
        if self._spec.cache and (part := await self._layers.fetch(run.key, self._pins)):
            self._notice("cached")
        else:
            changes, in_caches = await self._run(run)
            # A later build that skips this step must find what it has put in its caches.
            for number, tar in in_caches.items():
                await self._update_cache(run, number, tar)
            part = await self._pins.add(changes)
            if not await self._layers.add(run.key, self._pins, part):
                self._notice(_NOT_CACHED)
        return RunLayer(self._pins.path(part.sha256), part.sha256)

    async def _run(self, run: RunStep) -> tuple[Path, dict[int, Path]]:
        """Return its layer, and the changes to each of its caches by the number of its folder."""
        vms, action = self._vms, run.action
        secrets = self._secrets(run)
        image = Image(
            self._spec.template, 0, run.key, await vms.in_thread(run.image), identity=self._claim.job
        )
        start = await vms.in_thread(run.layer_start)
        keys = [each.cache_key for each in run.folders]
        numbers = [keys.index(key) if key else number for number, key in enumerate(keys)]
        await self._fetch_caches(list(filter(None, keys)))
        drive = await vms.in_thread(partial(run.drive, self._caches)) if run.folders else None
        async with vms.boot(run.step, image) as vm:
            guest = vm.machine.guest
            await self._prepare(vm, run, drive, _mounts(run, numbers, secrets))
            env = {mount.variable: each.in_guest for mount, each in secrets.items() if mount.variable}
            context = GuestContext(action.cwd, action.user)
            outcome = await vms.run(vm, context, action.argv, {**self._proxies, **action.env, **env})
            if outcome.state != "succeeded":
                raise StepFailed(run.step, outcome)
            await guest.end_step()
            changes = await spool(guest.changes(await vm.egress.withdraw(guest)), vms.folder, start)
            cached = {number for number, key in zip(numbers, keys, strict=True) if key}
            in_caches = {number: await spool(guest.mount_changes(number), vms.folder) for number in cached}
        for each in secrets.values():
            if await in_bulk_thread(_any_holds, [changes, *in_caches.values()], each):
                cause = f"it left the value of the secret {each.secret.name} in a file; remove it in that RUN"
                raise StepFailed(run.step, Outcome("failed", cause))
        return changes, in_caches

    def _secrets(self, run: RunStep) -> dict[SecretMount, OpenedSecret]:
        found = {}
        for mount in (each for each in run.action.mounts if isinstance(each, SecretMount)):
            advice = f"no secret was given for the id {mount.id:.100}; pass --secret {mount.id:.100}=NAME"
            if secret := self._vms.secret(mount.id):
                found[mount] = secret
            elif mount.required:
                with run.step.located_errors():
                    raise InvalidRequest(advice)
            else:
                self._notice(advice)
        return found

    async def _prepare(
        self, vm: AttemptVm, run: RunStep, drive: Path | None, mounts: list[dict[str, Any]]
    ) -> None:
        guest, action = vm.machine.guest, run.action
        await guest.prepare_build_step()
        if drive:
            await vm.machine.mount_read_only(drive, f"{BUILD_AREA}/drive")
            await in_bulk_thread(drive.unlink)
        if action.script:
            await guest.write_file(
                GuestContext("/", "0"), action.argv[0], once(action.script.encode()), mode=0o755
            )
        if action.offline:  # the guest could bring its device back
            await vm.egress.close()
        await guest.begin_step(mounts, offline=action.offline)

    def _stored_key(self, key: str) -> str:
        return chain_key(key, self._spec.recipe.args.get("BUILDKIT_CACHE_MOUNT_NS", ""))

    async def _fetch_caches(self, keys: Sequence[str]) -> None:
        for key in keys if self._spec.cache else ():
            if key not in self._caches and (
                part := await self._layers.fetch(self._stored_key(key), self._pins)
            ):
                # One that has grown too large starts again.
                self._caches |= {key: self._pins.path(part.sha256)} if part.size <= _LARGEST_CACHE else {}

    async def _update_cache(self, run: RunStep, number: int, changes: Path) -> None:
        folder = run.folders[number]
        assert folder.cache_key
        if changes.stat().st_size > _EMPTY_TAR:
            with run.step.located_errors():
                content = await self._vms.in_thread(partial(run.updated_cache, folder, self._caches, changes))
            # Only the newest state stays, in the build's folder, where it counts as the build's space.
            old, self._caches[folder.cache_key] = self._caches.get(folder.cache_key), content
            if old and old.parent == content.parent:
                await in_bulk_thread(old.unlink)
            await self._save_cache(folder.cache_key, content, folder.mount.target)
        await in_bulk_thread(changes.unlink)

    async def _save_cache(self, key: str, content: Path, target: str) -> None:
        pins = Pins(self._pins.parts, self._claim.tenant)
        try:
            if (part := await pins.add(content)).size > _LARGEST_CACHE:
                limit = format_size(_LARGEST_CACHE // MIB)
                self._notice(f"{target} is larger than {limit}, so it is empty in the next build")
            if not await self._layers.add(self._stored_key(key), pins, part):
                self._notice(f"{target} is {_NOT_CACHED}")
        finally:
            pins.release()


def _mounts(
    run: RunStep, numbers: list[int], secrets: Mapping[SecretMount, OpenedSecret]
) -> list[dict[str, Any]]:
    """As the agent takes them. `numbers` name the drive's folder for each of the step's."""
    mounts: list[dict[str, Any]] = [
        {"target": each.mount.target, "writable": each.mount.writable, "folder": number}
        for each, number in zip(run.folders, numbers, strict=True)
    ]
    for mount in run.action.mounts:
        if isinstance(mount, TmpfsMount):
            mounts.append({"target": mount.target, "writable": mount.writable, "size": mount.size})
        elif isinstance(mount, SecretMount) and mount.target and mount in secrets:
            file = {
                "content": secrets[mount].in_guest,
                "mode": mount.mode,
                "uid": mount.uid,
                "gid": mount.gid,
            }
            mounts.append({"target": mount.target, "writable": False, **file})
    return sorted(mounts, key=lambda mount: mount["target"].split("/"))


def _any_holds(files: Sequence[Path], secret: OpenedSecret) -> bool:
    """Only the whole value counts. Its lines, such as those of an .npmrc, may be in honest files too."""
    for path in files:
        if path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                if content.find(secret.value.strip().encode()) >= 0:
                    return True
    return False
