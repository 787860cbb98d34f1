"""What clients do in a running sandbox: its commands, files and connections, saved with its VM."""
