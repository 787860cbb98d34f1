"""Opens the object store that a URL names."""

from pathlib import Path
from typing import get_args
from urllib.parse import unquote

from sandfleet.errors import InvalidRequest
from sandfleet_store.objects import keys
from sandfleet_store.objects.backend import Addressing, ObjectBackend
from sandfleet_store.objects.buckets import Buckets
from sandfleet_store.objects.folder import FolderBackend
from sandfleet_store.objects.store import ObjectStore
from sandfleet_store.objects.threads import StoreThreads


def open_store(url: str, *, addressing: Addressing = "auto") -> ObjectStore:
    """Open `file:///folder` or `s3://bucket/prefix`. Call `check` to learn whether it works.

    For S3 this loads boto3 and finds credentials the usual AWS way, so call it at start-up.
    """
    if addressing not in get_args(Addressing):
        raise InvalidRequest(f"The S3 addressing style must be auto, path or virtual, not {addressing!r}.")
    buckets = Buckets(addressing)
    backend: ObjectBackend
    if url.startswith("file:///") and url.removeprefix("file:").strip("/"):
        root = Path(unquote(url.removeprefix("file://")))
        base_uri, backend = root.as_uri(), FolderBackend(root)
    elif url.startswith("s3://"):
        bucket, prefix = _split_s3(url)
        base_uri = f"s3://{bucket}/{prefix}".removesuffix("/")
        backend = buckets.backend(bucket, prefix, foreign=False)
    else:
        # The URL is not quoted, as a mistaken one may hold credentials.
        raise InvalidRequest("The store URL must look like file:///absolute/folder or s3://bucket/prefix.")
    return ObjectStore(base_uri, lambda: backend, StoreThreads(), buckets)


def store_endpoints(url: str, *, addressing: Addressing = "auto") -> list[str]:
    """The URLs at which the store is reached, by whichever AWS variable or file. A folder has none."""
    if not url.startswith("s3://"):
        return []
    from sandfleet_store.objects.s3_client import endpoints

    return endpoints(_split_s3(url)[0], addressing)


def _split_s3(url: str) -> tuple[str, str]:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if ":" in bucket or "@" in bucket or "?" in url:
        raise InvalidRequest(
            "The store URL must be just s3://bucket/prefix. Give the server in AWS_ENDPOINT_URL, "
            "and credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    keys.check_bucket(bucket)
    if prefix := prefix.rstrip("/"):
        keys.check_key(prefix)
        prefix += "/"
    return bucket, prefix
