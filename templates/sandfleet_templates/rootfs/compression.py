"""Undoes gzip, zstd, xz or bzip2, told apart by content, in bounded memory."""

import bz2
import gzip
import lzma
import zlib
from typing import IO, cast

import zstandard

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.tar import CHUNK, Readable, read_fully

_WINDOW = 128 << 20


class _Rewound:
    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int) -> bytes:
        part, self._head = self._head[:size], self._head[size:]
        return part or self._rest.read(size)


class _Xz:
    """`LZMAFile` has no limit on memory, and a stream may ask for gigabytes."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._decoder = lzma.LZMADecompressor(memlimit=_WINDOW)

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._decoder.eof:
                if not (data := (self._decoder.unused_data + self._stream.read(CHUNK)).lstrip(b"\0")):
                    return b""
                self._decoder = lzma.LZMADecompressor(memlimit=_WINDOW)
            elif self._decoder.needs_input and not (data := self._stream.read(CHUNK)):
                raise EOFError("the xz stream has no end")
            if plain := self._decoder.decompress(data, size):
                return plain


class Decompressed:
    """A stream's plain bytes. Errors call it `what`."""

    def __init__(self, stream: Readable, what: str) -> None:
        self._what = what
        head = read_fully(stream, 512)
        whole = cast(IO[bytes], _Rewound(head, stream))
        self._plain: Readable = whole
        if head[257:262] == b"ustar":
            pass  # whatever the first name looks like
        elif head.startswith(b"\x1f\x8b"):
            self._plain = gzip.GzipFile(fileobj=whole, mode="rb")
        elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # a skippable frame
            decoder = zstandard.ZstdDecompressor(max_window_size=_WINDOW)
            self._plain = decoder.stream_reader(whole, read_across_frames=True, closefd=False)
        elif head.startswith(b"\xfd7zXZ\0"):
            self._plain = _Xz(whole)
        elif head.startswith(b"BZh"):
            self._plain = bz2.BZ2File(whole)
        self.compressed = self._plain is not whole

    def read(self, size: int) -> bytes:
        try:
            return self._plain.read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # the host's disk, not the data
            raise InvalidRequest(f"{self._what} is truncated or damaged ({error}). Make it again.") from None
