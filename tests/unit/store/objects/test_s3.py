"""What can be shown of the S3 backend without a server."""

import base64
import hashlib
import io
import threading
from unittest.mock import Mock

import pytest
from botocore.exceptions import ClientError
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.errors import Forbidden, Unavailable
from sandfleet_store.objects.s3_client import translate_reply
from sandfleet_store.objects.s3_upload import SMALLEST_PART, part_size, upload


@given(st.integers(0, 5 << 40))
def test_parts_stay_within_the_limits_of_s3(size):
    assert 5 << 20 <= part_size(size) <= 5 << 30
    assert part_size(size) * 10_000 >= size


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [(503, "SlowDown", Unavailable), (400, "RequestTimeout", Unavailable), (400, "ExpiredToken", Forbidden)],
)
def test_refusals_say_whether_to_retry(status, code, kind):
    assert type(translate_reply("s3://bucket/a", status, code, "", foreign=False)) is kind


class ForgetfulServer:
    """Says that the upload is gone when asked to complete it, having finished it or not."""

    def __init__(self, finished):
        self.finished, self.aborted, self.meta = finished, False, Mock()

    def create_multipart_upload(self, Metadata, **_):
        self.metadata = Metadata
        return {"UploadId": "1"}

    def upload_part(self, **_):
        return {"ETag": "tag"}

    def complete_multipart_upload(self, **_):
        raise ClientError({"Error": {"Code": "NoSuchUpload"}}, "CompleteMultipartUpload")

    def head_object(self, **_):
        return {"Metadata": self.metadata if self.finished else {"sha256": "of an older object"}}

    def abort_multipart_upload(self, **_):
        self.aborted = True


def test_a_lost_completion_reply_counts_only_if_the_object_is_there():
    def send(server):
        upload(server, "bucket", "a", io.BytesIO(bytes(SMALLEST_PART + 1)), None, threading.Event())

    send(finished := ForgetfulServer(finished=True))
    with pytest.raises(ClientError):
        send(swept := ForgetfulServer(finished=False))
    assert (finished.aborted, swept.aborted) == (False, True)


def test_a_file_that_shrinks_after_hashing_is_not_stored_short(tmp_path):
    class ShrinksAfterHashing(io.BufferedRandom):
        def fileno(self):  # asked for once the hashing is over
            self.truncate(SMALLEST_PART)
            return self.raw.fileno()

    class CheckingServer(ForgetfulServer):
        def upload_part(self, Body, ContentMD5, **_):
            if base64.b64decode(ContentMD5) != hashlib.md5(Body.read()).digest():
                raise ClientError({"Error": {"Code": "BadDigest"}}, "UploadPart")
            return {"ETag": "tag"}

    (tmp_path / "file").write_bytes(bytes(2 * SMALLEST_PART))
    server = CheckingServer(finished=True)
    with (
        ShrinksAfterHashing(io.FileIO(str(tmp_path / "file"), "r+")) as file,
        pytest.raises(ClientError, match="BadDigest"),
    ):
        upload(server, "bucket", "a", file, None, threading.Event())
    assert server.aborted


def test_a_file_whose_name_is_removed_is_still_sent_whole(tmp_path):
    class RecordingServer(ForgetfulServer):
        def upload_part(self, Body, PartNumber, **_):
            parts[PartNumber] = Body.read()
            return {"ETag": "tag"}

    parts, data = {}, bytes(SMALLEST_PART) + b"end"
    (tmp_path / "file").write_bytes(data)
    with open(tmp_path / "file", "rb") as file:
        (tmp_path / "file").unlink()
        upload(RecordingServer(finished=True), "bucket", "a", file, None, threading.Event())
    assert parts[1] + parts[2] == data
