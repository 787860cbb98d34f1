"""The switch of the E2B front, and how a token is spelled for E2B's SDKs."""

import re
from typing import Any

from pydantic import Field

from ..results import ResponseModel
from ..spec.validation import RequestModel

TEMPLATE_SIZES: dict[str, dict[str, Any]] = {"e2b-code": {"memory": 1024}}
"""Of the front's sandboxes, for each stock template where that is not the default."""


def key_of_token(token: str) -> str:
    """Some of those SDKs refuse a key that is not `e2b_` and hexadecimal digits."""
    return re.sub(r"^sf_([0-9a-f]{12})_", r"e2b_\1", token)


def token_of_key(key: str) -> str:
    return re.sub(r"^e2b_([0-9a-f]{12})", r"sf_\1_", key)


class SwitchE2b(RequestModel):
    enabled: bool


class E2bStatus(ResponseModel):
    enabled: bool
    url: str | None = Field(None, description="Of the embedded fleet's front. Others serve it beside the API")
