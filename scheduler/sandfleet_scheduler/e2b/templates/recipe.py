"""From a template's definition to the recipe of a build, with the meaning that E2B gives each step."""

import json
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from sandfleet.errors import InvalidRequest

from ..errors import Unsupported
from . import quoting, scripts
from .marks import MARKS, Marks
from .steps import Definition, TemplateStep

RUN_IN_LOGIN_SHELL = 'eval "$_E2B_RUN"'

_USER = "user"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,31}"
_READY_TIMEOUT = 600
_READY_BY_DEFAULT = "sleep 20"


class Base(NamedTuple):
    ref: str  # NAME@VERSION
    has_user: bool
    inherited: Marks


class Translation(NamedTuple):
    recipe: dict[str, Any]
    lines: str  # see marks.LINES


def translate(definition: Definition, base: Base, marks: Marks, uploads: Mapping[str, str]) -> Translation:
    """`uploads` has the source for each hash of files."""
    writer = _Writer(base, marks.build, uploads)
    counts = [len(writer.lines)]
    for number, step in enumerate(definition.steps, 1):
        before = len(writer.lines)
        try:
            writer.follow(step)
        except InvalidRequest as error:
            raise InvalidRequest(f"step {number}, {step.type:.20}: {error}") from None
        counts.append(len(writer.lines) - before)
    writer.finish(marks)
    recipe = {
        "dockerfile": "".join(f"{line}\n" for line in writer.lines),
        "contexts": writer.contexts,
        "args": {quoting.NEWLINE: "\n"},
        "keep_onbuild": True,  # E2B runs none
    }
    if (start := definition.start_cmd) or definition.ready_cmd:
        recipe["start"] = writer.service(start) if start else []
        recipe["ready"] = writer.service(definition.ready_cmd or _READY_BY_DEFAULT)
        recipe["ready_timeout"] = _READY_TIMEOUT
    return Translation(recipe, "".join(map(str, counts)))


def _checked_user(text: str) -> str:
    if not re.fullmatch(f"{_NAME}(:{_NAME})?", text):
        raise InvalidRequest(f"{text!r:.80} is not like USER or USER:GROUP")
    return text


def _home(user: str) -> str:
    name = user.partition(":")[0]
    return "/root" if name in ("root", "0") else "/" if name.isdecimal() else f"/home/{name}"


def _source(pattern: str) -> str:
    """The SDK has packed only what matches, so a pattern stands for the folder in which it begins."""
    parts = takewhile(lambda part: not re.search(r"[*?\[{]", part), pattern.replace("\\", "/").split("/"))
    return posixpath.normpath(posixpath.join("/", *parts))


def _symbolic(octal: str) -> str:
    """An octal mode would also be given to the folders that a COPY makes on the way."""
    if not re.fullmatch(r"0?[0-7]{1,4}", octal):
        raise InvalidRequest(f"the mode {octal!r:.20} is not like 0644")
    mode, clauses = int(octal, 8), []
    for who, shift, special, bit in (("u", 6, "s", 0o4000), ("g", 3, "s", 0o2000), ("o", 0, "t", 0o1000)):
        bits = {"r": 4 << shift, "w": 2 << shift, "x": 1 << shift, special: bit}
        clauses.append(f"{who}=" + "".join(letter for letter, each in bits.items() if mode & each))
    return ",".join(clauses)


def _arguments(step: TemplateStep, least: int, most: int) -> list[str]:
    """Those that are left out are empty."""
    if not least <= len(step.args) <= most or not all(step.args[:least]):
        raise InvalidRequest(
            f"it takes {least} to {most} arguments, of which the first {least} are not empty"
        )
    return [*step.args, *[""] * (most - len(step.args))]


