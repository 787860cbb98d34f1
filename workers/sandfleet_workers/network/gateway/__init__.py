"""The only way out of a VM. docs/reference/network.md describes what it lets through."""

from .access import BrokeredSecret, NetworkAccess
from .gateway import Gateway, GatewayFactory

__all__ = ["BrokeredSecret", "Gateway", "GatewayFactory", "NetworkAccess"]
