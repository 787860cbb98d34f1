"""Flags, arguments and input files that several commands share."""
