"""Runs commands: their processes, terminals and cgroups."""
