"""How GitHub's runner reads a step's output, and runs the steps of our Action."""

import json
import re
import tempfile
from pathlib import Path

import yaml

from tests.support.guides import CHECKOUT

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())


def commands_in(output):
    """The lines that the runner would try to obey."""
    encoding = "utf-16" if output.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = re.split(r"[\r\n]", output.decode(encoding, errors="replace"))
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


def expand(text, values):
    return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: values[found[1]], text)


def run_action(inputs, env, temp, execute):
    """Return the process that `execute(script, env)` ran for each step, and the outputs."""
    assert inputs.keys() <= ACTION["inputs"].keys()
    values = {f"inputs.{n}": inputs.get(n, about.get("default", "")) for n, about in ACTION["inputs"].items()}
    env = {**env, "GITHUB_ACTIONS": "true", "CI": "true", "GITHUB_ACTION_PATH": str(CHECKOUT)}
    steps = []
    for step in ACTION["runs"]["steps"]:
        if any(done.returncode for done in steps) and "always()" not in step.get("if", ""):
            continue
        with tempfile.NamedTemporaryFile(dir=temp) as output:
            own = {name: expand(text, values) for name, text in step.get("env", {}).items()}
            steps.append(
                execute(step["run"], {**env, **own, "RUNNER_TEMP": str(temp), "GITHUB_OUTPUT": output.name})
            )
            for line in Path(output.name).read_text().splitlines():
                name, _, value = line.partition("=")
                values[f"steps.{step['id']}.outputs.{name}"] = value
    return steps, {name: expand(about["value"], values) for name, about in ACTION["outputs"].items()}


OURS, FORK = {"id": 1, "full_name": "acme/app"}, {"id": 2, "full_name": "stranger/app"}


def pull_request(head, number=12):
    return {"pull_request": {"number": number, "head": {"ref": "main", "repo": head}, "base": {"repo": OURS}}}


def workflow_run(head, started_by, pull_requests=()):
    about = {"id": 5, "event": started_by, "head_branch": "main", "pull_requests": list(pull_requests)}
    return {"workflow_run": {**about, "head_repository": head, "repository": OURS}}


def event(folder, name, payload):
    """The variables by which a runner tells its steps what started the run."""
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump({"repository": OURS, **payload}, file)
    run = {"GITHUB_REPOSITORY": OURS["full_name"], "GITHUB_RUN_ID": "7"}
    return {"GITHUB_EVENT_NAME": name, "GITHUB_EVENT_PATH": file.name, **run}
