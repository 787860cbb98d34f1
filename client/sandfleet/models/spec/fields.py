"""The types of the fields that many requests have: commands, paths, names and time limits."""

from typing import Annotated

from pydantic import AfterValidator, Discriminator, Field, Tag

from .validation import CString, Duration, SchemaHints

SECRET_NAME = r"^[A-Za-z_][A-Za-z0-9_]{0,127}$"
SERVICE_NAME = r"^[A-Za-z0-9._-]{1,128}$"
DRAFT_NAME = r"^[a-z0-9][a-z0-9._-]{0,199}$"
SHA256 = r"[0-9a-f]{64}"
LONGEST_TIMEOUT = 30 * 86400

# Linux's MAX_ARG_STRLEN, less the final NUL: a longer argument or variable cannot be passed to a program.
_LONGEST_ARGUMENT = 128 * 1024 - 1
_BLANK = r"\s\x1c-\x1f\x85"  # what `strip` removes, which is more than JSON Schema's \s
_NOT_BLANK = rf"^[{_BLANK}]*[^{_BLANK}\x00][^\x00]*$"


def _argument(text: str) -> str:
    if len(text.encode()) > _LONGEST_ARGUMENT:
        raise ValueError("is longer than the 128 KiB that Linux passes to a program; put it in `files`")
    return text


Argument = Annotated[CString, AfterValidator(_argument)]
GuestPath = Annotated[CString, Field(min_length=1, max_length=4096)]
SecretName = Annotated[str, Field(pattern=SECRET_NAME)]
ServiceName = Annotated[str, Field(pattern=SERVICE_NAME, description="A service of the Compose stack")]
Short = Annotated[CString, Field(min_length=1, max_length=256)]
Labels = Annotated[dict[Short, Annotated[CString, Field(max_length=1024)]], Field(max_length=64)]


def _timeout(seconds: float) -> float:
    if not 0.001 <= seconds <= LONGEST_TIMEOUT:
        raise ValueError("must be more than 0 and at most 30d")
    return seconds


Timeout = Annotated[Duration, AfterValidator(_timeout), SchemaHints(minimum=0.001, maximum=LONGEST_TIMEOUT)]


def text_or(other: str) -> Discriminator:
    """Pick a union's branch by type, so that a mistake gives one message and not one for each branch."""
    return Discriminator(lambda value: "[text]" if isinstance(value, str) else other)


def _command(command: str | list[str]) -> str | list[str]:
    if not command or not (command if isinstance(command, str) else command[0]).strip():
        raise ValueError("is empty")
    return command


def _environment(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if "=" in name:
            raise ValueError(f"the name {name!r} contains '='")
    return env


Command = Annotated[
    Annotated[Argument, SchemaHints(pattern=_NOT_BLANK), Tag("[text]")]
    | Annotated[
        list[Argument],
        # Generators would take a plain `prefixItems` for a tuple of one.
        SchemaHints(minItems=1, **{"not": {"prefixItems": [{"pattern": rf"^[{_BLANK}]*$"}]}}),
        Tag("[argv]"),
    ],
    text_or("[argv]"),
    AfterValidator(_command),
    Field(description="A list is argv; a string runs in `/bin/sh -c`", examples=["echo hello"]),
]
Environment = Annotated[
    dict[Short, Argument],
    Field(max_length=1000),
    AfterValidator(_environment),
    SchemaHints(propertyNames={"pattern": r"^[^\x00=]+$", "maxLength": 256}),
]


def argv_of(command: str | list[str]) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command
