"""Writes a stack's image. All of this blocks."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

from sandfleet.errors import InvalidRequest
from sandfleet.models.compose.images import StackImage
from sandfleet.models.compose.project import STACK_FOLDER, ComposeProject, readable_again, unescaped
from sandfleet_templates.compose import programs
from sandfleet_templates.compose.stubs import stub_archive
from sandfleet_templates.dockerfile import BuildFolder, BuiltImage
from sandfleet_templates.dockerfile.files import StageFiles
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.stock import docker

_WORD = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_TAG = re.compile(
    rf"(?=.{{1,200}}$)([a-z0-9.-]+:\d+/)?{_WORD}(/{_WORD})*(?P<tag>:\w[\w.-]{{0,127}})?", re.ASCII
)
_CPU_PERIOD = 100_000
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def assemble(
    work: BuildFolder,
    host: BuiltImage,
    printed: Mapping[str, Any],
    images: Sequence[tuple[StackImage, BuiltImage]],
    mounted: Path | None,
) -> BuiltImage:
    """`host` is what the VM itself runs, `printed` the project, and `mounted` a tar of its files."""
    if docker.MARKER not in host.config.env:
        raise InvalidRequest("a Compose stack needs Docker: start the recipe's Dockerfile FROM docker")
    tags = _tags([image.name for image, _ in images])
    tagged = list(zip(tags, images, strict=True))
    names = {path: str(number) for number, path in enumerate({built.path: None for _, built in images})}
    document, secrets = runnable(printed, {name: tag for tag, (each, _) in tagged for name in each.services})
    texts = {
        programs.PROJECT: _yaml(document),
        programs.STUBS: stub_archive({tag: built.config for tag, (_, built) in tagged}),
        programs.LAYERS: "".join(f"{tag} {names[built.path]}\n" for tag, (_, built) in tagged).encode(),
        **secrets,
    }

    def add(builder: ImageBuilder) -> None:
        for path, name in names.items():
            with path.open("rb") as file:
                builder.add_file(f"{programs.FOLDER}/{name}.ext4", file, mode=0o600)
        if mounted:
            with mounted.open("rb") as file:
                builder.add_tar(file, beneath=STACK_FOLDER, what="The project's files")
        for place, content in texts.items():
            builder.add_file(place, BytesIO(content))
        for place, text in programs.PROGRAMS.items():
            builder.add_file(place, BytesIO(text.encode()), mode=0o755)

    (files := StageFiles(work, lambda: host.path, "")).change(add)
    config = host.config.model_copy(update={"env": {**host.config.env, "COMPOSE_FILE": programs.PROJECT}})
    return replace(host, path=files.image(), config=config)


def _tags(names: Sequence[str]) -> list[str]:
    """Each keeps its name where Docker can tag an image so, which it cannot with a digest or a version."""
    tags: list[str] = []
    for number, name in enumerate(names):
        valid = _TAG.fullmatch(name)
        tag = name if not valid or valid["tag"] else f"{name}:latest"
        tags.append(tag if valid and tag not in tags else f"sandfleet-stack:{number}")
    return tags


def runnable(printed: Mapping[str, Any], tags: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The project with nothing left to build, pull or look up, and the files that it needs for that."""
    project, document = ComposeProject.parse(printed), json.loads(json.dumps(readable_again(printed)))
    for name, service in document["services"].items():
        for key in ("build", "develop", "platform", "profiles"):
            service.pop(key, None)
        service |= {"image": tags[name], "pull_policy": "never"}
        # The same limit, but Docker takes it in a VM with fewer CPUs too.
        if cpus := project.services[name].cpu_limit:
            service.pop("cpus", None)
            service.get("deploy", {}).get("resources", {}).get("limits", {}).pop("cpus", None)
            service |= {"cpu_period": _CPU_PERIOD, "cpu_quota": max(round(cpus * _CPU_PERIOD), 1000)}
        _copy_as_compose_does(service, document)
    files: dict[str, bytes] = {}
    for kind in ("secrets", "configs"):
        for section in document.get(kind, {}).values():
            if section.pop("environment", None) and kind == "secrets":  # which cannot have `content`
                section["file"] = f"{programs.FOLDER}/secrets/{len(files)}"
                files[section["file"]] = str(unescaped(section.pop("content", ""))).encode()
    return document, files


def _copy_as_compose_does(service: dict[str, Any], document: dict[str, Any]) -> None:
    """Compose copies a variable's value into the container. Mend the cases in which ours would differ."""
    configs, secrets = document.get("configs", {}), document.get("secrets", {})
    for use in list(service.get("configs", ())):
        if configs.get(use["source"], {}).get("content") == "":  # which it would take for a file with no name
            service["configs"].remove(use)
    for use in list(service.get("secrets", ())):
        # A mount would ignore these, and a config does not.
        if use.keys() & {"uid", "gid", "mode"} and (content := secrets.get(use["source"], {}).get("content")):
            document.setdefault("configs", {})[name := f"sandfleet-secret.{use['source']}"] = {
                "content": content
            }
            target = posixpath.join("/run/secrets", use.get("target") or use["source"])
            service.setdefault("configs", []).append(use | {"source": name, "target": target})
            service["secrets"].remove(use)


def _yaml(document: Mapping[str, Any]) -> bytes:
    """JSON, in which every string is quoted. YAML knows no surrogate pairs."""
    text = json.dumps(document, ensure_ascii=False, indent=2)
    return _NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode(errors="replace")
