"""Uploads' bodies, in whatever pieces they arrive."""

import gzip
import os

import httpx
import pytest

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet_scheduler.e2b.inside.bodies import FormReader, inflated

FILES = {"/a/é;b": b"\r\n--edg\r\n", "C:\\x": b"", "skipped": b"12", "last": os.urandom(300)}
FORM = httpx.Request(
    "POST",
    "http://front.test",
    files=[("file", each) for each in FILES.items()],
    headers={"content-type": "multipart/form-data; boundary=edge"},
).read()


async def pieces(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]
    yield b""


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


async def files_in(body, size):
    form, found = FormReader(pieces(body, size), "edge"), {}
    while part := await form.next_part():
        if part.filename != "skipped":
            found[part.filename] = await joined(form.content())
    return found


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
async def test_a_form_gives_its_files_with_their_whole_paths(size):
    assert await files_in(FORM, size) == {name: data for name, data in FILES.items() if name != "skipped"}


@pytest.mark.parametrize("body", [b"", FORM[:-20], b"text", b"--edge\r\nA: " + b"a" * 20_000])
async def test_a_form_that_is_cut_short_or_malformed_is_refused(body):
    with pytest.raises(InvalidRequest, match="form"):
        await files_in(body, 100)


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
async def test_gzip_of_several_members_is_inflated(size):
    members = [bytes(65536), b"", b"a" * 200_000]
    assert await joined(inflated(pieces(b"".join(map(gzip.compress, members)), size), 1)) == b"".join(members)


async def test_gzip_is_inflated_in_small_pieces_and_no_further_than_the_limit():
    sizes = []

    async def read():
        async for piece in inflated(pieces(gzip.compress(bytes(8 << 20)), 1 << 20), 1):
            sizes.append(len(piece))

    with pytest.raises(TooLarge):
        await read()
    assert (max(sizes), sum(sizes)) == (65536, 1 << 20)


@pytest.mark.parametrize(
    "body",
    [b"", b"text", gzip.compress(b"a")[:-1], gzip.compress(b"a") + b"more"],
    ids=[
        "empty",
        "text",
        "cut",
        "trailing",
    ],  # gzip holds the time, and all processes must find the same names
)
async def test_damaged_gzip_is_refused(body):
    with pytest.raises(InvalidRequest, match="not valid gzip"):
        await joined(inflated(pieces(body, 5), 1))


@pytest.mark.parametrize(
    "filename", [b'filename="caf\xe9"', b'filename*0="a"; filename*="b"', b"filename*=undefined''a"]
)
async def test_a_filename_that_cannot_be_read_is_refused(filename):
    form = b'--edge\r\nContent-Disposition: form-data; name="file"; %s\r\n\r\n\r\n--edge--\r\n' % filename
    with pytest.raises(InvalidRequest, match="malformed, or is not UTF-8"):
        await FormReader(pieces(form, 100), "edge").next_part()
