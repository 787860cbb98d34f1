"""The kernel's settings and the limits that commands inherit.

Where Docker or Debian's systemd changes a default, the guest has the more generous value. Many defaults
follow the memory size. A container gets those of a large host, so a small guest gets such values too.
"""

import resource

from ..system import kernel

_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts")
_SYSCTLS = {
    "fs/epoll/max_user_watches": 1 << 22,
    "fs/fanotify/max_user_marks": 1 << 20,
    "fs/file-max": 2**63 - 1,
    "fs/inotify/max_queued_events": 1 << 16,
    "fs/inotify/max_user_instances": 1 << 13,
    "fs/inotify/max_user_watches": 1 << 20,
    "kernel/pid_max": 1 << 22,
    "kernel/threads-max": 1_000_000,  # a command's cgroup limits its processes
    "net/ipv4/ip_unprivileged_port_start": 0,
    "net/ipv4/ping_group_range": "0 2147483647",
    "net/unix/max_dgram_qlen": 512,
    "vm/max_map_count": 1 << 20,
    **{f"user/max_{kind}_namespaces": 1 << 16 for kind in _NAMESPACES},
}
_RLIMITS = {
    resource.RLIMIT_NOFILE: (1 << 16, 1 << 20),
    resource.RLIMIT_NPROC: (resource.RLIM_INFINITY, resource.RLIM_INFINITY),
    resource.RLIMIT_SIGPENDING: (1 << 16, 1 << 16),
}


def apply() -> None:
    for name, value in _SYSCTLS.items():
        kernel.write(f"/proc/sys/{name}", str(value).encode())
    for kind, limits in _RLIMITS.items():
        resource.setrlimit(kind, limits)
