"""Copying the ledger, keeping what a copy refers to, and restoring one."""
