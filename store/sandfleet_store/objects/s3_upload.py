"""Uploads to S3. The source is hashed first, and boto3's transfer manager sends a large one in parts.

Each part's MD5 is taken in the same pass as the SHA-256 of the whole. So a server that checks Content-MD5
also refuses a file that changed after it was hashed.
"""

import base64
import hashlib
import io
import math
from contextlib import suppress
from threading import Event
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError
from s3transfer.subscribers import BaseSubscriber

from sandfleet_store.objects.backend import CHUNK, raise_if_cancelled, require_digest
from sandfleet_store.objects.s3_client import error_code

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

SHA256_METADATA = "sha256"
SMALLEST_PART = 8 * CHUNK
_MAX_PARTS = 10_000  # S3's limit
_PARTS_AT_ONCE = 4


def part_size(size: int) -> int:
    return max(SMALLEST_PART, math.ceil(size / _MAX_PARTS / CHUNK) * CHUNK)


def stored_digest(metadata: dict[str, str]) -> str | None:
    """Return the SHA-256 stored with an object. Servers differ in the case of its name."""
    return next((value for name, value in metadata.items() if name.lower() == SHA256_METADATA), None)


def upload(
    client: "S3Client", bucket: str, key: str, source: BinaryIO, sha256: str | None, stop: Event
) -> None:
    size = source.seek(0, io.SEEK_END)
    step, whole, md5s = part_size(size), hashlib.sha256(), []
    source.seek(0)
    for _ in range(0, max(size, 1), step):
        raise_if_cancelled(stop)
        md5 = hashlib.md5(usedforsecurity=False)
        for _ in range(step // CHUNK):
            whole.update(chunk := source.read(CHUNK))
            md5.update(chunk)
        md5s.append(base64.b64encode(md5.digest()).decode())
    require_digest(f"the file for {key}", digest := whole.hexdigest(), sha256)
    source.seek(0)
    metadata = {SHA256_METADATA: digest}
    if len(md5s) == 1:  # most objects, for which the transfer manager's threads would only cost time
        client.put_object(Bucket=bucket, Key=key, Body=source, ContentMD5=md5s[0], Metadata=metadata)
        return
    # Given a path, boto3 streams each part. Given an open file, it would hold the parts in memory.
    # This path leads to the file that was hashed, even once its name is removed or reused.
    body = source if isinstance(source, io.BytesIO) else f"/proc/self/fd/{source.fileno()}"
    config = TransferConfig(
        step, _PARTS_AT_ONCE, multipart_chunksize=step, preferred_transfer_client="classic"
    )
    checked = cast("S3Client", _CheckedClient(client, digest, md5s, stop))
    with create_transfer_manager(checked, config) as manager:
        manager.upload(body, bucket, key, {"Metadata": metadata}, [_HashedSize(size)]).result()


class _HashedSize(BaseSubscriber):
    """Without it, boto3 measures the file again, and would store what is left of one that shrank."""

    def __init__(self, size: int) -> None:
        self._size = size

    def on_queued(self, future: Any, **_: Any) -> None:
        future.meta.provide_transfer_size(self._size)


class _CheckedClient:
    """The client of one multipart upload. If a call raises, the transfer manager aborts the upload."""

    def __init__(self, client: "S3Client", sha256: str, md5s: list[str], stop: Event) -> None:
        self._client, self._sha256, self._md5s, self._stop = client, sha256, md5s, stop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def upload_part(self, **request: Any) -> object:
        raise_if_cancelled(self._stop)
        return self._client.upload_part(**request, ContentMD5=self._md5s[request["PartNumber"] - 1])

    def complete_multipart_upload(self, **request: Any) -> None:
        raise_if_cancelled(self._stop)
        try:
            self._client.complete_multipart_upload(**request)
        except ClientError as error:
            # When the reply to a completion is lost, its retry finds the upload gone.
            if error_code(error) == "NoSuchUpload":
                with suppress(ClientError):
                    head = self._client.head_object(Bucket=request["Bucket"], Key=request["Key"])
                    if stored_digest(head["Metadata"]) == self._sha256:
                        return
            raise
