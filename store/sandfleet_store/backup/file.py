"""A backup's file: a ZIP archive without compression.

    backup.json     what it is a backup of
    ledger          the commands that rebuild the ledger, in a zstd frame, encrypted with the fleet key
    fleet.key, config.toml, objects/KEY      only for the embedded fleet

A command is its number of words, the size of each, and the words. Numbers have 32 bits. It all blocks.
"""

import errno
import io
import json
import os
import secrets
import shutil
import struct
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, cast

import zstandard
from pydantic import BaseModel, ValidationError

from sandfleet import __version__
from sandfleet.errors import Conflict, HostError, InvalidRequest

from ..ledger.backups.copy import COMMANDS, Command
from ..ledger.connection import FORMAT, key
from ..objects.folder import flush
from ..objects.keys import check_key
from ..secrets.cipher import Decrypting, Encrypting
from ..secrets.keys import Keyring, fingerprint

FLEET_KEY, CONFIG, OBJECTS = "fleet.key", "config.toml", "objects/"

_MANIFEST, _LEDGER = "backup.json", "ledger"
_FORMAT = 1
_LARGEST_NOTE = 1 << 20
_BUFFER = 1 << 20
_COUNT = struct.Struct("<I")
# What zipfile raises for bytes that make no sense.
_DAMAGE = (
    zipfile.BadZipFile,
    zstandard.ZstdError,
    struct.error,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
)


class BackupManifest(BaseModel, frozen=True):
    format: Literal[1] = 1
    ledger_format: int = FORMAT
    version: str = __version__
    id: int  # its instant
    fleet: str  # as its object store knows it
    key: str  # the fingerprint of the fleet key
    embedded: bool = False
    members: int = 0  # of the archive, besides this


def _cipher(fleet_key: str, backup: int) -> tuple[Keyring, str]:
    return Keyring((fleet_key.encode(),)), f"the ledger of backup {backup}"


class BackupWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._archive = file, zipfile.ZipFile(file, "w")

    @contextmanager
    def ledger(self, fleet_key: str, backup: int) -> Iterator["LedgerWriter"]:
        with self._member(_LEDGER) as member:
            yield (writer := LedgerWriter(Encrypting(member, *_cipher(fleet_key, backup))))
            writer.end()

    def add(self, name: str, source: IO[bytes]) -> None:
        with self._member(name) as member:
            shutil.copyfileobj(source, member, _BUFFER)

    def finish(self, manifest: BackupManifest) -> int:
        """Make it durable, and return its size."""
        counted = manifest.model_copy(update={"members": len(self._archive.infolist())})
        self.add(_MANIFEST, io.BytesIO(counted.model_dump_json().encode()))
        self.close()
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._archive.close()

    def _member(self, name: str) -> IO[bytes]:
        return self._archive.open(name, "w", force_zip64=True)  # with the mode 600


class LedgerWriter:
    def __init__(self, target: Encrypting) -> None:
        self._target, self._compressor = target, zstandard.ZstdCompressor().compressobj()

    def write(self, commands: Iterable[Command]) -> None:
        pieces: list[bytes] = []
        for words in commands:
            pieces += (struct.pack(f"<{len(words) + 1}I", len(words), *map(len, words)), *words)
        self._target.write(self._compressor.compress(b"".join(pieces)))

    def end(self) -> None:
        self._target.write(self._compressor.flush())
        self._target.end_piece()


@contextmanager
def writing(path: Path) -> Iterator[BackupWriter]:
    """The file gets its name only once the block has ended well. It replaces only an earlier backup."""
    if os.path.lexists(path) and not _is_backup(path):
        raise Conflict(f"{path} exists and is not a backup, so it is not replaced; name another file")
    try:
        with _draft(path.parent) as (file, publish):
            writer = BackupWriter(file)
            try:
                yield writer
            finally:
                with suppress(OSError, ValueError):  # after a failure, which is the one to report
                    writer.close()
            publish(path)
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _draft(folder: Path) -> Iterator[tuple[IO[bytes], Callable[[Path], None]]]:
    """Where the file system allows, it has no name, so that not even a kill leaves it behind."""
    name = folder / f".sandfleet-backup-{secrets.token_hex(6)}"
    try:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except OSError:
        descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)

    def publish(path: Path) -> None:
        if not name.exists():  # only with a `dir_fd` does Python follow the link
            os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor, follow_symlinks=True)
        name.replace(path)
        flush(folder)

    try:
        with open(descriptor, "wb") as file:
            yield file, publish
    finally:
        name.unlink(missing_ok=True)


