"""Extended attributes in ext4's format."""

import struct
from collections.abc import Iterable

BLOCK = 4096
IN_INODE = 96
_MAGIC = 0xEA020000
_PREFIXES = {b"user.": 1, b"trusted.": 4, b"security.": 6}
_ACLS = {b"system.posix_acl_access": 2, b"system.posix_acl_default": 3}
_NAMED_TAGS = (2, 8)  # the entries of an ACL that carry a user or a group


def pack(attributes: Iterable[tuple[bytes, bytes]]) -> bytes:
    """The end of the inode if they fit there, else a block. Raises ValueError if neither holds them."""
    entries = []
    for name, value in attributes:
        prefix, dot, rest = name.partition(b".")
        if name in _ACLS:
            entries.append((_ACLS[name], 0, b"", _acl(value)))
        # Images lie under overlayfs, which would obey its own attributes. Linux has no other prefixes.
        elif rest and prefix + dot in _PREFIXES and not name.startswith(b"trusted.overlay."):
            if len(name) > 255 or b"\0" in name:
                raise ValueError("an extended attribute has an impossible name")
            entries.append((_PREFIXES[prefix + dot], len(rest), rest, value))
    if not entries:
        return b""
    entries.sort()
    needed = sum(16 + len(_pad(name)) + len(_pad(value)) for _, _, name, value in entries) + 4
    if needed <= IN_INODE - 4:
        return struct.pack("<I", _MAGIC) + _table(entries, b"", IN_INODE - 4)
    if needed > BLOCK - 32:
        raise ValueError("its extended attributes take more than 4 KiB")
    return _table(entries, struct.pack("<III20x", _MAGIC, 1, 1), BLOCK)


def _table(entries: list[tuple[int, int, bytes, bytes]], head: bytes, size: int) -> bytes:
    values = b""
    for index, length, name, value in entries:
        values = _pad(value) + values
        digest = 0
        for byte in name:
            digest = (digest << 5 ^ digest >> 27 ^ byte) & 0xFFFFFFFF
        for (word,) in struct.iter_unpack("<I", _pad(value)):
            digest = (digest << 16 ^ digest >> 16 ^ word) & 0xFFFFFFFF
        offset = size - len(values) if value else 0
        head += struct.pack("<BBHIII", length, index, offset, 0, len(value), digest) + _pad(name)
    return head.ljust(size - len(values), b"\0") + values


def _acl(value: bytes) -> bytes:
    if len(value) % 8 != 4:
        raise ValueError("its access control list is damaged")
    entries = (value[at : at + 8] for at in range(4, len(value), 8))
    return b"\1\0\0\0" + b"".join(entry if entry[0] in _NAMED_TAGS else entry[:4] for entry in entries)


def _pad(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def unpack(in_inode: bytes, block: bytes) -> tuple[tuple[bytes, bytes], ...]:
    found, prefixes = [], {index: prefix for prefix, index in (_PREFIXES | _ACLS).items()}
    for data, table, at in ((in_inode, in_inode[4:], 0), (block, block, 32)):
        while data[:4] == struct.pack("<I", _MAGIC) and any(table[at : at + 4]):
            length, index, offset, _, size = struct.unpack_from("<BBHII", table, at)
            name, value = prefixes[index] + table[at + 16 : at + 16 + length], table[offset : offset + size]
            found.append((name, _plain_acl(value) if name in _ACLS else value))
            at += 16 + length + -length % 4
    return tuple(sorted(found))


def _plain_acl(packed: bytes) -> bytes:
    plain, at = b"\2\0\0\0", 4
    while at < len(packed):
        size = 8 if packed[at] in _NAMED_TAGS else 4
        plain, at = plain + packed[at : at + size].ljust(8, b"\xff"), at + size
    return plain
