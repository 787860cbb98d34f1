"""The protocols of PyPI, npm and apt."""
