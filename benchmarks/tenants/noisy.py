"""The noisy tenant's process. Its floods of requests never stop, while it abuses VMs in one way at a time."""

import asyncio
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import Future

from . import floods, work


def main(target, limit, enough, report):
    """Sends None once it has begun, and its rows at the end. Then it waits to be killed."""
    os.nice(19)  # a real client's CPU time is not the fleet's
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    with target.client() as client:
        asyncio.run(_make_noise(work.Work(target, client), limit, enough, report))


async def _make_noise(vms, limit, enough, report):
    report.send(None)
    began, rows = time.monotonic(), {}

    async def step(row, *arguments):
        """A row's first line says what it does, and it returns whether all was right, and what it saw."""
        what = row.__doc__.partition("\n")[0].removesuffix(".")
        rows[what] = False, f"it did not end within {limit:g} s"
        try:
            blocks = not asyncio.iscoroutinefunction(row)
            rows[what] = await (_in_thread(row) if blocks else row(*arguments))
        except Exception as error:
            rows[what] = False, repr(error)
        print(f"{time.monotonic() - began:4.0f} s: {what}: {rows[what][1]}", file=sys.stderr)

    await _in_thread(vms.prepare)
    flood = floods.Floods(vms.target, vms.jobs)
    lasting = [asyncio.create_task(step(row)) for row in flood.rows()]

    async def one_by_one():
        await step(vms.crashes)
        async with flood.no_waits:  # or its own waiting calls would keep these from starting
            for row in (vms.freezes, vms.fork):
                await step(row)
        for row in (vms.many_sizes, vms.lanes, vms.fill_redis, vms.fill_store):
            await step(row)
        while not enough.is_set():
            await asyncio.sleep(0.1)

    finite = [one_by_one(), step(vms.stalled_input), step(flood.stalled_clients)]
    await asyncio.wait(map(asyncio.create_task, finite), timeout=limit - (time.monotonic() - began))
    flood.over = True
    await asyncio.wait(lasting, timeout=20)
    report.send([{"what": what, "right": right, "saw": saw} for what, (right, saw) in rows.items()])
    signal.pause()


def _in_thread(call):
    """Not `asyncio.to_thread`, whose threads keep a process from ending."""
    future = Future()

    def run():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
