"""Run a command in the test host, with live output. It has Firecracker if this machine does."""

import argparse
import sys

from sandfleet.errors import SandfleetError
from tests.support import firecracker
from tests.testhost import run_in_test_host


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.testhost", description=__doc__, epilog="example: %(prog)s ls -l /dev/kvm"
    )
    parser.add_argument("-e", "--env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("-t", "--template", action="append", default=["base"], help="another stock template")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give a command")
    try:
        code, _ = run_in_test_host(
            command,
            env=dict(pair.partition("=")[::2] for pair in options.env),
            timeout=options.timeout,
            templates=options.template,
            programs=None if firecracker.absence() else firecracker.binaries(),
            on_output=show,
            progress=lambda line: print(line, file=sys.stderr),
        )
    except TimeoutError:
        print(f"The command did not end within {options.timeout:g} s.", file=sys.stderr)
        return 124
    except SandfleetError as error:
        print(error, file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130
    return code


def show(chunk):
    sys.stdout.buffer.write(chunk)
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
