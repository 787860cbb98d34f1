"""Tenants, with their tokens, quotas, audit trails and history."""
