"""Parses a Dockerfile: the client to learn what to upload, the server to check it, a worker to build it."""
