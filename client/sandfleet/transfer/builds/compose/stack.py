"""A project that Compose has read, with the files of this machine that its build needs."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....errors import InvalidRequest
from ....models.compose.images import StackImage, stack_images
from ....models.compose.project import BuildSection, ComposeProject, escaped, readable_again, unescaped
from ....models.compose.refusals import VM_PATHS, refusals
from ....models.local.textfile import read_text
from ....models.templates import BuildProblem, ComposeCheck, ServiceBuild, ServiceSource
from ..options import DockerfileSource
from .source import ComposeSource


class LocalStack:
    def __init__(self, source: ComposeSource, printed: dict[str, Any]) -> None:
        self.source, self._folder = source, source.folder
        self.copied: list[Path] = []
        self.dockerfiles: dict[str, DockerfileSource] = {}
        self._refusals: list[BuildProblem] = []
        self._missing: list[BuildProblem] = []
        printed = _without_build_secrets(printed)
        as_read, document = ComposeProject.parse(printed), unescaped(readable_again(printed))
        for name, service in as_read.services.items():
            if service.build and (context := self._folder.local(service.build.context)):
                self._read_dockerfile(name, service.build, context)
                document["services"][name]["build"]["context"] = self._folder.in_stack(context)
        for section, key in _mounted_paths(as_read, document):
            if section[key] not in VM_PATHS and (local := self._folder.local(section[key])):
                section[key] = self._folder.in_stack(local)
                self.copied += [local] * local.exists()  # Docker makes a folder for what is missing
        for kind in ("secrets", "configs"):
            for name, section in document.get(kind, {}).items():
                self._fill_in(f"{kind}.{name}", section)
        self.document: dict[str, Any] = escaped(document)
        self.project = ComposeProject.parse(self.document)

    def _read_dockerfile(self, service: str, build: BuildSection, context: Path) -> None:
        where, path = f"services.{service}.build", posixpath.join(build.context, build.dockerfile)
        try:
            self._folder.require(f"{build.context}/.dockerignore")
            if build.dockerfile_inline is not None:
                self.dockerfiles[service] = DockerfileSource(build.dockerfile_inline, None, context)
            elif (file := self._folder.require(path)).is_file():
                self._folder.require(f"{file.as_posix().removeprefix(file.drive)}.dockerignore")
                text = read_text(file, keep_line_endings=True)
                self.dockerfiles[service] = DockerfileSource(text, file, context)
            else:
                self._missing.append(BuildProblem(message=f"{where}: there is no file {file}"))
        except InvalidRequest as error:
            self._refusals.append(BuildProblem(message=f"{where}: {error}"))

    def _fill_in(self, where: str, section: dict[str, Any]) -> None:
        """Compose would look the variable up only when it starts the stack, which is in another place."""
        if name := section.get("environment"):
            value = self.source.variable(name)
            if value is None:
                self._missing.append(BuildProblem(message=f"{where}: the variable {name:.100} is not set"))
            section["content"] = value or ""

    def images(self, onbuild: dict[str, list[str]]) -> list[StackImage]:
        builds = {
            name: ServiceBuild.parse({"dockerfile": each.text}) for name, each in self.dockerfiles.items()
        }
        return list(stack_images(self.project, builds, onbuild).values())

    def never_pulled(self, names: list[str]) -> list[BuildProblem]:
        """Those that the file expects on this machine. A registry may have another image of that name."""
        advice = "import it with `sandfleet template import`, and name it with `sandfleet template alias`"
        return [
            BuildProblem(message=f"services.{name}.image: {service.image} is not to be pulled; {advice}")
            for name, service in self.project.services.items()
            if service.image in names and not service.build
            if service.get("x-local") or service.get("pull_policy") == "never"
        ]

    def check(self, onbuild: dict[str, list[str]]) -> ComposeCheck:
        refused, missing = [*refusals(self.project), *self._refusals], list(self._missing)
        for image in (images := self.images(onbuild)):
            refused += map(image.located, image.plan.refusals)
            if image.is_built:
                missing += map(image.located, self.dockerfiles[image.services[0]].missing_sources(image.plan))
        return ComposeCheck(
            accepted=not refused,
            refusals=refused,
            missing_files=missing,
            images=list(dict.fromkeys(name for each in images for name in each.outside)),
            hosts=sorted({remote.host for each in images for remote in each.plan.remote_sources}),
            project=self.document,
            builds={
                name: ServiceSource(dockerfile=each.text, context=str(each.folder))
                for name, each in self.dockerfiles.items()
            },
            copied=sorted(set(map(str, self.copied))),
            expects_internet=self.project.expects_internet,
            cpus=self.project.size.cpus,
            memory=self.project.size.memory,
        )


def _without_build_secrets(printed: dict[str, Any]) -> dict[str, Any]:
    """A secret that no service mounts is not read, or every job could find it in the template."""
    project = ComposeProject.parse(printed)
    mounted = {each.source for service in project.services.values() for each in service.secrets}
    secrets = {name: each for name, each in printed.get("secrets", {}).items() if name in mounted}
    return printed | {"secrets": secrets} if project.secrets else printed


def _mounted_paths(project: ComposeProject, document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each part of the document that has the path of something to mount, with its key."""
    for service in document["services"].values():
        yield from ((each, "source") for each in service.get("volumes", ()) if each["type"] == "bind")
    for name, volume in project.volumes.items():
        if volume.bound_folder:
            yield document["volumes"][name]["driver_opts"], "device"
    for kind in ("secrets", "configs"):
        yield from ((each, "file") for each in document.get(kind, {}).values() if "file" in each)
