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
EXTENSIONS = "SANDFLEET_IPYTHON_EXTENSIONS"
"""In a sandbox's variables: the modules that a Python kernel loads as IPython's extensions."""

# In a variable, which `ps` does not show and `pkill -f` does not match.
_SOURCE = "SANDFLEET_KERNEL"
_PYTHON = ("python3", "-c", f"import os; exec(os.environ.pop('{_SOURCE}'))")
# The flag lets it live on when a loop is terminated inside a callback.
_NODE = ("node", "--no-force-async-hooks-checks", "-e", f"(0, eval)(process.env.{_SOURCE})")
_BASH = ("bash", "--norc", "-c", f'eval "${_SOURCE}"', "bash")
# Neither R nor Java can move a descriptor, so their requests come on 7, and a cell's programs read nothing.
_ASIDE = ("/bin/sh", "-c", 'exec "$@" 7<&0 < /dev/null', "kernel")
_R = (*_ASIDE, "Rscript", "-e", f'eval(parse(text=Sys.getenv("{_SOURCE}")),new.env(parent=baseenv()))')
# Its launcher compiles only what is in a file. The options for the JVM shorten its start.
_IN_FILE = f'file=$(mktemp) && printf %s "${_SOURCE}" > "$file" && exec 8< "$file" && rm "$file" && exec "$@"'
_JAVA = (
    *(*_ASIDE, "/bin/sh", "-c", _IN_FILE, "kernel", "java", "--add-opens=java.base/java.util=ALL-UNNAMED"),
    *("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:CompileThresholdScaling=10"),
    *("--source", "21", "/proc/self/fd/8"),
)
_KERNELS = {
    "python": (_PYTHON, "python_kernel.py"),
    "javascript": (_NODE, "javascript_kernel.js"),
    "typescript": ((*_NODE, "typescript"), "javascript_kernel.js"),
    "bash": (_BASH, "bash_kernel.sh"),
    "r": (_R, "r_kernel.R"),
    "java": (_JAVA, "JavaKernel.java"),
}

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
    argv, source = _KERNELS[language]
    proxy = ["/bin/sh", "-c", _PROXY, "kernel", "take"] if use_spare else []
    return KernelCommand([*proxy, *argv], {_SOURCE: _source(source)})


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


def as_root(command: tuple[str, ...]) -> tuple[str, ...]:
    """One of those two, for a spare of root's in a plain user's template. Without sudo it does nothing."""
    script = 'sudo -n --preserve-env env HOME=/root PATH="$PATH" "$@" || true'
    return "/bin/sh", "-c", script, "root", *command
