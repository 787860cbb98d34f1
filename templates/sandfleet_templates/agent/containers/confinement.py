"""Starts a process with the namespaces, capabilities, system call filter and limits of a container.

Capabilities and filters can only be given up. They belong to a thread, so one thread gives them up, starts
the process and ends. That is far quicker than a fork of the agent.
"""

import _thread
import os
import resource
from collections.abc import Callable
from typing import Any

from ..server import CallRefused
from ..system import kernel, privileges

_NAMESPACES = ("ipc", "uts", "net", "pid", "cgroup")


class Confinement:
    def __init__(self, spec: dict[str, Any], pid: int, proc: int, init: int) -> None:
        """`spec` is the container's for runc. `init` is the folder of its process `pid` in `proc`."""
        process, self._proc, self._init = spec["process"], proc, init
        self._dropped = privileges.all_but(process["capabilities"].get("bounding", ()))
        self._no_new_privileges = process.get("noNewPrivileges", False)
        self._filter = privileges.first_filter_of(pid) if spec["linux"].get("seccomp") else b""
        self._limits = {
            getattr(resource, each["type"]): (_limit(each["soft"]), _limit(each["hard"]))
            for each in process.get("rlimits", ())
            if hasattr(resource, each["type"])
        }

    def launch(self, start: Callable[[], int]) -> int:
        """The caller is in the container's mount namespace and cgroup already."""
        outcome: list[int | Exception] = []
        (done := _thread.allocate_lock()).acquire()

        def confined() -> None:
            try:
                self._confine_thread()
                outcome.append(start())
            except Exception as error:
                outcome.append(error)
            finally:
                done.release()

        before = {kind: resource.getrlimit(kind) for kind in self._limits}
        of_commands = os.open("self/ns/pid_for_children", os.O_RDONLY, dir_fd=self._proc)
        try:
            _join("self/ns/pid", self._proc)  # or the kernel would refuse a new thread
            _thread.start_new_thread(confined, ())
            done.acquire()
        finally:
            kernel.setns(of_commands)
            os.close(of_commands)
            for kind, limits in before.items():
                resource.setrlimit(kind, limits)
        if isinstance(result := outcome.pop(), Exception):
            raise result
        return result

    def _confine_thread(self) -> None:
        kernel.unshare(kernel.CLONE_FS)  # or the agent could not leave the mount namespace until it has ended
        try:
            for kind in _NAMESPACES:
                _join(f"ns/{kind}", self._init)
        except OSError:  # which would pass for the program's own
            raise CallRefused("its service has just stopped") from None
        for resource_kind, limits in self._limits.items():
            resource.setrlimit(resource_kind, limits)
        privileges.restrict(self._dropped, self._filter, no_new_privileges=self._no_new_privileges)


def _limit(value: int) -> int:
    return resource.RLIM_INFINITY if value >> 63 else value


def _join(path: str, folder: int) -> None:
    namespace = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        kernel.setns(namespace)
    finally:
        os.close(namespace)
