"""A private network for the run, and in it an island: a namespace whose only link can be cut."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.processes import wait_until

# Addresses for documentation. They exist only in the run's own namespace, which has no way out.
SERVICES = "192.0.2.1"
_SHORE, ISLAND = "192.0.2.5", "192.0.2.6"
_LINK = "to-island"
_OUTSIDE = "FAULTS_OUTER_NETWORK"


def namespace_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def unshare():
    """The command that runs another in a new network namespace."""
    return ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


def is_private():
    return os.environ.get(_OUTSIDE, namespace_of("self")) != namespace_of("self")


def start_again_in_private():
    argv = [*unshare(), *sys.orig_argv]
    os.execvpe(argv[0], argv, {**os.environ, _OUTSIDE: namespace_of("self")})


def open_loopback():
    _ip("link set lo up")
    _ip(f"address add {SERVICES}/32 dev lo")


def links():
    return {link["ifname"] for link in json.loads(_ip("-json link"))}


def mounted_namespaces():
    return {line for line in Path("/proc/self/mounts").read_text().splitlines() if line.startswith("nsfs ")}


def _ip(arguments, prefix=()):
    return subprocess.run([*prefix, "ip", *arguments.split()], check=True, stdout=subprocess.PIPE).stdout


class Island:
    """A command runs there behind `prefix`. The namespace and its link end with its last process."""

    def __enter__(self):
        self._keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        pid = self._keeper.pid
        wait_until(lambda: namespace_of(pid) != namespace_of("self"), "the island's namespace")
        self.namespace = namespace_of(pid)
        self.prefix = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        _ip(f"link add {_LINK} type veth peer name to-shore netns {pid}")
        _ip(f"address add {_SHORE}/30 dev {_LINK}")
        self.connect()
        _ip("link set lo up", self.prefix)
        _ip(f"address add {ISLAND}/30 dev to-shore", self.prefix)
        _ip("link set to-shore up", self.prefix)
        _ip(f"route add {SERVICES}/32 via {_SHORE}", self.prefix)
        return self

    def __exit__(self, *_):
        self._keeper.communicate()

    def cut(self):
        """Packets vanish, and no connection is told."""
        _ip(f"link set {_LINK} down")

    def connect(self):
        _ip(f"link set {_LINK} up")

    def is_gone(self):
        return _LINK not in links()
