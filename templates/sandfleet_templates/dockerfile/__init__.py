"""Builds a Dockerfile with no Docker engine.

`parse` checks the text and gives a `Plan`. `build` walks a plan: it copies files itself, and hands each RUN
to its caller, who runs it in a VM and gives back what changed. `pack_context` is the client's side.

No parser on PyPI gives both here-documents and line numbers, so `syntax` is our own.
"""

from sandfleet.models.dockerfile.plan import Plan, parse
from sandfleet.transfer.build_context import pack_context
from sandfleet_templates.dockerfile.build import Base, Built, Run, build
from sandfleet_templates.dockerfile.files import Site

__all__ = ["Base", "Built", "Plan", "Run", "Site", "build", "pack_context", "parse"]
