"""Sets up the guest: its mounts, network, users, clock and identity."""
