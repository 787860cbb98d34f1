"""Commands, files and ports of a sandbox, through the SDK and plain HTTP."""

import asyncio
import base64
import filecmp
import json
import random
import signal
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from sandfleet import AsyncClient, Conflict, Forbidden, InvalidRequest, NotFound, TooLarge, WaitTimeout
from tests.support.cluster import SMALL, Cluster
from tests.support.processes import scaled, wait_until

MIB = 1024 * 1024
UPLOAD_LIMIT = 128


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("traffic"), max_upload=UPLOAD_LIMIT) as cluster:
        cluster.add_server()
        cluster.add_worker(cpus=4, memory="2G")
        yield cluster


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def box(fleet):
    with fleet.sandbox(**SMALL, env={"OWN": "box"}, idle_timeout=0) as box:
        yield box


@pytest.fixture
def http(cluster, box):
    with cluster.servers[0].http(cluster.token) as http:
        http.base_url = http.base_url.join(f"/v1/sandboxes/{box.id}")
        yield http


def noise(size):
    return random.Random(size).randbytes(size)


def lines(count):
    return "".join(f"{number}\n" for number in range(1, count + 1)).encode()


def printed(process):
    return b"".join(chunk.data for chunk in process.logs())


def test_a_command_gives_exact_bytes_and_its_exit_code(box):
    result = box.exec(r"printf 'a\377'; printf b >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.timed_out) == (b"a\xff", b"b", 3, False)
    assert box.exec("kill -TERM $$").exit_code == 143
    assert box.exec(["no-such-program"]).exit_code == 127
    assert box.exec("cat").exit_code == 0
    assert box.exec("sleep 600 & echo hi").stdout == b"hi\n"


def test_env_cwd_and_user_add_to_those_of_the_sandbox(box):
    result = box.exec("echo $OWN $MORE $PWD $(id -u)", env={"MORE": "x"}, cwd="/tmp", user="1000")
    assert result.stdout == b"box x /tmp 1000\n"
    assert box.exec("pwd", cwd="inner").stdout == b"/workspace/inner\n"
    refused = box.exec("true", user="stranger")
    assert (refused.exit_code, "stranger" in refused.reason) == (126, True)


def test_a_timeout_keeps_the_output_and_kills_the_tree(box):
    result = box.exec("printf partial; sleep 617 & sleep 617", timeout=scaled(3))
    assert (result.stdout, result.timed_out) == (b"partial", True)
    assert b"sleep 617" not in box.exec("ps").stdout


@pytest.mark.parametrize("data", [b"", b"text", b"\xff\0", noise(5 * MIB)], ids=len)
def test_input_of_any_size_comes_back_whole(box, data):
    result = box.exec("cat", stdin=data)
    assert (result.stdout == data, result.truncated) == (True, False)


def test_a_command_need_not_read_its_input(box):
    assert box.exec("head -c 1", stdin=b"x" * 3 * MIB).stdout == b"x"
    assert box.exec("exec <&-; sleep 0.2; echo done", stdin=b"x" * 3 * MIB).stdout == b"done\n"


def test_commands_run_at_once(box):
    box.exec("mkfifo meeting")
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(box.exec, ["cat meeting", "echo met > meeting"]))
    assert results[0].stdout == b"met\n"


def test_output_is_streamed_and_giving_up_kills_the_command(box):
    def give_up(chunk):
        raise KeyboardInterrupt(chunk.data)

    with pytest.raises(KeyboardInterrupt, match="early"):
        box.exec("echo early; sleep 600", on_output=give_up)
    assert box.processes()[-1].exit_code == 137


def test_another_client_lists_joins_and_kills_a_process(box, cluster):
    started = box.spawn("while read line; do echo got $line; done", interactive=True)
    started.write("1\n")
    with pytest.raises(WaitTimeout):
        started.wait(timeout=0.1)
    with cluster.client() as other:
        same = other.get_sandbox(box.id)
        assert [each.id for each in same.processes() if each.running] == [started.id]
        joined = same.process(started.id)
        joined.write("2\n")
        started.write("3\n")
        wait_until(lambda: printed(joined).endswith(b"got 3\n"), "the last answer")
        assert not joined.kill().running
    result = started.wait()
    assert (result.stdout, result.exit_code) == (b"got 1\ngot 2\ngot 3\n", 137)
    with pytest.raises(Conflict, match="closed"):
        started.write("4\n")
    with pytest.raises(NotFound):
        box.process("unknown").status()


def test_a_signal_reaches_the_process(box):
    process = box.spawn("trap 'exit 7' USR1; echo ready; while :; do sleep 1; done")
    next(process.logs(follow=True))
    process.signal(signal.SIGUSR1)
    assert process.wait().exit_code == 7


