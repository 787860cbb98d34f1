"""Finds a service's running container, in the files that Docker keeps about it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any

from ..server import CallRefused, Request, View
from ..system import kernel
from .confinement import Confinement

_CONTAINERS = "/var/lib/docker/containers"
_BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/moby"
_LABEL = "com.docker.compose."
_FROM_DOCKER = ("PATH", "HOSTNAME")
_TRUST_FILES = "/dev/.sandfleet/"  # which every container's variables name, whatever its job


class Container:
    """One run of it. After a restart it is another."""

    def __init__(self, record: dict[str, Any], proc: int, cgroups: int) -> None:
        """`proc` is the agent's own /proc, and `cgroups` a cgroup just below the root."""
        self._proc, id = proc, record["ID"]
        with open(f"{_BUNDLES}/{id}/config.json", "rb") as file:
            spec = json.loads(file.read().decode())
        process = spec["process"]
        self._user, self._cwd = record["Config"]["User"] or "0", process["cwd"]
        with open(f"{_CONTAINERS}/{id}/hostconfig.json", "rb") as file:
            self._added_groups = json.loads(file.read().decode()).get("GroupAdd") or []
        self._env = own_variables(process["env"], record["Config"].get("Env") or [])
        networks = (record["NetworkSettings"]["Networks"] or {}).values()
        self.addresses = [each["IPAddress"] for each in networks if each["IPAddress"]]
        # A container that runs systemd or Docker has moved its first process further down.
        of_init = ".." + kernel.read(f"/proc/{record['State']['Pid']}/cgroup").decode().strip()[3:]
        self.cgroup = of_init[: of_init.index(id)] + id
        pid = _outer_pid(
            record["State"]["Pid"], kernel.read(f"{of_init}/cgroup.procs", cgroups, 1 << 20), proc
        )
        self._init = os.open(str(pid), os.O_RDONLY, dir_fd=proc)  # unlike its number, never another's
        self._cgroups = cgroups
        self.confinement = Confinement(spec, pid, proc, self._init)

    def close(self) -> None:
        os.close(self._init)

    def is_running(self) -> bool:
        return os.access("ns/mnt", os.F_OK, dir_fd=self._init)

    def is_paused(self) -> bool:
        return kernel.read(f"{self.cgroup}/cgroup.freeze", self._cgroups) != b"0\n"

    def with_defaults(self, request: Request) -> Request:
        """An empty `user` and a relative `cwd` stand for the container's."""
        return request | {
            "user": request.get("user") or self._user,
            "groups": self._added_groups,  # as with `docker exec`, whoever the user is
            "cwd": os.path.join(self._cwd, request["cwd"]) if request.get("cwd") else self._cwd,
            "env": self._env | request.get("env", {}),
        }

    def view(self, kind: str) -> View:
        """Within it the agent is in that namespace of the container, which lasts as long as the view."""
        theirs, ours = _namespace(f"ns/{kind}", self._init), _namespace(f"self/ns/{kind}", self._proc)

        @contextmanager
        def entered() -> Iterator[None]:
            kernel.setns(theirs.fileno())
            try:
                yield
            finally:
                kernel.setns(ours.fileno())

        return entered


def own_variables(at_start: list[str], configured: list[str]) -> dict[str, str]:
    """Without the secrets and settings of the job in which the container started, which may be another."""
    names = {*_FROM_DOCKER, *(each.partition("=")[0] for each in configured if "=" in each)}
    pairs = (each.partition("=")[::2] for each in at_start)
    return {name: value for name, value in pairs if name in names or value.startswith(_TRUST_FILES)}


def _namespace(path: str, folder: int) -> FileIO:
    return FileIO(os.open(path, os.O_RDONLY, dir_fd=folder))


def _outer_pid(inner: int, candidates: bytes, proc: int) -> int:
    """Docker numbers processes as the image does, and the agent is one namespace above that."""
    for pid in map(int, candidates.split()):
        with suppress(OSError):
            words = kernel.read(f"{pid}/status", proc).split()
            if int(words[words.index(b"NSpid:") + 2]) == inner:
                return pid
    raise CallRefused("it has just stopped")


class ComposeServices:
    def __init__(self, cgroups: int) -> None:
        """While /proc is still the agent's."""
        self._proc, self._cgroups = os.open("/proc", os.O_RDONLY), cgroups
        self._known: dict[str, Container] = {}

    def find(self, name: str) -> Container:
        """Of a service with several replicas, the first."""
        if name in self._known and not self._known[name].is_running():
            self._known.pop(name).close()
        if name not in self._known:
            record = _running(name)
            try:
                self._known[name] = Container(record, self._proc, self._cgroups)
            except (FileNotFoundError, ProcessLookupError, ValueError):
                raise CallRefused("it has just stopped") from None
        return self._known[name]


def _running(name: str) -> dict[str, Any]:
    records = [each for each in _records() if _label(each, "service") and _label(each, "oneoff") != "True"]
    if not (named := [each for each in records if _label(each, "service") == name]):
        names = ", ".join(sorted({_label(each, "service") for each in records}))
        raise CallRefused(f"the services are {names}" if names else "this VM runs no Compose stack")
    if not (running := [each for each in named if each["State"]["Running"] and each["State"]["Pid"]]):
        raise CallRefused(f"it is not running; its last exit code was {named[0]['State']['ExitCode']}")
    if len(projects := sorted({_label(each, "project") for each in running})) > 1:
        raise CallRefused(f"the projects {' and '.join(projects)} each have one of that name")
    return min(running, key=lambda each: int(_label(each, "container-number") or 0))


def _label(record: dict[str, Any], name: str) -> str:
    return str((record["Config"]["Labels"] or {}).get(_LABEL + name, ""))


def _records() -> Iterator[dict[str, Any]]:
    for id in os.listdir(_CONTAINERS) if os.path.isdir(_CONTAINERS) else ():
        with suppress(FileNotFoundError), open(f"{_CONTAINERS}/{id}/config.v2.json", "rb") as file:
            yield json.loads(file.read().decode())
