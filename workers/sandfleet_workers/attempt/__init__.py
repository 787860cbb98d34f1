"""One run of a job or a sandbox on this worker, from its claim to its commit."""
