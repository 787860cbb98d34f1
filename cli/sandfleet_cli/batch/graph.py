"""How the jobs of a file refer to each other by name, and the order in which the server needs them."""

import heapq
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from sandfleet.models.batches import unknown_name
from sandfleet.models.spec.inputs import JOB
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.references import is_id

_JOB_IN_SOURCE = re.compile(rf"{JOB}([^/:]*)")
_LINKING_FIELDS = ("name", "needs", "from", "from_")
_CYCLE_SHOWN = 20


class PipelineStep(NamedTuple):
    """A job that has a name, or refers to one."""

    line: int
    name: str | None
    parents: list[str]  # only those that it gives by name
    origin: str | None  # its `from`
    frozen: bool  # whether another job can start from it

    @property
    def title(self) -> str:
        return self.name or f"line {self.line}"


def step_of(line: int, fields: Mapping[str, Any]) -> PipelineStep | None:
    """It reads no input, so that a wrong name is found before anything is uploaded."""
    lists = [each.get("inputs") for each in (fields, fields.get("grade")) if isinstance(each, Mapping)]
    items = [item for inputs in lists for item in (inputs if isinstance(inputs, list) else [inputs])]
    sources = (item.get("source") if isinstance(item, dict) else item for item in items)
    taken = [found[1] for source in sources if (found := _JOB_IN_SOURCE.match(str(source)))]
    given = {name: fields[name] for name in _LINKING_FIELDS if name in fields}
    if not (given or taken):
        return None
    spec = JobSpec.parse({"command": "true", "after": fields.get("after"), **given})
    parents = [parent for parent in dict.fromkeys([*spec.parents, *taken]) if not is_id(parent)]
    if not (spec.name or parents):
        return None
    return PipelineStep(line, spec.name, parents, spec.from_, spec.after != "destroy")


class JobGraph:
    """It holds only the steps, so a file without names takes no memory. A place counts a file's jobs."""

    def __init__(self) -> None:
        self.steps: dict[int, PipelineStep] = {}
        self._named: dict[str, int] = {}

    def add(self, place: int, step: PipelineStep) -> None:
        self.steps[place] = step
        if step.name:
            self._named.setdefault(step.name, place)

    def parents_of(self, place: int) -> list[int]:
        return [self._named[name] for name in self.steps[place].parents if name in self._named]

    def problems(self) -> Iterator[tuple[int, str]]:
        """Each with its line."""
        for place, step in self.steps.items():
            if step.name and (first := self._named[step.name]) != place:
                yield step.line, f"line {self.steps[first].line} has the name {step.name!r} too"
            for name in step.parents:
                if name not in self._named:
                    yield step.line, unknown_name(name, self._named.keys() - {step.name})
                elif name == step.origin and not self.steps[self._named[name]].frozen:
                    yield step.line, f"it starts from {name!r}, which keeps no VM; give that `after: freeze`"
        try:
            self._sorter()
        except CycleError as error:
            yield self._describe_cycle(error.args[1][:0:-1])

    def _describe_cycle(self, cycle: list[int]) -> tuple[int, str]:
        start = cycle.index(min(cycle))
        titles = [self.steps[place].title for place in (*cycle[start:], *cycle[: start + 1])]
        if len(titles) > _CYCLE_SHOWN:
            titles[_CYCLE_SHOWN - 2 : -1] = ["..."]
        return self.steps[
            cycle[start]
        ].line, f"a cycle, in which each job needs the next: {' -> '.join(titles)}"

    def _sorter(self) -> TopologicalSorter[int]:
        sorter = TopologicalSorter({place: self.parents_of(place) for place in self.steps})
        sorter.prepare()
        return sorter

    def parents_first(self, count: int) -> Iterator[int]:
        """The file's order, except that a job is put off until its parents have come."""
        return heapq.merge((place for place in range(count) if place not in self.steps), self._sorted_steps())

    def _sorted_steps(self) -> Iterator[int]:
        sorter = self._sorter()
        ready: list[int] = []
        while sorter.is_active():
            for place in sorter.get_ready():
                heapq.heappush(ready, place)
            yield (place := heapq.heappop(ready))
            sorter.done(place)
