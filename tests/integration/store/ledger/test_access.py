"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_access import *  # noqa: F403
