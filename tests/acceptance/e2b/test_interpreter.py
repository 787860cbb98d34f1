"""E2B's code interpreter through its stock SDK, in the template `code`."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.support.e2b import CODE
from tests.support.processes import scaled

FOR_EVER = "import time\nprint('running')\ntime.sleep(3600)"


class HangUp(Exception):
    pass


def hang_up(_):
    raise HangUp


@pytest.fixture(scope="module")
def box(front):
    with Sandbox.create(**CODE, envs={"OWN": "box"}, timeout=3600, request_timeout=scaled(300)) as sandbox:
        yield sandbox


def test_cells_share_their_state_and_are_counted(box):
    first, second = box.run_code("x = 6"), box.run_code("f'{x * 7} é'")
    assert (first.results, second.text, second.results[0].is_main_result) == ([], "42 é", True)
    assert second.execution_count == first.execution_count + 1


def test_output_results_and_errors_reach_their_callbacks(box):
    seen = []
    callbacks = dict.fromkeys(("on_stdout", "on_stderr", "on_result", "on_error"), seen.append)
    code = "import sys\nprint('out')\nprint('err', end='', file=sys.stderr)\ndisplay(1)\nmissing"
    execution = box.run_code(code, **callbacks)

    assert (execution.logs.stdout, execution.logs.stderr, execution.text) == (["out\n"], ["err"], None)
    assert (execution.error.name, execution.error.value) == ("NameError", "name 'missing' is not defined")
    assert "line 5" in execution.error.traceback
    assert len(seen) == 4


def test_a_result_has_all_of_its_formats(box):
    shown = {
        "text/html": "<b>1</b>",
        "image/png": b"\x89PNG",
        "application/json": {"a": [1]},
        "text/csv": "1",
    }
    [result] = box.run_code(f"display({shown!r}, raw=True)").results
    assert (result.html, result.png, result.json) == ("<b>1</b>", "iVBORw==", {"a": [1]})
    assert (result.extra, result.is_main_result) == ({"text/csv": "1"}, False)


@pytest.mark.parametrize(("language", "code"), [("python", "!echo $OWN"), ("bash", "echo $OWN")])
def test_a_cells_variables_hide_the_sandboxs_for_that_cell(box, language, code):
    assert box.run_code(code, language, envs={"OWN": "cell"}).logs.stdout == ["cell\n"]
    assert box.run_code(code, language).logs.stdout == ["box\n"]


def test_a_context_has_its_own_state_and_folder_until_it_is_restarted_or_removed(box):
    context = box.create_code_context(cwd="/srv/app", language="bash")
    listed = [(each.language, each.cwd) for each in box.list_code_contexts()]
    assert listed[:2] == [("python", "/workspace"), ("javascript", "/workspace")]
    assert listed[-1] == ("bash", "/srv/app")

    box.run_code("x=1", context=context)
    assert box.run_code("echo $x $PWD $UID", context=context).logs.stdout == ["1 /srv/app 0\n"]
    box.restart_code_context(context)
    assert box.run_code("echo $x", context=context).logs.stdout == ["\n"]
    box.remove_code_context(context)
    with pytest.raises(NotFoundException, match=context.id):
        box.run_code("echo", context=context)
    with pytest.raises(NotFoundException):
        box.restart_code_context(context)


def test_a_timeout_or_a_hang_up_interrupts_the_cell_and_keeps_the_state(box):
    box.run_code("kept = 1")
    with pytest.raises(TimeoutException, match="Execution timed out"):
        box.run_code(FOR_EVER, timeout=1)
    with pytest.raises(HangUp):
        box.run_code(FOR_EVER, on_stdout=hang_up)
    assert box.run_code("kept").text == "1"


def test_a_language_that_is_unknown_or_missing_is_refused_by_name(box):
    with pytest.raises(SandboxException, match="does not support the language 'cobol'"):
        box.run_code("1", "cobol")
    with pytest.raises(SandboxException, match="does not support the language 'cobol'"):
        box.create_code_context(language="cobol")
    with pytest.raises(SandboxException, match=r"cannot run r cells.*Rscript"):
        box.run_code("1", "r")


def test_an_error_names_what_the_network_denied(box):
    error = box.run_code("import socket\nsocket.gethostbyname('api.example.test')").error
    assert all("denied api.example.test" in text for text in (error.value, error.traceback))
    assert box.run_code("1 / 0").error.value == "division by zero"


def test_the_traffic_token_reaches_only_this_sandboxs_contexts_and_runs_no_code(front, box):
    def status(method, path, token, sandbox=box.sandbox_id):
        headers = {"e2b-sandbox-id": sandbox, "e2b-traffic-access-token": token}
        url = front.servers[0].url + path
        return httpx.request(method, url, headers=headers, json={"code": "1"}, trust_env=False).status_code

    assert status("GET", "/contexts", box.traffic_access_token) == 200
    assert status("POST", "/execute", box.traffic_access_token) == 401
    assert status("GET", "/contexts", box.traffic_access_token, "sbx" + "0" * 25) == 401
    assert status("GET", "/contexts", "") == 401


@pytest.mark.full
def test_the_state_goes_through_a_pause(box):
    box.run_code("kept = 2")
    box.pause(request_timeout=scaled(300))
    with pytest.raises(TimeoutException, match="paused"):
        box.run_code("kept")
    assert box.connect(timeout=3600, request_timeout=scaled(300)).run_code("kept").text == "2"


@pytest.mark.full
def test_a_kill_ends_a_running_cell_with_the_sdks_exception(front):
    with Sandbox.create(**CODE, request_timeout=scaled(300)) as box, ThreadPoolExecutor() as threads:
        running = Event()
        cell = threads.submit(
            box.run_code, "echo running; sleep 3600", "bash", on_stdout=lambda _: running.set()
        )
        assert running.wait(scaled(60))
        box.kill()
        with pytest.raises(TimeoutException, match="killed while the request was in progress"):
            cell.result()
