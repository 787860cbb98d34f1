"""One Firecracker process: its API, its console, and its end."""

import asyncio
import contextlib
import os
import signal
from typing import Self

from sandfleet_store.runtime.aio import in_thread, uncancellable
from sandfleet_workers.jail.jail import name_of
from sandfleet_workers.jail.spawner_main import OWN_FOLDER
from sandfleet_workers.vm.driver import DiskFull, VmFault, VmSpec, wait_for_vmm
from sandfleet_workers.vm.firecracker import faults
from sandfleet_workers.vm.firecracker.api import ApiClient, ApiClosed, ApiRefused
from sandfleet_workers.vm.firecracker.pinned_socket import PinnedSocket
from sandfleet_workers.vm.firecracker.requests import API_SOCKET, CONSOLE, ApiRequest
from sandfleet_workers.vm.process.child import ChildProcess, JailedStart
from sandfleet_workers.vm.process.exit_reason import with_blame
from sandfleet_workers.vm.process.tail import Tail
from sandfleet_workers.vm.process.usage import is_full

_KEPT_CONSOLE = 16384
_MEMORY_FAULTS = (149, 150, -signal.SIGBUS, -signal.SIGSEGV)  # it catches those signals, and exits


class FirecrackerProcess:
    def __init__(self, spec: VmSpec, child: ChildProcess, console: int) -> None:
        self.child = child
        self._spec = spec
        self._guest_runs = False
        self._api: ApiClient | None = None
        self._ending: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._console = Tail(console, _KEPT_CONSOLE)
        self._console.on_output = lambda text: self._end_with(faults.of_console(text))
        child.stderr.on_output = lambda text: self._end_with(faults.of_log(text, spec.folder.parent))
        self._watcher = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, spec: VmSpec, program: str, jailed: JailedStart) -> Self:
        argv = [program, "--api-sock", API_SOCKET, "--level", "Error"]
        if not jailed.jail.usable:
            argv += ["--id", name_of(spec.folder)]
            await in_thread((spec.folder / OWN_FOLDER).symlink_to, ".")
        await in_thread(os.mkfifo, spec.folder / CONSOLE, 0o600)
        console = os.open(spec.folder / CONSOLE, os.O_RDWR)
        try:
            return cls(
                spec, await ChildProcess.start(argv, spec.folder, jailed=jailed, with_output=True), console
            )
        except BaseException:
            os.close(console)
            raise

    async def connect(self) -> None:
        listening = asyncio.create_task(self._connect())
        try:
            await wait_for_vmm(listening, "Firecracker did not open its API", self._spec.deadline_scale)
        finally:
            listening.cancel()
        listening.result()

    async def call(self, *requests: ApiRequest, **numbers: int) -> None:
        assert self._api
        for request in requests:
            slowness = max(self._spec.shape.memory / 4096, 1) if request is ApiRequest.SAVE_ALL else 1
            try:
                await self._api.call(request, slowness=slowness, **numbers)
                self._guest_runs |= request in (ApiRequest.START, ApiRequest.RESUME)
            except ApiClosed:
                raise await self.ended() from None
            except ApiRefused as refusal:
                raise faults.of_refusal(refusal, self._spec.folder.parent) from None

    async def ended(self) -> Exception:
        return await asyncio.shield(self._ending)

    @property
    def has_ended(self) -> bool:
        return self._ending.done() or self.child.code is not None

    async def kill(self) -> None:
        await self.child.kill()
        await uncancellable(self._watcher)

    async def _connect(self) -> None:
        while not self.has_ended:
            with (
                contextlib.suppress(FileNotFoundError, ConnectionRefusedError, PermissionError),
                contextlib.closing(PinnedSocket(self.child.pid, API_SOCKET)) as api_socket,
            ):
                self._api = ApiClient(api_socket.connect(), self._spec.deadline_scale)
                return
            await asyncio.sleep(0.002)
        raise await self.ended()

    def _end_with(self, cause: Exception | None) -> None:
        if cause and not self._ending.done():
            self._ending.set_result(cause)
            self.child.send_signal(signal.SIGSTOP)
            if self._api:  # a stopped process would never answer what is under way
                self._api.disconnect()

    async def _watch(self) -> None:
        child, folder = self.child, self._spec.folder
        await child.exited.wait()
        self._console.close()
        if child.code in _MEMORY_FAULTS and is_full(folder):  # its memory is a sparse file
            self._end_with(DiskFull(folder.parent))
        assert child.code is not None
        cause = faults.of_exit(child.code, child.describe_end(), child.stderr.text, self._console.text)
        if isinstance(cause, VmFault):
            with_blame(cause, child.code, guest_ran=self._guest_runs)
        self._end_with(cause)
        if self._api:
            await self._api.close()
