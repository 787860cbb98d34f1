"""The unit tier's model of the ledger, explored at length on a real Redis."""

import pytest
from hypothesis import Phase

from sandfleet_store.ledger import scripts
from tests.unit.store.ledger.test_model import explore  # noqa: F401


@pytest.mark.parametrize("runs", [40, pytest.param(300, marks=pytest.mark.full)])
def test_every_job_ends_once_and_the_accounts_add_up(explore, runs):  # noqa: F811
    explore(max_examples=runs)


def test_the_model_catches_a_fence_that_takes_any_token_of_a_running_job(explore, monkeypatch):  # noqa: F811
    def broken(name, intact=scripts.build):
        text = intact(name)[0].replace("job and job.token == args.token and job", "job and job.token and job")
        return text, "0" * 40  # unknown to Redis, so that the text is sent

    monkeypatch.setattr(scripts, "build", broken)
    with pytest.raises(AssertionError, match="the fence let"):
        explore(max_examples=400, phases=[Phase.generate], report_multiple_bugs=False)
