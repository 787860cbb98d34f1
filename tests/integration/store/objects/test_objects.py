"""What both object stores promise, then what only S3 can get wrong."""

import asyncio
import hashlib
import random
import secrets
import socket
import threading
import tracemalloc
from contextlib import aclosing, closing, suppress

import pytest

from sandfleet.errors import Conflict, Forbidden, HostError, InvalidRequest, NotFound, Unavailable
from sandfleet_store.objects import Corrupt, open_store
from sandfleet_store.objects.backend import CHUNK
from sandfleet_store.objects.s3_upload import SMALLEST_PART
from tests.support.processes import scaled, wait_until
from tests.support.s3 import S3Server

MEDIUM = random.Random(1).randbytes(3 * CHUNK + 17)
LARGE = random.Random(2).randbytes(2 * SMALLEST_PART + 17)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        server.wait_until_warm()
        yield server


@pytest.fixture
def aws(server, monkeypatch):
    """Point the AWS variables at the test's server, and give a client that bypasses the store."""
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    with closing(server.client()) as client:
        yield client


@pytest.fixture
def seaweed(server):
    if not server.real:
        pytest.skip("needs SeaweedFS: moto checks neither credentials nor digests, and keeps no data")


@pytest.fixture
def prefix():
    return secrets.token_hex(4)


@pytest.fixture
async def stores():
    opened = []
    yield lambda url: opened.append(open_store(url)) or opened[-1]
    for store in opened:
        await store.close()


@pytest.fixture
def s3(aws, server, prefix, stores):
    return stores(server.url(prefix))


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, stores):
    return request.getfixturevalue("s3") if request.param == "s3" else stores(f"file://{tmp_path}/objects")


@pytest.fixture
def large_file(tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    return tmp_path / "large"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


async def keys(store, prefix=""):
    return sorted([info.key async for info in store.list(prefix)])


async def received_before(error, chunks):
    received = bytearray()

    async def receive():
        async for chunk in chunks:
            received.extend(chunk)

    with pytest.raises(error):
        await receive()
    return received


def on(store, event, handler):
    """Run a handler on one of botocore's events, to meddle with a request at a known moment."""
    store._buckets._client.meta.events.register(event, handler)


def unfinished(aws, prefix):
    return aws.list_multipart_uploads(Bucket=S3Server.bucket, Prefix=prefix).get("Uploads", [])


async def test_a_range_ends_where_its_object_does(store):
    await store.put_bytes("a", b"0123456789")
    ranges = {(0, 3): b"012", (4, 1): b"4", (8, 5): b"89", (10, 1): b"", (99, 1): b"", (2, 0): b""}
    assert {asked: await store.read_range("a", *asked) for asked in ranges} == ranges
    with pytest.raises(NotFound):
        await store.read_range("b", 0, 1)


@pytest.mark.parametrize("data", [b"", b"hello", MEDIUM], ids=len)
async def test_bytes_come_back_the_same(store, data):
    await store.put_bytes("a/b", data)
    assert await store.get_bytes("a/b") == data
    assert await joined(store.read("a/b", sha256=sha256(data))) == data


async def test_a_large_file_comes_back_the_same(store, large_file):
    await store.put_file("large", large_file, sha256=sha256(LARGE))
    assert sha256(await joined(store.read("large"))) == sha256(LARGE)


async def test_memory_stays_far_below_the_size_of_a_file(store, tmp_path):
    size = 96 * CHUNK
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    tracemalloc.start()
    try:
        await store.put_file("sparse", tmp_path / "sparse")
        assert sum([len(chunk) async for chunk in store.read("sparse")]) == size
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "key", ["a b/c+d", "100%/%2F?x=1#y", "naïve/数据", "<a>&'\"", ".hidden/...", "x" * 255]
)
async def test_awkward_keys_are_stored_listed_and_deleted(store, key):
    await store.put_bytes(key, b"1")
    assert await store.get_bytes(key) == b"1"
    assert await keys(store) == [key]
    await store.delete_prefix(key)
    assert await store.stat(key) is None


