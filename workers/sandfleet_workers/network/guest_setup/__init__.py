"""The files and variables with which a guest's programs trust the gateway and use the package cache."""

from .certificates import certificates_in
from .setup import GuestSetup

__all__ = ["GuestSetup", "certificates_in"]
