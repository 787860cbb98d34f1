"""How the time and memory of an import grow with the image.

    python -m benchmarks.image_import [--mib 100] [--files 2000]

umoci makes three images with gzip layers: one of the given size, one with ten times the bytes in as many
files, and one with ten times the bytes in ten times the files. Each is imported in a fresh process.
Half of each file is random, so the layers compress about as programs do.
"""

import argparse
import io
import multiprocessing
import random
import re
import tarfile
import tempfile
import time
from pathlib import Path

from sandfleet_templates.oci import import_image
from tests.support.oci import Layout

LAYERS = 4


def make(folder, mib, files):
    layout, dice, layer = Layout(folder / "layout"), random.Random(0), folder / "layer.tar"
    for part in range(LAYERS):
        with tarfile.open(layer, "w") as tar:
            for number in range(part, files, LAYERS):
                info = tarfile.TarInfo(f"usr/lib/package{number // 50}/file{number}")
                info.size = (mib << 20) // files
                tar.addfile(info, io.BytesIO(dice.randbytes(info.size // 2).ljust(info.size, b"-")))
        layout.add_layer(layer)
    layer.unlink()
    return layout.folder


def measure(source):
    wall, cpu = time.monotonic(), time.process_time()
    import_image(source, source.with_name("image.ext4"))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return time.monotonic() - wall, time.process_time() - cpu, peak / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=100)
    parser.add_argument("--files", type=int, default=2000)
    given = parser.parse_args()
    print("| MiB | files | seconds | CPU seconds | peak MiB |\n|---|---|---|---|---|")
    for mib, files in ((given.mib * a, given.files * b) for a, b in ((1, 1), (10, 1), (10, 10))):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            wall, cpu, peak = pool.apply(measure, [make(Path(folder), mib, files)])
        print(f"| {mib} | {files} | {wall:.2f} | {cpu:.2f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
