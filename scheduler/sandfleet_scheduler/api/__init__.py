"""The HTTP API: the only front door."""
