"""Confines the programs that a guest can influence: its VMM, and the tools that read its disk."""

from sandfleet_workers.jail.cgroups import Limits
from sandfleet_workers.jail.jail import FIRST_USER, LAYERS, Cell, Inmate, Jail, open_jail

__all__ = ["FIRST_USER", "LAYERS", "Cell", "Inmate", "Jail", "Limits", "open_jail"]
