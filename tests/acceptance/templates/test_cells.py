"""`run_code` in the default template. The tests share one sandbox, as a kernel is slow to start."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Event

import pytest

from sandfleet import AsyncClient, Conflict, Forbidden, InvalidRequest, NotFound, QuotaExceeded
from tests.support.cluster import SMALL
from tests.support.code import SECRET, value
from tests.support.processes import scaled, wait_until

JS = {"language": "javascript"}
MIB = 1024 * 1024
WAIT_FOR_GO = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client() as fleet:
        fleet.set_secret("KEY", SECRET)
        yield fleet


@pytest.fixture(scope="module")
def box(fleet):
    options = {"user": "user", "cwd": "/home/user/app", "env": {"OWN": "box"}, "secrets": ["KEY"]}
    with fleet.sandbox(idle_timeout=0, **options) as box:
        box.write("random.py", "raise SystemExit('this is not the module that IPython needs')")
        yield box


@pytest.fixture
def http(cluster, box):
    with cluster.servers[0].http(cluster.token) as http:
        http.base_url = http.base_url.join(f"/v1/sandboxes/{box.id}")
        yield http


def events(response):
    assert response.is_success, response.text
    return [json.loads(line) for line in response.text.splitlines()]


def test_cells_share_their_state_and_give_their_last_value(box):
    first, second = box.run_code("x = 6", timeout=scaled(2)), box.run_code("x * 7")
    assert (first.text, first.results, first.timed_out, second.text) == (None, (), False, "42")
    assert (second.execution_count, second.context) == (first.execution_count + 1, "python")
    assert value(box, "import asyncio\nawait asyncio.sleep(0, 'é')") == "'é'"


def test_a_stream_gives_output_and_results_and_closing_it_interrupts_the_cell(box):
    output, result, end = box.stream_code("print('out')\n6 * 7")
    assert (output.data, result, end.error, end.stdout) == (b"out\n", {"text/plain": "42"}, None, b"")
    with closing(box.stream_code("import time\nprint('running')\ntime.sleep(3600)")) as events:
        next(events)
    assert value(box, "1") == "1"


def test_a_context_may_have_its_own_user(box):
    context = box.create_context(language="bash", user="root")
    assert box.run_code("echo $UID", context=context).stdout == b"0\n"
    box.remove_context(context)


def test_output_arrives_while_the_cell_runs(box):
    def let_it_go_on(chunk):
        if chunk.data.startswith(b"waiting"):
            box.write("go", "")

    rest = "os.system('rm go; echo from a program >&2')\nprint('end', end='')"
    cell = box.run_code(WAIT_FOR_GO + rest, on_output=let_it_go_on)
    assert (cell.stdout, cell.stderr) == (b"waiting\nend", b"from a program\n")


def test_an_error_has_the_traceback_of_the_cell_and_nothing_of_the_kernel(box):
    cell = box.run_code("def divide():\n    return 1 / 0\nkept = 1\ndivide()")
    assert (cell.error.name, cell.error.value, cell.stderr) == ("ZeroDivisionError", "division by zero", b"")
    files = [line.split('"')[1] for line in cell.error.traceback.splitlines() if line.startswith("  File")]
    assert (files, "return 1 / 0" in cell.error.traceback) == ([f"<cell {cell.execution_count}>"] * 2, True)
    for code, name in {"1 +": "SyntaxError", "input()": "EOFError", "exit()": "SystemExit"}.items():
        assert box.run_code(code).error.name == name
    assert value(box, "kept") == "1"


def test_results_come_by_media_type(box):
    code = r"display({'image/png': b'\x89PNG' * 5000, 'application/json': {'a': 1}}, raw=True); 5"
    seen = []
    cell = box.run_code(code, on_result=seen.append)
    shown = {"image/png": b"\x89PNG" * 5000, "application/json": '{"a": 1}'}
    assert list(cell.results) == seen == [shown, {"text/plain": "5"}]
    assert ([each.is_value for each in seen], cell.results["image/png"]) == (
        [False, True],
        shown["image/png"],
    )
    assert ("image/png" in cell.results, "text/html" in cell.results) == (True, False)


def test_a_timeout_interrupts_the_cell_and_keeps_the_state(box):
    cell = box.run_code("turns = 0\nwhile True: turns += 1", timeout=scaled(0.5))
    assert (cell.timed_out, cell.error.name, cell.state_lost) == (True, "KeyboardInterrupt", False)
    assert value(box, "turns > 0") == "True"


@pytest.mark.full
@pytest.mark.parametrize(
    "code",
    [
        "!sleep 100",
        "lines = !sleep 100",
        "%sx sleep 100",
        "%run -m timeit -n 1 -r 1 'import time; time.sleep(100)'",
        "get_ipython().run_cell_magic('sh', '--no-raise-error', 'exec sleep 100')",
    ],
)
def test_an_interrupt_of_what_ipython_runs_ends_the_cell(box, code):
    cell = box.run_code(f"went_on = False\n{code}\nwent_on = True", timeout=scaled(3))
    assert (cell.timed_out, cell.error.name, value(box, "went_on")) == (True, "KeyboardInterrupt", "False")


@pytest.mark.full
def test_commands_and_magics_see_a_functions_variables(box):
    code = "def f(word):\n  !echo $word; exit 3\n  a = !echo {word}\n  b = %sx echo $word\n  return a + b\n"
    cell = box.run_code(f"{code}f('own'), _exit_code")
    assert (cell.stdout, cell.text) == (b"own\n", "(['own', 'own'], 3)")


@pytest.mark.full
def test_set_e_in_bash_stops_only_where_it_would_stop_a_script(box):
    cell = box.run_code("set -e; test -e absent && echo there", language="bash")
    assert (cell.error.name, cell.state_lost) == ("ExitStatus", False)
    assert box.run_code("set -e; false; echo no", language="bash").stdout == b""


def test_a_cell_has_the_user_folder_and_variables_of_a_command(box):
    look = "import os; print(os.getuid(), os.getcwd(), *map(os.getenv, ['OWN', 'HOME', 'USER', 'ONCE']))"
    assert box.run_code(look).stdout == box.exec(["python3", "-c", look]).stdout
    assert box.run_code("!env | grep -c 'COLUMNS\\|LINES\\|MPL\\|KERNEL'").stdout == b"0\n"
    assert (
        box.run_code(look, env={"ONCE": "1", "OWN": "2"}).stdout
        == b"1000 /home/user/app 2 /home/user user 1\n"
    )
    assert box.run_code(look).stdout == b"1000 /home/user/app box /home/user user None\n"


def test_secrets_are_masked_in_all_that_a_cell_gives_back(box):
    code = """\
