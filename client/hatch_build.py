"""Adds the command line, which lies outside this folder, to the wheel and the sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddCommandLine(BuildHookInterface):  # type: ignore[type-arg]  # its parameters vary by version
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A static force-include would fail on a wheel built from the sdist, which has its own copy.
        if not Path(self.root, "PKG-INFO").exists():
            build_data["force_include"][str(Path(self.root).parent / "cli/sandfleet_cli")] = "sandfleet_cli"
