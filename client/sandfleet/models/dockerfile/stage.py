"""Follows a stage's instructions: keeps its variables and configuration, and gives each one's action."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...errors import InvalidRequest
from ..oci.config import ImageConfig
from . import settings
from .actions import Action, FolderAction, RunAction, command_of, copy_action
from .mounts import StageSource, absolute, check_device, fields, parse_mount
from .syntax import Instruction, trigger
from .words import Expander, ExpansionBudget, MalformedText, raw_words

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHELL = ("/bin/sh", "-c")
_LARGEST_CONFIG = 256 * 1024
_MOST_VARIABLES = 2048
_CHOICES = {"network": ("default", "none", "host"), "security": ("sandbox", "insecure")}


@dataclass(frozen=True)
class BuildArguments:
    given: Mapping[str, str]
    outer: Mapping[str, str]  # the predefined ones, and those declared before the first FROM
    budget: ExpansionBudget


def declared(step: Instruction) -> list[tuple[str, str | None]]:
    """What an ARG names, with the defaults as they are written."""
    found = [word.partition("=") for word in raw_words(step.text, step.escape)]
    if not all(name for name, _, _ in found):
        raise MalformedText("it takes NAME or NAME=DEFAULT")
    return [(name, value if equals else None) for name, equals, value in found]


def origin_names(step: Instruction) -> list[str]:
    """What its --from names, or each of its mounts' `from`, as written. Empty where there is none."""
    if step.name == "RUN":
        return [dict(fields(each)).get("from") or "" for each in step.values("mount")]
    return [step.value("from")] if step.name in ("COPY", "ADD") else []


@dataclass
class StageState:
    """Before the base image is at hand, its variables are unknown, and so are those set from them.

    `is_guess` tells whether the last instruction read any. What seems wrong with it may then be right.
    """

    arguments: BuildArguments
    config: ImageConfig
    variables: Mapping[str, str]  # of ENV and ARG, of which the later wins
    knows_base: bool
    guessed: frozenset[str] = frozenset()
    is_guess: bool = False
    has_own_cmd: bool = False

    def next_stage(self, *, keeps_onbuild: bool) -> "StageState":
        """The start of a stage that is built on this one."""
        env, onbuild = {"PATH": PATH, **self.config.env}, self.config.onbuild if keeps_onbuild else ()
        config = self.config.model_copy(update={"env": env, "onbuild": onbuild})
        return replace(self, config=config, variables={**self.variables, **env}, has_own_cmd=False)

    def follow(self, step: Instruction, origins: list[StageSource | None]) -> Action | None:
        """`origins` are what its `origin_names` stand for."""
        self.is_guess = False
        expand = Expander(self._lookup, step.escape, self.arguments.budget)
        match step.name:
            case "RUN":
                return self._run(step, expand.word, origins)
            case "COPY" | "ADD":
                return copy_action(step, expand, self.config.workdir, origins[0])
            case "WORKDIR":
                self._set(workdir=absolute(self.config.workdir, expand.word(step.text)))
                return FolderAction(self.config.workdir, self.config.user)
            case "ARG":
                self._declare(step, expand.word)
            case "ENV":
                self._assign(env := settings.pairs(step, expand.word))
                self._set(env=self.config.env | env)
            case _:
                self._describe(step, expand.word)
        return None

    def _lookup(self, name: str) -> str | None:
        value = self.variables.get(name)
        self.is_guess |= name in self.guessed or (value is None and not self.knows_base)
        return value

    def _assign(self, values: dict[str, str]) -> None:
        if wrong := [name for name in values if not name or "=" in name]:
            raise InvalidRequest(f"{wrong[0]!r:.70} cannot be the name of a variable")
        variables = {**self.variables, **values}
        if len(variables) > _MOST_VARIABLES or sum(map(len, variables.values())) > _LARGEST_CONFIG:
            raise InvalidRequest(
                f"a stage may have {_MOST_VARIABLES} variables, of {_LARGEST_CONFIG >> 10} KiB together"
            )
        self.arguments.budget.spend(len(variables))
        self.variables = variables
        self.guessed = self.guessed.union(values) if self.is_guess else self.guessed.difference(values)

    def _set(self, **changes: object) -> None:
        config = self.config.model_copy(update=changes)
        if len(config.model_dump_json()) > _LARGEST_CONFIG:
            raise InvalidRequest(
                f"variables, labels and commands come to more than {_LARGEST_CONFIG >> 10} KiB"
            )
        self.config = config

    def _declare(self, step: Instruction, expand: Callable[[str], str]) -> None:
        for name, default in declared(step):
            if (value := self.arguments.given.get(name)) is None:
                value = self.arguments.outer.get(name) if default is None else expand(default)
            if value is not None:
                self._assign({name: value})

    def _run(
        self, step: Instruction, expand: Callable[[str], str], origins: list[StageSource | None]
    ) -> RunAction:
        for flag, choices in _CHOICES.items():
            if (step.value(flag) or choices[0]) not in choices:
                raise MalformedText(f"--{flag} takes {', '.join(choices[:-1])} or {choices[-1]}")
        for device in step.values("device"):
            check_device(device)
        argv, script = command_of(step, self.config.shell or _SHELL)
        cwd, user = absolute(self.config.workdir, "."), self.config.user or "root"
        beneath = cwd if self.knows_base or cwd != "/" else "/unknown"  # the image may have a WORKDIR
        written = zip(step.values("mount"), origins, strict=True)
        mounts = tuple(filter(None, (parse_mount(text, expand, beneath, origin) for text, origin in written)))
        return RunAction(argv, self.variables, cwd, user, script, mounts, step.value("network") == "none")

    def _command(self, step: Instruction) -> tuple[str, ...]:
        return (*(self.config.shell or _SHELL), step.text) if (array := step.array) is None else tuple(array)

    def _describe(self, step: Instruction, expand: Callable[[str], str]) -> None:
        config = self.config
        match step.name:
            case "LABEL":
                self._set(labels=config.labels | settings.pairs(step, expand))
            case "USER":
                self._set(user=expand(step.text))
            case "SHELL":
                if not step.array:
                    raise MalformedText('it takes a JSON list, such as ["/bin/bash", "-c"]')
                self._set(shell=tuple(step.array))
            case "CMD":
                self.has_own_cmd = True
                self._set(cmd=self._command(step))
            case "ENTRYPOINT":  # which discards the base's CMD
                self._set(entrypoint=self._command(step), cmd=config.cmd if self.has_own_cmd else ())
            case "EXPOSE":
                ports = set(config.ports)
                for word in expand(step.text).split():
                    ports.update(named := list(settings.ports(word)))
                    self.arguments.budget.spend(16 * len(named))
                self._set(ports=tuple(sorted(ports)))
            case "VOLUME":
                paths = [expand(each).strip() for each in step.array or raw_words(step.text, step.escape)]
                if "" in paths or step.array == []:
                    raise InvalidRequest("a volume's path must not be empty")
                self._set(volumes=tuple(sorted({*config.volumes, *paths})))
            case "STOPSIGNAL":
                self._set(stop_signal=settings.stop_signal(expand(step.text)))
            case "HEALTHCHECK":
                self._set(healthcheck=settings.healthcheck(step))
            case "MAINTAINER":
                self._set(author=step.text)
            case "ONBUILD":
                trigger(step.with_documents)
                self._set(onbuild=(*config.onbuild, step.with_documents))
