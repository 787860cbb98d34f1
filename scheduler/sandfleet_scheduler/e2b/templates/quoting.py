"""Write a user's text into a Dockerfile or a shell's command, so that it stays text."""

import re

NEWLINE = "_E2B_NEWLINE"
"""The argument that holds one, as a Dockerfile has no way to write it."""

_VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*(?::?[-+][\w./:,=@ -]*)?\})", re.ASCII)


def literal(text: str) -> str:
    """One word of a Dockerfile, in which nothing is expanded."""
    return '"' + re.sub(r'["$\\]', r"\\\g<0>", text).replace("\n", f"${{{NEWLINE}}}") + '"'


def _shell_literal(text: str) -> str:
    return '"' + re.sub(r'["$\\`]', r"\\\g<0>", text) + '"'


def _variable(written: str) -> str:
    """E2B expands a value as root."""
    return '"${HOME:-/root}"' if written in ("$HOME", "${HOME}") else f'"{written}"'


def value(text: str, *, for_shell: bool = False) -> str:
    """One word, in which `$NAME`, `${NAME}` and `${NAME:-WORD}` are expanded, and nothing else."""
    quote = _shell_literal if for_shell else literal
    pieces = enumerate(_VARIABLE.split(text))
    return "".join(_variable(each) if number % 2 else quote(each) for number, each in pieces if each) or '""'
