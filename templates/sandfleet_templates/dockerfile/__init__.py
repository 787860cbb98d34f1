"""Builds a Dockerfile with no Docker engine.

`parse` checks the text and gives a plan. `build` walks a plan: it copies files itself, and hands each RUN
and each download to its caller, who does them in a VM. The parser is in the SDK's models.
"""

from sandfleet.models.dockerfile.plan import BuildPlan, parse
from sandfleet_templates.dockerfile.build import BaseImage, BuiltImage, FetchStep, build
from sandfleet_templates.dockerfile.files import BuildFolder
from sandfleet_templates.dockerfile.runs import RunLayer, RunStep

__all__ = [
    "BaseImage",
    "BuildFolder",
    "BuildPlan",
    "BuiltImage",
    "FetchStep",
    "RunLayer",
    "RunStep",
    "build",
    "parse",
]
