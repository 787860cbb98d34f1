"""Confines the programs that a guest can influence: its VMM, and the tools that read its disk."""

from sandfleet_workers.jail.cgroups import Limits
from sandfleet_workers.jail.jail import FIRST_USER, LAYERS, Cell, Inmate, Jail, name_of, open_jail
from sandfleet_workers.jail.spawner_main import OWN_FOLDER

__all__ = ["FIRST_USER", "LAYERS", "OWN_FOLDER", "Cell", "Inmate", "Jail", "Limits", "name_of", "open_jail"]
