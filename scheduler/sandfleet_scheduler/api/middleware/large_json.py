"""Keep a large JSON body from holding up the loop. Its cost follows its values, not its bytes."""

from contextlib import suppress

from fastapi import Request
from pydantic import ValidationError

from sandfleet.errors import InvalidRequest
from sandfleet.models.batches import ITEMS_A_REQUEST, Item
from sandfleet.models.spec.validation import describe

from .calls import take_turn

MOST_VALUES = 100_000
_SMALL = 16 * 1024


def check_values(body: bytes) -> None:
    """Before it is parsed."""
    if _marks(body) <= MOST_VALUES:
        return
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has at most four quotes, with its name.
    if plain.count(b'"') > 4 * MOST_VALUES or _marks(b"".join(plain.split(b'"')[::2])) > MOST_VALUES:
        raise InvalidRequest(f"the body has more than {MOST_VALUES:,} values; send bulk data as an input")


def _marks(text: bytes) -> int:
    """Each value follows one of these."""
    return text.count(b",") + text.count(b"[") + text.count(b"{")


async def validate_items(request: Request) -> None:
    """A dependency that validates a body's `items` in turns, where FastAPI would do all at once."""
    if len(await request.body()) < _SMALL:
        return
    items = None
    with suppress(ValueError, RecursionError, AttributeError):  # FastAPI says what is wrong with these
        items = (await request.json()).get("items")
    if isinstance(items, list) and len(items) <= ITEMS_A_REQUEST:
        for index, item in enumerate(items):
            await take_turn()
            try:
                items[index] = Item.model_validate(item)  # in the very list that FastAPI goes on with
            except ValidationError as error:
                found = ({**each, "loc": ("items", index, *each["loc"])} for each in error.errors())
                raise InvalidRequest(describe(found)) from None
