"""Preview URLs and artifact links: addresses that need no token."""

import hashlib
import re
from datetime import datetime
from typing import Annotated

from pydantic import Field

from .results import ResponseModel
from .spec.fields import ServiceName
from .spec.validation import Count, Duration, RequestModel, Text

PREVIEW_ID = r"prv_[0-9a-f]{32}"
# The first label of a preview's host name: the guest's port, and 160 random bits.
PREVIEW_LABEL = re.compile(r"[0-9]{1,5}-[0-9a-f]{40}")

Validity = Annotated[Duration, Field(gt=0, le=30 * 86400, description="It works for this long from now")]


def preview_id(label: str) -> str:
    """The fleet keeps only this hash, from which nobody can make the URL."""
    return f"prv_{hashlib.sha256(label.encode()).hexdigest()[:32]}"


class PreviewRequest(RequestModel):
    port: Count = Field(ge=1, le=65535, description="On the guest's loopback address")
    service: ServiceName | None = None
    expires: Validity = 3600.0
    keep_host: bool = Field(False, description="Send the guest the URL's own `Host`, not `localhost:PORT`")


class Preview(ResponseModel):
    """A preview URL, without the URL itself."""

    id: str
    sandbox: str
    tenant: str
    port: int
    service: str | None = None
    keep_host: bool = False
    created_at: datetime
    expires_at: datetime


class NewPreview(Preview):
    url: str = Field(description="Shown once; the fleet keeps only its hash")


class PreviewList(ResponseModel):
    previews: list[Preview]


class ArtifactLinkRequest(RequestModel):
    path: Text = Field(description="The `path` of one of the job's `artifacts`")
    expires: Validity = 3600.0


class ArtifactLink(ResponseModel):
    url: str
    expires_at: datetime
