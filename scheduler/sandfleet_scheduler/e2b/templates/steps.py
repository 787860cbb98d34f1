"""A template's definition, as E2B's SDKs send it."""

from typing import Annotated, Any

from pydantic import Field

from sandfleet.models.spec.validation import CString

from ..messages import Message

FILES_HASH = r"^[0-9a-f]{64}$"


class TemplateStep(Message):
    type: str
    args: list[CString] = Field([])
    files_hash: Annotated[str, Field(pattern=FILES_HASH)] | None = None
    force: bool = False
    # The SDK has acted on these by now.
    force_upload: bool = False
    resolve_symlinks: bool = False
    gzip: bool = True


class Definition(Message):
    from_image: Annotated[CString, Field(max_length=600)] = ""
    from_template: Annotated[CString, Field(max_length=256)] = ""
    from_image_registry: Any = Field(None, repr=False)
    force: bool = False
    steps: list[TemplateStep] = Field([], max_length=1000)
    start_cmd: CString = ""
    ready_cmd: CString = ""
