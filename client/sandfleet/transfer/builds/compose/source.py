"""The files and variables that Compose needs to read a project. Others may be secret, so they stay here."""

import io
import os
import posixpath
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from ....errors import InvalidRequest
from ....keywords import Pathlike
from ....models.local.textfile import read_text
from .folder import ProjectFolder, guest_path
from .references import expanded, interpolated, only_these, references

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
        self._env = {**os.environ, **{name: str(value) for name, value in env.items()}}
        self._text = yaml.safe_dump(dict(compose), sort_keys=False) if isinstance(compose, Mapping) else None
        self._named: dict[str, str] = {}  # the texts of the files that the project names
        self._dotenvs: dict[str, str] = {}  # by each folder at which a relative path may start
        self._names = set(_OF_COMPOSE)

    def gather(self) -> None:
        self._add_text(self.file, self._text or read_text(self.folder.require(self.file)))

    def add(self, path: str) -> bool:
        """Return whether that is a file which was not there yet."""
        if path in self._named or not (local := self.folder.require(path)).is_file():
            return False
        self._add_text(path, read_text(local))
        return True

    @property
    def files(self) -> dict[str, str]:
        """A `.env` that no file names has only the variables that are used."""
        return self._reduced_dotenvs()[0] | self._named

    @property
    def variables(self) -> dict[str, str]:
        """Those of the caller's that the files use."""
        return {name: self._env[name] for name in sorted(self._reduced_dotenvs()[1] & self._env.keys())}

    def variable(self, name: str, folder: str = "") -> str | None:
        """Its value in the project's own file, or in one that is included from `folder`."""
        if name in self._env:
            return self._env[name]
        for each in (posixpath.dirname(self.file), folder):
            if (
                value := dotenv_values(stream=io.StringIO(self._dotenvs.get(each, ""))).get(name)
            ) is not None:
                return value
        return None

    def _reduced_dotenvs(self) -> tuple[dict[str, str], set[str]]:
        """With the names of all variables that are used, as one's value may use others."""
        names = self._names
        while True:
            texts = {
                posixpath.join(folder, ".env"): only_these(text, names)
                for folder, text in self._dotenvs.items()
                if text
            }
            if (used := interpolated("\n".join(texts.values()))) <= names:
                return texts, names
            names = names | used

    def _add_text(self, path: str, text: str) -> None:
        if len(self._named) >= _MOST_FILES:
            raise InvalidRequest(f"it names more than {_MOST_FILES} other files")
        self._named[path] = text
        self._add_folder(own := posixpath.dirname(path))
        found, value_of = references(text), partial(self.variable, folder=own)
        self._names |= found.variables
        for written in found.files:
            name, folders = expanded(written, value_of), (own, *sorted(self._dotenvs))
            paths = [posixpath.normpath(posixpath.join(each, name)) for each in folders]
            # Compose may know a variable from elsewhere, and then says which file it lacks.
            is_certain = all(value_of(each) is not None for each in interpolated(written))
            for each in [each for each in paths if self.folder.local(each)] or paths[:is_certain]:
                if self.folder.require(each).is_dir():
                    self._add_folder(each)
                self.add(each)

    def _add_folder(self, folder: str) -> None:
        if folder not in self._dotenvs:
            local = self.folder.require(posixpath.join(folder, ".env"))
            self._dotenvs[folder] = read_text(local) if local.is_file() else ""
