"""The only way out of a VM. docs/network.md describes what it lets through."""

from .access import Access, Brokered
from .gateway import Gateway, Gateways

__all__ = ["Access", "Brokered", "Gateway", "Gateways"]
