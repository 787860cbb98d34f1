"""The template on which a build starts. The server pulls no image."""

import re
import shlex
from contextlib import suppress

from sandfleet import TemplateVersion
from sandfleet.errors import InvalidRequest, NotFound

from ..context import Session
from ..control.names import DEFAULTS, find_version, size_of
from ..errors import Unsupported
from .marks import Marks, ref_of
from .recipe import Base
from .steps import Definition

_BASE_IMAGE = re.compile(r"((index\.)?docker\.io/)?e2bdev/base(:latest)?")


def _how_to_import(image: str) -> str:
    word = shlex.quote(image)
    return f"run `sandfleet template import NAME {word}`, and then `sandfleet template alias {word} NAME`"


async def find_base(session: Session, definition: Definition) -> Base:
    image, template = definition.from_image, definition.from_template
    if definition.from_image_registry is not None:
        raise Unsupported(
            "a registry's login (fromImageRegistry)", f"where you are logged in, {_how_to_import(image)}"
        )
    if bool(image) == bool(template):
        raise InvalidRequest("a build needs either fromImage or fromTemplate")
    version = await (_standing_for(session, image) if image else find_version(session, template))
    marks = Marks.of(version)
    has_user = bool(marks) or (version.stock and version.name in DEFAULTS.values())
    inherited = marks if marks and template else Marks(size=size_of(version))
    return Base(ref_of(version), has_user, inherited)


async def _standing_for(session: Session, image: str) -> TemplateVersion:
    """An alias comes before a template of that name, and a tag is the image's, as in a Dockerfile."""
    if aliases := await session.fleet.template_aliases(image):
        return await session.fleet.template(aliases[0].require())
    if _BASE_IMAGE.fullmatch(image):
        return await find_version(session, "base")
    if ":" not in image:  # to stand for `python:3.12` takes an alias, and so the role `templates`
        with suppress(NotFound):
            return await find_version(session, image)
    raise InvalidRequest(
        f"this fleet does not have the image {image}, and its servers pull none; {_how_to_import(image)}"
    )
