"""Only a slow test uses `die_at`, so a renamed step would otherwise be noticed late."""

import inspect
import pkgutil

import pytest

from tests.support.die_at import STEPS


@pytest.mark.parametrize("step", STEPS)
def test_each_step_names_a_coroutine_of_the_worker(step):
    target, _ = STEPS[step]
    assert inspect.iscoroutinefunction(pkgutil.resolve_name(target))
