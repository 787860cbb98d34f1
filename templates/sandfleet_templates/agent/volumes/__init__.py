"""Volumes: their mounts, and what has changed in them."""
