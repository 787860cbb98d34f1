"""The audit trail that is kept in the object store."""
