"""Tags. E2B's `default` is a template's current version, and the others are the native ones."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from sandfleet.errors import InvalidRequest, NotFound

from ..context import Current, Session
from ..control.names import DEFAULT_TAG, find_version, native_name, parse_reference, parse_tag
from ..messages import Message
from .marks import build_id, is_build_id, ref_of
from .reports import created

router = APIRouter()

_Tags = Annotated[list[str], Field(min_length=1, max_length=64)]


class _Assign(Message):
    target: str
    tags: _Tags


class _Remove(Message):
    name: str
    tags: _Tags


def parse_tags(given: Iterable[str]) -> list[str]:
    tags = list(dict.fromkeys(map(parse_tag, given)))
    if taken := next(filter(is_build_id, tags), None):
        raise InvalidRequest(f"the tag {taken} would be taken for the id of a build")
    return tags


def whole_template(session: Session, text: str) -> str:
    """The native name of a template that is named without a tag."""
    reference = parse_reference(text, session.caller.tenant)
    if reference.tag != DEFAULT_TAG or "@" in reference.name:
        raise InvalidRequest(f"this takes a template's name with no tag or version, not {text!r:.80}")
    return native_name(reference)


@router.post("/templates/tags", status_code=201)
async def assign_tags(asked: _Assign, session: Current) -> dict[str, Any]:
    tags, version = parse_tags(asked.tags), await find_version(session, asked.target)
    for tag in tags:
        if tag == DEFAULT_TAG:
            await session.fleet.rollback_template(version.name, version.version)
        else:
            await session.fleet.tag_template(ref_of(version), tag)
    return {"buildID": build_id(version), "tags": tags}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(asked: _Remove, session: Current) -> None:
    name = whole_template(session, asked.name)
    if DEFAULT_TAG in (tags := parse_tags(asked.tags)):
        raise InvalidRequest(f"the tag {DEFAULT_TAG} can be moved to another build, but not removed")
    present = {each.tag for each in await session.fleet.template_tags(name)}
    for tag in present.intersection(tags):
        with suppress(NotFound):
            await session.fleet.untag_template(name, tag)


@router.get("/templates/{reference:path}/tags")
async def get_tags(reference: str, session: Current) -> list[dict[str, Any]]:
    name = whole_template(session, reference)
    versions = {each.version: each for each in await session.fleet.template_versions(name)}
    found = [(DEFAULT_TAG, each, created(each)) for each in versions.values() if each.current]
    for each in await session.fleet.template_tags(name):
        if each.tag != DEFAULT_TAG and each.version in versions:
            found.append((each.tag, versions[each.version], each.created_at))
    return [{"tag": tag, "buildID": build_id(version), "createdAt": time} for tag, version, time in found]
