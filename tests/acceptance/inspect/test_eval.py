"""Whole evaluations, through Inspect's own command."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from tests.support.processes import scaled, wait_until

EXAMPLE = Path(__file__).parents[3] / "examples/inspect"
TASKS = Path(__file__).with_name("tasks.py")


class Inspect:
    def __init__(self, embedded, folder):
        self.folder = folder
        for name in ("marks", "stubs"):
            (folder / name).mkdir()
        (folder / "stubs/tiktoken.py").write_text("raise SystemExit('this would download a tokenizer')")
        self.env = embedded.env | {
            "PYTHONPATH": str(folder / "stubs"),
            "MARKS": str(folder / "marks"),
            "USER": folder.name,
            "LOGNAME": folder.name,
            "XDG_DATA_HOME": str(folder / "data"),
            "INSPECT_DISPLAY": "plain",
            "INSPECT_EVAL_MODEL": "mockllm/model",
        }

    def start(self, *arguments):
        argv = [Path(sys.executable).with_name("inspect"), *arguments]
        output = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(argv, env=self.env, cwd=self.folder, text=True, **output)

    def run(self, *arguments):
        process = self.start(*arguments)
        try:
            output = process.communicate(timeout=scaled(1200))[0]
        finally:
            process.kill()
        assert process.returncode == 0, output
        return output

    def log(self):
        return read_eval_log(max((self.folder / "logs").glob("*.eval")))

    def outputs(self):
        log = self.log()
        assert log.status == "success", log.error
        return [sample.output.completion for sample in log.samples]


@pytest.fixture
def inspect(embedded, sdk, tmp_path):
    return Inspect(embedded, tmp_path)


@pytest.fixture
def states(sdk, tmp_path):
    """Of the sandboxes that this test's evaluations made."""
    return lambda: [
        box.state
        for box in sdk.sandboxes()
        if box.labels.get("inspect-owner", "").startswith(f"{tmp_path.name}@")
    ]


def test_the_example_scores_what_the_model_did_in_its_vms(inspect, states):
    inspect.run("eval", f"{EXAMPLE}/bugs.py@rehearsal", "--sandbox", "sandfleet")
    log = inspect.log()
    assert log.status == "success", log.error
    assert log.eval.sandbox.config.endswith("sandfleet.yaml")
    scores = {sample.id: sample.scores["passes_its_test"] for sample in log.samples}
    assert (scores["add"].value, scores["last"].value) == ("C", "I")
    assert "AssertionError" in scores["last"].explanation
    assert "<     return a - b\n---\n>     return a + b" in log.samples[0].messages[2].text
    assert states() == ["destroyed"] * 2


@pytest.mark.full
def test_ctrl_c_destroys_the_sandboxes_that_run_and_those_that_wait(inspect, states):
    samples = 3
    (wide := inspect.folder / "wide.yaml").write_text("{template: base, memory: 128M, disk: 256M}")
    options = ["-T", "command=sleep 600", "-T", f"samples={samples}", "--sandbox", f"sandfleet:{wide}"]
    with inspect.start("eval", f"{TASKS}@shell", *options) as process:
        try:
            wait_until(
                lambda: len(states()) == samples and any((inspect.folder / "marks").iterdir()), "a sample"
            )
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=scaled(60))
        finally:
            process.kill()
    assert inspect.log().status == "cancelled"
    assert states() == ["destroyed"] * samples


@pytest.mark.full
def test_kept_sandboxes_go_with_the_cleanup_command_but_a_colleagues_stay(inspect, states, sdk):
    output = inspect.run("eval", f"{TASKS}@shell", "-T", "command=echo hi", "--no-sandbox-cleanup")
    assert (inspect.outputs(), states()) == (["hi\n"], ["running"])
    assert "inspect sandbox cleanup sandfleet run_" in output
    assert inspect.log().eval.sandbox.config.memory == 128
    with sdk.sandbox(template="base", labels={"inspect-owner": "colleague@host.test"}) as other:
        assert "Destroyed sbx_" in inspect.run("sandbox", "cleanup", "sandfleet")
        assert (states(), other.state) == (["destroyed"], "running")
        inspect.run("sandbox", "cleanup", "sandfleet", other.id)
        assert other.state == "destroyed"


@pytest.mark.full
def test_a_dockerfile_is_built_once_and_again_when_what_it_copies_changes(inspect):
    (inspect.folder / "task").mkdir()
    (inspect.folder / "sandfleet_cli.py").write_text("raise SystemExit('imported from the working folder')")
    (inspect.folder / "task/Dockerfile").write_text("FROM base\nCOPY word /\nRUN rev /word > /drow\n")
    (inspect.folder / "task/compose.yaml").write_text(
        "services:\n  default: {build: ., network_mode: none, environment: {N: '010'}, cpus: 1}"
    )
    command = ["eval", f"{TASKS}@shell", "-T", "command=cat /drow; echo $N"]
    for word, builds in [("one", True), ("one", False), ("two", True)]:
        (inspect.folder / "task/word").write_text(f"{word}\n")
        output = inspect.run(*command, "--sandbox", "sandfleet:task/compose.yaml")
        assert ("Building the template" in output) == builds
        assert inspect.outputs() == [f"{word[::-1]}\n010\n"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("compose.yaml", "services: {web: {image: a}, db: {image: b}}", "name one of its services `default`"),
        ("Dockerfile", "FROM base\nRUN echo no such luck; false\n", "no such luck"),
        ("sandfleet.yaml", "template: nonesuch", "nonesuch"),
    ],
)
def test_a_sandbox_that_cannot_be_had_ends_the_evaluation_with_the_cause(inspect, states, name, text, says):
    (inspect.folder / name).write_text(text)
    inspect.run("eval", f"{TASKS}@shell", "-T", "command=true", f"--sandbox=sandfleet:{name}")
    log = inspect.log()  # Inspect exits with 0 whatever became of a task
    assert (log.status, log.error.message.partition(" ")[0]) == ("error", "sandfleet:")
    assert says in log.error.message
    assert not log.samples
    assert not states()


@pytest.mark.full
def test_inspects_own_tools_can_be_injected(inspect):
    inspect.run("eval", f"{TASKS}@injected")
    assert inspect.outputs() == ["remote\n"]
