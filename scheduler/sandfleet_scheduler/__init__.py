"""The server: HTTP API, placement and recovery. Private: programs import `sandfleet`."""
