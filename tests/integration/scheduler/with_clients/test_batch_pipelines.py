"""Batches whose jobs have names, through the command and the SDK, against a real server."""

import asyncio
import json
import os
import pty
import subprocess
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from sandfleet import AsyncClient, InvalidRequest
from tests.support.stand_in import eventually

PIPELINE = """\
- name: cleanup
  command: cleanup
  needs: test
  when: always
- name: diagnose
  command: diagnose
  needs: [build, test]
  when: failure
- {{name: test, command: {test}, needs: build}}
- {{name: build, command: {build}}}
- {{name: lint, command: lint}}
"""


def write_pipeline(desk, build="build", test="test"):
    desk.jobs = desk.folder / "pipeline.yaml"
    desk.jobs.write_text(PIPELINE.format(build=build, test=test))


def cases(desk):
    suite = ElementTree.parse(desk.folder / "junit.xml").find("testsuite")
    return {case.get("name"): case[0].tag for case in suite if len(case)}


async def read_until(process, words):
    said = ""
    while words not in said:
        line = await process.stderr.readline()
        assert line, said
        said += line.decode()
    return said


async def test_a_skipped_step_is_no_failure_and_a_log_has_each_change(desk, puppet):
    write_pipeline(desk, test="hang")
    process = await desk.start("--junit", "junit.xml", "--json")
    said = await read_until(process, "test: running")
    puppet.healed = True
    said += await desk.ends(process, 0)
    of_test = [line.split(": ")[2] for line in said.splitlines() if line.startswith("sandfleet: test: ")]
    assert (of_test[0], of_test[-2], of_test[-1].split()[0]) == ("waits for build", "running", "succeeded")
    assert "diagnose: skipped" in said
    assert "4 succeeded, 1 skipped of 5" in said
    assert desk.results("line", "name") == [
        (1, "cleanup"), (5, "diagnose"), (9, "test"), (10, "build"), (11, "lint")
    ]  # fmt: skip
    assert (cases(desk), json.loads(desk.stdout)["skipped"]) == ({"diagnose": "skipped"}, 1)
    assert "diagnose" not in puppet.started


async def test_a_failure_fails_the_run_and_a_change_repeats_only_what_depends_on_it(desk, puppet):
    write_pipeline(desk, test="fail here")
    assert "test | fail here\n" in await desk.run("--junit", "junit.xml", code=1)
    assert cases(desk) == {"test": "failure"}
    first = dict(desk.results("name", "id"))

    write_pipeline(desk)
    assert "2 from earlier runs" in await desk.run()
    second = dict(desk.results("name", "id"))
    assert {name for name in first if first[name] == second[name]} == {"build", "lint"}
    assert dict(desk.results("name", "needs"))["cleanup"] == [second["test"]]

    write_pipeline(desk, build="fail to build")
    await desk.run(code=1)
    assert dict(desk.results("name", "skipped"))["test"]

    write_pipeline(desk, test="other")  # the name `build` means the first build again
    await desk.run()
    assert dict(desk.results("name", "needs"))["test"] == [first["build"]]
    assert [puppet.started[name] for name in ("build", "lint", "cleanup", "diagnose")] == [1, 1, 4, 2]


@pytest.mark.full
async def test_a_crashed_run_whose_parent_then_changes_keeps_no_old_result(desk, puppet):
    child, last = {"name": "b", "command": "b", "needs": "a"}, {"command": "hang", "needs": "b"}
    desk.write({"name": "a", "command": "old"}, child, last)
    process = await desk.start()
    await desk.until_results(2)
    await puppet.until_hanging(1)
    process.kill()
    await process.wait()
    desk.write({"name": "a", "command": "fail"}, child, last)
    await desk.run(code=1)
    assert desk.results("state", "skipped") == [("failed", False), ("cancelled", True), ("cancelled", True)]
    assert puppet.hanging == {}


async def test_a_job_skipped_for_a_failure_outside_the_file_fails_the_run(desk, api, puppet):
    good, bad = await api.submit(command="good"), await api.submit(command="fail")
    desk.write({"command": "a", "needs": good, "when": "failure"})
    await desk.run()
    desk.write({"command": "a", "needs": bad})
    assert f"needs {bad}, which is not in this file" in await desk.run(code=1)


async def test_a_new_run_supersedes_the_old_one_whose_jobs_ran_side_by_side(desk, puppet):
    desk.write({"name": "a", "command": "hang a"}, "hang b")
    flags = "--group", "ci", "--supersede"
    old = await desk.start(*flags)
    await puppet.until_hanging(2)
    desk.write({"name": "a", "command": "a"}, "b")
    desk.out = desk.folder / "new.jsonl"
    await desk.run(*flags)
    assert desk.results("group") == ["ci/a", "ci/#2"]
    assert "2 cancelled of 2" in await desk.ends(old, 1)


@pytest.mark.parametrize("flag", [pytest.param("--input", marks=pytest.mark.full), "--checkout"])
async def test_artifacts_go_into_a_folder_for_each_job_and_make_no_job_new(desk, api, worker, flag):
    subprocess.run(["git", "init", "-q"], cwd=desk.folder, check=True)
    desk.write({"name": "report", "command": "a", "artifacts": "*"}, {"command": "b", "artifacts": "*"})
    flags = flag, ".", "--artifacts", "out/all"
    process = await desk.start(*flags)

    async def submitted():
        return (await api.json("GET", "/v1/jobs"))["jobs"]

    for job in reversed(await eventually(submitted)):
        await worker.run(job["id"], artifacts={"r.txt": job["command"].encode()})
    await desk.ends(process, 0)
    assert [(desk.folder / "out/all" / name / "r.txt").read_text() for name in ("report", "#2")] == ["a", "b"]
    (desk.folder / "out/all/report/r.txt").unlink()
    (desk.folder / "out/all/report/r.txt").mkdir()
    said = await desk.run(*flags, code=125)
    assert "2 from earlier runs" in said
    assert "report: cannot write the artifact" in said


async def test_a_terminal_redraws_the_unfinished_steps(desk, puppet):
    write_pipeline(desk, build="hang")
    desk.env |= {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    ours, theirs = pty.openpty()
    process = await desk.start(stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal:
        while shown.count(b"diagnose: waits for build, test") < 2 or b"build: running" not in shown:
            shown += await asyncio.to_thread(terminal.read, 4096)
        puppet.healed = True
        with suppress(OSError):
            while more := await asyncio.to_thread(terminal.read, 4096):
                shown += more
    assert await process.wait() == 0
    assert b"sandfleet: build: running" not in shown
    assert b"sandfleet: diagnose: skipped" in shown


async def test_map_takes_names_and_never_a_parent_from_an_earlier_run(cluster, api, puppet):
    parent, child = {"name": "a", "command": "a"}, {"command": "b", "needs": "a"}
    async with AsyncClient(cluster.servers[0].url, token=api.token.token) as fleet:

        async def run(*jobs, **options):
            return [result async for result in fleet.map(jobs, name="ci", window=1, **options)]

        first, second = await run(parent, child)
        assert (second.state, second.needs) == ("succeeded", [first.id])
        with pytest.raises(InvalidRequest, match="index 0: parents must come first"):
            await run(child, {**parent, "command": "changed"})
        with pytest.raises(InvalidRequest, match="index 1: the job at index 0 has the name 'a' too"):
            await run(parent, parent)
        with pytest.raises(InvalidRequest, match="cannot be repeated"):
            await run(parent, repeat=2)
    assert puppet.started == {"a": 1, "b": 1}
