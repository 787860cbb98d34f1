"""The driver for Firecracker, from version 1.16.1 on. Its binaries are the operator's own."""
