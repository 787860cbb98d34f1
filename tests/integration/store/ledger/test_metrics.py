"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_metrics import *  # noqa: F403
