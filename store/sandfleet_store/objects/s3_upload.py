"""Uploads to S3: hashed first, then streamed, in parts when large."""

import base64
import hashlib
import io
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import structlog
from botocore.exceptions import BotoCoreError, ClientError

from sandfleet_store.objects.backend import CHUNK, UploadCancelled, require_digest
from sandfleet_store.objects.s3_client import error_code

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

log = structlog.get_logger()

SHA256_METADATA = "sha256"
SMALLEST_PART = 8 * CHUNK
_MOST_PARTS = 10_000  # S3's limit
_PARTS_AT_ONCE = 4


def part_size(size: int) -> int:
    return max(SMALLEST_PART, math.ceil(size / _MOST_PARTS / CHUNK) * CHUNK)


@dataclass(frozen=True)
class _Part:
    number: int
    start: int
    size: int
    md5: str


class Upload:
    """One object on its way to a bucket.

    Each part's MD5 is taken in the same pass as the SHA-256 of the whole. So a server that checks
    Content-MD5 also refuses a file that changed after it was hashed.
    """

    def __init__(self, client: "S3Client", bucket: str, key: str, source: BinaryIO, stop: Event) -> None:
        self._client = client
        self._object: dict[str, Any] = {"Bucket": bucket, "Key": key}
        self._source = source
        self._source_lock = Lock()
        self._stop = stop

    def run(self, sha256: str | None) -> None:
        digest, parts = self._hash()
        require_digest(f"the file for {self._object['Key']}", digest, sha256)
        if len(parts) == 1:
            self._client.put_object(
                **self._object, **self._body(parts[0]), Metadata={SHA256_METADATA: digest}
            )
        else:
            self._send_in_parts(digest, parts)

    def _hash(self) -> tuple[str, list[_Part]]:
        size = self._source.seek(0, io.SEEK_END)
        step = part_size(size)
        whole = hashlib.sha256()
        parts = []
        for number, start in enumerate(range(0, max(size, 1), step), start=1):
            self._check_wanted()
            md5 = hashlib.md5(usedforsecurity=False)
            window = _Window(self._source, self._source_lock, start, min(step, size - start))
            while chunk := window.read(CHUNK):
                whole.update(chunk)
                md5.update(chunk)
            parts.append(_Part(number, start, window.tell(), base64.b64encode(md5.digest()).decode()))
        return whole.hexdigest(), parts

    def _send_in_parts(self, digest: str, parts: list[_Part]) -> None:
        created = self._client.create_multipart_upload(**self._object, Metadata={SHA256_METADATA: digest})
        upload = created["UploadId"]
        try:
            # A failure cancels the parts that wait. Leaving the block waits for those in flight,
            # which could otherwise arrive after the abort and stay.
            with ThreadPoolExecutor(_PARTS_AT_ONCE, thread_name_prefix="objects-part") as threads:
                sent = list(threads.map(lambda part: self._send_part(upload, part), parts))
            self._check_wanted()
            self._complete(upload, digest, sent)
        except BaseException:
            self._abort(upload)
            raise

    def _send_part(self, upload: str, part: _Part) -> "CompletedPartTypeDef":
        self._check_wanted()
        reply = self._client.upload_part(
            **self._object, **self._body(part), UploadId=upload, PartNumber=part.number
        )
        return {"PartNumber": part.number, "ETag": reply["ETag"]}

    def _complete(self, upload: str, digest: str, parts: "list[CompletedPartTypeDef]") -> None:
        try:
            self._client.complete_multipart_upload(
                **self._object, UploadId=upload, MultipartUpload={"Parts": parts}
            )
        except ClientError as error:
            # When the reply to a completion is lost, its retry finds the upload gone.
            if error_code(error) != "NoSuchUpload" or self._stored_digest() != digest:
                raise

    def _stored_digest(self) -> str | None:
        try:
            return stored_digest(self._client.head_object(**self._object)["Metadata"])
        except ClientError:
            return None

    def _abort(self, upload: str) -> None:
        try:
            self._client.abort_multipart_upload(**self._object, UploadId=upload)
        except (BotoCoreError, ClientError) as error:
            log.warning("could not abort an upload", key=self._object["Key"], error=str(error))

    def _body(self, part: _Part) -> dict[str, Any]:
        window = _Window(self._source, self._source_lock, part.start, part.size)
        return {"Body": cast(BinaryIO, window), "ContentLength": part.size, "ContentMD5": part.md5}

    def _check_wanted(self) -> None:
        if self._stop.is_set():
            raise UploadCancelled


def stored_digest(metadata: dict[str, str]) -> str | None:
    """Return the SHA-256 stored with an object. Servers differ in the case of its name."""
    return next((value for name, value in metadata.items() if name.lower() == SHA256_METADATA), None)


class _Window(io.RawIOBase):
    """A stretch of a shared file as a file of its own, which boto3 can rewind for a retry."""

    def __init__(self, source: BinaryIO, lock: Lock, start: int, size: int) -> None:
        self._source = source
        self._lock = lock
        self._start = start
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        with self._lock:
            self._source.seek(self._start + self._position)
            data = self._source.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
