"""A Python kernel that a template starts ahead of time, with the libraries of `data` loaded.

It waits for a command to offer its place, and then serves on that command's pipes, with its variables and in
its cgroup. If a kernel that started in that place would be different, it exits instead.
"""

from __future__ import annotations

import os
import sys

sys.path[:] = filter(None, sys.path)

import gc
import random
import re
import site
import types
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import python_kernel

_PRELOAD = """\
import matplotlib.pyplot, numpy, pandas
table = pandas.DataFrame({"x": numpy.random.rand(3)})
table.plot(title="x")
table
"""
# What the loader, Python and those libraries read only once.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|GLIBC_|MALLOC_|LC_|OPENSSL_|XDG_|MPL|MATPLOTLIB|OMP_|OPENBLAS_|GOTO_|NPY_|NUMPY_|PANDAS_).*"
    r"|PATH|HOME|LANG|LANGUAGE|TZ|TMPDIR|TEMP|TMP|VIRTUAL_ENV|SANDFLEET_IPYTHON_EXTENSIONS"
)


def _read_at_start(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if _READ_AT_START.fullmatch(name)}


def _variables_of(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/environ", "rb") as file:
        pairs = (each.partition("=") for each in os.fsdecode(file.read()).split("\0"))
    return {name: value for name, _, value in pairs if name and not name.startswith("SANDFLEET_KERNEL")}


def _installed() -> list[int | None]:
    """It changes when a package is installed, which may be another version of one that is loaded."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [os.stat(each).st_mtime_ns if os.path.isdir(each) else None for each in folders]


def _attach(paths: list[str]) -> None:
    for target, path in enumerate(paths):
        fd = os.open(path, os.O_WRONLY if target else os.O_RDONLY)
        os.dup2(fd, target)
        os.close(fd)


def _join_cgroup(pid: int) -> None:
    with open(f"/proc/{pid}/cgroup") as file:
        path = file.read().rpartition("::")[2].strip()
    with open(f"/sys/fs/cgroup{path}/cgroup.procs", "w") as file:
        file.write("0")


def _set_oom_score(score: int) -> None:
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(score))


class _Spare:
    def __init__(self, kernel: python_kernel.Kernel, answers: int) -> None:
        self._kernel, self._answers = kernel, answers
        self._env, self._installed = _variables_of(os.getpid()), _installed()

    def consider(self, pid: int, offer: str) -> None:
        """Return only after a rehearsal."""
        if offer == "rehearse":
            with suppress(OSError):  # a job has arrived, and the command was killed
                self._move(pid, _variables_of(pid))
                self._kernel.serve()
            self.forget()
            os.write(self._answers, b"rehearsed %d\n" % pid)
            return
        env, owner = _variables_of(pid), os.stat(f"/proc/{pid}")
        is_same_user = (owner.st_uid, owner.st_gid) == (os.getuid(), os.getgid())
        is_same_start = _read_at_start(env) == _read_at_start(self._env) and _installed() == self._installed
        if is_same_user and is_same_start:
            _join_cgroup(pid)
            _set_oom_score(0)
            self._move(pid, env)
            os.write(self._answers, b"taken\n")
            self._kernel.serve()
        sys.exit()

    def _move(self, pid: int, env: dict[str, str]) -> None:
        for name in self._env.keys() - env.keys():
            os.environ.pop(name, None)
        os.environ.update(env)
        random.seed()  # or all clones of the template would draw the same numbers
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        _attach([f"/proc/{pid}/fd/{fd}" for fd in (5, 6, 2)])

    def forget(self) -> None:
        _attach([os.devnull] * 3)
        self._kernel.shell.reset()


def _preload(kernel: python_kernel.Kernel) -> None:
    """A first table and a first chart load much more than the imports do."""
    kernel.shell.pipes = types.SimpleNamespace(send_result=lambda *_: None)
    kernel.shell.run_cell(_PRELOAD, store_history=True)


def _fork_kernel(answers: int, started: int) -> None:
    """Return in a new process. Its parent stays, to tell the command how that ended."""
    if pid := os.fork():
        os.close(started)
        status = os.waitpid(pid, 0)[1]
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        os.write(answers, b"exited %d\n" % code)
        os._exit(0)
    os.setsid()


def main() -> None:
    source, address = os.environ.pop("SANDFLEET_KERNEL_MODULE"), os.environ["SANDFLEET_SPARE_KERNEL"]
    waiting, started = os.pipe()
    if os.fork():  # the start command ends when the spare is up, or has failed
        os.close(started)
        os.read(waiting, 1)
        return
    (offers, _), (_, answers) = os.pipe(), os.pipe()
    _fork_kernel(answers, started)
    with open(os.open(address, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        _set_oom_score(1000)  # a job that needs the memory gets it
        module = types.ModuleType("sandfleet_kernel")
        exec(source, vars(module))
        kernel = module.Kernel()
        _preload(kernel)
        (spare := _Spare(kernel, answers)).forget()
        gc.freeze()  # a full collection would copy the pages that all clones share
        file.write(f"{os.getpid()} {offers} {answers}\n")
    os.close(started)
    with open(offers) as lines:
        for line in lines:
            pid, offer = line.split()
            spare.consider(int(pid), offer)


if __name__ == "__main__":
    main()
