"""Lets a checkout replace an earlier one, by a list of what each has brought.

The list lies on the writable drive beside the image's changes. So it goes with every snapshot of the disk,
and no command sees it.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator
from functools import partial

from .. import messages
from ..server import CallRefused, Request, Server
from ..streams import Producer, Steps

_LIST = "../checkouts-v1.json"  # for each checkout's folder, the paths of what it brought; all without links
_REPORT_EVERY = 100
# It is gone, holds other files, or is covered by a read-only input.
_LEFT_ALONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENOTEMPTY, errno.EBUSY, errno.EROFS)


class InputPlacement:
    """All the inputs of one job. Only after the last is it known what its checkouts lack."""

    def __init__(self, earlier: dict[str, list[str]]) -> None:
        self._earlier = {root: set(paths) for root, paths in earlier.items()}
        self._brought: dict[str, set[str]] = {}
        self._placed: set[str] = set()  # by any of the inputs, with the folders on the way
        self._set_aside: list[str] = []
        self._real: dict[str, str] = {}  # folders that are ready, each without links

    def open_checkout(self, root: str) -> None:
        self._real.clear()
        self._brought.setdefault(self._folder(root), set())

    def protect(self, path: str) -> None:
        """Note what another kind of input brings, which is then not an earlier checkout's any more."""
        folder, name = os.path.split(path)
        self._note(os.path.join(os.path.realpath(folder), name))

    def check_out(self, root: str, path: str, *, is_folder: bool) -> None:
        """Note what a checkout brings, and like git clear away what is in its way."""
        if is_folder:
            real = self._folder(path, root)
        else:
            folder, name = os.path.split(path)
            real = os.path.join(self._folder(folder, root), name)
            if stat.S_ISDIR(_mode(real)):
                self._remove_later(real)
        self._brought[self._folder(root)].add(real)
        self._note(real)

    def _folder(self, path: str, root: str = "") -> str:
        """Beneath `root` it must be a folder, or a link to one that no checkout brought, such as /lib."""
        if path not in self._real:
            real = path
            if root and path != root:
                parent, name = os.path.split(path)
                real = os.path.join(self._folder(parent, root), name)
                mode = _mode(real)
                brought = any(real in paths for paths in self._earlier.values())
                if mode and not stat.S_ISDIR(mode) and (brought or not os.path.isdir(real)):
                    self._check_is_not_placed(real)
                    os.unlink(real)
            self._real[path] = os.path.realpath(real)
        return self._real[path]

    def _remove_later(self, folder: str) -> None:
        """Removing a large tree in one step would block the agent."""
        self._check_is_not_placed(folder)
        aside = os.path.join(os.path.dirname(folder), f".sandfleet-{os.urandom(6).hex()}")
        os.rename(folder, aside)
        self._set_aside.append(aside)

    def _check_is_not_placed(self, path: str) -> None:
        if path in self._placed:
            raise CallRefused(f"{path} is a folder in one input, and not in another")

    def _note(self, path: str) -> None:
        while path not in self._placed:
            self._placed.add(path)
            path = os.path.dirname(path)

    def remove_the_rest(self) -> Iterator[None]:
        """Remove what earlier checkouts of these folders, or of one around them, brought and these lack."""
        for aside in self._set_aside:
            yield from _remove_tree(aside)
        for earlier_root, paths in self._earlier.items():
            roots = [root for root in self._brought if _is_within(root, earlier_root)]
            replaced = {path for path in paths if any(_is_within(path, root) for root in roots)}
            paths.difference_update(replaced)
            for path in sorted(replaced - self._placed, reverse=True):
                self._remove(path)
                yield None

    def _remove(self, path: str) -> None:
        """With the folders that it leaves empty."""
        folder = os.path.dirname(path)
        if os.path.realpath(folder) != folder:  # a link has taken a folder's place
            return
        try:
            while path not in self._placed and path not in self._brought:
                (os.rmdir if stat.S_ISDIR(_mode(path)) else os.unlink)(path)
                path = os.path.dirname(path)
                if not stat.S_ISDIR(_mode(path)):
                    return
        except OSError as error:
            if error.errno not in _LEFT_ALONE:
                raise CallRefused(f"{path[:1000]}: {error.strerror}") from None

    def listing(self) -> dict[str, list[str]]:
        return {root: sorted(paths) for root, paths in (self._earlier | self._brought).items() if paths}


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _remove_tree(root: str) -> Iterator[None]:
    stack = [root]
    while stack:
        if not stat.S_ISDIR(_mode(path := stack[-1])):
            os.unlink(stack.pop())
        elif names := os.listdir(path):
            stack += [os.path.join(path, name) for name in names]
        else:
            os.rmdir(stack.pop())
        yield None


class PlaceInputs(Producer):
    """Open while a job's inputs are written and unpacked. The end of its input completes their checkouts."""

    placement: InputPlacement

    def __init__(self, upper: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._upper = upper
        self._opener = partial(os.open, mode=0o600, dir_fd=upper)

    def start(self, request: Request) -> None:
        self.subject = "replace the earlier checkout"
        self._list = f"{_LIST}.{request['service']}" if self.container else _LIST
        try:
            with open(self._list, "rb", opener=self._opener) as file:
                self.placement = InputPlacement(json.loads(file.read().decode()))
        except FileNotFoundError:
            self.placement = InputPlacement({})

    def on_end(self) -> None:
        self.produce(self._complete())

    def _complete(self) -> Steps:
        for count, _ in enumerate(self.placement.remove_the_rest(), 1):
            yield None if count % _REPORT_EVERY else (messages.DATA, b".")  # shows that it is not stalled
        with open(f"{_LIST}~", "wb", opener=self._opener) as file:
            file.write(json.dumps(self.placement.listing()).encode())
        os.rename(f"{_LIST}~", self._list, src_dir_fd=self._upper, dst_dir_fd=self._upper)


def current_placement(server: Server) -> InputPlacement | None:
    return next((call.placement for call in server.calls.values() if isinstance(call, PlaceInputs)), None)
