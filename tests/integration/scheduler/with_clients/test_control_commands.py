"""`wait`, `cancel --label` and `run` as processes, against a real server whose worker is a puppet."""

import asyncio
import json
import subprocess

import pytest

from tests.support.cluster import SANDFLEET, clean_environment


@pytest.fixture
def cli(cluster, api):
    async def cli(*arguments):
        done = await asyncio.to_thread(cluster.cli, *arguments, token=api.token.token)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return cli


async def test_wait_exits_as_the_first_job_that_failed(cli, api, puppet):
    good, bad, slow = [await api.submit(command=command) for command in ("true", "fail", "slow")]
    blocked = await api.submit(needs=bad)
    code, out, _ = await cli("wait", good, blocked, bad, slow)
    assert (code, out) == (3, f"{good} succeeded\n{blocked} skipped\n{bad} failed\n{slow} timed_out\n")
    code, out, _ = await cli("wait", slow, bad, "--json")
    assert (code, [job["id"] for job in json.loads(out)]) == (124, [slow, bad])


async def test_a_skipped_job_is_a_success_only_if_all_before_it_went_well(cli, api, puppet):
    good, bad = await api.submit(), await api.submit(command="fail")
    code, _, said = await cli("run", "--needs", good, "--when", "failure", "true")
    assert (code, good in said) == (0, True)
    unneeded = await api.submit(needs=await api.submit(needs=good, when="failure"))
    blocked = await api.submit(needs=await api.submit(needs=bad))
    assert [(await cli("wait", good, job))[0] for job in (unneeded, blocked)] == [0, 130]


@pytest.mark.parametrize("cause", ["needs", "group", "delay"])
async def test_run_says_what_its_job_waits_for(cluster, cli, api, puppet, cause):
    first = await api.submit(command="hang", group="deploy")
    value, says = {"needs": (first, first), "group": ("deploy", "deploy"), "delay": ("1h", "delay")}[cause]
    env = clean_environment(url=cluster.servers[0].url, token=api.token.token)
    process = await asyncio.create_subprocess_exec(
        *SANDFLEET, "run", f"--{cause}", value, "true", env=env, stderr=subprocess.PIPE
    )
    try:
        assert says in (await asyncio.wait_for(process.stderr.readline(), 30)).decode()
    finally:
        process.terminate()
        await process.communicate()


async def test_cancelling_by_label_starts_no_child(cli, api, puppet):
    labels = {"branch": "topic"}
    parent = await api.submit(command="hang", labels=labels)
    child = await api.submit(command="tidy", needs=parent, when="always", labels=labels)
    await puppet.until_hanging(1)
    assert (await cli("cancel", "-l", "branch=topic"))[:2] == (0, f"{child} cancelled\n{parent} cancelled\n")
    assert puppet.started == {"hang": 1}
    assert (await cli("cancel", "-l", "branch=topic", "--json"))[:2] == (0, "[]\n")
    for arguments in ([], [parent, "-l", "branch=topic"]):
        code, _, said = await cli("cancel", *arguments)
        assert (code, "either an id or --label" in said) == (125, True)
