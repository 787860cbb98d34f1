"""Turns untrusted tar streams into a raw ext4 file that a guest mounts read-only.

    with ImageBuilder(path, ImageLimits(size=8 << 30), cancel=event) as image:
        image.add_tar(layer, whiteouts=True)
        image.add_tar(folder, beneath="data")
        image.add_file("etc/motd", stream)
        image.finish()

Nothing is unpacked on the host. Names live in a tree in memory (`nodes`), contents go straight into the
one output file, and the file system's tables are written behind them (`writer`). So no privilege is
needed, and no name in an archive is ever a path of the host. `mke2fs -d` could offer neither: before
1.47.1 it reads only folders. The same input gives the same bytes, and images with the same base
(`start_from`) or the same first layers (`end_layer`) differ in few blocks.

Calls block, so run them in a thread, and set `cancel` to end them with `Cancelled`. Bad archives raise
`InvalidRequest`, limits `TooLarge`, and a full disk `OSError`. Without `finish`, no file is left.
"""

from sandfleet_templates.rootfs.budget import Cancelled, ImageLimits
from sandfleet_templates.rootfs.builder import ImageBuilder

__all__ = ["Cancelled", "ImageBuilder", "ImageLimits"]
