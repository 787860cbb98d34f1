"""From a Dockerfile, a Compose file or a container image on this machine to a queued build."""
