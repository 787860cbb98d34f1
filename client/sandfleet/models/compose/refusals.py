"""What a project asks for that a VM cannot give it."""

import posixpath
import re
from collections.abc import Container, Iterator

from ..dockerfile.plan import PLATFORM
from ..templates import BuildProblem
from .project import STACK_FOLDER, BuildSection, ComposeProject, ResourceSection, ServiceSection

VM_PATHS = ("/var/run/docker.sock", "/run/docker.sock", "/sys/fs/cgroup", "/lib/modules")
"""A service that mounts one of these gets the VM's own."""

_VM_DEVICES = ("/dev/fuse", "/dev/net/tun", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_NOT_BUILT = ("additional_contexts", "ssh", "privileged", "extra_hosts")
_IMAGE = re.compile(r"\w[\w.:/@-]{0,599}", re.ASCII)


def refusals(project: ComposeProject) -> list[BuildProblem]:
    found = [
        (f"services.{name}.{key}", cause)
        for name, service in project.services.items()
        for key, cause in _of_service(service)
    ]
    for kind in ("networks", "volumes", "secrets", "configs"):
        for name, resource in getattr(project, kind).items():
            found += [(f"{kind}.{name}", cause) for cause in _of_resource(resource)]
    return [BuildProblem(message=f"{where:.200}: {cause}") for where, cause in found]


def missing_secrets(
    project: ComposeProject, given: Container[str], how: str = "pass --secret {id}=NAME"
) -> list[BuildProblem]:
    """`given` are the ids of the build's secrets. A step that mounts another would silently get nothing."""
    return [
        BuildProblem(
            message=f"services.{name}.build.secrets: a build gets only stored secrets; "
            f"store this one with `sandfleet secret set NAME`, and {how.format(id=id[:100])}"
        )
        for name, service in project.services.items()
        for each in (service.build.secrets if service.build else ())
        if (id := each.target or each.source) not in given
    ]


def outside(path: str) -> str:
    return f"{path:.300} is outside the project's folder, and no other path of this machine is read"


def _is_copied(path: str) -> bool:
    return f"{posixpath.normpath(path)}/".startswith(f"{STACK_FOLDER}/")


def _of_service(service: ServiceSection) -> Iterator[tuple[str, str]]:
    for key in ("devices", "generic_resources"):
        if service.deploy.resources.reservations.get(key):
            yield f"deploy.resources.reservations.{key}", "a VM has no GPU or other device of its host"
    if service.get("gpus"):
        yield "gpus", "a VM has no GPU"
    if service.runtime not in (None, "runc"):
        yield "runtime", f"a VM has only runc and no GPU, so it cannot use {service.runtime!r:.70}"
    for device in service.devices:
        path = device.partition(":")[0] if isinstance(device, str) else device.source
        if path not in _VM_DEVICES:
            yield "devices", f"a VM has no device of its host, such as {path:.100}"
    if service.platform and not PLATFORM.fullmatch(service.platform):
        yield "platform", f"a VM runs linux/amd64, and not {service.platform:.70}"
    for mount in service.volumes:
        if mount.type == "bind" and mount.source not in VM_PATHS and not _is_copied(mount.source):
            yield "volumes", outside(mount.source)
    if (service.network_mode or "").startswith("container:"):
        yield "network_mode", "a VM has no containers but the stack's; write `service:NAME`"
    if service.image is not None and not _IMAGE.fullmatch(service.image):
        yield "image", f"{service.image!r:.100} is not the name of an image"
    if service.build:
        yield from _of_build(service.build)
    elif service.image is None:
        yield "image", "a service needs an `image` or a `build`"


def _of_build(build: BuildSection) -> Iterator[tuple[str, str]]:
    for key in _NOT_BUILT:
        if build.get(key):
            yield f"build.{key}", "Sandfleet's builder lacks this; build the image apart, and import it"
    if build.platforms and not any(map(PLATFORM.fullmatch, build.platforms)):
        yield "build.platforms", "a VM runs only linux/amd64"
    if not build.context.startswith("/"):
        yield "build.context", f"{build.context:.200} is not a folder of the project; clone it there"
    elif not _is_copied(build.context):
        yield "build.context", outside(build.context)


def _of_resource(resource: ResourceSection) -> Iterator[str]:
    if resource.external:
        yield "it is `external`, but a VM has nothing besides the stack; let the file make it"
    if resource.driver not in (None, "bridge", "local"):
        yield f"a VM has no driver {resource.driver!r:.70}"
    for path in (resource.file, resource.bound_folder):
        if path is not None and not _is_copied(path):
            yield outside(path)
    if (kind := resource.driver_opts.get("type", "tmpfs")) != "tmpfs" and resource.bound_folder is None:
        yield f"a VM cannot mount a {kind:.70} file system of another machine"
