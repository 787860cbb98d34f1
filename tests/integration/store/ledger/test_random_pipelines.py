import pytest

from tests.unit.store.ledger.test_random_pipelines import play


@pytest.mark.parametrize(
    "seeds", [range(1, 25), pytest.param(range(25, 500), marks=pytest.mark.full)], ids=["some", "many"]
)
async def test_jobs_keep_to_their_parents_groups_and_volumes_and_all_end(ledger, redis, seeds):
    for seed in seeds:
        await play(ledger, redis, seed)
