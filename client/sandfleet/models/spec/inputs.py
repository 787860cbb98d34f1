"""The files that a job or a sandbox starts with, and where they come from."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from .fields import SHA256, GuestPath
from .references import JOB_NAME, check_parent
from .validation import CString, RequestModel, SchemaHints

UPLOAD = "upload:"
S3 = "s3://"
JOB = "job://"
_SOURCE = rf"^({UPLOAD}{SHA256}|{S3}[a-z0-9][a-z0-9.-]{{1,62}}/[^\x00]*|{JOB}{JOB_NAME}(/[^\x00]*)?)$"


def split_job_source(source: str) -> tuple[str, str]:
    """The job in `job://JOB/PATH`, and the path among its artifacts, which is empty for all of them."""
    job, _, path = source.removeprefix(JOB).partition("/")
    return job, path.removesuffix("/")


def default_path(source: str) -> str:
    """An artifact keeps its path, and another source its name. With none, it fills the working folder."""
    if source.startswith(JOB):
        return split_job_source(source)[1] or "."
    name = Path(source).name
    return "." if name in ("", "..") else name


class Upload(RequestModel):
    """Bytes that were sent to `PUT /v1/uploads/{sha256}`."""

    source: str = Field(pattern=f"^{UPLOAD}{SHA256}$")


class Input(RequestModel):
    source: Annotated[CString, SchemaHints(pattern=_SOURCE)] = Field(
        max_length=1200,
        description="`upload:SHA256`, `s3://bucket/key`, `s3://bucket/folder/`, "
        "or `job://ID/PATH` for a file or folder among another job's artifacts",
    )
    path: GuestPath = Field(description="Where it appears in the guest; a relative path starts at `cwd`")
    archive: bool = Field(False, description="The source is a plain tar, to be unpacked in the folder `path`")
    touch: bool = Field(
        False,
        description="Date an archive's files as `git checkout` would: now, unless they are there unchanged",
    )
    checkout: bool = Field(
        False,
        description="With `touch`: what an earlier checkout brought to `path` and these lack is removed",
    )
    repository: bool = Field(
        False,
        description="With `checkout`: it is a part of `.git`, and what `path` has of that name is removed",
    )
    executable: bool = False
    read_only: bool = Field(False, description="Not even the guest's root can change it")

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if source.startswith(S3):
            bucket, slash, key = source.removeprefix(S3).partition("/")
            if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,62}", bucket) or not slash:
                raise ValueError(f"{source!r} is not like s3://bucket/key or s3://bucket/folder/")
            if key and {"", ".", ".."} & set(key.removesuffix("/").split("/")):
                raise ValueError(f"{source!r} has an empty, `.` or `..` part")
        elif source.startswith(JOB):
            job, path = split_job_source(source)
            check_parent(job)
            if path and {"", ".", ".."} & set(path.split("/")):
                raise ValueError(f"{source!r} has an empty, `.` or `..` part")
        elif not re.fullmatch(UPLOAD + SHA256, source):
            raise ValueError(
                f"{source!r} is not upload:SHA256, s3:// or job://; the server cannot read your files, "
                "so send them to PUT /v1/uploads/{sha256} first"
            )
        return source

    @model_validator(mode="after")
    def _check_archive(self) -> Self:
        if self.archive and self.source.endswith("/"):
            raise ValueError(f"{self.source!r} is a folder, so it cannot be an archive")
        if self.checkout and not (self.archive and self.touch):
            raise ValueError("a `checkout` needs `archive` and `touch`")
        if self.repository and not self.checkout:
            raise ValueError("a `repository` needs `checkout`")
        return self

    @property
    def job(self) -> str | None:
        """The one whose artifacts it is."""
        return split_job_source(self.source)[0] if self.source.startswith(JOB) else None


def upload_hashes(items: Iterable[Input | Upload]) -> list[str]:
    return sorted({item.source.removeprefix(UPLOAD) for item in items if item.source.startswith(UPLOAD)})
