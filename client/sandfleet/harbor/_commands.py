"""Commands in a trial's sandbox."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

from .. import AsyncSandbox, HostError, LogChunk, Undelivered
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
        said = end.reason or (end.stdout + end.stderr)[-2000:].decode(errors="replace")
        raise HostError(f"the image's ENTRYPOINT exited with {end.exit_code}: {said}")
