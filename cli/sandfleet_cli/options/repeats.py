"""Refuse a flag that is given twice, where the parser would keep the last value and drop the first."""

import getopt
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from sandfleet import InvalidRequest


class _NoRepeatsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [each for each in self.params if isinstance(each, TyperOption)]
        for flag, count in Counter(_given(flags, args, ctx.allow_interspersed_args)).items():
            if count > 1 and _has_one_value(flag):
                names = "/".join([*flag.opts, *flag.secondary_opts])
                raise InvalidRequest(f"{names} is given {count} times, but takes one value; give it once")
        return super().parse_args(ctx, args)


def _given(flags: list[TyperOption], args: list[str], interspersed: bool) -> list[TyperOption]:
    """Typer does not tell how often it saw a flag, and getopt splits a command line by the same rules."""
    by_name = {name: flag for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
    short = "".join(name[1] + ":" * (not flag.is_flag) for name, flag in by_name.items() if len(name) == 2)
    long = [name[2:] + "=" * (not flag.is_flag) for name, flag in by_name.items() if len(name) > 2]
    try:
        found, _ = (getopt.gnu_getopt if interspersed else getopt.getopt)(args, short, long)
    except getopt.GetoptError:
        return []  # --help, or a mistake that Typer reports
    return [by_name[name] for name, _ in found]


def _has_one_value(flag: TyperOption) -> bool:
    """Repeating a switch such as --json drops nothing, unless it has an opposite."""
    return bool(flag.secondary_opts) if flag.is_flag else not flag.multiple


def refuse_repeats(commands: typer.Typer) -> None:
    """For these commands, and those of their groups."""
    for command in commands.registered_commands:
        command.cls = _NoRepeatsCommand
    for group in commands.registered_groups:
        assert group.typer_instance
        refuse_repeats(group.typer_instance)
