"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_usage import *  # noqa: F403
