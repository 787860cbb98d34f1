"""The attempt of a job: its inputs, its command, its output and its artifacts."""