@pytest.mark.parametrize("key", ["", "/etc/passwd", "../x", "a/../../x", "a//b", "a/", "a\0b", ".uploads/x"])
async def test_bad_keys_are_refused(store, key):
    for call in (lambda: store.put_bytes(key, b""), lambda: store.get_bytes(key), lambda: store.delete(key)):
        with pytest.raises(InvalidRequest):
            await call()


@pytest.mark.parametrize("key", ["missing", "folder", "folder/object/below"])
async def test_only_objects_exist(store, key):
    await store.put_bytes("folder/object", b"1")
    assert await store.stat(key) is None
    with pytest.raises(NotFound, match=key):
        await store.get_bytes(key)
    await store.delete(key)
    assert await keys(store) == ["folder/object"]


async def test_stat_and_list_describe_an_object(store, tmp_path):
    await store.put_bytes("a", b"hello")
    (listed,) = [info async for info in store.list("")]
    for info in (listed, await store.stat("a")):
        assert (info.key, info.size) == ("a", 5)
        assert info.modified == pytest.approx(tmp_path.stat().st_mtime, abs=1800)


@pytest.mark.parametrize("offset", [1, CHUNK + 5, len(MEDIUM), len(MEDIUM) + 1])
@pytest.mark.parametrize("digest", [None, sha256(MEDIUM)], ids=["plain", "verified"])
async def test_a_read_starts_at_its_offset(store, offset, digest):
    await store.put_bytes("a", MEDIUM)
    assert await joined(store.read("a", offset=offset, sha256=digest)) == MEDIUM[offset:]


@pytest.mark.parametrize("data", [b"hello", MEDIUM], ids=len)
async def test_a_reader_never_gets_the_whole_of_the_wrong_bytes(store, data):
    await store.put_bytes("a", data)
    assert len(await received_before(Corrupt, store.read("a", sha256=sha256(b"other")))) < len(data)


async def test_a_failed_put_keeps_the_old_object(store, large_file):
    await store.put_bytes("a", b"old")
    with pytest.raises(Corrupt):
        await store.put_file("a", large_file, sha256=sha256(b"other"))
    with pytest.raises(HostError, match="absent"):
        await store.put_file("a", large_file.with_name("absent"))
    assert await store.get_bytes("a") == b"old"


async def test_readers_see_one_whole_version_during_overwrites(store):
    versions = [bytes([n]) * 200_000 for n in range(8)]
    await store.put_bytes("a", versions[0])

    async def overwrite():
        for version in versions:
            await store.put_bytes("a", version)

    writer = asyncio.create_task(overwrite())
    while not writer.done():
        assert await store.get_bytes("a") in versions
    await writer
    assert await store.get_bytes("a") == versions[-1]


async def test_prefixes_match_as_text(store):
    for key in ("jobs/1/a", "jobs/1/b/c", "jobs/10/a", "other"):
        await store.put_bytes(key, b"1")
    assert await keys(store, "jobs/1") == ["jobs/1/a", "jobs/1/b/c", "jobs/10/a"]
    assert await keys(store, "jobs/1/") == ["jobs/1/a", "jobs/1/b/c"]
    assert await keys(store, "nothing/") == []
    await store.delete_prefix("jobs/1/")
    await store.delete_prefix("nothing/")
    with pytest.raises(InvalidRequest):
        await store.delete_prefix("")
    assert await keys(store) == ["jobs/10/a", "other"]


@pytest.mark.full
async def test_listing_and_deleting_go_past_one_page(store):
    names = [f"many/{n:04}" for n in range(1100)]
    await asyncio.gather(*(store.put_bytes(name, b"1") for name in names))
    assert await keys(store, "many/") == names
    await store.delete_prefix("many/")
    assert await keys(store) == []


async def test_check_leaves_nothing_behind(store):
    await store.check()
    assert await keys(store) == []


async def test_five_bytes_go_to_s3_without_chunked_checksums(s3, aws, prefix):
    sent = []
    on(s3, "before-send.s3.PutObject", lambda request, **_: sent.append(request.headers))
    await s3.put_bytes("five", b"hello")
    names = {name.lower() for name in sent[0]}
    assert "content-md5" in names
    assert not names & {"content-encoding", "transfer-encoding", "x-amz-trailer", "x-amz-checksum-crc32"}
    assert aws.get_object(Bucket=S3Server.bucket, Key=f"{prefix}/five")["Body"].read() == b"hello"
    assert s3.uri("five") == f"s3://sandfleet/{prefix}/five"


