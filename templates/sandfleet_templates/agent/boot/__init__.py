"""Brings the guest up: its mounts, devices, limits, network and identity."""
