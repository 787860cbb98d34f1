"""The score that a grader gives: what it writes to a file, or else its exit code."""

import hashlib
from contextlib import aclosing
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from sandfleet.models.results import Score
from sandfleet.models.spec.grading import SCORE_VARIABLE
from sandfleet_store.ledger.leases.attempts import Claim, Outcome

from ..guest import Guest, GuestContext
from ..masking import Masks

_LARGEST_FILE = 16 * 1024
_NEVER_STARTED = (126, 127)  # as a shell reports a program that is missing or cannot be run
_KILLED = 128 + 9  # other signals are a verdict: a failed `assert` in C ends with one
# The bound keeps a batch's sums of squares finite.
_Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-1e100, le=1e100)]
_Name = Annotated[str, Field(min_length=1, max_length=100)]
_SCORE: TypeAdapter[Score] = TypeAdapter(
    _Number | Annotated[dict[_Name, _Number], Field(min_length=1, max_length=64)]
)


class NoScore(Exception):
    """Says why."""


def _score_path(claim: Claim[Any]) -> str:
    """No earlier process can guess it, and a read-only container can write there too."""
    return f"/dev/shm/score-{hashlib.sha256(claim.prefix.encode()).hexdigest()[:32]}"


def grader_variables(claim: Claim[Any]) -> dict[str, str]:
    assert claim.graded
    job = {"SANDFLEET_JOB_ID": claim.graded.id, "SANDFLEET_JOB_STATE": claim.graded.state}
    return job | {SCORE_VARIABLE: _score_path(claim)}


async def read_score_file(guest: Guest, context: GuestContext, claim: Claim[Any]) -> bytes | None:
    if not await guest.stat(context, path := _score_path(claim)):
        return None
    text = b""
    async with aclosing(guest.read_file(context, path)) as chunks:
        async for chunk in chunks:
            if len(text := text + chunk) > _LARGEST_FILE:
                raise NoScore(f"the file ${SCORE_VARIABLE} is larger than {_LARGEST_FILE // 1024} KiB")
    return text


def score_of(text: bytes | None, outcome: Outcome, masks: Masks) -> Score:
    exit_code = outcome.exit_code
    if text is None and exit_code == _KILLED and "out of memory" in (outcome.reason or ""):
        raise NoScore("it was killed before it gave a score")
    if text is None and exit_code in _NEVER_STARTED:
        raise NoScore(f"it exited with {exit_code}, so a program that it needs is missing or cannot be run")
    if text is None:
        return float(exit_code == 0)
    try:
        score = _SCORE.validate_json(text)
    except ValidationError:
        shown = masks.text(text.decode(errors="replace"))[:80]
        raise NoScore(
            f"${SCORE_VARIABLE} must hold a JSON number, or an object of up to 64 numbers, not {shown!r}"
        ) from None
    return {masks.text(name): value for name, value in score.items()} if isinstance(score, dict) else score
