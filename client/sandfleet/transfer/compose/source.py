"""The files and variables that Compose needs to read a project. Sending too many changes no meaning."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...errors import InvalidRequest
from ...keywords import Pathlike
from ...models.local.textfile import read_text
from .folder import ProjectFolder, guest_path

_NAMES_FILES = ("include", "extends", "env_file", "label_file")
_NAMES_NO_FILES = ("environment", "labels", "args", "service", "required", "format")
_VARIABLE = re.compile(r"\$\{[^}]*\}+|\$\w+")
# What follows a $, and a word that stands alone, as in `environment: [NAME]`.
_VARIABLE_NAME = re.compile(
    r"""\$\{?(\w+)|(?:^|export\s|-\s|[\[,{])\s*["']?(\w+)["']?\s*(?::\s*(?:null|~)?\s*)?(?=$|[,\]}#])""", re.M
)
_OF_COMPOSE = ("COMPOSE_PROFILES", "COMPOSE_PROJECT_NAME")
_MOST_FILES = 500


class ComposeSource:
    def __init__(
        self, compose: Pathlike | Mapping[str, Any], context: Pathlike | None, env: Mapping[str, object]
    ) -> None:
        """A mapping stands for a file in `context`."""
        is_text = isinstance(compose, Mapping)
        given = Path(context or ".", ".compose.yaml") if isinstance(compose, Mapping) else Path(compose)
        file = given.parent.resolve() / given.name
        if context and not os.path.isdir(context):
            raise InvalidRequest(f"the context {os.fspath(context)} is not a folder")
        self.folder = ProjectFolder(Path(context).resolve()) if context else ProjectFolder.around(file.parent)
        self.name, self.file = "the Compose project" if is_text else str(given), guest_path(file)
        self.files: dict[str, str] = {}
        self._env = {**os.environ, **{name: str(value) for name, value in env.items()}}
        self._folders = {posixpath.dirname(self.file)}  # at which a relative path may start
        self._text = yaml.safe_dump(dict(compose), sort_keys=False) if isinstance(compose, Mapping) else None

    def gather(self) -> None:
        self._add_text(self.file, self._text or read_text(self.folder.require(self.file)))

    def add(self, path: str) -> bool:
        """Return whether that is a file which was not there yet."""
        if path in self.files or not (local := self.folder.require(path)).is_file():
            return False
        self._add_text(path, read_text(local))
        return True

    def variable(self, name: str, default: str | None) -> str | None:
        return self._env.get(name, default)

    @property
    def variables(self) -> dict[str, str]:
        """Those of the caller's that the files name."""
        texts = "\n".join(self.files.values())
        names = {*_OF_COMPOSE, *(name for found in _VARIABLE_NAME.findall(texts) for name in found)}
        names |= {"HOME"} if "~" in texts else set()
        return {name: self._env[name] for name in sorted(names & self._env.keys())}

    def _add_text(self, path: str, text: str) -> None:
        if len(self.files) >= _MOST_FILES:
            raise InvalidRequest(f"it names more than {_MOST_FILES} other files")
        self.files[path] = text
        self._add_folder(own := posixpath.dirname(path))
        for name in _file_names(text):
            if _VARIABLE.search(name):  # if no guess is right, Compose says which file it lacks
                self._guess(own, _VARIABLE.sub("*", name))
                continue
            paths = [posixpath.normpath(posixpath.join(each, name)) for each in (own, *sorted(self._folders))]
            for found in [each for each in paths if self.folder.local(each)] or paths[:1]:
                if self.folder.require(found).is_dir():
                    self._add_folder(found)
                self.add(found)

    def _add_folder(self, folder: str) -> None:
        self._folders.add(folder)
        self.add(posixpath.join(folder, ".env"))

    def _guess(self, folder: str, pattern: str) -> None:
        parent, name = posixpath.split(posixpath.normpath(posixpath.join(folder, pattern)))
        if name.strip("*") and (local := self.folder.local(parent)):
            for each in sorted(local.glob(re.sub(r"\*+", "*", name))):
                with suppress(InvalidRequest):
                    self.add(posixpath.join(parent, each.name))


def _file_names(text: str) -> Iterator[str]:
    """The values beneath the keys that name files. A text that is no YAML has none, and Compose judges it."""
    pending: list[tuple[yaml.Node, bool]] = []
    with suppress(yaml.YAMLError, RecursionError):
        pending = [(root, False) for root in yaml.compose_all(text.replace("\t", " "), yaml.BaseLoader)]
    seen = set(pending)
    while pending:
        node, names_files = pending.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [
                (value, names_files or key.value in _NAMES_FILES)
                for key, value in node.value
                if key.value not in _NAMES_NO_FILES
                and not (key.value == "extends" and isinstance(value, yaml.ScalarNode))
            ]
        elif isinstance(node, yaml.SequenceNode):
            children = [(item, names_files) for item in node.value]
        elif names_files and "\0" not in node.value and len(node.value) < 256:
            yield node.value
        pending += [child for child in children if child not in seen]
        seen.update(children)
