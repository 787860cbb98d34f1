"""Builds a Dockerfile with no Docker engine.

`parse` checks the text and gives a plan. `build` walks a plan: it copies files itself, and hands each RUN
to its caller, who runs it in a VM and gives back what changed. `pack_context` is the client's side.

No parser on PyPI gives both here-documents and line numbers, so `syntax` is our own.
"""

from sandfleet.models.dockerfile.plan import BuildPlan, parse
from sandfleet.transfer.build_context import pack_context
from sandfleet_templates.dockerfile.build import BaseImage, BuiltImage, RunStep, build
from sandfleet_templates.dockerfile.files import BuildFolder

__all__ = ["BaseImage", "BuildFolder", "BuildPlan", "BuiltImage", "RunStep", "build", "pack_context", "parse"]
