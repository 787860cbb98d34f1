"""Commands in a trial's sandbox."""

import asyncio
import codecs
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

from .. import AsyncSandbox, ExecResult, HostError, LogChunk, Undelivered
from ..models.oci.config import Healthcheck
from ._task import KEEP_ALIVE

OutputCallback = Callable[[str, Literal["stdout", "stderr"]], Awaitable[None]]

# Under Docker a server with no health check is usually up before the agent, and tasks rely on that. Here
# the agent waits until nothing else in the VM has run or read its disk for a moment, for at most 30 s.
_UNTIL_QUIET = r"""
quiet=0
while ((quiet < 3 && SECONDS < 30)); do
    sleep 0.2
    read -rd '' stat < /proc/stat
    [[ $stat == *$'procs_running 1\nprocs_blocked 0'* ]] && quiet=$((quiet + 1)) || quiet=0
done
"""


class CommandResult(NamedTuple):
    stdout: str
    stderr: str
    return_code: int


async def run_command(
    box: AsyncSandbox, argv: list[str], callback: OutputCallback | None, **options: Any
) -> CommandResult:
    """`options` are those of `exec`. A timeout raises, with the error of Harbor's Docker environment."""
    chunks = asyncio.Queue[LogChunk | None]()

    def on_output(chunk: LogChunk) -> None:
        if chunk.stream == "notice":  # an error of the trial, since a gap could change its score
            raise Undelivered(f"sandbox {box.id}: {chunk.data.decode()}")
        if callback:
            chunks.put_nowait(chunk)

    command = asyncio.create_task(box.exec(argv, on_output=on_output, **options))
    command.add_done_callback(lambda _: chunks.put_nowait(None))
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    try:
        while (chunk := await chunks.get()) and callback and chunk.stream != "notice":
            if text := decoders[chunk.stream].decode(chunk.data):
                await callback(text, chunk.stream)
    finally:
        command.cancel()  # which kills one that still runs
        await asyncio.gather(command, return_exceptions=True)
    end = command.result()
    if end.timed_out:
        raise RuntimeError(f"Command timed out after {options['timeout']} seconds")
    stdout, stderr = end.stdout.decode(errors="replace"), end.stderr.decode(errors="replace")
    notes = [note for note in (end.reason, *end.undelivered) if note and note not in stderr]
    return CommandResult(stdout, stderr + "".join(f"sandfleet: {note}\n" for note in notes), end.exit_code)


async def wait_until_quiet(box: AsyncSandbox) -> None:
    await box.exec(["bash", "-c", _UNTIL_QUIET])


async def start_entrypoint(box: AsyncSandbox, entrypoint: Sequence[str], env: dict[str, str]) -> None:
    process = await box.spawn([*entrypoint, *KEEP_ALIVE], env=env)
    await wait_until_quiet(box)
    if not (await process.status()).running:
        end = await process.wait()
        raise HostError(f"the image's ENTRYPOINT exited with {end.exit_code}: {_last_words(end)}")


async def wait_until_healthy(box: AsyncSandbox, check: Healthcheck, env: dict[str, str]) -> None:
    """Harbor starts an agent only once the image's own check has passed. 0 stands for Docker's default.

    Docker waits an interval before its first probe. Ours comes at once, so its failure does not count.
    """
    if len(check.test) < 2:
        return
    kind, *words = check.test
    argv, timeout = words if kind == "CMD" else ["/bin/sh", "-c", *words], check.timeout or 30
    counts_from, failures, counts = time.monotonic() + check.start_period, 0, False
    while (end := await box.exec(argv, env=env, timeout=timeout)).exit_code or end.timed_out:
        if (failures := failures + counts) >= (check.retries or 3):
            how = f"took over {timeout:g} s" if end.timed_out else f"exited with {end.exit_code}"
            raise HostError(f"the image's HEALTHCHECK never passed, and last {how}: {_last_words(end)}")
        is_starting = time.monotonic() < counts_from
        await asyncio.sleep((check.start_interval or 5) if is_starting else (check.interval or 30))
        counts = time.monotonic() >= counts_from


def _last_words(end: ExecResult) -> str:
    return end.reason or (end.stdout + end.stderr)[-2000:].decode(errors="replace")
