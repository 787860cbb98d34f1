"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_sandbox_fields import *  # noqa: F403
