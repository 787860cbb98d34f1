"""A VMM as a process of the host: starting it, measuring it, and why it ended."""
