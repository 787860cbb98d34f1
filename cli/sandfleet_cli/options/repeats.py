"""Refuse a flag that is given twice, where the parser would keep the last value and drop the first."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from sandfleet import InvalidRequest


class _NoRepeatsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, TyperOption) and _has_one_value(flag):
                names = "/".join([*flag.opts, *flag.secondary_opts])
                raise InvalidRequest(f"{names} is given {count} times, but takes one value; give it once")
        return super().parse_args(ctx, args)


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
