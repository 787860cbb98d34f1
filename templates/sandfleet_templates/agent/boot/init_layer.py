"""A layer in memory, between the image and its changes, with the files that a machine adds to an image.

Nothing in it counts as a change, so none of it reaches a built layer or a snapshot's disk.
"""

import contextlib
import os
import stat

_MAX_LINKS = 40
KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


def resolve(root: str, path: str) -> str | None:
    """Where `path` leads for a process whose root is `root`. None if no folder can be there."""
    done, left, links = "", path.split("/")[::-1], 0
    while left:
        if (name := left.pop()) == "..":
            done = done.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif f"{done}/{name}" in KERNEL_FOLDERS:
            return None
        elif os.path.islink(found := f"{root}{done}/{name}"):
            if (links := links + 1) > _MAX_LINKS:
                return None
            target = os.readlink(found)
            done = "" if target.startswith("/") else done
            left += target.split("/")[::-1]
        elif os.path.lexists(found) and not os.path.isdir(found):
            return None
        else:
            done += f"/{name}"
    return done or None


class InitLayer:
    """Its paths are those of the image, and lead through none of the image's links."""

    def __init__(self, image: str, folder: str) -> None:
        self._image = image
        self._fd = os.open(folder, os.O_RDONLY)
        self._folders: dict[str, os.stat_result | None] = {}  # with the image's folder, if it has one
        self._optional: list[str] = []

    def add_folder(self, path: str, *, optional: bool = False) -> None:
        """The top layer decides a folder's attributes, so one that the image has gets the image's."""
        if not path or path in self._folders:
            return
        self.add_folder(parent := path.rpartition("/")[0], optional=optional)
        os.mkdir(f".{path}", 0o755, dir_fd=self._fd)
        own = self._image + path
        is_own = (not parent or self._folders[parent]) and os.path.isdir(own) and not os.path.islink(own)
        self._folders[path] = os.stat(own) if is_own else None
        if is_own:
            self._copy_attributes(path)
            self._copy_extended_attributes(path)
        elif optional:
            self._optional.append(path)

    def add_file(self, path: str, content: bytes = b"") -> int:
        """Return a descriptor through which its content can be changed."""
        self.add_folder(path.rpartition("/")[0])
        fd = os.open(f".{path}", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=self._fd)
        os.write(fd, content)
        return fd

    def add_optional_link(self, path: str, target: str) -> None:
        self.add_folder(path.rpartition("/")[0], optional=True)
        os.symlink(target, f".{path}", dir_fd=self._fd)
        self._optional.append(path)

    def set_mode(self, folder: str, mode: int) -> None:
        os.chmod(f".{folder}", mode, dir_fd=self._fd)

    def restore_times(self) -> None:
        """Adding to a folder has changed its time."""
        for path, own in self._folders.items():
            if own:
                os.utime(f".{path}", ns=(own.st_atime_ns, own.st_mtime_ns), dir_fd=self._fd)

    def remove_optional(self) -> None:
        """Also undoes `set_mode`. The overlay must then forget what it has looked up."""
        while self._optional:
            path = self._optional.pop()
            (os.rmdir if path in self._folders else os.unlink)(f".{path}", dir_fd=self._fd)
        for path in self._folders:
            self._copy_attributes(path)
        self.restore_times()

    def _copy_attributes(self, path: str) -> None:
        if own := self._folders[path]:
            os.chown(f".{path}", own.st_uid, own.st_gid, dir_fd=self._fd)
            self.set_mode(path, stat.S_IMODE(own.st_mode))

    def _copy_extended_attributes(self, path: str) -> None:
        for name in os.listxattr(own := self._image + path):
            with contextlib.suppress(OSError):  # tmpfs takes ACLs, but no user.*
                os.setxattr(f"/proc/self/fd/{self._fd}{path}", name, os.getxattr(own, name))
