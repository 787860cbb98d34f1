"""A boto3 client that suits any S3 server, and its errors in Sandfleet's terms."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import boto3
from botocore import UNSIGNED, exceptions
from botocore.awsrequest import AWSRequest
from botocore.config import Config

from sandfleet.errors import Conflict, Forbidden, InvalidRequest, NotFound, SandfleetError, Unavailable
from sandfleet_store.objects.backend import Addressing, Corrupt
from sandfleet_store.objects.threads import THREADS

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

TRIES = 3
_CONNECT_TIMEOUT = 3
_READ_TIMEOUT = 20

_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do in this bucket."
_REFUSED_CREDENTIALS = {"ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
_DAMAGED_IN_TRANSIT = {"BadDigest", "InvalidDigest", "XAmzContentSHA256Mismatch"}
_TRANSIENT = {
    "RequestTimeout",
    "IncompleteBody",
    "OperationAborted",
    "NoSuchUpload",
    "InternalError",
    "SlowDown",
}


def make_client(addressing: Addressing, *, signed: bool = True) -> "S3Client":
    config = Config(
        connect_timeout=_CONNECT_TIMEOUT,
        read_timeout=_READ_TIMEOUT,
        retries={"mode": "standard", "total_max_attempts": TRIES},
        max_pool_connections=2 * THREADS,
        tcp_keepalive=True,
        s3={"addressing_style": addressing},
        # boto3's default checksums frame the body in chunks, which many servers refuse or store
        # as part of the object. Content-MD5 and our own SHA-256 take their place.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    if not signed:
        config = config.merge(Config(signature_version=UNSIGNED))
    try:
        client = boto3.Session().client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InvalidRequest(f"The AWS settings are invalid: {error}") from error
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
    return client


def endpoints(bucket: str, addressing: Addressing) -> list[str]:
    """The server's URL, and the bucket's, which may be on a host of its own. This needs no credentials."""
    with closing(make_client(addressing, signed=False)) as client:
        return [client.meta.endpoint_url, client.generate_presigned_url("head_bucket", {"Bucket": bucket})]


def error_code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def error_status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


@contextmanager
def translate_errors(uri: str, *, foreign: bool) -> Iterator[None]:
    """Turn boto3's errors about `uri` into Sandfleet's."""
    try:
        yield
    except exceptions.ClientError as error:
        message = error.response.get("Error", {}).get("Message", "")
        raise translate_reply(
            uri, error_status(error), error_code(error), message, foreign=foreign
        ) from error
    except exceptions.NoCredentialsError as error:
        raise Forbidden(f"There are no AWS credentials for {uri}. {_CREDENTIALS}") from error
    except exceptions.ParamValidationError as error:
        raise InvalidRequest(f"S3 cannot address {uri}: {error}") from error
    except exceptions.BotoCoreError as error:
        raise Unavailable(f"Cannot reach {uri}: {error}") from error


def translate_reply(uri: str, status: int, code: str, message: str, *, foreign: bool) -> SandfleetError:
    answer = f"{code}: {message}"
    if code == "NoSuchBucket":
        # A caller that heard NotFound of the fleet's own bucket would give its objects up for lost.
        kind = NotFound if foreign else Unavailable
        return kind(f"The bucket of {uri} does not exist. Create it, or correct the address.")
    if code in _REFUSED_CREDENTIALS:
        return Forbidden(f"The S3 server refused the credentials for {uri} ({answer}). {_CREDENTIALS}")
    if status in (401, 403) or code == "AccessDenied":
        return Forbidden(f"Access to {uri} is denied ({answer}). {_CREDENTIALS}")
    if code in _DAMAGED_IN_TRANSIT:
        return Corrupt(f"The bytes for {uri} changed on their way to the S3 server ({answer}).")
    if status >= 500 or status in (408, 429) or code in _TRANSIENT:
        return Unavailable(f"The S3 server cannot serve {uri} for now ({answer}).")
    if status == 404:
        return NotFound(f"There is no object {uri}.")
    if status in (409, 412):
        return Conflict(f"{uri} was replaced while in use, or clashes with another key ({answer}).")
    return SandfleetError(
        f"The S3 server refused a request for {uri} ({answer}). "
        "Check AWS_ENDPOINT_URL, AWS_DEFAULT_REGION and the addressing style."
    )


def _add_content_md5(request: AWSRequest, **_: Any) -> None:
    # boto3 now sends a CRC here, but older servers insist on the MD5.
    if isinstance(request.body, bytes) and "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
