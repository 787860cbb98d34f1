"""The protocols of PyPI, npm and apt, and of the registries that an operator adds."""
