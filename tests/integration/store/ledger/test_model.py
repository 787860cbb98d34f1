"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_model import *  # noqa: F403
