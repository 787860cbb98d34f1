"""The unit tests again, on a real Redis."""

from tests.unit.store.ledger.test_jobs_and_leases import *  # noqa: F403
