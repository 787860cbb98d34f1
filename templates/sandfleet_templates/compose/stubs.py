"""An archive for `docker load` in which each image has its configuration, and a nearly empty layer."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from typing import Any

from sandfleet_templates.oci import ImageConfig

_WAIT = ("sleep", "infinity")  # for a template that was never meant to have a command
_DURATIONS = ("interval", "timeout", "start_period", "start_interval")


def stub_archive(configs: Mapping[str, ImageConfig]) -> bytes:
    """`configs` are by tag."""
    files: dict[str, bytes] = {}
    manifest = []
    for number, (tag, config) in enumerate(configs.items()):
        # No two layers are equal. Once this file is gone, `docker save` fails and saves no empty image.
        files[layer := f"{number}.tar"] = _tar({".only-sandfleet-has-this-layer": tag.encode()})
        layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files[layer]).hexdigest()}"]}
        image = {"architecture": "amd64", "os": "linux", "config": _for_docker(config), "rootfs": layers}
        files[f"{number}.json"] = json.dumps(image).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": [layer]})
    return _tar({**files, "manifest.json": json.dumps(manifest).encode()})


def _for_docker(config: ImageConfig) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "Env": [f"{name}={value}" for name, value in config.env.items()],
        "WorkingDir": config.workdir,
        "User": config.user,
        "Entrypoint": config.entrypoint,
        "Cmd": config.cmd if config.cmd or config.entrypoint else _WAIT,
        "Labels": config.labels,
        "ExposedPorts": {port: {} for port in config.ports},
        "Shell": config.shell,
        "OnBuild": config.onbuild,
        "Volumes": {path: {} for path in config.volumes},
        "StopSignal": config.stop_signal,
    }
    if check := config.healthcheck:
        times = {name.title().replace("_", ""): int(getattr(check, name) * 10**9) for name in _DURATIONS}
        fields["Healthcheck"] = {"Test": check.test, "Retries": check.retries, **times}
    return {name: value for name, value in fields.items() if value}


def _tar(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
