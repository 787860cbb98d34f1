"""Runs Python cells with IPython. The image's own Python runs this, so it imports nothing of ours."""

from __future__ import annotations

import sys

# A file such as `random.py` in the working folder must not stand in for a module that IPython needs.
sys.path[:] = filter(None, sys.path)

import asyncio
import base64
import json
import os
import signal
import site
import subprocess
import tempfile
import threading
import traceback
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

_ATOMIC = 4000  # a pipe never mixes a write of up to 4096 bytes with another's
_LONGEST_ERROR = 512 * 1024
_CELL = "<cell "
_CANNOT_START = 127

# IPython does without jedi, which only completes names, and is slow to load.
sys.modules["jedi"] = None  # type: ignore[assignment]
try:
    from IPython.core.async_helpers import get_asyncio_loop
    from IPython.core.compilerop import CachingCompiler
    from IPython.core.displayhook import DisplayHook
    from IPython.core.displaypub import DisplayPublisher
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config
except ImportError as missing:
    print(f"{sys.executable} cannot load IPython: {missing}", file=sys.stderr)
    sys.exit(_CANNOT_START)
del sys.modules["jedi"]


class _Pipes:
    """Its own copies of the standard three. A cell reads nothing, and may redirect or close the others."""

    mark = b""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.requests, self.stdout, self.stderr = os.fdopen(os.dup(0), "rb"), os.dup(1), os.dup(2)
        with open(os.devnull) as null:
            os.dup2(null.fileno(), 0)

    def send(self, fd: int, *fields: str) -> None:
        """A program that shares a pipe can make it non-blocking at any moment, as Node does."""
        for stream, own in ((sys.stdout, self.stdout), (sys.stderr, self.stderr)):
            with suppress(Exception):
                os.set_blocking(own, True)
                stream.flush()
        message = ("\x02" + "\t".join(map(json.dumps, fields)) + "\x03").encode()
        with self._lock:
            for start in range(0, len(message), _ATOMIC):
                os.set_blocking(fd, True)
                os.write(fd, self.mark + message[start : start + _ATOMIC] + b"\n")

    def send_result(self, data: dict[str, Any], kind: str) -> None:
        fields = [text for media_type, value in data.items() for text in (media_type, _as_text(value))]
        if fields:
            self.send(self.stdout, kind, *fields)

    def close(self) -> None:
        self.requests.close()
        os.close(self.stdout)
        os.close(self.stderr)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str) else json.dumps(value, default=str)


