"""The tutorial runs on real VMs, and each of its steps prints what the page shows."""

import subprocess
import sys

from tests.support.guides import examples, run_script

PAGE = "docs/tutorial.md"


def test_each_command_prints_what_the_page_shows(embedded, tmp_path):
    steps = examples(PAGE, "sh")
    # One shell runs them all, as later steps use earlier ones' variables. A NUL ends each step's output.
    script = "printf '\\0'\n".join(code for code, _ in steps)
    done = run_script(script, env=embedded.env, cwd=tmp_path)
    assert done.stdout.split("\0") == [output for _, output in steps], done.stderr


def test_the_python_program_prints_what_the_page_shows(embedded, tmp_path):
    [(code, output)] = examples(PAGE, "python")
    printed = subprocess.check_output([sys.executable, "-c", code], env=embedded.env, cwd=tmp_path, text=True)
    assert printed == output
