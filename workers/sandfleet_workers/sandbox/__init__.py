"""The processes, files and connections of a sandbox's VM, and the endpoint at which servers reach them."""

from .session import CommandDefaults, SandboxSession

__all__ = ["CommandDefaults", "SandboxSession"]
