"""Runs `docker compose config` in a VM."""

import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import yaml

from ....errors import HostError, InvalidRequest
from ....models.compose.project import unescaped
from ....models.results import Result
from .source import ComposeSource

_COMPOSE = "/usr/libexec/docker/cli-plugins/docker-compose"
_SCRIPT = "/tmp/.read-compose"
_MISSING = re.compile(r"(?:open|stat) (/.*?): no such file|env file (/.*?) not found|find env file: (/.*)")
_LOG_LINE = re.compile(r'time="[^"]*" level=\w+ msg="(.*)"')


class _ComposeLoader(yaml.SafeLoader):
    """Compose quotes the strings that its own YAML would misread, and PyYAML's would misread more."""


_ComposeLoader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "null",
    "bool": "true|false",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?",
}.items():
    _ComposeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


async def print_config(
    source: ComposeSource,
    run: Callable[..., Awaitable[Result]],
    blocking: Callable[[Callable[[], Any]], Awaitable[Any]],
    warn: Callable[[str], object],
) -> dict[str, Any]:
    """Raises InvalidRequest with Compose's own words. Its JSON would lack the services' `x-` keys."""
    await blocking(source.gather)
    while True:
        variables = [f"{name}={value}" for name, value in source.variables.items()]
        script = shlex.join(["exec", "env", "-i", *variables, _COMPOSE, "--file", source.file, "config"])
        result = await run(
            ["/bin/sh", _SCRIPT],
            template="docker",
            memory="1G",
            cwd=posixpath.dirname(source.file),
            files={**source.files, _SCRIPT: script},
            labels={"purpose": "compose-config"},
        )
        if result.exit_code is None or result.truncated:
            raise HostError(
                f"could not run Compose in job {result.id}: {result.reason or 'it wrote too much'}"
            )
        said = result.stderr.decode(errors="replace").strip().splitlines()
        warnings = [found[1].replace('\\"', '"') for line in said if (found := _LOG_LINE.match(line))]
        if not result.exit_code:
            for line in dict.fromkeys(warnings):
                warn(line)
            printed: dict[str, Any] = _with_plain_keys(yaml.load(result.stdout, _ComposeLoader))
            return printed
        error = " ".join(line.strip() for line in said if not _LOG_LINE.match(line))
        missing = _MISSING.search(error)
        if not (missing and await blocking(partial(source.add, next(filter(None, missing.groups()))))):
            raise InvalidRequest(
                " ".join([f"Compose says: {error:.1000}", *(f"({each})" for each in dict.fromkeys(warnings))])
            )


def _with_plain_keys(printed: Any) -> Any:
    """Compose doubles each $ that it prints, but when it reads a file it halves only those in values."""
    if isinstance(printed, dict):
        return {unescaped(key): _with_plain_keys(value) for key, value in printed.items()}
    return list(map(_with_plain_keys, printed)) if isinstance(printed, list) else printed
