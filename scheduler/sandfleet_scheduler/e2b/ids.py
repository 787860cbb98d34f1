"""A sandbox's id as E2B's SDKs see it. It goes into host names, where no certificate covers a `_`."""

import re

from .errors import no_sandbox


def public_id(native: str) -> str:
    return native.replace("_", "")


def native_id(given: str) -> str:
    """It takes both forms."""
    if not (match := re.fullmatch(r"sbx_?([0-9a-f]{25})", given)):
        raise no_sandbox(given)
    return f"sbx_{match[1]}"
