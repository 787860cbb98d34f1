"""Calls that tell what the guest uses, and who its users are."""

import json
import os

from .. import messages
from ..server import AgentCall, Request, Server
from .users import find_user


class KernelCounters:
    """Make it before any command runs, as one may cover or unmount /proc."""

    def __init__(self) -> None:
        self._cpu, self._memory = os.open("/proc/stat", os.O_RDONLY), os.open("/proc/meminfo", os.O_RDONLY)

    def read(self) -> dict[str, int]:
        ticks = [int(each) for each in os.pread(self._cpu, 256, 0).split()[1:9]]
        rows = (line.split() for line in os.pread(self._memory, 512, 0).splitlines()[:5])
        memory = {name: int(size) * 1024 for name, size, _ in rows}
        return {
            "ticks": sum(ticks),
            "idle_ticks": ticks[3] + ticks[4],  # also while it waits for the disk
            "memory_total": memory[b"MemTotal:"],
            "memory_used": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
            "memory_cached": memory[b"Cached:"],
        }


class ReadCounters(AgentCall):
    def __init__(self, counters: KernelCounters, upper: int, server: Server, number: int) -> None:
        super().__init__(server, number)
        self._counters, self._upper = counters, upper

    def start(self, request: Request) -> None:
        self.subject = "measure the guest"
        disk = os.fstatvfs(self._upper)
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bfree * disk.f_frsize
        facts = self._counters.read() | {"disk_total": total, "disk_used": total - free}
        self.send(messages.DATA, json.dumps(facts).encode())
        self.finish()


class DescribeUser(AgentCall):
    def start(self, request: Request) -> None:
        self.subject = "look up a user"
        user = find_user(request["user"])
        facts = {
            "name": (user.name or str(user.uid))[:256],
            "uid": user.uid,
            "gid": user.gid,
            "home": user.home[: messages.MAX_PATH],
            "cwd": os.path.join("/", request["cwd"]),
        }
        self.send(messages.DATA, json.dumps(facts).encode())
        self.finish()
