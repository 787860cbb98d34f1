"""A Dockerfile's stages, checked as far as they can be without their images."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...errors import InvalidRequest
from . import words
from .syntax import Instruction, instructions

SCRATCH = "scratch"
MOST_INSTRUCTIONS, MOST_STAGES = 1000, 64

_FLAGS = {
    "FROM": {"platform"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
    **{name: set() for name in ("RUN", "ENV", "ARG", "WORKDIR", "USER", "SHELL")},
    **{name: set() for name in ("CMD", "ENTRYPOINT", "LABEL", "EXPOSE")},
}
_PLATFORM = {
    f"{side}{name}": value
    for side in ("BUILD", "TARGET")
    for name, value in {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64", "VARIANT": ""}.items()
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_REMOTE = re.compile(r"""(^|[\s"])([a-z][a-z0-9+]*://|git@)""")

StageSource = int | str
"""An earlier stage's number, or the name of a template or an image."""


@dataclass
class Stage:
    start: Instruction
    base: StageSource
    steps: list[Instruction] = field(default_factory=list)
    sources: dict[int, StageSource] = field(default_factory=dict)  # of COPY --from, by line


@dataclass(frozen=True)
class BuildPlan:
    stages: dict[int, Stage]  # those that the target needs, in order
    given: Mapping[str, str]  # the build's arguments
    outer: Mapping[str, str]  # those declared before the first FROM

    @property
    def outside(self) -> list[str]:
        """The templates and images that it names."""
        origins = (each for stage in self.stages.values() for each in (stage.base, *stage.sources.values()))
        return list(dict.fromkeys(each for each in origins if isinstance(each, str) and each != SCRATCH))

    @property
    def steps(self) -> list[Instruction]:
        return [step for stage in self.stages.values() for step in stage.steps]

    @property
    def reads_context(self) -> bool:
        return any(step.name in ("COPY", "ADD") and "from" not in step.flags for step in self.steps)


def declared(step: Instruction, variables: Mapping[str, str]) -> dict[str, str | None]:
    """What an ARG names, with the defaults."""
    pairs = (word.partition("=") for word in words.split(step.text, variables, step.escape))
    return {name: value if equals else None for name, equals, value in pairs}


def parse(text: str, arguments: Mapping[str, str] | None = None, target: str | None = None) -> BuildPlan:
    given, outer = dict(arguments or {}), dict(_PLATFORM)
    stages: list[Stage] = []
    names: dict[str, int] = {}
    for count, step in enumerate(instructions(text)):
        with step.located_errors():
            _check(step, count)
            if step.name == "FROM":
                base, name = _base(step, outer)
                if len(stages) == MOST_STAGES:
                    raise InvalidRequest(f"a Dockerfile may have {MOST_STAGES} stages")
                if name in names:
                    raise InvalidRequest(f"an earlier stage is called {name} too")
                stages.append(Stage(step, names.get(base.lower(), base)))
                names |= {name: len(stages) - 1} if name else {}
            elif stages:
                stages[-1].steps.append(step)
                if "from" in step.flags:
                    stages[-1].sources[step.line] = _source(step, outer, names, len(stages) - 1)
            elif step.name == "ARG":
                for name, default in declared(step, outer).items():
                    outer |= {} if (value := given.get(name, default)) is None else {name: value}
            else:
                raise InvalidRequest("only ARG can stand before the first FROM")
    if not stages:
        raise InvalidRequest("the Dockerfile has no FROM")
    if target and target.lower() not in names:
        raise InvalidRequest(
            f"the Dockerfile has no stage {target!r:.70}; it has {', '.join(names) or 'none'}"
        )
    needed = {names[target.lower()] if target else len(stages) - 1}
    for number, stage in reversed(list(enumerate(stages))):
        if number in needed:
            needed |= {each for each in (stage.base, *stage.sources.values()) if isinstance(each, int)}
    return BuildPlan({number: stages[number] for number in sorted(needed)}, given, outer)


def _check(step: Instruction, count: int) -> None:
    if step.name not in _FLAGS:
        raise InvalidRequest(f"this instruction is not supported; those are {', '.join(_FLAGS)}")
    if unknown := sorted(step.flags.keys() - _FLAGS[step.name]):
        raise InvalidRequest(f"the flag --{unknown[0]} is not supported")
    if count >= MOST_INSTRUCTIONS:
        raise InvalidRequest(f"a Dockerfile may have {MOST_INSTRUCTIONS} instructions")
    if not step.text:
        raise InvalidRequest("it has no arguments")
    if _NOT_TEXT.search("".join([step.text, *(step.array or ()), *(each.raw for each in step.documents)])):
        raise InvalidRequest("it has a NUL character, or half of a surrogate pair")
    if step.name == "SHELL" and not step.array:
        raise InvalidRequest('it takes a JSON list, such as ["/bin/bash", "-c"]')
    if step.name == "ADD" and _REMOTE.search(step.text):
        raise InvalidRequest("only local files are supported; fetch others with RUN")


def _base(step: Instruction, outer: Mapping[str, str]) -> tuple[str, str]:
    platform = words.expand(step.flags.get("platform", "linux/amd64"), outer, step.escape)
    if platform != "linux/amd64":
        raise InvalidRequest(f"templates are for linux/amd64, not {platform!r:.70}")
    match words.split(step.text, outer, step.escape):
        case [base] if base:
            return base, ""
        case [base, word, name] if base and word.lower() == "as":
            return base, name.lower()
    raise InvalidRequest("it takes IMAGE or IMAGE AS NAME, and the image's name must not be empty")


def _source(step: Instruction, outer: Mapping[str, str], names: Mapping[str, int], own: int) -> StageSource:
    name = words.expand(step.flags["from"], outer, step.escape)
    origin = int(name) if re.fullmatch(r"[0-9]{1,9}", name) else names.get(name.lower(), name)
    if origin in ("", SCRATCH) or (isinstance(origin, int) and origin >= own):
        raise InvalidRequest("--from takes an earlier stage, a template or an image")
    return origin