class _Writer:
    """One instruction is one line."""

    def __init__(self, base: Base, build: str, uploads: Mapping[str, str]) -> None:
        self._build, self._uploads = build, uploads
        self.contexts: dict[str, dict[str, str]] = {}
        self.lines = [
            f"FROM {base.ref}",
            f"ARG {quoting.NEWLINE} _E2B_RUN={quoting.literal(scripts.LOGIN_SHELL)}",
            "WORKDIR /",
        ]
        self._user, self._acting, self._known = _USER, "", {"root", _USER}
        self._workdir = ""
        self._env: list[tuple[str, str]] = []
        self._is_fresh = self._others_wrote = False
        if not base.has_user:
            self._as_root(scripts.ADD_USER + scripts.ALLOW_SUDO + scripts.HAND_OVER, _USER)
        if base.inherited.env:
            self._set_env(base.inherited.env)
        if base.inherited.workdir:
            self._set_workdir(base.inherited.workdir)

    def follow(self, step: TemplateStep) -> None:
        if step.force and not self._is_fresh:  # a variable is in the cache's key of every later RUN
            self._is_fresh = True
            self.lines.append(f"ARG _E2B_FRESH={self._build}")
        match step.type.upper():
            case "RUN":
                self._run(*_arguments(step, 1, 2))
            case "COPY" | "ADD":
                self._copy(step.files_hash, *_arguments(step, 2, 4))
            case "ENV" | "ARG":
                if not step.args or len(step.args) % 2:
                    raise InvalidRequest("it takes a value for each name")
                self._set_env(list(zip(step.args[::2], step.args[1::2], strict=True)))
            case "WORKDIR":
                self._set_workdir(*_arguments(step, 1, 1))
            case "USER":
                self._set_user(*_arguments(step, 1, 2))
            case _:
                raise Unsupported("such a step", "there are COPY, ENV, RUN, USER and WORKDIR")

    def finish(self, marks: Marks) -> None:
        if self._others_wrote:
            self._as_root(scripts.HAND_OVER, _USER)
        marks = replace(marks, workdir=self._workdir, env=tuple(self._env))
        self._act_as(self._user)
        self.lines += [
            f"WORKDIR {quoting.literal(self._cwd)}",
            f"LABEL {MARKS}={quoting.literal(str(marks))}",
        ]

    def service(self, command: str) -> list[str]:
        """The variables of ENV are not the image's, so that no command of a sandbox gets them."""
        exports = (f"export {name}={quoting.value(text, for_shell=True)}" for name, text in self._env)
        script = "; ".join([f"cd {shlex.quote(self._cwd)}", *exports, scripts.LOGIN_SHELL])
        return ["/bin/sh", "-c", script, command]

    @property
    def _cwd(self) -> str:
        return self._workdir or _home(self._user)

    def _act_as(self, user: str) -> None:
        if user != self._acting:
            self._acting = user
            self.lines.append(f"USER {user}")

    def _shell(self, user: str, script: str, argument: str) -> None:
        self._act_as(user)
        self.lines.append(f"RUN {json.dumps(['/bin/sh', '-c', script, argument], ensure_ascii=False)}")

    def _as_root(self, script: str, user: str) -> None:
        """With a PATH of its own, whatever ENV has made of that."""
        self._shell("root", f"PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH; {script}", user)

    def _run(self, command: str, user: str) -> None:
        user = _checked_user(user or self._user)
        self._others_wrote |= user != _USER
        self._shell(user, RUN_IN_LOGIN_SHELL if self._workdir else f"cd; {RUN_IN_LOGIN_SHELL}", command)

    def _copy(self, files_hash: str | None, pattern: str, target: str, owner: str, mode: str) -> None:
        if not (source := self._uploads.get(files_hash or "")):
            raise InvalidRequest(f"the files of {pattern!r:.80} have not been uploaded with this key")
        name, owner = f"files-{source[-16:]}", _checked_user(owner or self._user)
        self.contexts[name] = {"source": source}
        self._others_wrote |= owner.partition(":")[0] != _USER
        flags = [f"--from={name}", f"--chown={owner}", *([f"--chmod={_symbolic(mode)}"] if mode else [])]
        paths = [quoting.literal(each) for each in (_source(pattern), posixpath.join(self._cwd, target))]
        self.lines.append(" ".join(["COPY", *flags, json.dumps(paths, ensure_ascii=False)]))

    def _set_env(self, pairs: Sequence[tuple[str, str]]) -> None:
        for name, _ in pairs:
            if not re.fullmatch(r"(?!_E2B_)[A-Za-z_][A-Za-z0-9_]*", name):
                raise InvalidRequest(f"{name!r:.80} cannot be the name of a variable")
        self._env += pairs
        self.lines.append(" ".join(["ARG", *(f"{name}={quoting.value(text)}" for name, text in pairs)]))

    def _set_workdir(self, path: str) -> None:
        self._workdir = posixpath.normpath(posixpath.join(self._workdir or "/", path))
        self._others_wrote |= self._user != _USER
        self._act_as(self._user)  # who gets the folders that it makes
        self.lines.append(f"WORKDIR {quoting.literal(self._workdir)}")

    def _set_user(self, user: str, with_sudo: str) -> None:
        self._user, name = _checked_user(user), user.partition(":")[0]
        if not name.isdecimal() and (name not in self._known or with_sudo == "true"):
            self._known.add(name)
            self._as_root(scripts.ADD_USER + scripts.ALLOW_SUDO * (with_sudo == "true"), name)
