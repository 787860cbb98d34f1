"""What a Dockerfile's target needs, step by step, and all that is wrong with it.

A client and a server make the plan without the base images. A worker makes it again with them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...errors import InvalidRequest
from ..oci.config import ImageConfig
from ..templates import BuildProblem, Recipe
from .actions import Action, CopyAction, RunAction
from .mounts import StageSource
from .remote import RemoteSource
from .stage import BuildArguments, StageState, declared, origin_names
from .syntax import Instruction, UnreadableDockerfile, instructions, syntax_problems, trigger
from .words import Expander, ExpansionBudget, MalformedText, raw_words

SCRATCH = "scratch"
MOST_INSTRUCTIONS, MOST_STAGES, MOST_BASES = 1000, 256, 32
PROXY_ARGUMENTS = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY")

_OURS = {"PLATFORM": "linux/amd64", "OS": "linux", "OSVERSION": "", "ARCH": "amd64", "VARIANT": ""}
_PREDEFINED = {f"{side}{name}": value for side in ("BUILD", "TARGET") for name, value in _OURS.items()}
PLATFORM = re.compile(r"linux|(linux/)?(amd64|x86[_-]64)(/(v[1-4])?)?", re.IGNORECASE)
_MOST_SHOWN = 50


class PlannedStep(NamedTuple):
    instruction: Instruction
    action: Action | None
    is_guess: bool  # it depends on variables of an image that was not at hand


@dataclass
class Stage:
    start: Instruction
    name: str
    written: list[Instruction] = field(default_factory=list)
    base: StageSource = ""  # stays empty where its FROM is wrong
    origins: list[StageSource] = field(default_factory=list)  # that it copies or mounts from
    steps: list[PlannedStep] = field(default_factory=list)


@dataclass(frozen=True)
class BuildPlan:
    stages: dict[int, Stage]  # those that the target needs, in order
    config: ImageConfig
    refusals: list[BuildProblem]
    proxies: Mapping[str, str]  # for every RUN, and in no key of the cache
    epoch: int | None  # SOURCE_DATE_EPOCH

    @property
    def outside(self) -> list[str]:
        """The templates and images that it names."""
        return _outside(self.stages)

    @property
    def steps(self) -> list[PlannedStep]:
        return [step for stage in self.stages.values() for step in stage.steps]

    @property
    def remote_sources(self) -> list[RemoteSource]:
        copies = (step.action for step in self.steps if isinstance(step.action, CopyAction))
        return [each for copy in copies for each in copy.sources if isinstance(each, RemoteSource)]

    @property
    def context_paths(self) -> list[str]:
        """The paths and patterns that it reads in the context. All of it, where only the image can tell."""
        paths: list[str] = []
        for step, action, is_guess in self.steps:
            if action and is_guess and (action.context_paths or step.name == "ADD"):
                return ["/"]
            if not action and step.name in ("COPY", "ADD", "RUN"):
                return ["/"]
            paths += action.context_paths if action else ()
        return paths

    @property
    def uses_network(self) -> bool:
        offline = (isinstance(step.action, RunAction) and step.action.offline for step in self.steps)
        runs = sum(step.instruction.name == "RUN" for step in self.steps)
        return runs > sum(offline) or bool(self.remote_sources)


def _outside(stages: Mapping[int, Stage]) -> list[str]:
    origins = (each for stage in stages.values() for each in (stage.base, *stage.origins))
    return list(
        dict.fromkeys(each for each in origins if isinstance(each, str) and each not in ("", SCRATCH))
    )


def refuse(problems: Sequence[BuildProblem], file: str = "") -> None:
    """Raise one error for all of them, if there are any."""
    lines = [str(each) for each in sorted(problems, key=lambda each: each.line or 0)]
    if len(lines) == 1:
        raise InvalidRequest(f"{file}: {lines[0]}" if file else lines[0])
    if lines:
        more = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
        head = f"{file or 'the Dockerfile'} has {len(lines)} problems:"
        raise InvalidRequest("\n  ".join([head, *lines[:_MOST_SHOWN], *more]))


def parse(recipe: Recipe, configs: Mapping[str, ImageConfig] | None = None) -> BuildPlan:
    """A plan with no refusals."""
    refuse((plan := examine(recipe, configs)).refusals)
    return plan


def examine(recipe: Recipe, configs: Mapping[str, ImageConfig] | None = None) -> BuildPlan:
    """`configs` are those of the templates and images that are at hand."""
    return _Planner(recipe, configs or {}).plan()


class _Planner:
    def __init__(self, recipe: Recipe, configs: Mapping[str, ImageConfig]) -> None:
        self._recipe, self._configs = recipe, {**configs, SCRATCH: ImageConfig()}
        self._outer: dict[str, str] = {}
        self._arguments = BuildArguments(recipe.args, self._outer, ExpansionBudget())
        self._stages: list[Stage] = []
        self._refusals: dict[BuildProblem, None] = {}
        self._count = 0

    def plan(self) -> BuildPlan:
        before = self._read()
        needed: dict[int, Stage] = {}
        states: dict[StageSource, StageState] = {}
        config = ImageConfig()
        if (target := self._target()) is not None:
            self._declare_outer(before, self._stages[target].name)
            needed = self._needed(target)
            for number, stage in needed.items():
                states[number] = self._follow(number, states.get(stage.base) or self._start(str(stage.base)))
            config = states[target].config
        if len(_outside(needed)) > MOST_BASES:
            self._refuse(None, f"a Dockerfile may name {MOST_BASES} templates and images")
        given = {name.upper(): value for name, value in sorted(self._recipe.args.items())}
        proxies = {
            spelling: given[name]
            for name in PROXY_ARGUMENTS
            for spelling in (name, name.lower())
            if given.get(name)
        }
        epoch = self._epoch()
        return BuildPlan(needed, config, sorted(self._refusals, key=lambda p: p.line or 0), proxies, epoch)

    def _refuse(self, step: Instruction | None, cause: str) -> None:
        place = {"line": step.line, "instruction": step.label} if step else {}
        self._refusals[BuildProblem.model_validate({**place, "message": cause})] = None

    @contextmanager
    def _noting(self, step: Instruction) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            self._refuse(step, str(error))

    def _has_room(self, step: Instruction) -> bool:
        self._count += 1
        if self._count == MOST_INSTRUCTIONS + 1:
            self._refuse(step, f"a Dockerfile may have {MOST_INSTRUCTIONS} instructions")
        return self._count <= MOST_INSTRUCTIONS

    def _read(self) -> list[Instruction]:
        """Sort the instructions into stages, and return those before the first."""
        before: list[Instruction] = []
        try:
            for step in instructions(self._recipe.dockerfile):
                if not self._has_room(step):
                    break
                for problem in (problems := list(syntax_problems(step))):
                    self._refuse(step, problem)
                if step.name == "FROM":
                    self._add_stage(step)
                elif not problems and (self._stages or step.name == "ARG"):
                    (self._stages[-1].written if self._stages else before).append(step)
                elif not self._refusals:  # after a FROM that is misspelt, every line would be
                    self._refuse(step, "only ARG can stand before the first FROM")
        except UnreadableDockerfile as error:
            self._refusals[BuildProblem(line=error.line, instruction=error.name, message=str(error))] = None
        return before

    def _add_stage(self, step: Instruction) -> None:
        words = raw_words(step.text, step.escape)
        is_named = len(words) == 3 and words[1].lower() == "as"
        if len(words) > 1 and not is_named:
            self._refuse(step, "it takes IMAGE or IMAGE AS NAME")
        if len(self._stages) == MOST_STAGES:
            self._refuse(step, f"a Dockerfile may have {MOST_STAGES} stages")
        self._stages.append(Stage(step, words[2].lower() if is_named else ""))

    def _target(self) -> int | None:
        names = {stage.name: number for number, stage in enumerate(self._stages) if stage.name}
        if not self._stages:
            if not self._refusals:
                self._refuse(None, "the Dockerfile has no FROM")
            return None
        if not (target := self._recipe.target):
            return len(self._stages) - 1
        if target.lower() not in names:
            known = ", ".join(names) or "none"
            self._refuse(None, f"the Dockerfile has no stage {target!r:.70}; it has {known:.1000}")
        return names.get(target.lower())

    def _expand(self, step: Instruction, text: str) -> str:
        return Expander(self._outer.get, step.escape, self._arguments.budget).word(text)

    def _declare_outer(self, steps: list[Instruction], target: str) -> None:
        given = self._recipe.args
        predefined = _PREDEFINED | {"TARGETSTAGE": self._recipe.target or target or "default"}
        self._outer |= {name: given.get(name, value) for name, value in predefined.items()}
        for step in steps:
            with self._noting(step):
                for name, default in declared(step):
                    if name in given:
                        self._outer[name] = given[name]
                    elif default is not None:
                        self._outer[name] = self._expand(step, default)

    def _epoch(self) -> int | None:
        name = "SOURCE_DATE_EPOCH"
        if re.fullmatch(r"[0-9]{1,10}", text := self._recipe.args.get(name, self._outer.get(name, ""))):
            return int(text)
        if text:
            self._refuse(None, f"{name} takes seconds since 1970, not {text!r:.70}")
        return None

    def _needed(self, target: int) -> dict[int, Stage]:
        wanted: set[StageSource] = {target}
        for number in range(target, -1, -1):
            if number not in wanted:
                continue
            stage = self._stages[number]
            with self._noting(stage.start):
                self._find_base(number, stage)
            stage.written[:0] = self._triggers(stage)
            for step in stage.written:
                with suppress(InvalidRequest):  # which is noted when the step is followed
                    named = self._origins(number, step)
                    stage.origins += (
                        each for each in named if each is not None and each not in self._recipe.contexts
                    )
            wanted |= {stage.base, *stage.origins}
        return {number: stage for number, stage in enumerate(self._stages) if number in wanted}

    def _earlier(self, own: int, name: str) -> int | None:
        return next((n for n in range(own - 1, -1, -1) if self._stages[n].name == name.lower()), None)

    def _find_base(self, number: int, stage: Stage) -> None:
        step = stage.start
        written = "".join(raw_words(step.text, step.escape)[:1])
        if not (name := self._expand(step, written)):
            raise InvalidRequest(
                f"the image's name must not be empty; give {written:.70} a value with --build-arg"
            )
        if name in self._recipe.contexts:
            raise InvalidRequest(f"{name!r:.70} is one of the `contexts`, which only `--from` can name")
        stage.base = name if (earlier := self._earlier(number, name)) is None else earlier
        platform = self._expand(step, step.value("platform") or "linux/amd64")
        if earlier is None and name != SCRATCH and not PLATFORM.fullmatch(platform):
            raise InvalidRequest(f"templates are for linux/amd64, not {platform!r:.70}")

    def _triggers(self, stage: Stage) -> list[Instruction]:
        """What its base's ONBUILD instructions put before its own."""
        if isinstance(stage.base, int):
            parent = self._stages[stage.base]
            name, recorded = parent.name, [s.with_documents for s in parent.written if s.name == "ONBUILD"]
        elif config := self._configs.get(name := stage.base):
            recorded = list(config.onbuild)
        else:
            recorded = self._recipe.onbuild.get(name, [])
        found = []
        for expression in () if self._recipe.keep_onbuild else recorded:
            if not self._has_room(stage.start):
                break
            try:
                self._arguments.budget.spend(len(expression))
                found.append(replace(trigger(expression), line=stage.start.line, origin=name))
            except InvalidRequest as error:
                self._refuse(stage.start, f"an ONBUILD of {name:.100} is wrong: {error}")
        return found

    def _origins(self, own: int, step: Instruction) -> list[StageSource | None]:
        return [self._origin(own, self._expand(step, name)) if name else None for name in origin_names(step)]

    def _origin(self, own: int, name: str) -> StageSource:
        if re.fullmatch(r"[0-9]{1,9}", name):
            if int(name) < own:
                return int(name)
        elif name and (earlier := self._earlier(own, name)) is not None:
            return earlier
        elif name and all(stage.name != name.lower() for stage in self._stages):
            return name
        raise MalformedText(f"`from` takes an earlier stage, a template or an image, not {name!r:.70}")

    def _start(self, base: str) -> StageState:
        config = self._configs.get(base)
        return StageState(self._arguments, config or ImageConfig(), {}, knows_base=config is not None)

    def _follow(self, number: int, base: StageState) -> StageState:
        stage, state = self._stages[number], base.next_stage(keeps_onbuild=self._recipe.keep_onbuild)
        for step in stage.written:
            action, state.is_guess = None, False
            try:
                action = state.follow(step, self._origins(number, step))
            except InvalidRequest as error:
                if isinstance(error, MalformedText) or not state.is_guess:
                    self._refuse(step, str(error))
            stage.steps.append(PlannedStep(step, action, state.is_guess))
        return state
