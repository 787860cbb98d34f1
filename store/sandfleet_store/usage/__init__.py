"""Usage for billing: its segments in the object store, and totals over those and the ledger."""