async def test_a_large_file_goes_in_parts_with_its_digest(s3, aws, prefix, large_file):
    await s3.put_file("large", large_file)
    head = aws.head_object(Bucket=S3Server.bucket, Key=f"{prefix}/large")
    assert head["ETag"].endswith('-3"')
    assert list(head["Metadata"].values()) == [sha256(LARGE)]


async def test_bytes_that_differ_from_their_stored_digest_are_refused(s3, aws, prefix):
    aws.put_object(Bucket=S3Server.bucket, Key=f"{prefix}/a", Body=b"rot", Metadata={"sha256": sha256(b"ok")})
    with pytest.raises(Corrupt):
        await s3.get_bytes("a")


@pytest.mark.usefixtures("seaweed")
@pytest.mark.parametrize("data", [MEDIUM, LARGE], ids=len)
async def test_the_server_refuses_a_file_that_changed_after_hashing(s3, aws, prefix, tmp_path, data):
    path = tmp_path / "changing"
    path.write_bytes(data)
    for first_request in ("PutObject", "CreateMultipartUpload"):
        on(s3, f"before-parameter-build.s3.{first_request}", lambda **_: path.write_bytes(data[::-1]))
    with pytest.raises(Corrupt):
        await s3.put_file("a", path)
    assert await s3.stat("a") is None
    assert unfinished(aws, prefix) == []


async def test_a_cancelled_upload_is_aborted(s3, aws, prefix, large_file):
    sent_a_part, cancelled = threading.Event(), threading.Event()

    def hold(**_):
        sent_a_part.set()
        cancelled.wait(scaled(60))

    on(s3, "after-call.s3.UploadPart", hold)
    upload = asyncio.create_task(s3.put_file("large", large_file))
    assert await asyncio.to_thread(sent_a_part.wait, scaled(60))
    assert len(unfinished(aws, prefix)) == 1
    (stop,) = s3._threads._stops
    upload.cancel()
    assert await asyncio.to_thread(stop.wait, scaled(60))
    cancelled.set()
    with pytest.raises(asyncio.CancelledError):
        await upload
    await asyncio.to_thread(wait_until, lambda: not unfinished(aws, prefix), "the abort")
    assert await s3.stat("large") is None


async def test_stale_uploads_are_aborted_only_beneath_the_prefix(s3, aws, prefix):
    for key in (f"{prefix}/left", f"{prefix}-neighbour/left"):
        where = {"Bucket": S3Server.bucket, "Key": key}
        upload = aws.create_multipart_upload(**where)["UploadId"]
        aws.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"part")
    assert await s3.abort_stale_uploads(3600) == 0
    assert await s3.abort_stale_uploads(0) == 1
    assert [upload["Key"] for upload in unfinished(aws, prefix)] == [f"{prefix}-neighbour/left"]


