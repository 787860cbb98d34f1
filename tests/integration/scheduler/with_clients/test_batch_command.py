"""`sandfleet batch` as a process, against a real server whose worker is a puppet."""

import asyncio
import json
import os
import pty
import signal
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from tests.support.stand_in import eventually


async def test_results_arrive_as_jobs_end_and_finish_in_input_order_with_their_reports(desk, puppet):
    desk.write("hang", {"command": "fail <&\x1b", "labels": {"task": 1.10}}, "slow")
    process = await desk.start("--repeat", "2", "--junit", "junit.xml", "--summary", "summary.json", "--json")
    await desk.until_results(4)
    puppet.healed = True
    said = await desk.ends(process, 1)
    assert desk.results("line", "repeat", "state", "labels") == [
        (line, repeat, state, labels)
        for line, state, labels in [
            (1, "succeeded", {}),
            (2, "failed", {"task": "1.1"}),
            (3, "timed_out", {}),
        ]
        for repeat in (1, 2)
    ]
    assert "2 succeeded, 2 failed, 2 timed out of 6" in said
    summary = json.loads(desk.stdout)
    assert summary == json.loads((desk.folder / "summary.json").read_text())
    assert (summary["complete"], summary["pass_at"]) == (True, {"1": 0.333333, "2": 0.333333})
    suite = ElementTree.parse(desk.folder / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/failure"))) == ("6", "4", 4)
    assert (suite[2].get("name"), suite[2].findtext("system-out")) == ("task=1.1 (line 2) #1", r"fail <&\x1b")
    assert {path.name for path in desk.folder.iterdir()} == {
        "jobs.jsonl",
        "results.jsonl",
        "junit.xml",
        "summary.json",
    }


async def test_after_a_crash_nothing_runs_twice_and_a_torn_line_is_mended(desk, puppet):
    desk.write("same", "hang", "same", "fail")
    process = await desk.start()
    await desk.until_results(3)
    await puppet.until_hanging(1)
    assert "another `sandfleet batch` is writing" in await desk.run(code=125)
    process.kill()
    await process.wait()
    desk.out.write_bytes(desk.out.read_bytes()[:-20])
    puppet.healed = True
    assert "2 from earlier runs" in await desk.run(code=1)
    assert desk.results("line", "stdout") == [(1, "same"), (2, "hang"), (3, "same"), (4, "fail")]
    assert puppet.started == {"same": 2, "hang": 1, "fail": 1}


async def test_a_crash_before_any_result_is_continued_too_and_changed_lines_leave_the_queue(desk, puppet):
    desk.write("hang old")
    process = await desk.start()
    await puppet.until_hanging(1)
    process.kill()
    await process.wait()
    desk.write("new")
    assert "continuing batch" in await desk.run()
    assert (desk.results("stdout"), puppet.hanging) == (["new"], {})


@pytest.mark.parametrize("stop", [[signal.SIGINT], [signal.SIGHUP, signal.SIGTERM]], ids=["ctrl-c", "volley"])
async def test_a_stop_signal_frees_the_fleet_and_the_next_run_does_the_rest(desk, api, puppet, stop):
    desk.write({"name": "first", "command": "first"}, "hang", "last")
    process = await desk.start("--concurrency", "1")
    # A result that it is just taking in when the signal comes is left for the next run.
    await process.stderr.readuntil(b"first: succeeded")
    await puppet.until_hanging(1)
    for number in stop:
        process.send_signal(number)
    assert "the same command runs the remaining 2 jobs" in await desk.ends(process, 130)
    [batch] = (await api.json("GET", "/v1/batches"))["batches"]
    assert (batch["counts"], desk.results("stdout")) == ({"succeeded": 1, "cancelled": 2}, ["first"])
    puppet.healed = True
    await desk.run()
    assert desk.results("stdout") == ["first", "hang", "last"]
    assert puppet.started == {"first": 1, "hang": 2, "last": 1}


async def test_fleet_errors_stop_it_with_125_and_only_they_and_the_rest_run_again(desk, puppet):
    desk.write("fail", "fault 1", "fault 2", "last")
    said = await desk.run("--concurrency", "1", "--max-errors", "2", "--junit", "junit.xml", code=125)
    assert "2 of its jobs errored" in said
    assert desk.results("state") == ["failed", "errored", "errored"]
    suite = ElementTree.parse(desk.folder / "junit.xml").find("testsuite")
    assert [case[0].tag for case in suite] == ["failure", "error", "error", "skipped"]
    puppet.healed = True
    await desk.run(code=1)
    assert desk.results("state") == ["failed", "succeeded", "succeeded", "succeeded"]
    assert puppet.started == {"fail": 1, "fault 1": 2, "fault 2": 2, "last": 1}


async def test_an_edited_file_runs_only_what_changed_and_a_name_needs_no_results_file(desk, puppet):
    (desk.folder / "data").write_text("one")
    reader = {"command": "read", "inputs": "data"}
    desk.write("a", "b", reader)
    await desk.run("--name", "eval")
    (desk.folder / "data").write_text("two")
    desk.write("b", reader, "c", "b")
    await desk.run()
    assert desk.results("line", "stdout") == [(1, "b"), (2, "read"), (3, "c"), (4, "b")]
    before = desk.out.read_bytes()
    desk.out.unlink()
    await desk.run("--name", "eval")
    assert (desk.out.read_bytes(), puppet.started) == (before, {"a": 1, "b": 2, "read": 2, "c": 1})
    desk.out.unlink()
    assert "starting batch" in await desk.run()


async def test_neither_new_times_nor_its_own_outputs_in_a_folder_make_items_new(desk, puppet):
    desk.write("a")
    flags = "--input", ".", "--junit", "junit.xml", "--summary", "summary.json"
    await desk.run(*flags)
    os.utime(desk.jobs, (1000, 1000))
    await desk.run(*flags)
    assert puppet.started == {"a": 1}


async def test_lines_far_apart_that_share_an_idempotency_key_share_a_result(desk, puppet):
    desk.write(*[{"command": "a", "idempotency_key": "once"}] * 300)
    await desk.run()
    desk.out.unlink()
    await desk.run()  # now the job has ended before anybody asks
    assert (desk.results("line"), puppet.started) == (list(range(1, 301)), {"a": 1})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"comand": "true"}', "did you mean 'command'"),
        ('{"command": "true", "inputs": ["missing"]}', "No such file"),
        ('{"command": "true", "template": "cod"}', "Did you mean 'code'"),
        ('{"command": "true", "cpus": 200}', "too large for this fleet"),
        (json.dumps({"command": ["x" * 100_000] * 11}), "limit of 1M"),
    ],
    ids=lambda text: text[:40],
)
async def test_a_bad_line_is_named_before_anything_runs(desk, api, worker, bad, cause):
    desk.jobs.write_text('{"command": "true"}\n' * 600 + f"\n{bad}\n")
    said = await desk.run(code=125)
    assert said.startswith("sandfleet: jobs.jsonl, line 602: ")
    assert cause in said
    assert (await api.json("GET", "/v1/jobs"))["jobs"] == []
    assert [path.name for path in desk.folder.iterdir()] == ["jobs.jsonl"]


