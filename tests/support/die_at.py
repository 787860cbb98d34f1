"""Run a worker that kills itself at the step of a freeze that a file names, if that file exists.

Use as a part's prefix: `python -P die_at.py FILE`.
"""

import functools
import os
import pkgutil
import signal
import sys
from pathlib import Path

_LEDGER = "sandfleet_store.ledger"
STEPS = {
    "the VM is stopped": ("sandfleet_workers.vm.qemu.vm:QemuVm.pause", "after"),
    "it is saved locally": ("sandfleet_workers.snapshots.store:SnapshotStore.upload", "before"),
    "a part is written": (f"{_LEDGER}.storage.parts:PartCatalog.complete", "before"),
    "all parts are stored": (f"{_LEDGER}.storage.snapshots:Snapshots.publish", "before"),
    "the snapshot is published": (f"{_LEDGER}.jobs.sandboxes:Sandboxes.mark_frozen", "before"),
    "the sandbox is frozen": (f"{_LEDGER}.jobs.sandboxes:Sandboxes.mark_frozen", "after"),
}


def _wrap(armed, step, target, when):
    owner, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    method = getattr(owner, name)

    def die_if_armed(now):
        if now == when and armed.exists() and armed.read_text() == step:
            os.kill(os.getpid(), signal.SIGKILL)

    @functools.wraps(method)
    async def wrapper(*arguments, **keywords):
        die_if_armed("before")
        result = await method(*arguments, **keywords)
        die_if_armed("after")
        return result

    setattr(owner, name, wrapper)


if __name__ == "__main__":
    from sandfleet_cli.main import main

    for step, (target, when) in STEPS.items():
        _wrap(Path(sys.argv[1]), step, target, when)
    sys.argv = ["sandfleet", *sys.argv[sys.argv.index("worker") :]]
    main()
