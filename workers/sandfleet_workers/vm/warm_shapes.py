"""The combinations of template and size that a worker keeps warm for each tenant."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sandfleet_store.ledger.scheduling.view import disk_class
from sandfleet_store.runtime.aio import in_thread
from sandfleet_templates.models import Image
from sandfleet_workers.vm.driver import Shape

_WITHOUT_A_LIMIT = 64  # each takes about 100 MiB of the disk


class BaseKey(BaseModel, frozen=True):
    """Names a base, or the warm shape that it serves."""

    template: str
    image: str  # its digest
    shape: Shape
    identity: str = ""
    tenant: str = ""  # empty where all tenants share the base

    @classmethod
    def of(cls, image: Image, shape: Shape) -> Self:
        """Of the warm shape that such a VM belongs to."""
        return cls(
            template=image.ref, image=image.digest, shape=shape, identity=image.identity, tenant=image.tenant
        ).warm_shape()

    def warm_shape(self) -> Self:
        """The same for all disks of one class."""
        return self.with_disk(disk_class(self.shape.disk))

    def with_disk(self, disk: int) -> Self:
        return self.model_copy(update={"shape": replace(self.shape, disk=disk)})


class _SavedShapes(BaseModel):
    format: Literal[1] = 1
    tenants: dict[str, list[tuple[BaseKey, float]]] = {}


class WarmShapes:
    """A tenant's new shape can only ever take the place of one of its own. `file` outlasts a restart."""

    def __init__(self, file: Path) -> None:
        self._file, saved = file, _SavedShapes()
        with contextlib.suppress(OSError, ValidationError):
            saved = _SavedShapes.model_validate_json(file.read_bytes())
        # For each tenant, when it last used each, the least recent first.
        self._used = {tenant: dict(keys) for tenant, keys in saved.tenants.items()}
        self._holders = Counter(key for keys in self._used.values() for key in keys)
        self._refused: dict[str, dict[BaseKey, None]] = {}
        self._kept: Mapping[str, Collection[BaseKey]] = {}
        self._changed = False

    def __contains__(self, key: BaseKey) -> bool:
        return key in self._holders

    def holds(self, tenant: str, key: BaseKey) -> bool:
        return key in self._used.get(tenant, ())

    def of_tenants(self) -> list[Collection[BaseKey]]:
        return list(self._used.values())

    def admit(self, tenant: str, key: BaseKey, most: int | None, idle: float) -> bool:
        """Note a start, and say whether the shape is warm for this tenant from now on.

        At the limit, it replaces the least recently used one if that has been idle, or on its second start.
        So shapes that are used once cost no base, and displace none that is in use.
        """
        used, most = self._used.setdefault(tenant, {}), _WITHOUT_A_LIMIT if most is None else most
        self._trim(tenant, most)
        if key not in used and len(used) >= most:
            oldest, refused = self._oldest(tenant), self._refused.setdefault(tenant, {})
            if not (oldest and (key in refused or time.time() - used[oldest] >= idle)):
                refused[key] = None
                while len(refused) > most:
                    del refused[next(iter(refused))]
                return False
            refused.pop(key, None)
            self._drop(tenant, oldest)
        self._use(tenant, key)
        return True

    def keep(self, kept: Mapping[str, Collection[BaseKey]], limits: Mapping[str, int | None]) -> None:
        """From now on, just these are never replaced. They count against their tenants' limits."""
        self._kept = kept
        for tenant, keys in kept.items():
            for key in keys:
                self._use(tenant, key)
            most = limits.get(tenant)
            self._trim(tenant, _WITHOUT_A_LIMIT if most is None else most)

    def forget(self, fits: Callable[[BaseKey], bool]) -> None:
        for tenant, used in self._used.items():
            for key in list(filter(fits, used)):
                self._drop(tenant, key)

    async def save(self) -> None:
        if self._changed:
            self._changed = False
            tenants = {tenant: list(used.items()) for tenant, used in self._used.items() if used}
            with contextlib.suppress(OSError):  # it only spares boots after a restart
                await in_thread(self._write, _SavedShapes(tenants=tenants).model_dump_json())

    def _write(self, text: str) -> None:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (draft := self._file.with_suffix(".draft")).write_text(text)
        draft.replace(self._file)

    def _oldest(self, tenant: str) -> BaseKey | None:
        return next((key for key in self._used[tenant] if key not in self._kept.get(tenant, ())), None)

    def _trim(self, tenant: str, most: int) -> None:
        while len(self._used[tenant]) > most and (oldest := self._oldest(tenant)):
            self._drop(tenant, oldest)

    def _use(self, tenant: str, key: BaseKey) -> None:
        used = self._used.setdefault(tenant, {})
        if used.pop(key, None) is None:
            self._holders[key] += 1
            self._changed = True
        used[key] = time.time()

    def _drop(self, tenant: str, key: BaseKey) -> None:
        del self._used[tenant][key]
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key]
        self._changed = True