def test_an_unfollowed_process_keeps_its_latest_output_and_says_what_it_dropped(box):
    process = box.spawn(f"head -c {3 * MIB} /dev/zero; printf last")
    wait_until(lambda: not process.status().running and printed(process).endswith(b"last"), "its end", 120)
    notice, *kept = process.logs(notices=True)
    dropped = process.status().dropped
    assert f"{dropped} bytes".encode() in notice.data
    assert dropped + sum(len(chunk.data) for chunk in kept) == 3 * MIB + 4
    assert process.wait().truncated


def test_a_followed_flood_rides_out_freezes_and_a_killed_server(box, cluster):
    server = cluster.servers[0]
    upsets = [box.freeze, lambda: (server.kill(), server.start()), box.freeze]
    box.write("lines", lines(200_000))
    process, received = box.spawn("cat lines lines lines lines", followed=True), bytearray()
    for chunk in process.logs(follow=True):
        received += chunk.data
        if upsets and len(received) > (3 - len(upsets)) * MIB:
            upsets.pop(0)()
    assert (received == lines(200_000) * 4, upsets) == (True, [])


def test_input_that_was_taken_before_a_freeze_arrives_after_it(box):
    data = noise(700_000)  # more than the guest takes, so that some is still on the host
    process = box.spawn("until [ -e go ]; do sleep 0.1; done; cat", interactive=True, followed=True)
    process.write(data)
    box.freeze()
    box.write("go", "")
    process.write(b"after")
    process.close_input()
    assert process.wait().stdout == data + b"after"


def test_a_timeout_goes_on_after_a_freeze(box):
    process = box.spawn("sleep 600", timeout=2)
    box.freeze()
    assert process.wait().timed_out


def test_a_terminal_outlasts_a_freeze(box):
    process = box.spawn("read line; stty size", terminal=(10, 20))
    box.freeze()
    process.resize(30, 100)
    process.write("\n")
    assert process.wait().stdout.split() == [b"30", b"100"]


def test_files_are_written_and_read(box):
    box.write("new/folder/é & ?.sh", b"#!/bin/sh\necho ran", mode=0o755, user="1000")
    assert box.exec("stat -c %u new/folder/*; new/folder/*").stdout == b"1000\nran\n"
    box.write("empty", b"")
    assert (box.read("/workspace/empty"), box.stat("new").kind) == (b"", "folder")
    with pytest.raises(NotFound, match="missing"):
        box.read("missing")
    for no_file in ("/tmp", "/dev/zero"):
        with pytest.raises(InvalidRequest, match="not a file"):
            box.read(no_file)
    with pytest.raises(InvalidRequest, match="/tmp"):
        box.write("/tmp", noise(3 * MIB))


def test_a_folder_keeps_its_modes_and_links_both_ways(box, tmp_path):
    (tmp_path / "tree/empty").mkdir(parents=True)
    (tmp_path / "tree/run").write_text("x")
    (tmp_path / "tree/run").chmod(0o755)
    box.upload(tmp_path / "tree")
    box.exec("cd tree; ln -s /etc/passwd link; ln run twin; mkfifo pipe")
    back = box.download("tree", tmp_path / "back", outside_links=True)
    assert sorted(path.name for path in back.iterdir()) == ["empty", "link", "run", "twin"]
    assert ((back / "run").stat().st_mode & 0o777, (back / "link").readlink()) == (0o755, Path("/etc/passwd"))