def _is_backup(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    with suppress(InvalidRequest), reading(path):
        return True
    return not path.stat().st_size  # as `mktemp` makes it


class BackupReader:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        with _as_damage(path):
            for member in archive.infolist():
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError(f"{member.filename!r:.200} is compressed")
            fields = dict(json.loads(self.note(_MANIFEST) or b"{}"))
            if fields.get("format", 0) > _FORMAT or fields.get("ledger_format", 0) > FORMAT:
                raise InvalidRequest(f"{path} is from a newer version of Sandfleet; upgrade Sandfleet here")
            try:
                self.manifest = BackupManifest.model_validate(fields)
            except ValidationError:
                raise ValueError(f"it has no valid {_MANIFEST}") from None
            if len(set(archive.namelist())) != self.manifest.members + 1:
                raise ValueError("it lacks some of its members, or has others")

    def __contains__(self, name: str) -> bool:
        return name in self._archive.NameToInfo

    def note(self, name: str) -> bytes | None:
        """A small member."""
        if name not in self:
            return None
        with self.open(name) as member:
            if len(content := member.read(_LARGEST_NOTE + 1)) > _LARGEST_NOTE:
                raise ValueError(f"its {name} is too large")
        return content

    def objects(self) -> list[str]:
        """Their keys."""
        return [name.removeprefix(OBJECTS) for name in self._archive.namelist() if name.startswith(OBJECTS)]

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with _as_damage(self.path), self._archive.open(name) as member:
            yield member

    def choose_key(self, fleet_keys: Sequence[str]) -> str:
        for each in fleet_keys:
            if fingerprint(each.encode()) == self.manifest.key:
                return each
        raise InvalidRequest(
            f"SANDFLEET_FLEET_KEY is not the key with which {self.path} was made; "
            "if the key has been rotated since, give the earlier one in SANDFLEET_OLD_FLEET_KEY"
        )

    def check(self, fleet_key: str) -> None:
        """Read all of it, and raise unless it is whole."""
        for _ in self.commands(fleet_key):
            pass
        names = set(self._archive.namelist()) - {_MANIFEST, _LEDGER}
        for name in names:
            with self.open(name) as member:
                if name not in (FLEET_KEY, CONFIG) and not _is_object(name, names):
                    raise ValueError(f"it has a member named {name!r:.200}")
                while member.read(_BUFFER):
                    pass

    def commands(self, fleet_key: str) -> Iterator[Command]:
        with self.open(_LEDGER) as member:
            plain = cast(IO[bytes], Decrypting(member, *_cipher(fleet_key, self.manifest.id)))
            frame: Any = zstandard.ZstdDecompressor().stream_reader(plain, closefd=False)
            read, prefix = io.BufferedReader(frame, _BUFFER).read, key("").encode()
            while start := read(_COUNT.size):
                (count,) = _COUNT.unpack(start)
                words = list(map(read, struct.unpack(f"<{count}I", read(count * _COUNT.size))))
                if len(words) < 2 or words[0] not in COMMANDS or not words[1].startswith(prefix):
                    raise ValueError("its ledger has a command that no backup has")
                yield words


def _is_object(name: str, names: Container[str]) -> bool:
    """Its key must stay inside a folder, and not be below another."""
    try:
        check_key(name.removeprefix(OBJECTS))
    except InvalidRequest:
        return False
    return name.startswith(OBJECTS) and not any(
        str(parent) in names for parent in PurePosixPath(name).parents
    )


@contextmanager
def reading(path: Path) -> Iterator[BackupReader]:
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"{path} is not a file; name one that `sandfleet backup` wrote")
    with path.open("rb") as file:
        with _as_damage(path):
            archive = zipfile.ZipFile(file)
        with archive:
            yield BackupReader(path, archive)


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # a seek to before its start
            raise
        raise InvalidRequest(f"{path} is not a backup, or is cut or damaged: {error}") from None
