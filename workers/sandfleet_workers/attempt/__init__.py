"""One run of a job, a build or a sandbox on this worker, from its claim to its commit."""
