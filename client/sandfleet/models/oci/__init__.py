"""The documents of a container image, from which the client and a worker select the same image."""
