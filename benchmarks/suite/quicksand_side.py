"""Runs in an interpreter that has Quicksand, and not Sandfleet. Prints milliseconds as JSON.

Quicksand has no call that copies a file. Its quickest way is `cp` on a mounted folder.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from quicksand import Sandbox


async def measure(accel, size, commands):
    async def timed(command):
        began = time.perf_counter()
        if (result := await box.execute(command, timeout=600)).exit_code:
            raise RuntimeError(f"{command}: {result}")
        return (time.perf_counter() - began) * 1000

    began = time.perf_counter()
    async with Sandbox(image="alpine", accel="auto" if accel == "kvm" else None) as box:
        await timed("true")
        found = {"first": (time.perf_counter() - began) * 1000}
        found["further"] = statistics.median([await timed("true") for _ in range(commands)])
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in").write_bytes(data := os.urandom(size))
            await box.mount(folder, "/mnt/host")
            found["in"] = await timed("cp /mnt/host/in /large")
            found["out"] = await timed("cp /large /mnt/host/out")
            if Path(folder, "out").read_bytes() != data:
                raise RuntimeError("the file came back changed")
    return found


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1], *map(int, sys.argv[2:])))))
