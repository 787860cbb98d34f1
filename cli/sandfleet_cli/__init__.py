"""The command line, and the supervisor of the embedded fleet. Private: programs import `sandfleet`."""
