"""The commands under `sandfleet sandbox`."""
