"""Commands and job fields, from the SDK to a real guest and back."""

import asyncio
import os
import re
import subprocess
import time
from contextlib import aclosing
from pathlib import Path

import pytest

from sandfleet import AsyncClient, WaitTimeout
from tests.support.cluster import SMALL, wait_for_output
from tests.support.embedded import pids_of
from tests.support.processes import scaled, wait_until


def test_a_result_tells_where_and_how_the_job_ran(sdk):
    result = sdk.run(["echo", "a  b", "$HOME"], priority="high", labels={"suite": "fields"}, **SMALL)
    assert (result.state, result.exit_code, result.reason) == ("succeeded", 0, None)
    assert (result.stdout, result.stderr, result.truncated) == (b"a  b $HOME\n", b"", False)
    assert (result.attempts, result.worker, result.vmm) == (1, "embedded", "qemu")
    assert (result.priority, result.labels) == (90, {"suite": "fields"})
    assert result.template.startswith("base@")
    assert result.accel in ("kvm", "tcg")
    assert result.created_at <= result.started_at <= result.finished_at
    assert {"queued", "start", "run"} <= result.timings.keys()
    assert result.usage["memory_bytes"] > 0
    assert [job.id for job in sdk.jobs(labels={"suite": "fields"})] == [result.id]


def test_env_cwd_user_stdin_and_files_reach_the_command(sdk):
    result = sdk.run(
        'echo "$GREETING"; pwd; id -un; cat - sub/note /tmp/raw; touch sub/mine',
        env={"GREETING": "grüß dich"},
        cwd="/srv/app",
        user="nobody",
        stdin="typed\n",
        files={"sub/note": "written\n", "/tmp/raw": b"\xff\0"},
        **SMALL,
    )
    assert result.stdout == "grüß dich\n/srv/app\nnobody\ntyped\nwritten\n".encode() + b"\xff\0"
    assert result.state == "succeeded"


def test_inputs_keep_their_modes_and_links(sdk, tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "tool").write_text("#!/bin/sh\necho ran\n")
    (folder / "tool").chmod(0o755)
    (folder / "alias").symlink_to("tool")
    (tmp_path / "data").write_text("single\n")
    inputs = [folder, {"source": tmp_path / "data", "path": "/opt/renamed"}]
    result = sdk.run("cd 'my project'; ./alias; readlink alias; cat /opt/renamed", inputs=inputs, **SMALL)
    assert result.stdout == b"ran\ntool\nsingle\n"


def test_the_guest_has_the_size_that_the_job_asks_for(sdk):
    script = "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; df -k . | awk 'END {print $2}'"
    result = sdk.run(script, template="base", cpus=2, memory="0.25g", disk="1GiB")
    cpus, memory, disk = map(int, result.stdout.split())
    assert cpus == 2
    assert 192 < memory / 1024 <= 256
    assert 900 < disk / 1024 <= 1024


def test_retries_run_a_failed_command_again_in_a_fresh_vm(sdk):
    job = sdk.submit(
        "ls; touch used; echo $SANDFLEET_ATTEMPT; [ $SANDFLEET_ATTEMPT = 2 ]", retries=2, **SMALL
    )
    result = job.wait()
    assert (result.state, result.attempts, result.stdout) == ("succeeded", 2, b"2\n")
    assert b"".join(chunk.data for chunk in job.logs(attempt=1)) == b"1\n"


@pytest.mark.parametrize(
    ("command", "state", "exit_code", "stdout"),
    [
        ("sleep 6000 & echo hi", "succeeded", 0, b"hi\n"),
        (["cat"], "succeeded", 0, b""),
        ("exit 124", "failed", 124, b""),
        ("kill -TERM $$", "failed", 143, b""),
        (["no-such-program"], "failed", 127, b""),
        (["/etc/passwd"], "failed", 126, b""),
    ],
    ids=str,
)
def test_a_command_ends_as_in_a_shell(sdk, command, state, exit_code, stdout):
    result = sdk.run(command, **SMALL)
    assert (result.state, result.exit_code, result.stdout) == (state, exit_code, stdout)


def test_raw_bytes_and_here_documents_match_the_local_shell(sdk):
    script = "printf '\\377\\000\\r\\n'; cat >&2 <<EOF\n  $((6 * 7)) 'a' \"b\" \\$c\nEOF\nprintf '\\200' >&2"
    local, result = subprocess.run(["sh", "-c", script], capture_output=True), sdk.run(script, **SMALL)
    assert local.stdout == b"\xff\0\r\n"
    assert (result.stdout, result.stderr) == (local.stdout, local.stderr)


@pytest.mark.full
def test_a_timeout_keeps_the_output_and_artifacts_and_ends_the_whole_tree(sdk):
    # Whatever survives the shell sees its pipe close, and leaves `late`.
    script = "printf partial; touch early; sleep 6000 | setsid sh -c 'cat; touch late'; touch late"
    result = sdk.run(script, timeout=scaled(8), retries=1, artifacts=["*"], **SMALL)
    assert (result.state, result.stdout, result.attempts) == ("timed_out", b"partial", 1)
    assert [artifact.path for artifact in result.artifacts] == ["early"]


