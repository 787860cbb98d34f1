"""What the name of a template stands for."""

import re
from typing import Any, NamedTuple

from sandfleet import TemplateVersion
from sandfleet.errors import InvalidRequest, NotFound
from sandfleet.models.http.e2b import TEMPLATE_SIZES
from sandfleet.models.templates import TAG_NAME, TEMPLATE_NAME
from sandfleet_templates.stock import STOCK

from ..context import Session
from ..templates.marks import Marks, build_id, is_build_id, ref_of

DEFAULT_TAG = "default"
"""It is always on a template's current version."""

# E2B's own templates. Sandfleet's `base` is still there as `base@1`.
DEFAULTS = {"base": "e2b", "code-interpreter-v1": "e2b-code"}
SNAPSHOT_ID = re.compile(r"snap_[0-9a-f]{25}")
_REFERENCE = re.compile(rf"{TEMPLATE_NAME[1:-1]}(@[1-9][0-9]{{0,8}})?")


class Reference(NamedTuple):
    name: str  # perhaps with `@VERSION`
    tag: str = DEFAULT_TAG


def parse_tag(text: str) -> str:
    if not re.fullmatch(TAG_NAME, tag := text.strip().lower()):
        raise InvalidRequest(f"{text!r:.80} is not a tag: use up to 128 of a-z, 0-9, '.', '_' and '-'")
    return tag


def parse_reference(text: str, tenant: str) -> Reference:
    """`[TENANT/]NAME[:TAG]` in any case, as on E2B. Raises NotFound for what can name no template."""
    name, colon, tag = text.strip().lower().removeprefix(f"{tenant.lower()}/").partition(":")
    if not _REFERENCE.fullmatch(name) or (colon and ("@" in name or not re.fullmatch(TAG_NAME, tag))):
        raise NotFound(
            f"{text!r:.80} is not a template of tenant {tenant}: a name is NAME or NAME:TAG, "
            "of a-z, 0-9, '.', '_' and '-'"
        )
    return Reference(name, tag or DEFAULT_TAG)


async def names_a_template(session: Session, text: str) -> bool:
    """Whatever its tag. Such a name never stands for a snapshot, which any token that submits can take."""
    try:
        await find_version(session, parse_reference(text, session.caller.tenant).name)
    except NotFound:
        return False
    return True


def native_name(reference: Reference) -> str:
    return DEFAULTS.get(reference.name, reference.name)


async def find_version(session: Session, text: str) -> TemplateVersion:
    """A build's id serves as a tag too."""
    reference, fleet = parse_reference(text, session.caller.tenant), session.fleet
    name, tag = native_name(reference), reference.tag
    if SNAPSHOT_ID.fullmatch(name):  # or whoever may build could put a template in any snapshot's place
        raise NotFound(f"{name} is the id of a snapshot, and names no template")
    if tag == DEFAULT_TAG:
        try:
            return await fleet.template(name)
        except InvalidRequest as error:  # a version that a stock template lacks
            raise NotFound(str(error)) from None
    if is_build_id(tag):
        numbers = [each.version for each in await fleet.template_versions(name) if build_id(each) == tag]
    else:
        numbers = [each.version for each in await fleet.template_tags(name) if each.tag == tag]
    if not numbers:
        raise NotFound(f"the template {reference.name} has no tag {tag}")
    return await fleet.template(f"{name}@{numbers[-1]}")


def size_of(version: TemplateVersion) -> dict[str, int]:
    """Of its sandboxes, where that is not the default."""
    marks = Marks.of(version)
    return marks.size if marks else TEMPLATE_SIZES.get(version.name, {})


async def template_fields(session: Session, name: str) -> dict[str, Any]:
    """The fields of a sandbox that starts from it."""
    if (native := DEFAULTS.get(name, name)).partition("@")[0] in STOCK:  # which spares a request
        return {"template": native, **TEMPLATE_SIZES.get(native.partition("@")[0], {})}
    version = await find_version(session, name)
    return {"template": ref_of(version), **size_of(version)}
