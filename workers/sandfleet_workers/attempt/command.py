"""Run a job's command in its guest, under the host's clock."""

import asyncio
import signal
from contextlib import suppress

from sandfleet_store.ledger.attempts import Outcome

from ..gate import Gate, stop
from ..guest import Exit, GuestError, GuestLost, Process
from .output import Output

# How long a guest gets to kill a command and hand over its last output.
KILL_GRACE = 15.0


async def watch(process: Process, output: Output, gate: Gate, timeout: float, grace: float) -> Outcome:
    ending = asyncio.create_task(_drain(process, output))
    try:
        if await gate.within(timeout, ending):
            return _judge(ending.result())
        with suppress(GuestLost, GuestError):  # the time was up first
            if await gate.limit(grace, process.kill()):
                await gate.within(grace, ending)
        return Outcome("timed_out", f"the command ran past its timeout of {timeout:g} s")
    finally:
        await stop(ending)


async def _drain(process: Process, output: Output) -> Exit:
    async for stream, data in process.output():
        output.write(stream, data)
    return await process.wait()


def _judge(end: Exit) -> Outcome:
    if end.code == 0:
        return Outcome("succeeded", exit_code=0)
    by_signal = end.signal and f"ended by signal {end.signal} ({signal.strsignal(end.signal)})"
    return Outcome("failed", end.reason or by_signal or None, end.code)
