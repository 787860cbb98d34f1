"""Passes a job's trust, package cache and secrets on to the containers in its VM."""

import json
from collections.abc import Collection, Mapping
from contextlib import closing

from sandfleet_templates.stock import docker

from ...guest import Guest, GuestContext, GuestError, once
from ...guest.errors import printable
from . import tools

_ROOT = GuestContext("/", "0:0")
_TAIL = 300
# In the guest itself a file says this, but a container's files are its image's.
_VARIABLES = tools.VARIABLES | {"pypi": {"PIP_TIMEOUT": "120", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}}


def variables(registries: Collection[str]) -> dict[str, str]:
    return {name: value for each in registries for name, value in _VARIABLES.get(each, {}).items()}


async def grant(
    guest: Guest, authorities: bytes, registries: Collection[str], secrets: Mapping[str, str]
) -> None:
    """In place of whatever an earlier job had. Running containers get the files, but keep their variables."""
    apt = tools.apt_config(docker.BUNDLE) if "apt" in registries else ""
    env = variables(registries)
    files = {
        docker.AUTHORITIES: (authorities, 0o644),
        docker.APT_CONFIG: (apt.encode(), 0o644),
        docker.ENVIRONMENT: (json.dumps({**env, **secrets}).encode(), 0o600),
    }
    for name, (content, mode) in files.items():
        await guest.write_file(_ROOT, f"{docker.GRANT}/{name}", once(content), mode=mode)
    process = await guest.spawn(_ROOT, [docker.REFRESH], env={"PATH": "/usr/bin:/bin"}, pids=256)
    with closing(process):
        said = b""
        async for _, data in process.output():
            said = (said + data)[-_TAIL:]
        if (await process.wait()).code:
            cause = printable(said.decode(errors="replace").strip(), _TAIL)
            raise GuestError(f"its running containers cannot be given the job's network: {cause}")
