"""The files in a VM's folder. A VMM runs there, and knows its files by these names alone."""

KERNEL = "kernel"
INITRAMFS = "initramfs"
TOOLS = "tools"
IMAGE = "image"
DISK = "disk"  # for a boot: raw, with an empty file system
BASE = "base"  # for a restore: the folder that `Vm.save` filled
MEMORY = "memory"  # in that folder, beside the disk
STATE = "state"  # likewise: the devices
INSERTED = "inserted"  # what the spare drive shows
VOLUMES = "volumes"  # what it shows instead once there are volumes, with that file at its start
BASE_DISK, BASE_MEMORY, BASE_STATE = (f"{BASE}/{name}" for name in (DISK, MEMORY, STATE))
