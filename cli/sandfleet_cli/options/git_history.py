"""`--git-history`, which holds for every checkout of a job."""

from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from sandfleet.errors import InvalidRequest

from .common import option

GitHistory = Annotated[str | None, option("N|all", "Give each checkout a .git with so many commits.")]


def with_history(job: dict[str, Any], depth: str | None) -> dict[str, Any]:
    if depth is None:
        return job
    inputs = job.get("inputs") or []
    if not any(map(_is_checkout, inputs)):
        raise InvalidRequest("--git-history needs a checkout; add --checkout .")
    return job | {"inputs": [item | {"history": depth} if _is_checkout(item) else item for item in inputs]}


def _is_checkout(item: object) -> bool:
    """A job file gives the key as text."""
    try:
        return isinstance(item, dict) and TypeAdapter(bool).validate_python(item.get("checkout"))
    except ValidationError:
        return False
