"""The unit tier's exploration of stored parts, at length and on a real Redis."""

import pytest

from tests.support.ledger_fixtures import real_server, redis  # noqa: F401
from tests.unit.workers.parts.test_lifetimes import explore  # noqa: F401


@pytest.mark.full
@pytest.mark.parametrize("seed", range(1, 9))
async def test_nothing_live_is_lost_and_nothing_is_left(explore, seed):  # noqa: F811
    await explore(seed, rounds=30)
