"""Objects beneath a prefix of an S3 bucket."""

import re
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, suppress
from threading import Event
from typing import TYPE_CHECKING, Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from sandfleet.errors import NotFound, SandfleetError, Unavailable
from sandfleet_store.objects.backend import CHUNK, ObjectInfo, verified
from sandfleet_store.objects.s3_client import (
    TRIES,
    error_code,
    error_status,
    translate_errors,
    translate_reply,
)
from sandfleet_store.objects.s3_upload import stored_digest, upload

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import GetObjectOutputTypeDef, MultipartUploadTypeDef

_SHA256 = re.compile(r"[0-9a-f]{64}")


class S3Backend:
    def __init__(self, client: "S3Client", bucket: str, prefix: str, *, foreign: bool) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = prefix
        self._foreign = foreign

    def put(self, key: str, source: BinaryIO, sha256: str | None, stop: Event) -> None:
        with self._translated_errors(key):
            upload(self._client, self._bucket, self._prefix + key, source, sha256, stop)

    def read(self, key: str, offset: int, sha256: str | None) -> Generator[bytes, None, None]:
        with self._translated_errors(key):
            try:
                reply = self._get(key, offset)
            except ClientError as error:
                if error_status(error) == 416:  # the offset is at or past the end, as a file allows
                    return
                raise
            if reply.get("ETag") == '""' and not reply["ContentLength"]:  # SeaweedFS's answer for a folder
                reply["Body"].close()
                raise NotFound(f"There is no object {self._uri(key)}.")
            # Other programs use the same metadata name, some for base64.
            stored = stored_digest(reply["Metadata"]) or ""
            if sha256 is None and offset == 0 and _SHA256.fullmatch(stored):
                sha256 = stored
            with closing(self._resuming(key, offset, reply)) as chunks:
                yield from verified(chunks, self._uri(key), sha256)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with self._translated_errors(key):
            try:
                with closing(self._get(key, offset, last=offset + size - 1)["Body"]) as body:
                    return body.read()[:size]
            except ClientError as error:
                if error_status(error) == 416:
                    return b""
                raise
            except (BotoCoreError, HTTPError) as error:
                raise Unavailable(f"The download of {self._uri(key)} broke off: {error}") from error

    def stat(self, key: str) -> ObjectInfo | None:
        with self._translated_errors(key):
            try:
                reply = self._client.head_object(Bucket=self._bucket, Key=self._prefix + key)
            except ClientError as error:
                if error_status(error) == 404:
                    return None
                raise
        return ObjectInfo(key, reply["ContentLength"], reply["LastModified"].timestamp(), reply.get("ETag"))

    def scan(self, prefix: str) -> Generator[list[ObjectInfo], None, None]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._translated_errors(prefix):
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                yield [
                    ObjectInfo(
                        item["Key"].removeprefix(self._prefix),
                        item["Size"],
                        item["LastModified"].timestamp(),
                        item.get("ETag"),
                    )
                    for item in page.get("Contents", [])
                ]

    def delete(self, key: str) -> None:
        # S3 answers 204 for a missing object, and Google 404.
        with suppress(NotFound), self._translated_errors(key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def delete_prefix(self, prefix: str) -> None:
        for page in filter(None, self.scan(prefix)):
            with self._translated_errors(prefix):
                reply = self._client.delete_objects(
                    Bucket=self._bucket,
                    Delete={"Objects": [{"Key": self._prefix + info.key} for info in page], "Quiet": True},
                )
            if failures := [each for each in reply.get("Errors", []) if each.get("Code") != "NoSuchKey"]:
                code, message = failures[0].get("Code", ""), failures[0].get("Message", "")
                raise translate_reply(self._uri(prefix), 500, code, message, foreign=self._foreign)

    def abort_uploads(self, before: float) -> int:
        pages = self._client.get_paginator("list_multipart_uploads")
        with self._translated_errors(""):
            return sum(
                self._abort_if_stale(each, before)
                for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix)
                for each in page.get("Uploads", [])
            )

    def _abort_if_stale(self, upload: "MultipartUploadTypeDef", before: float) -> bool:
        which: dict[str, Any] = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
        try:
            # SeaweedFS does not say when an upload began. One with no part yet holds no bytes.
            times = [part["LastModified"] for part in self._client.list_parts(**which).get("Parts", [])]
            if "Initiated" in upload:
                times.append(upload["Initiated"])
            if not times or max(times).timestamp() >= before:
                return False
            self._client.abort_multipart_upload(**which)
        except ClientError as error:
            if error_code(error) == "NoSuchUpload":  # it ended meanwhile
                return False
            raise
        return True

    def _get(
        self, key: str, offset: int, etag: str | None = None, last: int | None = None
    ) -> "GetObjectOutputTypeDef":
        conditions: dict[str, Any] = {"IfMatch": etag} if etag else {}
        if offset or last is not None:
            conditions["Range"] = f"bytes={offset}-{'' if last is None else last}"
        reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, **conditions)
        if offset and not reply.get("ContentRange", "").startswith(f"bytes {offset}-"):
            reply["Body"].close()
            raise SandfleetError(
                f"The server of {self._uri(key)} ignores byte ranges, which Sandfleet needs."
            )
        return reply

    def _resuming(
        self, key: str, offset: int, reply: "GetObjectOutputTypeDef"
    ) -> Generator[bytes, None, None]:
        """Yield a reply's body, asking for the rest of the same version whenever it breaks off."""
        etag, end = reply.get("ETag"), offset + reply["ContentLength"]
        breaks = 0
        while True:
            try:
                with closing(reply["Body"]) as body:
                    while chunk := body.read(CHUNK):
                        offset += len(chunk)
                        breaks = 0
                        yield chunk
                return
            except (BotoCoreError, HTTPError) as error:
                if offset == end:
                    return
                breaks += 1
                if breaks == TRIES:
                    raise Unavailable(f"The download of {self._uri(key)} keeps breaking: {error}") from error
            reply = self._get(key, offset, etag)

    def _uri(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}"

    def _translated_errors(self, key: str) -> AbstractContextManager[None]:
        return translate_errors(self._uri(key), foreign=self._foreign)
