"""Take the code out of a page of the docs and run it, so that a guide cannot go stale."""

import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def _fenced(page):
    return _FENCED.findall((CHECKOUT / page).read_text())


def blocks(page, language):
    """The fenced blocks of one language on a page such as `docs/guides/ci.md`, in order."""
    found = [code for kind, code in _fenced(page) if kind == language]
    assert found, f"{page} has no ```{language} block"
    return found


def examples(page, language):
    """Each block of one language, with its output: the `text` block that follows it, or else nothing."""
    found = [
        (code, output if following == "text" else "")
        for (kind, code), (following, output) in pairwise([*_fenced(page), (None, "")])
        if kind == language
    ]
    assert found, f"{page} has no ```{language} block"
    return found


def run_script(script, *, env, cwd, check=True):
    """Run it in bash, which stops at the first failure and finds this installation's `sandfleet`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        env={**env, "PATH": path},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def run_guide(page, *, env, cwd):
    """Run a page's `sh` blocks as one script, as a reader would in one terminal."""
    return run_script("".join(blocks(page, "sh")), env=env, cwd=cwd)
