"""How a spec names another job or a snapshot: by its id, or by its name in the same batch."""

import re

from .validation import SchemaHints

JOB_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}"  # the id of a job or a snapshot is of this form too
NAME_HINT = SchemaHints(pattern=f"^{JOB_NAME}$")
_ID = r"(snap|job|sbx)_[0-9a-f]{25}"


def is_id(text: str) -> bool:
    """Otherwise a reference to a job is its `name` in the same batch."""
    return bool(re.fullmatch(_ID, text))


def check_origin(text: str) -> str:
    if not re.fullmatch(JOB_NAME, text) or (is_id(text) and text.startswith("sbx_")):
        raise ValueError(f"{text!r:.70} is not the id of a job or a snapshot, nor a job's name in a batch")
    return text


def check_parent(text: str) -> str:
    if not re.fullmatch(JOB_NAME, text) or (is_id(text) and not text.startswith("job_")):
        raise ValueError(f"{text!r:.70} is not the id of a job, nor a job's name in a batch")
    return text


def check_name(text: str) -> str:
    if not re.fullmatch(JOB_NAME, text):
        raise ValueError(
            f"{text!r:.70} must be 1 to 100 letters, digits and `._-`, and not start with `.` or `-`"
        )
    if is_id(text):
        raise ValueError(f"{text!r} would be taken for an id")
    return text
