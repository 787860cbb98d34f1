"""The deployment files, under a real systemd and a real Docker, in a variant of the test host."""
