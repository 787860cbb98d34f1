"""The programs that run cells of code in a guest, and the commands that start them.

They travel with the command, and so need no file in the image. docs/internals/guest.md has their protocol.
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

MARKER = "SANDFLEET_SPARE_KERNEL"
"""In the variables of a template that starts a spare kernel: the file in which that says where it is."""
SPARE_ENV = {MARKER: "/dev/.spare-kernel"}

# In a variable, which `ps` does not show and `pkill -f` does not match.
_SOURCE = "SANDFLEET_KERNEL"
_PYTHON = ("python3", "-c", f"import os; exec(os.environ.pop('{_SOURCE}'))")
# The flag lets it live on when a loop is terminated inside a callback.
_NODE = ("node", "--no-force-async-hooks-checks", "-e", f"(0, eval)(process.env.{_SOURCE})")

# It lends the spare its pipes, variables and cgroup, passes on SIGINT, and ends as the spare does.
# If no spare takes the offer, it runs its arguments. It lends 5 and 6, as `read` and `echo` replace 0 and 1.
_PROXY = f"""\
offer=$1; shift
if [ -r "${MARKER}" ] && read -r pid offers answers < "${MARKER}" && [ -e /proc/$pid/fd/$offers ]; then
    exec 3< /proc/$pid/fd/$answers 4> /proc/$pid/fd/$offers 5<&0 6>&1
    trap 'kill -INT -$pid; again=1' INT
    echo $$ $offer >&4
    taken=
    while again=; read -r word number <&3 || [ "$again" ]; do
        case $word in
            taken) taken=1 ;;
            rehearsed) [ "$number" != $$ ] || exit 0 ;;
            exited) [ -z "$taken" ] || exit "$number" ;;
        esac
    done
    [ -z "$taken" ] || exit 137
fi
exec "$@" 3<&- 4>&- 5<&- 6>&-
"""
_REHEARSED = ("x = [n * n for n in range(9)]\nprint(f'{sum(x)}')", "import math\nmath.sqrt(x[2])", "1+1") * 3


class KernelCommand(NamedTuple):
    argv: list[str]
    env: dict[str, str]


@cache
def _source(name: str) -> str:
    return (files(__name__) / name).read_text()


def kernel_command(language: str, *, use_spare: bool = False) -> KernelCommand:
    """Only one command in a VM may `use_spare`."""
    if language == "javascript":
        return KernelCommand([*_NODE], {_SOURCE: _source("javascript_kernel.js")})
    proxy = ["/bin/sh", "-c", _PROXY, "kernel", "take"] if use_spare else []
    return KernelCommand([*proxy, *_PYTHON], {_SOURCE: _source("python_kernel.py")})


def start_spare() -> tuple[str, ...]:
    """A template's start command. It never fails, since a cell can do without a spare."""
    script = f'export {_SOURCE}="$1" {_SOURCE}_MODULE="$2"; shift 2; "$@" || true'
    return "/bin/sh", "-c", script, "start", _source("spare.py"), _source("python_kernel.py"), *_PYTHON


def prime_spare() -> tuple[str, ...]:
    """A template's prime command: the spare runs a few cells, and forgets them."""
    fields = {"mark": "", "cwd": "/", "env": {}, "cell_env": {}}
    cells = [json.dumps({**fields, "count": n, "code": code}) for n, code in enumerate(_REHEARSED, 1)]
    script = 'printf "%s\\n" "$2" | /bin/sh -c "$1" kernel rehearse true'
    return "/bin/sh", "-c", script, "prime", _PROXY, "\n".join(cells)
