"""Moves files into and out of the guest."""
