"""`sandbox exec` and `sandbox shell` against a server that has dropped some of the output."""

import base64
import json

import httpx
import pytest

from sandfleet import Client
from sandfleet_cli.commands.sandbox import traffic as sandbox_traffic
from sandfleet_cli.main import invoke

OUTPUT = {"stream": "stdout", "cursor": 10, "data": base64.b64encode(b"the rest").decode()}
DROPPED = {"stream": "dropped", "cursor": 2, "size": 2}
PROCESS = {
    "id": "p",
    "command": "cat",
    "running": False,
    "input_open": False,
    "output_size": 10,
    "dropped": 0,
    "started_at": "2020-01-01T00:00:00Z",
}


@pytest.fixture
def run(monkeypatch):
    def run(words, events, exit_code=0):
        end = {"stream": "end", "cursor": 10, "process": {**PROCESS, "exit_code": exit_code}}
        lines = "".join(f"{json.dumps(event)}\n" for event in (*events, end))

        def answer(request):
            streams = request.url.path.endswith(("/exec", "/output"))
            return httpx.Response(200, text=lines) if streams else httpx.Response(200, json=PROCESS)

        with Client("http://fleet.test", token="any") as fleet:
            fleet._async._session.transport._http = httpx.Client(transport=httpx.MockTransport(answer))
            monkeypatch.setattr(sandbox_traffic, "handle", lambda id: fleet.get_sandbox(id, check=False))
            return invoke(["sandbox", *words, "sbx_1", "cat"])

    monkeypatch.setattr(sandbox_traffic, "stop_on_signals", lambda: None)
    monkeypatch.setattr(sandbox_traffic, "terminal_size", lambda: None)
    monkeypatch.setattr("sandfleet_cli.console.attach._pass_input", lambda process: None)
    return run


@pytest.mark.parametrize("words", [["exec"], ["exec", "-i"], ["exec", "--json"], ["shell"]], ids=" ".join)
def test_dropped_output_turns_only_a_success_into_125(run, capfd, words):
    assert [run(words, [OUTPUT]), run(words, [DROPPED, OUTPUT]), run(words, [DROPPED, OUTPUT], 3)] == [
        0,
        125,
        3,
    ]
    out, err = capfd.readouterr()
    assert (out.count("the rest"), err.count("2 bytes of output were dropped")) == (3, 2)


def test_output_past_what_a_result_holds_fails_only_with_json(run, capfd, monkeypatch):
    monkeypatch.setattr("sandfleet.sandboxes.processes.MOST_OUTPUT", 3)
    assert (run(["exec"], [OUTPUT]), capfd.readouterr().out) == (0, "the rest")
    assert run(["exec", "--json"], [OUTPUT]) == 125
    out, err = capfd.readouterr()
    assert (json.loads(out)["stdout"], len(json.loads(out)["undelivered"])) == ("the", 1)
    assert "longer than --json holds" in err
