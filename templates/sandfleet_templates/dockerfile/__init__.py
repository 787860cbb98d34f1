"""Builds a Dockerfile with no Docker engine.

`parse` checks the text and gives a plan. `build` walks a plan: it copies files itself, and hands each RUN
to its caller, who runs it in a VM and gives back what changed. The parser is in the SDK's models.
"""

from sandfleet.models.dockerfile.plan import BuildPlan, parse
from sandfleet_templates.dockerfile.build import BaseImage, BuiltImage, RunStep, build
from sandfleet_templates.dockerfile.files import BuildFolder

__all__ = ["BaseImage", "BuildFolder", "BuildPlan", "BuiltImage", "RunStep", "build", "parse"]
