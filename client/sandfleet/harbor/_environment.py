"""Harbor's contract for an environment. Where that is silent, this does as its Docker environment does."""

import asyncio
import errno
import os
import posixpath
import shlex
import sys
from pathlib import Path
from typing import Any

from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    SandboxBuildFailedError,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field, model_validator

from .. import AsyncClient, AsyncSandbox, Client, HostError, InvalidRequest, NotFound, SandfleetError
from ..adapters.builds import BuildFailed, TaskBuilder
from ..adapters.network import eval_network
from ..models.oci.config import ImageConfig
from ..models.sandboxes import SandboxSpec
from ..models.spec.network import Network
from ._commands import run_command, start_entrypoint, wait_until_healthy
from ._lease import LeasedSandbox
from ._plans import TaskPlans
from ._stack import start_stack
from ._task import MAIN, TaskDefinition, TaskPlan

_PIDS = 32768  # Docker sets no limit
_ROOT = "0:0"
_plans = TaskPlans()


class SandfleetOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` takes."""

    network: dict[str, Any] | None = Field(
        default=None, description="What a public network is, in place of SANDFLEET_EVAL_NETWORK"
    )
    secrets: str | list[str] = Field(default=[], description="Stored secrets that every sandbox gets")
    priority: int | str | None = Field(default=None, description="Of the sandboxes and the builds")
    labels: dict[str, str] = Field(default={}, description="Of the sandboxes")
    docker: bool = Field(default=False, description="Run a task without a Compose file in a container too")

    @model_validator(mode="after")
    def _check_fields(self) -> "SandfleetOptions":
        try:
            SandboxSpec.parse_given(self.model_dump(include={"network", "secrets", "priority", "labels"}))
        except InvalidRequest as error:
            raise ValueError(str(error)) from None
        return self


class SandfleetEnvironment(BaseEnvironment):
    """A VM for one trial, or for its separate verifier."""

    options_model = SandfleetOptions
    options: SandfleetOptions

    _fleet: AsyncClient | None = None
    _lease: LeasedSandbox | None = None

    @staticmethod
    def type() -> str:
        return "sandfleet"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """A wrong address or token should end the job, and not each of its trials."""
        super().preflight(kwargs)
        try:
            with Client() as fleet:
                fleet.ping()
        except SandfleetError as error:
            raise SystemExit(f"sandfleet: {error}") from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True, fractional_cpus=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @property
    def box(self) -> AsyncSandbox:
        """The SDK's handle of the VM, for snapshots, forks and ports."""
        if not self._lease:
            raise RuntimeError(f"the environment {self.session_id} is not running")
        return self._lease.box

    @property
    def _compose_files(self) -> tuple[Path, ...]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return (*[own] * own.exists(), *self.extra_docker_compose_paths)

    @property
    def _uses_compose(self) -> bool:
        return self.options.docker or bool(self._compose_files)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise ValueError("Sandfleet mounts no folder of this machine; put the files in the task's image")
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.REQUEST)
        if cpus and cpus % 1 and not self._uses_compose:
            raise ValueError(f"a VM has whole CPUs; to limit a task to {cpus}, pass --ek docker=true")

    def _network(self, policy: NetworkPolicy) -> Network:
        if policy.network_mode != NetworkMode.PUBLIC:
            return Network.parse({"allow": policy.allowed_hosts})
        given = self.options.network
        return Network.parse(eval_network("pass --ek network=JSON") if given is None else given)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.box.set_network(self._network(network_policy) or None)

    async def start(self, force_build: bool) -> None:
        # Before anything is built, and before an agent has run whose verifier would be refused.
        network, *_ = map(self._network, [self.network_policy, *self._phase_network_policies])
        self._fleet = fleet = AsyncClient()
        plan = await self._plan(fleet, force_build)
        image = ImageConfig.model_validate((await fleet.template(plan.template)).config)
        fields = {
            "template": plan.template,
            **plan.size,
            **self.options.model_dump(include={"secrets", "priority"}),
            "cwd": image.workdir or "/",
            "pids": _PIDS,
            "network": network,
            "labels": self.options.labels | self._labels(),
        }
        self._lease = await LeasedSandbox.create(fleet, fields, self.logger)
        self.logger.debug("Started the sandbox %s from %s", self.box.id, plan.template)
        if plan.services:
            await start_stack(self.box, plan.services)
        else:
            if image.entrypoint:
                await start_entrypoint(self.box, image.entrypoint, self._startup_env())
            if image.healthcheck:
                await wait_until_healthy(self.box, image.healthcheck, self._startup_env())
        await self._upload_environment_dir_after_start()
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise HostError(f"cannot make Harbor's log folders, which needs bash in the image: {made.stderr}")

    async def _plan(self, fleet: AsyncClient, force_build: bool) -> TaskPlan:
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build)
        task = TaskDefinition(
            folder,
            image=image if is_prebuilt else None,
            compose_files=self._compose_files,
            in_docker=self._uses_compose,
            variables=self._startup_env() if self._uses_compose else {},
            cpus=self._effective_cpus,
            memory=self._effective_memory_mb,
            disk=self._effective_storage_mb,
            priority=self.options.priority,
        )
        builder = TaskBuilder(
            fleet, "harbor", lambda text: self.logger.debug("%s", text.rstrip()), force_build
        )
        try:
            return await _plans.get(builder, task, await asyncio.to_thread(lambda: self.environment_id))
        except (BuildFailed, InvalidRequest) as error:
            raise SandboxBuildFailedError(str(error)) from None

    def _labels(self) -> dict[str, str]:
        names = {
            "harbor-job": self.trial_paths.trial_dir.resolve().parent.name,
            "harbor-task": self.environment_name,
            "harbor-session": self.session_id,
        }
        return {key: name[:200] for key, name in names.items()}

    async def stop(self, delete: bool) -> None:
        fleet, lease, self._fleet, self._lease = self._fleet, self._lease, None, None
        if fleet:
            async with fleet:
                if lease:
                    await lease.release(keep=not delete)

    async def attach(self) -> None:
        box, service = self.box, self._service(None)
        await box.extend("1d")  # this process becomes the shell, and renews nothing
        command = shlex.join([sys.executable, "-m", "sandfleet_cli", "sandbox"])
        shell = f"{command} shell {box.id}" + (f" --service {service}" if service else "")
        os.execvp("sh", ["sh", "-c", f"{shell}; {command} destroy {box.id}"])

    def _service(self, name: str | None) -> str | None:
        """What the SDK calls it."""
        if self._uses_compose:
            return name or MAIN
        if self.is_main_service(name):
            return None
        raise ServiceOperationsUnsupportedError(f"the task has no Compose file, and so no service {name!r}")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if is_main := self.is_main_service(service):
            cwd, env, user = (
                cwd or self.task_env_config.workdir,
                self._merge_env(env),
                self._resolve_user(user),
            )
        end = await run_command(
            self.box,
            ["bash" if is_main else "sh", "-c", command],
            self._output_callback(),
            service=self._service(service),
            cwd=cwd or None,
            env=env,
            user=None if user is None else str(user),
            timeout=timeout_sec or None,
        )
        return ExecResult(**end._asdict())

    async def stop_service(self, service: str) -> None:
        if not self._uses_compose:
            raise ServiceOperationsUnsupportedError("the task has no Compose file, and so no service to stop")
        end = await self.box.exec(["docker", "compose", "stop", "--", service])
        if end.exit_code:
            raise HostError(f"cannot stop the service {service}: {end.stderr.decode(errors='replace')}")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        os.stat(source_path)  # Harbor's agents expect Python's own error
        await self.box.upload(source_path, _absolute(target_path), user=_ROOT, service=self._service(None))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        box, service = self.box, self._service(service)
        try:
            await box.download(_absolute(source_path), target_path, service=service)
        except NotFound as error:
            raise FileNotFoundError(errno.ENOENT, str(error)) from None


def _absolute(path: str) -> str:
    """As `docker cp` reads it."""
    return posixpath.join("/", path)
