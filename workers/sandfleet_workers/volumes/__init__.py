"""Volumes: their versions in the chunk store, and how the changes of a VM make a new one."""
