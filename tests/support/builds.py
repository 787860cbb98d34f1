"""Dockerfiles built with no VM: a RUN changes nothing, or what the test says."""

import hashlib
import threading
from contextlib import ExitStack
from dataclasses import dataclass

from sandfleet.models.templates import Recipe
from sandfleet_templates.dockerfile import BuildFolder, BuiltImage, RunLayer, build, parse
from sandfleet_templates.rootfs import ImageLimits
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import walk
from sandfleet_templates.rootfs.reader import Ext4Reader


def files_of(image):
    """Each path of an ext4 file, with its node and content."""
    with image.open("rb") as file:
        reader = Ext4Reader(file, Budget(ImageLimits()))
        return {
            b"/".join(parts).decode(): (node, b"".join(reader.content(node)) if node.size else b"")
            for parts, node in walk(reader.names.root)
        }


@dataclass
class Built:
    image: BuiltImage
    runs: list
    files: dict
    log: list

    @property
    def nodes(self):
        return {path: node for path, (node, _) in self.files.items()}

    def read(self, path):
        return self.files[path][1]


def build_without_vm(
    folder, text, bases, context=None, changes=bytes(1024), layers=None, tars=None, **recipe
):
    """`context` is a tar's path, and `changes` the tar of every RUN. `layers` stands for the cache.

    `tars` are the paths of further contexts, by name.
    """
    recipe["contexts"] = {name: {"source": f"upload:{'0' * 64}"} for name in tars or ()}
    plan = parse(Recipe(dockerfile=text, **recipe), {name: base.config for name, base in bases.items()})
    layers, runs, log = {} if layers is None else layers, [], []
    with ExitStack() as stack:
        work = BuildFolder(folder, ImageLimits(), threading.Event(), stack)
        steps = build(plan, work, bases, context, {}, lambda startup: startup, log.append, tars or {})
        try:
            while True:
                runs.append(run := steps.send(layers[runs[-1].key] if runs else None))
                if run.key not in layers:
                    (path := work.new_file()).write_bytes(run.layer_start() + changes)
                    layers[run.key] = RunLayer(path, hashlib.sha256(changes).hexdigest())
        except StopIteration as end:
            return Built(end.value, runs, files_of(end.value.path), log)
