"""The VMs of a build's steps, and the files that come out of them."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from sandfleet.errors import TooLarge
from sandfleet.models.dockerfile.syntax import Instruction
from sandfleet.models.spec.units import MIB, format_size
from sandfleet.models.templates import BuildSpec
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.runtime.aio import in_bulk_thread, in_cancellable_thread
from sandfleet_templates.dockerfile import BuildFolder
from sandfleet_templates.models import Image

from ...guest import GuestContext, GuestError, GuestLost
from ...host.lease_gate import LeaseGate
from ..jobs.command import JobCommand
from ..jobs.output import JobOutput
from ..launcher import VmLauncher
from ..lifecycle import Attempt
from ..secrets import OpenedSecret
from ..vm import AttemptVm

T = TypeVar("T")


class StepFailed(Exception):
    def __init__(self, step: Instruction, outcome: Outcome) -> None:
        cause = outcome.reason or f"it exited with {outcome.exit_code}"
        self.outcome = replace(outcome, reason=f"line {step.line}, {str(step)[:80]}: {cause}")


@dataclass(frozen=True)
class StepVms:
    attempt: Attempt[BuildSpec]
    folder: BuildFolder
    output: JobOutput
    _launcher: VmLauncher
    _gate: LeaseGate
    _scale: float

    @asynccontextmanager
    async def boot(self, step: Instruction, image: Image) -> AsyncIterator[AttemptVm]:
        async with self._launcher.boot(self.attempt, image) as vm:
            try:
                yield vm
            except (GuestError, GuestLost, TooLarge) as error:
                raise StepFailed(step, Outcome("failed", str(error))) from None

    async def run(
        self, vm: AttemptVm, context: GuestContext, argv: list[str], env: Mapping[str, str]
    ) -> Outcome:
        """Unlike a job, the command gets no secret that is not in `env`."""
        spec = self.attempt.claim.spec
        granted = {name: value for name, value in vm.granted_env.items() if name not in spec.secrets}
        self.output.begin(self.attempt.masks, None)
        await self._gate.wait_open()
        process = await vm.machine.guest.spawn(context, argv, env={**granted, **env}, pids=spec.pids)
        outcome = await JobCommand(process, spec, self.output, self._gate, self._scale).watch(None)
        assert outcome
        self.output.end()
        if outcome.state == "succeeded":
            await process.kill()
        return outcome

    def secret(self, mount_id: str) -> OpenedSecret | None:
        name = self.attempt.claim.spec.secret_ids.get(mount_id)
        return next((each for each in self.attempt.secrets.opened if each.secret.name == name), None)

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await in_cancellable_thread(work, self.folder.cancel)


async def spool(chunks: AsyncGenerator[bytes, None], folder: BuildFolder, start: bytes = b"") -> Path:
    with (path := folder.new_file()).open("wb") as file:
        file.write(start)
        async with aclosing(chunks):
            async for chunk in chunks:
                await in_bulk_thread(file.write, chunk)
                if file.tell() > (most := folder.limits.size):
                    raise TooLarge(f"it is larger than the limit of {format_size(most // MIB)} for an image")
    return path
