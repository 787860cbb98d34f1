"""The worker's host: its capacity, its health and its lease."""
