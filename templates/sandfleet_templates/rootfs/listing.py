"""The files of an uncompressed tar on disk, looked up by name without unpacking."""

import os
import tarfile
from collections.abc import Iterator
from typing import IO

from sandfleet.errors import InvalidRequest
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import Names, Node
from sandfleet_templates.rootfs.tar import Section, chunks, members
from sandfleet_templates.rootfs.unpack import unpack


def _offset(info: tarfile.TarInfo, content: Iterator[bytes]) -> int:
    """The `Store` that leaves content where it is."""
    if info.issparse():
        raise InvalidRequest(f"{info.name!r:.200} is stored as a sparse file. Pack it without --sparse.")
    return info.offset_data


class Listing:
    """Reads the file once. It must stay open while the listing is used."""

    def __init__(self, file: IO[bytes], budget: Budget, what: str) -> None:
        file.flush()
        self._file = file
        self.names = Names(budget)
        whole = Section(file, 0, os.fstat(file.fileno()).st_size)
        unpack(members(whole, budget, what), self.names, _offset, budget)

    def content(self, node: Node) -> Iterator[bytes]:
        return chunks(Section(self._file, node.start, node.size))
