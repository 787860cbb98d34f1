"""Confines the programs that a guest can influence: its VMM, and the tools that read its disk."""

from sandfleet_workers.jail.cgroups import JailLimits
from sandfleet_workers.jail.jail import FIRST_USER, LAYERS, Jail, JailedProcess, JailSpec, name_of, open_jail
from sandfleet_workers.jail.spawner_main import OWN_FOLDER

__all__ = [
    "FIRST_USER",
    "LAYERS",
    "OWN_FOLDER",
    "Jail",
    "JailLimits",
    "JailSpec",
    "JailedProcess",
    "name_of",
    "open_jail",
]