def test_endless_output_stops_at_the_log_limit(sdk):
    job = sdk.submit("echo spared >&2; yes", **SMALL)
    for chunk in job.logs(follow=True, notices=True):
        if chunk.stream == "notice" and b"log limit" in chunk.data:
            job.cancel()
    result = job.wait()
    assert (result.state, result.truncated, result.stderr) == ("cancelled", True, b"spared\n")
    assert result.stdout == b"y\n" * 2**19


def test_output_past_the_limit_does_not_pile_up_in_the_worker(embedded, sdk):
    (worker,) = pids_of(embedded, "worker")

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker}/status").read_text())[1]) / 1024

    before = peak_mib()
    result = sdk.run("dd if=/dev/zero bs=1M count=48", **SMALL)
    assert (result.state, result.truncated, len(result.stdout)) == ("succeeded", True, 2**20)
    assert peak_mib() - before < 24


@pytest.fixture(scope="module")
def neighbour(sdk):
    job = sdk.submit("echo up; sleep 6000", timeout="2h", **SMALL)
    wait_for_output(job, b"up")
    yield job
    job.cancel()
    job.wait()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tail /dev/zero", "out of memory"),
        ("b() { b | b & wait; }; b; exit 1", "limit of 16 processes"),
        ("fallocate -l 200M most; cat /dev/zero > rest", "disk is full"),
        ("reboot -f", "rebooted"),
        ("sh -c 'kill -9 -1'; sleep 6000", "signal 9"),
    ],
)
def test_a_destructive_command_fails_once_with_a_reason_and_spares_its_neighbour(
    sdk, neighbour, command, cause
):
    result = sdk.run(command, pids=16, **SMALL)
    assert (result.state, result.attempts) == ("failed", 1)
    assert cause in result.reason
    assert (neighbour.status().state, neighbour.status().attempts) == ("running", 1)


def test_the_oom_killer_may_take_a_command_but_never_its_init(sdk):
    result = sdk.run(["cat", "/proc/1/oom_score_adj", "/proc/self/oom_score_adj"], **SMALL)
    assert result.stdout == b"-1000\n0\n"


def test_ten_clones_have_the_hosts_time_and_their_own_randomness(sdk):
    job = {"command": "head -c 16 /dev/urandom | od -An -tx1; date +%s", **SMALL}
    results = list(sdk.map([job] * 10))
    assert {result.start for result in results} <= {"pool", "restore"}
    randoms, clocks = zip(*(result.stdout.splitlines() for result in results), strict=True)
    assert len(set(randoms)) == 10
    for result, clock in zip(results, clocks, strict=True):
        assert result.started_at.timestamp() - 2 <= int(clock) <= time.time() + 1


def test_logs_arrive_while_the_job_runs_and_a_wait_that_gives_up_leaves_it_running(sdk):
    job = sdk.submit("echo first; sleep 6000", **SMALL)
    assert next(job.logs(follow=True)).data == b"first\n"
    with pytest.raises(WaitTimeout):
        job.wait(timeout=0.1)
    assert sdk.job(job.id).status().state == "running"
    job.cancel()
    assert (job.wait().state, job.wait().stdout) == ("cancelled", b"first\n")


def test_a_job_comes_from_the_pool_once_it_has_filled(embedded, sdk):
    def pooled():
        (worker,) = embedded.json("workers")
        # Both of them, since the report may still count the one that the last job took.
        return [count for kind, count in worker["warm"].items() if kind.endswith("/1/128/256")] == [2]

    sdk.run("true", **SMALL)
    wait_until(pooled, "the pool to fill", 120)
    assert sdk.run("true", **SMALL).start == "pool"


async def test_the_async_client_does_what_the_blocking_one_does(embedded, tmp_path):
    data = os.urandom(100_000)
    async with embedded.client(AsyncClient) as fleet:
        job = await fleet.submit("tee copy", stdin=data, artifacts=["copy"], **SMALL)
        other, result = await asyncio.gather(fleet.run("exit 3", **SMALL), job.wait())
        assert (other.exit_code, result.stdout) == (3, data)
        assert await job.download(tmp_path) == [tmp_path / "copy"]
        assert (tmp_path / "copy").read_bytes() == data

        jobs = [{"command": f"echo {n}", **SMALL} for n in range(2)]
        assert [result.stdout async for result in fleet.map(jobs)] == [b"0\n", b"1\n"]

        job = await fleet.submit("echo live; sleep 6000", **SMALL)
        async with aclosing(job.logs(follow=True)) as chunks:
            assert (await anext(chunks)).data == b"live\n"
        await job.cancel()
        assert (await job.wait()).state == "cancelled"