class BreakingRelay:
    """Relays to the server on loopback, and cuts each connection `limit` bytes after its first headers."""

    def __init__(self, port, limit):
        self.port, self.limit, self.cuts = port, limit, 0

    async def __call__(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        requests = asyncio.create_task(self.copy(client_reader, writer, 1 << 40))
        with suppress(asyncio.IncompleteReadError):
            client_writer.write(await reader.readuntil(b"\r\n\r\n"))
        cut = await self.copy(reader, client_writer, self.limit)
        self.cuts += cut
        requests.cancel()

    async def copy(self, reader, writer, left):
        with closing(writer), suppress(ConnectionError):
            while left and (data := await reader.read(min(left, CHUNK))):
                left -= len(data)
                writer.write(data)
                await writer.drain()
        return not left


@pytest.fixture
async def relayed(aws, server, prefix, stores, monkeypatch):
    relay = BreakingRelay(server.port, limit=CHUNK + 5000)
    with closing(await asyncio.start_server(relay, "127.0.0.1", 0, family=socket.AF_INET)) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        store = stores(server.url(prefix))
        yield store, relay
        await store.close()


async def test_a_read_continues_after_broken_connections(relayed):
    store, relay = relayed
    await store.put_bytes("a", MEDIUM)
    assert await joined(store.read("a", sha256=sha256(MEDIUM))) == MEDIUM
    assert relay.cuts >= 2


async def test_a_read_that_makes_no_progress_gives_up(s3, relayed):
    store, relay = relayed
    relay.limit = 0
    await s3.put_bytes("a", MEDIUM)
    with pytest.raises(Unavailable, match="keeps breaking"):
        await store.get_bytes("a")


async def test_a_continued_read_never_mixes_two_versions(relayed):
    store, _ = relayed
    await store.put_bytes("a", MEDIUM)
    async with aclosing(store.read("a", offset=1)) as chunks:
        first = await anext(chunks)
        await store.put_bytes("a", MEDIUM[::-1])
        assert MEDIUM[1:].startswith(first + await received_before(Conflict, chunks))


async def test_a_404_to_a_delete_means_that_the_object_is_gone(s3):
    """Google's store answers so. No server here does, so its answers are rewritten."""

    def missing_object(http_response, parsed, **_):
        http_response.status_code = parsed["ResponseMetadata"]["HTTPStatusCode"] = 404
        parsed["Error"] = {"Code": code, "Message": "The specified key does not exist."}

    def missing_among_many(parsed, **_):
        parsed["Errors"] = [{"Key": "a/b", "Code": "NoSuchKey"}]

    await s3.put_bytes("a/b", b"")
    on(s3, "after-call.s3.DeleteObject", missing_object)
    on(s3, "after-call.s3.DeleteObjects", missing_among_many)
    code = "NoSuchKey"
    await s3.delete("gone")
    await s3.delete_prefix("a/")
    code = "NoSuchBucket"
    with pytest.raises(Unavailable):
        await s3.delete("gone")


async def test_check_names_a_missing_bucket(aws, stores):
    store = stores("s3://absent/x")
    for call in (store.check, lambda: store.get_bytes("a")):
        with pytest.raises(Unavailable, match=r"s3://absent.*does not exist"):
            await call()


@pytest.mark.usefixtures("seaweed", "aws")
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
async def test_check_names_refused_credentials(server, stores, monkeypatch, variable):
    monkeypatch.setenv(variable, "wrong")
    with pytest.raises(Forbidden, match="refused the credentials"):
        await stores(server.url()).check()


async def test_a_foreign_bucket_can_be_read_and_not_written(store, aws, prefix):
    aws.create_bucket(Bucket=f"inputs-{prefix}")
    key = "my folder/data+1.txt"
    aws.put_object(Bucket=f"inputs-{prefix}", Key=key, Body=b"data", Metadata={"sha256": "not hex"})
    inputs = store.foreign(f"inputs-{prefix}")
    assert await keys(inputs, "my folder/") == [key]
    assert await inputs.get_bytes(key) == b"data"
    assert inputs.uri(key) == f"s3://inputs-{prefix}/{key}"
    for write in (inputs.put_bytes("a", b""), inputs.delete(key), inputs.abort_stale_uploads(0)):
        with pytest.raises(Forbidden):
            await write
    with pytest.raises(InvalidRequest):
        await inputs.get_bytes("granted/../secret")
    with pytest.raises(NotFound, match="bucket"):
        await store.foreign("no-such-bucket").get_bytes("a")
    await inputs.close()
    await store.check()


@pytest.mark.full
@pytest.mark.usefixtures("seaweed")
async def test_the_store_is_unavailable_in_an_outage_and_whole_after_it(s3, server):
    await s3.put_bytes("a", MEDIUM)
    server.kill()
    try:
        calls = (
            s3.put_bytes("b", b"1"),
            s3.get_bytes("a"),
            s3.stat("a"),
            keys(s3),
            s3.delete("b"),
            s3.check(),
        )
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [Unavailable] * len(calls)
    finally:
        server.start()
    assert await s3.get_bytes("a") == MEDIUM
    server.wait_until_warm()
    await s3.check()
