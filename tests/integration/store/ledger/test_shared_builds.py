"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_shared_builds import *  # noqa: F403
