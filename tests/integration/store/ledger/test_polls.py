"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_polls import *  # noqa: F403