class _ValueHook(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        self.shell.pipes.send_result(format_dict, "value")


class _Publisher(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.pipes.send_result(data, "display")

    def clear_output(self, wait: bool = False) -> None:
        pass


class _Compiler(CachingCompiler):  # type: ignore[misc]
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return f"{_CELL}{number}>"


class _Shell(InteractiveShell):  # type: ignore[misc]
    """Errors are collected, where a terminal's shell would print them."""

    _interrupts = 0

    def interrupt(self, *_: object) -> NoReturn:
        self._interrupts += 1
        raise KeyboardInterrupt

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """IPython catches the interrupt of a program or script that it runs, and goes on with the cell."""
        before = self._interrupts
        try:
            yield
        except Exception:
            if self._interrupts == before:
                raise
        if self._interrupts != before:
            raise KeyboardInterrupt

    def system(self, cmd: str) -> None:
        """IPython's own would catch an interrupt, or use a terminal, which joins the two streams."""
        code = subprocess.call(self.var_expand(cmd, depth=1), shell=True, executable=os.environ.get("SHELL"))
        self.user_ns["_exit_code"] = 128 - code if code > 128 else code

    # Each depth counts the frames up to the one whose variables a `$name` stands for.
    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        with self._interruptible():
            return super().getoutput(cmd, split, depth + 1)

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        with self._interruptible():
            return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        with self._interruptible():
            return super().run_cell_magic(magic_name, line, cell)

    def showtraceback(self, *_: object, **__: object) -> None:
        if error := sys.exc_info()[1]:
            self.errors.append(error)

    showsyntaxerror = showindentationerror = showtraceback

    def ask_exit(self) -> NoReturn:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass


def _run_async(cell: Coroutine[Any, Any, Any]) -> Any:
    """An interrupted cell is cancelled, or it would go on when the next one runs the loop."""
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
        raise


def _describe(error: BaseException) -> list[str]:
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith(_CELL):
        frames = frames.tb_next
    value = "<exception str() failed>"
    with suppress(Exception):
        value = str(error)
    texts = type(error).__name__, value, "".join(traceback.format_exception(type(error), error, frames))
    half = _LONGEST_ERROR // 2
    return [text if len(text) <= _LONGEST_ERROR else text[:half] + text[-half:] for text in texts]


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by programs that a thread starts."""


def _choose_inline_charts() -> None:
    """Only in this process: a program that it starts may lack that backend."""
    if "MPLBACKEND" not in os.environ:
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        os.unsetenv("MPLBACKEND")


def _hide_terminal_size() -> None:
    """Loading readline puts a size in the environment, to which programs would cut their lines."""
    with suppress(ImportError):
        import readline  # noqa: F401

    for name in {"COLUMNS", "LINES"} - os.environ.keys():
        os.unsetenv(name)


class Kernel:
    def __init__(self) -> None:
        signal.signal(signal.SIGINT, _ignore)
        warnings.filterwarnings("ignore", "To exit: use|.* install the `pickleshare` library")
        _hide_terminal_size()
        _choose_inline_charts()
        classes = {"displayhook_class": _ValueHook, "display_pub_class": _Publisher}
        with tempfile.TemporaryDirectory() as folder:  # nothing of IPython's is left in the user's home
            self.shell = _Shell.instance(
                config=Config({"HistoryManager": {"enabled": False}}),
                ipython_dir=folder,
                compiler_class=_Compiler,
                loop_runner=_run_async,
                colors="nocolor",
                **classes,
            )
        self.shell.errors = []
        # Python looks there only if it was there at the start, and a plain user's pip installs into it.
        if os.getuid() and site.ENABLE_USER_SITE and (own := site.getusersitepackages()) not in sys.path:
            with suppress(OSError):
                os.makedirs(own, exist_ok=True)
                sys.path.insert(0, own)
        for name in os.environ.get("SANDFLEET_IPYTHON_EXTENSIONS", "").split():
            self.shell.extension_manager.load_extension(name)
        sys.path.insert(0, "")
        sys.argv = [""]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def serve(self) -> None:
        """Run the cells that come on standard input, until that ends."""
        self.shell.pipes = pipes = _Pipes()
        self._given: dict[str, str] = {}
        self._cwd, pid, is_first = "", os.getpid(), True
        for line in pipes.requests:
            if "code" not in (cell := json.loads(line)):
                continue  # an interrupt, which comes as a signal too
            pipes.mark = cell["mark"].encode()
            if is_first:
                pipes.send(pipes.stdout, "ready")
            error, is_first = self._run(cell), False
            if os.getpid() != pid:  # the cell forked
                os._exit(0)
            pipes.send(pipes.stderr, "end")
            pipes.send(pipes.stdout, "end", *(_describe(error) if error is not None else ()))
        pipes.close()

    def _run(self, cell: dict[str, Any]) -> BaseException | None:
        shell, failure = self.shell, None
        shell.execution_count, shell.errors = cell["count"], []
        try:
            with self._surroundings(cell):
                try:
                    signal.signal(signal.SIGINT, shell.interrupt)
                    result = shell.run_cell(cell["code"], store_history=True)
                finally:
                    signal.signal(signal.SIGINT, _ignore)
            failure = result.error_in_exec if result.error_before_exec is None else result.error_before_exec
        except (Exception, KeyboardInterrupt) as error:
            signal.signal(signal.SIGINT, _ignore)
            failure = error
        # Others come from showing a value or a chart.
        return failure if failure is not None else next(iter(shell.errors), None)

    @contextmanager
    def _surroundings(self, cell: dict[str, Any]) -> Iterator[None]:
        """Only what has changed since the last cell is set, so that the cells' own changes stay."""
        if cell["cwd"] != self._cwd:
            # It may have been started in a folder that its user could not enter by its path.
            if os.readlink("/proc/self/cwd") != os.path.normpath(cell["cwd"]):
                os.makedirs(cell["cwd"], exist_ok=True)
                os.chdir(cell["cwd"])
            self._cwd = cell["cwd"]
        was, now = self._given, {"HOSTNAME": os.uname().nodename, **cell["env"]}
        _set_variables({name: now.get(name) for name, _ in was.items() ^ now.items()})
        self._given, hidden = now, {name: os.environ.get(name) for name in cell["cell_env"]}
        _set_variables(cell["cell_env"])
        try:
            yield
        finally:
            _set_variables(hidden)


if __name__ == "__main__":
    Kernel().serve()
