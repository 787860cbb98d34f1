"""The S3 client that a store shares with its views of foreign buckets."""

from threading import Lock
from typing import TYPE_CHECKING

from sandfleet_store.objects.backend import Addressing, ObjectBackend
from sandfleet_store.objects.threads import StoreThreads

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class Buckets:
    """Loads boto3 on first use, since that is slow and a folder store seldom needs it."""

    def __init__(self, addressing: Addressing) -> None:
        self.threads = StoreThreads()  # for foreign buckets, which must not hold up the fleet's own objects
        self._addressing = addressing
        self._client: S3Client | None = None
        self._lock = Lock()

    def backend(self, bucket: str, prefix: str = "", *, foreign: bool) -> ObjectBackend:
        from sandfleet_store.objects.s3 import S3Backend
        from sandfleet_store.objects.s3_client import make_client

        with self._lock:
            self._client = self._client or make_client(self._addressing)
        return S3Backend(self._client, bucket, prefix, foreign=foreign)

    def close(self) -> None:
        self.threads.close()
        if self._client is not None:
            self._client.close()
