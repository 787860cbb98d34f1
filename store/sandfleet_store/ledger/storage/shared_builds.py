"""The builds of the kit and of stock templates that all workers use. Each keeps its parts in the store."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from pydantic import BaseModel

from ..connection import FORMAT, LedgerSection, ms


class StockPin(NamedTuple):
    """Says which build of a stock template a job gets."""

    at: int  # when it was submitted, or its batch began
    revision: int  # of the builds, when it was claimed


@dataclass(frozen=True)
class NewSharedBuild:
    key: str  # NAME@VERSION, or for a kit the fingerprint of its sources
    digest: str
    document: str  # for workers
    parts: Sequence[str]
    is_kit: bool  # it goes once no worker runs it, though nothing has replaced it


class SharedBuild(BaseModel, frozen=True):
    id: int
    key: str
    digest: str
    document: str
    is_kit: bool
    replaced: int | None = None  # when
    damaged: bool = False


@dataclass(frozen=True)
class SharedBuildsView:
    revision: int = -1
    builds: Sequence[SharedBuild] = ()  # oldest first
    wanted: Collection[str] = ()  # the keys that somebody waits for

    def find(self, key: str, at: int | None = None) -> SharedBuild | None:
        """The current one. With `at`, the one that was current then, or else the next that is sound."""
        sound = (each for each in self.builds if each.key == key and not each.damaged)
        return next((each for each in sound if not each.replaced or (at and at < each.replaced)), None)


@dataclass(frozen=True)
class BuildLeaseHolder:
    token: str
    name: str  # for people
    digest: str = ""  # of what it is going to publish, once it has that


class SharedBuilds(LedgerSection):
    async def read(self, known: SharedBuildsView) -> SharedBuildsView:
        found, builds = await self._run("shared_builds/read", revision=known.revision), known.builds
        if "builds" in found:
            builds = sorted(map(SharedBuild.model_validate_json, found["builds"]), key=lambda each: each.id)
        return SharedBuildsView(found["revision"], builds, set(found["wanted"]))

    async def lease(self, key: str, holder: BuildLeaseHolder, seconds: float) -> BuildLeaseHolder:
        """Take or renew it, unless another has it, and return its holder. 0 seconds give it up."""
        found = await self._run("shared_builds/lease", key=key, holder=asdict(holder), time=ms(seconds))
        return BuildLeaseHolder(**found)

    async def want(self, key: str, seconds: float) -> None:
        await self._run("shared_builds/want", key=key, time=ms(seconds))

    async def publish(self, builds: Sequence[NewSharedBuild], *, replace: bool = False) -> bool:
        """All or none. False where a part has to be uploaded again."""
        new = list(map(asdict, builds))
        return bool(await self._run("shared_builds/publish", format=FORMAT, builds=new, replace=replace))

    async def report_damage(self, build: SharedBuild) -> None:
        await self._run("shared_builds/report_damage", id=str(build.id))

    async def keep(self, builds: Collection[SharedBuild]) -> None:
        await self._run("shared_builds/keep", ids=[str(each.id) for each in builds])

    async def has_pinned_jobs(self, tenants: Collection[str], before: int | None = None) -> bool:
        """Whether any may yet start on a stock template as it was before then."""
        for tenant in tenants:
            for index in ("jobs", "sandboxes"):
                steps = self._scan("shared_builds/find_pinned", tenant=tenant, index=index, before=before)
                if any([step["found"] async for step in steps]):
                    return True
        return False

    async def collect(self, tenants: Collection[str], keep: float) -> None:
        """Remove the kits and the replaced builds that nothing has used for so long, and no job waits for."""
        unused = await self._run("shared_builds/read_unused", keep=ms(keep))
        for build in map(SharedBuild.model_validate_json, unused):
            if not build.is_kit and await self.has_pinned_jobs(tenants, build.replaced):
                await self.keep([build])
            else:
                await self._run("shared_builds/remove", id=str(build.id), keep=ms(keep))