import html, os
print(key := os.environ["KEY"])
display({"text/html": html.escape(key), "image/png": key.encode(), "text/plain": repr(key)}, raw=True)
raise ValueError(key)"""
    cell = box.run_code(code)
    assert (cell.stdout, cell.error.value) == (b"***\n", "***")
    assert (list(cell.results), cell.truncated) == ([{"text/html": "***", "text/plain": "'***'"}], True)
    assert SECRET not in repr(cell)


def test_a_repeated_request_runs_the_cell_once(box, http):
    request = {"id": "once", "code": "runs = globals().get('runs', 0) + 1; runs"}
    for _ in range(2):
        *_, result, end = events(http.post("cells", json=request))
        assert result["result"] == {"is_value": True, "data": {"text/plain": "1"}}
        assert (end["stream"], end["cell"]["running"], end["cell"]["error"]) == ("end", False, None)
    assert http.post("cells", json={**request, "code": "0"}).status_code == 409
    later = events(http.get("cells/once/output", params={"cursor": result["cursor"]}))
    assert [each["stream"] for each in later] == ["alive", "end"]


def test_policy_and_audit_apply_and_a_template_without_python_is_refused(cluster):
    with cluster.client(token=cluster.add_tenant("strict", policy={"programs": ["python3"]})) as fleet:
        with fleet.sandbox(**SMALL) as box:
            with pytest.raises(Forbidden, match="the program 'node' is not allowed"):
                box.run_code("1", **JS)
            with pytest.raises(InvalidRequest, match=r"python3: command not found.*IPython.*`code`"):
                box.run_code("'private'")
        [event] = [each for each in fleet.audit(box.id) if each["event"] == "sandbox.code"]
    assert (event["program"], event["context"], "private" in str(event)) == ("python3", "python", False)


def test_javascript_keeps_its_state_through_errors_and_timeouts(box):
    run, get = partial(box.run_code, **JS), partial(value, box, **JS)
    assert (get("const x = 5"), get("const x = 6"), get("x * 7")) == (None, None, "42")
    assert get("[process.env.OWN, process.cwd(), 'import(', (await import('path')).sep]") == (
        "[ 'box', '/home/user/app', 'import(', '/' ]"
    )
    cell = run("console.log('out'); display({'image/png': Buffer.from('png')});\nnull.field")
    assert (cell.stdout, cell.results["image/png"], cell.error.name) == (b"out\n", b"png", "TypeError")
    assert cell.error.traceback.endswith(f"at <cell-{cell.execution_count}>:2:6\n")
    cell = run("await new Promise((go) => setTimeout(go)); while (true) {}", timeout=scaled(0.5))
    assert (cell.timed_out, cell.error.name, get("x")) == (True, "Interrupted", "6")


def test_the_state_and_a_running_cell_go_through_a_freeze_and_into_each_fork(box):
    waiting = Event()
    with ThreadPoolExecutor() as pool:
        code = f"state = ['before']\n{WAIT_FOR_GO}os.remove('go'); print('done')"
        running = pool.submit(box.run_code, code, on_output=lambda _: waiting.set())
        assert waiting.wait(scaled(120))
        box.freeze()
        box.write("go", "")
        assert running.result().stdout == b"waiting\ndone\n"
    [child] = box.fork()
    with child:
        assert value(child, "state.append('child'); state") == "['before', 'child']"
        assert value(child, "os.environ['HOSTNAME'] == os.uname().nodename") == "True"
    assert value(box, "state") == "['before']"


@pytest.mark.full
def test_the_command_line_prints_output_and_value_and_saves_results(cluster, box, tmp_path):
    run = partial(cluster.cli, "sandbox", "run-code", box.id)
    code = b"print('out'); display({'image/png': b'png'}, raw=True); 6 * 7"
    done = run("--file", "-", "--results", tmp_path, input=code)
    assert (done.returncode, done.stdout, (tmp_path / "1.png").read_bytes()) == (0, b"out\n42\n", b"png")
    done = run("1 / 0", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["name"]) == (1, "ZeroDivisionError")
    assert run("while True: pass", "--timeout", "0.5").returncode == 124
    listed = json.loads(cluster.cli("sandbox", "context", "list", box.id, "--json", check=True).stdout)
    assert ("python", "idle") in [(each["id"], each["state"]) for each in listed]


@pytest.mark.full
async def test_a_cancel_interrupts_a_cell_and_those_that_wait_run_in_order(cluster, box, http):
    async with cluster.client(kind=AsyncClient) as fleet:
        same, began = await fleet.get_sandbox(box.id), asyncio.Event()
        code = "order = []\nprint()\nwhile True: pass"
        endless = asyncio.create_task(same.run_code(code, on_output=lambda _: began.set()))
        await began.wait()
        for name in "abc":
            with http.stream("POST", "cells", json={"id": name, "code": f"order.append({name!r})"}):
                pass
        assert http.post("cells/b/interrupt").json()["error"]["name"] == "Interrupted"
        endless.cancel()
        await asyncio.wait([endless])
        assert (await same.run_code("order")).text == "['a', 'c']"


@pytest.mark.full
def test_large_output_is_whole_and_a_flood_whose_reader_has_left_ends_at_its_timeout(box, http):
    cell = box.run_code(f"print('x' * {3 * MIB}); display({{'text/csv': 'y' * {2 * MIB}}}, raw=True)")
    assert (len(cell.stdout), len(cell.results["text/csv"]), cell.truncated) == (3 * MIB + 1, 2 * MIB, False)
    flood = {"code": "while True: print('x' * 65536)", "timeout": scaled(2)}
    with http.stream("POST", "cells", params={"hold": 600}, json=flood):
        pass
    assert value(box, "1") == "1"


@pytest.mark.full
def test_contexts_are_separate_and_can_be_restarted_and_removed(box):
    made = box.create_context(cwd="sub", env={"OWN": "context"}, **JS)
    assert (made.state, made.cwd, made in box.contexts()) == ("stopped", "/home/user/app/sub", True)
    value(box, "var shared = 1", **JS)
    look = "var own = [typeof shared, typeof own, process.env.OWN, process.cwd()]; own.join()"
    fresh = "'undefined,undefined,context,/home/user/app/sub'"
    assert value(box, look, context=made) == fresh
    value(box, "void require('child_process').spawn('sleep', ['987'])", context=made)
    with pytest.raises(Conflict, match="runs javascript, not python"):
        box.run_code("1", context=made.id)
    assert box.restart_context(made).execution_count == 0
    wait_until(lambda: box.exec(["pgrep", "-fx", "sleep 987"]).exit_code == 1, "its program to be killed")
    assert value(box, look, context=made) == fresh
    box.remove_context(made)
    with pytest.raises(NotFound, match="no context"):
        box.restart_context(made)
    spare = [box.create_context() for _ in range(16 - len(box.contexts()))]
    with pytest.raises(QuotaExceeded, match="16 contexts"):
        box.run_code("1", context="one-more")
    for each in spare:
        box.remove_context(each)


@pytest.mark.full
def test_a_kernel_that_dies_is_reported_and_the_next_cell_gets_a_new_one(box):
    run = partial(box.run_code, context="mortal", **JS)
    cell = run("var x = 1; console.log('last words'); process.exit(3)")
    assert (cell.stdout, cell.error.name, cell.state_lost) == (b"last words\n", "KernelDied", True)
    assert cell.reason == "the kernel exited with 3"
    cell = run("console.log(process.pid); typeof x")
    assert (cell.text, cell.execution_count, cell.state_lost) == ("'undefined'", 1, False)
    box.exec(["kill", "-9", cell.stdout.decode().strip()])
    wait_until(lambda: ("mortal", "stopped") in [(each.id, each.state) for each in box.contexts()], "its end")
    cell = run("1")
    assert (cell.text, cell.state_lost, "exited with 137" in cell.reason) == ("1", True, True)
    cell = run("process.kill(process.pid, 'SIGSTOP')", timeout=0.5)
    assert (cell.timed_out, cell.error.name, cell.state_lost) == (True, "KernelDied", True)


@pytest.mark.full
def test_a_copy_gives_its_own_variables_to_the_kernel_and_an_idle_one_lets_it_freeze(fleet, box):
    value(box, "import os, time; os.environ['MINE'] = 'kept'")
    snapshot = box.snapshot().id
    with fleet.sandbox(from_=snapshot, env={"OWN": "copy"}, idle_timeout=scaled(1)) as copy:
        look = "[os.getenv(name) for name in ('OWN', 'KEY', 'MINE')]"
        assert value(copy, look) == "['copy', None, 'kept']"
        wait_until(lambda: copy.state == "frozen", "an idle kernel to freeze", 120)
    with fleet.sandbox(from_=snapshot, user="nobody") as copy:
        cell = copy.run_code("process.getuid()", **JS)
        assert (cell.text, cell.state_lost, "another user" in cell.reason) == ("65534", True, True)
