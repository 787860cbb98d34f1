"""What the declarations of several commands share, apart from the flags that describe a job."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sandfleet import InvalidRequest
from sandfleet.models.spec.units import parse_duration


def option(metavar: str, help: str, *names: str) -> Any:
    """A flag that takes a value. Without `names` it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Tenant = Annotated[str | None, option("NAME", "Default: your own.", "--tenant")]
Limit = Annotated[int, typer.Option(min=1, help="The most to list.")]
Search = Annotated[str | None, option("TEXT", "A part of an id, a name or a label; or K=V.", "--search")]
_Command = Callable[..., int | None]


def group(name: str, help: str, example: str) -> typer.Typer:
    return typer.Typer(name=name, help=help, epilog=f"Example: {example}", no_args_is_help=True)


def with_flags(
    read: Callable[..., object], wanted: Callable[[str], bool] = bool, *, first: bool = False
) -> Callable[[_Command], _Command]:
    """Give a command the `wanted` parameters of `read` as flags, and its result as the first argument.

    In the help they follow the command's own flags, unless they come `first`.
    """
    shared = [flag for flag in inspect.signature(read).parameters.values() if wanted(flag.name)]

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> int | None:
            return command(read(**{flag.name: given.pop(flag.name) for flag in shared}), **given)

        own = list(inspect.signature(command).parameters.values())[1:]
        flags = [*shared, *own] if first else [*own, *shared]
        wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return wrapper

    return decorate


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InvalidRequest(f"{flag}: {error}") from None
