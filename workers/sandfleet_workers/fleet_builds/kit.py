"""The kit that a worker boots for as long as it runs."""

import structlog

from sandfleet.errors import Unavailable
from sandfleet_store.ledger.storage.shared_builds import SharedBuild
from sandfleet_store.runtime.aio import in_thread
from sandfleet_store.runtime.retries import RetryBackoff
from sandfleet_templates.models import Kit
from sandfleet_templates.progress import silent

from ..parts.part import PartDamaged
from ..parts.pins import Pins
from .local import LocalBuild
from .publisher import BuildPublisher
from .transfer import document_of

log = structlog.get_logger()


def kit_key(builds: BuildPublisher) -> str:
    return next(key for key, each in builds.known.items() if each.is_kit)


async def obtain_kit(builds: BuildPublisher, pins: Pins) -> Kit:
    """The fleet's, which `pins` keeps if it is downloaded. While the store is away, this host's will do."""
    key, backoff = kit_key(builds), RetryBackoff("fetching the guest kit")
    while isinstance(build := await builds.get(key, silent), SharedBuild):
        own = await in_thread(builds.known[key].find)
        try:
            if own and own.digest == build.digest:
                for role, part in document_of(build).parts.items():
                    await pins.recognize(own.files[role], part)
            elif own and not await builds.store_answers():
                raise Unavailable("the object store does not answer")
            else:
                own = await _download(builds, build, pins)
            builds.hold(build)
            return Kit(own.digest, **own.files)
        except PartDamaged as error:
            await builds.report_damage(build, error)
        except Unavailable as error:
            if own:
                log.warning("using this host's kit in place of the fleet's", cause=str(error))
                return Kit(own.digest, **own.files)
            await backoff.wait(error)
    return Kit(build.digest, **build.files)


async def _download(builds: BuildPublisher, build: SharedBuild, pins: Pins) -> LocalBuild:
    log.info("fetching the guest kit", digest=build.digest)
    files = {}
    for role, part in document_of(build).parts.items():
        files[role] = await builds.parts.fetch(pins, f"kit's {role}", part)
        await pins.recognize(files[role], part)
    return LocalBuild(build.digest, files)
