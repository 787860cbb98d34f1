"""Builds a task's template, once for all of its trials."""

import asyncio
import hashlib
from contextlib import suppress
from weakref import WeakValueDictionary

from .. import NotFound
from ..adapters.builds import TaskBuilder
from ._stack import plan_stack
from ._task import TaskDefinition, TaskPlan

_MOST_REMEMBERED = 10_000


class TaskPlans:
    """Trials that start together wait for one build. Later ones need not read the task's files again."""

    def __init__(self) -> None:
        self._plans: dict[bytes, TaskPlan] = {}
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()

    async def get(self, builder: TaskBuilder, task: TaskDefinition, content: str) -> TaskPlan:
        """`content` changes with the task's files."""
        key = hashlib.sha256(repr((task, task.variables, content, builder.again)).encode()).digest()
        async with self._locks.setdefault(key, asyncio.Lock()):
            if plan := self._plans.get(key):
                with suppress(NotFound):  # it was removed meanwhile
                    await builder.fleet.template(plan.template)
                    return plan
            plan = self._plans[key] = await _plan(builder, task)
        if len(self._plans) > _MOST_REMEMBERED:
            del self._plans[next(iter(self._plans))]
        return plan


async def _plan(builder: TaskBuilder, task: TaskDefinition) -> TaskPlan:
    if task.in_docker:
        return await plan_stack(builder, task)
    if task.image:
        return TaskPlan(await builder.image(task.image), task.size)
    return TaskPlan(await builder.dockerfile(task.dockerfile, task.folder, **task.build_options), task.size)