def peak_memory(part):
    return int(Path(f"/proc/{part.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.full
def test_100_mib_go_in_and_out_in_flat_memory(box, cluster, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        for number in range(100):
            file.write(random.Random(number).randbytes(MIB))
    parts = [cluster.servers[0], cluster.workers[0]]
    for part in parts:
        Path(f"/proc/{part.pid}/clear_refs").write_text("5")  # the peak starts again
    before = [peak_memory(part) for part in parts]
    tracemalloc.start()
    try:
        box.upload(tmp_path / "large")
        box.download("large", tmp_path / "back")
        growth = [tracemalloc.get_traced_memory()[1]]
    finally:
        tracemalloc.stop()
        box.exec("rm -f large")
    growth += [peak_memory(part) - old for part, old in zip(parts, before, strict=True)]
    assert filecmp.cmp(tmp_path / "large", tmp_path / "back", shallow=False)
    assert max(growth) < 30 * MIB


def test_an_upload_past_the_limit_is_refused(box, tmp_path):
    with pytest.raises(TooLarge):
        box.write("huge", bytes(UPLOAD_LIMIT * MIB + 1))
    with pytest.raises(NotFound):
        box.stat("huge")


def test_an_upload_that_breaks_off_leaves_the_old_file(box, http):
    def half():
        yield noise(2 * MIB)
        raise InterruptedError

    box.write("precious", b"old")
    with pytest.raises((InterruptedError, httpx.TransportError)):
        http.put("/files", params={"path": "precious"}, content=half())
    assert box.read("precious") == b"old"


def serve(box, port, program):
    server = box.spawn(f"nc -ll -p {port} -e {program}")
    wait_until(lambda: f":{port} ".encode() in box.exec("netstat -ltn").stdout, "the guest to listen")
    return server


def echoed(local, data):
    with (
        socket.create_connection((local.host, local.port), scaled(120)) as peer,
        ThreadPoolExecutor() as threads,
    ):
        threads.submit(lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR)))
        return peer.makefile("rb").read()


def test_a_forwarded_port_carries_connections_at_once_and_half_closes(box):
    server, payloads = serve(box, 7000, "cat"), [b"", b"small", noise(3 * MIB)]
    with box.forward(7000) as local, ThreadPoolExecutor() as threads:
        assert local.host == "127.0.0.1"
        assert list(threads.map(lambda data: echoed(local, data) == data, payloads)) == [True] * 3
        box.freeze()
        assert echoed(local, b"woken") == b"woken"
    server.kill()
    with pytest.raises(ConnectionRefusedError):
        echoed(local, b"")


def test_a_port_on_which_nothing_listens_is_named(box):
    errors = []
    with box.forward(7001, on_error=errors.append) as local:
        socket.create_connection((local.host, local.port)).close()
        wait_until(lambda: errors, "the refusal")
    assert "7001" in str(errors[0])


def test_plain_http_runs_a_command_once_however_often_it_is_asked(box, http):
    for _ in range(2):
        answer = http.post("/exec", json={"id": "once", "command": "echo x >> count; cat count"})
        events = [json.loads(line) for line in answer.iter_lines()]
        assert [base64.b64decode(event["data"]) for event in events if "data" in event] == [b"x\n"]
        assert events[-1]["process"]["exit_code"] == 0
    assert box.read("count") == b"x\n"
    assert http.post("/exec", json={"id": "once", "command": "true"}).status_code == 409
    assert "command" in http.post("/exec", json={"comand": "true"}).json()["detail"]


def test_a_command_costs_one_request(box, monkeypatch):
    requests, send = [], httpx.Client.send
    monkeypatch.setattr(httpx.Client, "send", lambda *given, **how: requests.append(1) or send(*given, **how))
    assert (box.exec("cat", stdin="in").stdout, len(requests)) == (b"in", 1)


def test_only_submitters_of_its_tenant_reach_it(box, cluster):
    with cluster.client(token=cluster.add_tenant("other")) as stranger, pytest.raises(NotFound):
        stranger.get_sandbox(box.id)
    reader = cluster.call("POST", "/v1/tokens", json={"roles": ["approve"]})["token"]
    with cluster.client(token=reader) as onlooker, pytest.raises(Forbidden):
        onlooker.get_sandbox(box.id).read("/etc/passwd")
    for token, status in [(None, 401), (cluster.add_tenant("other"), 404)]:
        with cluster.servers[0].http(token) as http:
            assert http.post(f"/v1/sandboxes/{box.id}/exec", json={"command": "true"}).status_code == status


def test_uploads_that_race_with_automatic_freezes_succeed_without_a_repeat(fleet, cluster):
    data = noise(2 * MIB)
    with fleet.sandbox(**SMALL, idle_timeout=0.01) as box, cluster.servers[0].http(cluster.token) as http:
        for number in range(4):
            if number % 2:
                wait_until(lambda: box.state == "frozen", "it to freeze", 120)
            while (
                answer := http.put(f"/v1/sandboxes/{box.id}/files", params={"path": number}, content=data)
            ).is_error:
                assert answer.json()["code"] == "pending"
        assert box.exec("cat 0 1 2 3 | wc -c").stdout.strip() == b"%d" % (4 * len(data))


async def test_the_async_client_mirrors_it(cluster, tmp_path):
    async with cluster.client(kind=AsyncClient) as fleet:
        async with fleet.sandbox(**SMALL) as box:
            results = await asyncio.gather(*(box.exec(["echo", str(number)]) for number in range(20)))
            assert [int(result.stdout) for result in results] == list(range(20))
            await box.write("file", "content")
            assert (await box.download("file", tmp_path)).read_text() == "content"
            server = await box.spawn("echo hello | nc -l -p 7000")
            while b":7000 " not in (await box.exec("netstat -ltn")).stdout:
                pass
            async with box.forward(7000) as local:
                reader, writer = await asyncio.open_connection(local.host, local.port)
                assert await reader.readline() == b"hello\n"
                writer.close()
                assert (await server.wait()).exit_code == 0
            await box.freeze()
            assert (await fleet.get_sandbox(box.id)).state == "frozen"
            snapshot = await box.snapshot()
        copy = await asyncio.create_task(fleet.sandbox(from_=snapshot.id))
        assert (box.state, await copy.read("file")) == ("destroyed", b"content")
        await copy.destroy()
        with pytest.raises(Conflict, match="destroyed"):
            await copy.exec("true")