async def test_a_wrong_flag_is_not_blamed_on_the_lines(desk):
    desk.write("a", "b")
    said = await desk.run("--input", "missing", code=125)
    assert said == "sandfleet: input missing: No such file or directory\n"


async def test_it_overwrites_nothing_that_it_cannot_make_again(desk):
    desk.write("true")
    foreign = json.dumps({"line": 1, "id": "job_1", "state": "failed", "batch": "bat_1"}) + "\n"
    for text, cause in [("my notes", "not a result of a batch"), (foreign, "this fleet does not know")]:
        desk.out.write_text(text)
        assert cause in await desk.run(code=125)
        assert desk.out.read_text() == text
    assert "would overwrite the jobs" in await desk.run("--junit", "./jobs.jsonl", code=125)


async def test_it_waits_at_the_quota(desk, connect, puppet):
    await connect("acme", max_queued=2)
    desk.write("a", "b", "c")
    assert "the rest follows as room comes free" in await desk.run()
    assert desk.results("stdout") == ["a", "b", "c"]


async def test_it_stops_at_a_full_store_and_continues_once_there_is_room(desk, connect, fleet, worker):
    api = await connect("acme", max_stored="1M")
    desk.write("fills", "waits")
    process = await desk.start("--concurrency", "1")

    async def submitted():
        return (await api.json("GET", "/v1/jobs"))["jobs"]

    second, first = (job["id"] for job in await eventually(submitted))
    await worker.run(first, artifacts={"out": bytes(1 << 20)})
    _, said = await process.communicate()
    assert (process.returncode, desk.results("id")) == (125, [first])
    assert b"cannot start" in said
    assert b"max_stored" in said

    await connect("acme", max_stored="2M")
    await worker.run(second)
    await desk.run()
    assert desk.results("id") == [first, second]


async def test_a_result_far_down_the_file_does_not_wait_for_those_before_it(desk, connect, puppet):
    await connect("acme", policy={"hold": [{"what": ["job"], "templates": ["base"]}]})
    desk.write(*[{"command": "held", "template": "base"}] * 600, "free")
    await desk.start()
    await desk.until_results(1)
    assert desk.results("line") == [601]


async def test_a_terminal_gets_a_bar(desk, puppet):
    desk.write("true", "hang")
    desk.env["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    process = await desk.start(stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal:
        while b"1/2  1 succeeded, 1 running" not in shown:
            shown += await asyncio.to_thread(terminal.read, 4096)
        puppet.healed = True
        with suppress(OSError):
            await asyncio.to_thread(terminal.read)
        assert (await process.wait(), "━".encode() in shown) == (0, True)
