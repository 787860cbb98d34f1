"""A sandbox's inputs, and the calls that list, change, search and watch its files."""

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

from sandfleet import (
    AsyncClient,
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    QuotaExceeded,
    verify_webhook,
)
from tests.support.cluster import SMALL, SMALL_FLAGS, Cluster
from tests.support.processes import scaled, wait_until
from tests.support.receiver import Receiver

ODD = ["-rf", "a b", "café", "line\nbreak", "per%FFcent", os.fsdecode(b"\xff\xfe")]
SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("files"), webhook_allow="127.0.0.1") as cluster:
        cluster.add_server()
        cluster.add_worker(cpus=4, memory="2G")
        yield cluster


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def box(fleet):
    with fleet.sandbox(**SMALL, idle_timeout=0) as box:
        yield box


@pytest.fixture
def http(cluster, box):
    with cluster.servers[0].http(cluster.token) as http:
        http.base_url = http.base_url.join(f"/v1/sandboxes/{box.id}")
        yield http


def sh(box, script):
    done = box.exec(script)
    assert done.exit_code == 0, done
    return done.stdout.decode()


def names(entries):
    return [entry.name for entry in entries]


def test_files_are_listed_made_moved_and_removed(box):
    assert box.mkdir("basic/d").path == "/workspace/basic/d"
    sh(box, "cd basic; echo hello > a; chmod 640 a; chown nobody:77 a; touch -d @1000 a; ln -s d l; mkfifo p")
    file, folder, link, fifo = box.list("basic")
    assert (file.kind, file.size, file.mode, file.owner, file.group) == ("file", 6, 0o640, "nobody", "77")
    assert (file.modified_at.timestamp(), folder.kind, fifo.kind) == (1000, "folder", "other")
    assert (link.kind, link.target, link.target_kind) == ("link", "d", "folder")
    assert box.entry("basic/l") == link
    assert box.move("basic/a", "basic/d/new/a").path == "/workspace/basic/d/new/a"
    assert names(box.list("basic", depth=3)) == ["d", "new", "a", "l", "p"]
    with pytest.raises(Conflict, match="`recursive`"):
        box.remove("basic/d")
    box.remove("basic", recursive=True)
    with pytest.raises(NotFound, match="cannot list 'basic'"):
        box.list("basic")


@pytest.mark.full
def test_a_call_that_cannot_be_met_says_why_and_changes_nothing(box):
    box.write("bad/d/f", "kept")
    for error, says, call in [
        (Conflict, "exists", lambda: box.mkdir("bad/d", exist_ok=False)),
        (Conflict, "exists", lambda: box.mkdir("bad/d/f")),
        (InvalidRequest, "Not a directory", lambda: box.list("bad/d/f")),
        (InvalidRequest, "inside it", lambda: box.move("bad/d", "bad/d/e/d")),
        (NotFound, "No such file", lambda: box.move("bad/none", "bad/new/none")),
        (NotFound, "No such file", lambda: box.watch("bad/none")),
        (InvalidRequest, "must end in a name", lambda: box.remove("bad/d/..", recursive=True)),
        (InvalidRequest, "no regular expression", lambda: box.search("(", "bad")),
        (InvalidRequest, "has no user", lambda: box.list(user="ghost")),
        (InvalidRequest, "no Compose stack", lambda: box.list(service="db")),
        (InvalidRequest, "NUL", lambda: box.remove("bad\0")),
    ]:
        with pytest.raises(error, match=says):
            call()
    assert names(box.list("bad", depth=9)) == ["d", "f"]


def test_odd_names_survive_every_call(box, tmp_path):
    with box.watch(box.mkdir("odd").path, timeout=scaled(60)) as watch:
        for name in ODD:
            box.write(f"odd/{name}", "TODO")
        assert [next(watch).path for _ in ODD] == [f"/workspace/odd/{name}" for name in ODD]
    entries = box.list("odd")
    assert names(entries) == ODD
    assert [match.path for match in box.search("TODO", "odd")] == [entry.path for entry in entries]
    moved = box.move(entries[-1].path, entries[-1].path + "\n")
    assert box.download(moved.path, tmp_path).read_bytes() == box.read(moved.path) == b"TODO"
    assert os.listdir(bytes(tmp_path)) == [b"\xff\xfe\n"]
    box.remove(moved.path)


def test_a_call_has_its_users_permissions(box):
    sh(box, "mkdir -p /tmp/u/closed; cd /tmp/u; echo TODO | tee open shut closed/f; chmod 700 closed shut")
    closed, *_ = entries = box.list("/tmp/u", depth=2, user="nobody")
    assert (names(entries), closed.unreadable) == (["closed", "open", "shut"], "Permission denied")
    found = box.search("TODO", "/tmp/u", user="nobody")
    assert ([each.path for each in found], found.unreadable) == (
        ["/tmp/u/open"],
        [closed.path, "/tmp/u/shut"],
    )
    with pytest.raises(Forbidden):
        box.remove("/tmp/u/open", user="nobody")
    assert box.mkdir("/tmp/own", user="1234:56").owner == "1234"


@pytest.mark.full
def test_a_move_crosses_file_systems_and_a_removal_empties_no_mount(box):
    sh(
        box,
        "mkdir -p x/d/sub x/mnt; mount -t tmpfs t x/mnt; cd x/d; echo hi > sub/f; chmod 751 sub; ln -s no l",
    )

    def facts(path):
        return [(e.name, e.kind, e.mode, e.modified_at, e.target) for e in box.list(path, depth=9)]

    before = facts("x/d")
    box.move("x/d", "x/mnt/d")
    assert (facts("x/mnt/d"), names(box.list("x"))) == (before, ["mnt"])
    with pytest.raises(Conflict, match=r"x/mnt.*mounted there"):
        box.remove("x", recursive=True)
    assert box.read("x/mnt/d/sub/f") == b"hi\n"


def test_pages_ranges_and_repeats_over_http(box, http):
    sh(box, "mkdir paged; cd paged; for n in 1 2 3 4 5; do seq 3 > $n; done; mv 5 $(printf '\\377')")

    def pages(route, field, **params):
        while page := http.get(route, params=params).raise_for_status().json():
            yield page[field]
            if not (params := params | {"cursor": page["next"]})["cursor"]:
                return

    listed = list(pages("list", "entries", path="paged", limit=2))
    assert [[each["name"] for each in page] for page in listed] == [["1", "2"], ["3", "4"], ["\0ff"]]
    found = pages("search", "matches", path="paged", pattern=".", limit=7)
    assert [each["line"] for page in found for each in page] == [1, 2, 3] * 5
    assert (
        http.get("files", params={"path": listed[2][0]["path"], "offset": 2, "length": 3}).content == b"2\n3"
    )
    assert [box.read("paged/1", offset=at) for at in (4, 99)] == [b"3\n", b""]
    move = {"id": "once", "path": "paged/1", "target": "paged/moved"}
    assert http.post("move", json=move).is_success
    box.write("paged/1", "new")
    assert http.post("move", json=move).json()["size"] == 6
    assert box.read("paged/1") == b"new"


def test_output_is_read_on_from_a_cursor(fleet, box):
    process = box.spawn("echo first; read line; echo $line", interactive=True)
    first = next(process.logs(follow=True))
    process.write("second\n")
    rest = fleet.get_sandbox(box.id).process(process.id).logs(follow=True, cursor=first.cursor)
    assert (first.data, b"".join(chunk.data for chunk in rest)) == (b"first\n", b"second\n")


@pytest.mark.full
def test_no_search_holds_up_the_agent(box):
    box.write("slow/line", "a" * 60 + "!")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(box.search, "(a+)+$", "slow")
        wait_until(lambda: "sandfleet_agent" in sh(box, "ps"), "a command that runs during the search")
        with pytest.raises(InvalidRequest, match="too slow"):
            slow.result()
    sh(
        box,
        "cd slow; mkfifo fifo; ln -s /dev/zero zero; truncate -s 200G sparse; yes | head -c 1000000 > many",
    )
    assert len(box.search("y", "slow", limit=3)) == 3
    assert box.search("no such text", "slow") == box.search("no such text", "/proc") == []
    assert box.search("MemTotal", "/proc/meminfo")[0].line == 1
    wait_until(lambda: "sandfleet_agent" not in sh(box, "ps"), "the searches' processes to end")


@pytest.mark.full
def test_a_watch_follows_new_folders_and_says_what_a_freeze_hid(box):
    def until(watch, kind, name):
        seen = ((event.kind, event.path.removeprefix("/workspace/")) for event in watch)
        return list(takewhile(lambda each: each != (kind, name), seen))

    began = time.monotonic()
    assert list(box.watch(box.mkdir("w").path, timeout=0.2)) == []
    assert time.monotonic() - began >= 0.2
    with box.watch("w", timeout=scaled(120)) as watch:
        sh(box, "mkdir -p w/a/b; echo > w/a/b/f")
        assert ("created", "w/a/b") in until(watch, "created", "w/a/b/f")
        sh(box, "cd w/a/b; echo >> f; chmod 600 f; mv f g; rm g")
        last = [
            ("modified", "w/a/b/f"),
            ("attributes", "w/a/b/f"),
            ("moved", "w/a/b/f"),
            ("created", "w/a/b/g"),
        ]
        assert until(watch, "removed", "w/a/b/g")[-4:] == last
        box.freeze()
        assert next(watch).kind == "missed"
        holder = box.spawn("sleep 1000", cwd="w")
        box.remove("w", recursive=True)
        assert [(event.kind, event.path) for event in watch][-1] == ("removed", "/workspace/w")
    holder.kill()
    with box.watch(
        "/usr", recursive=False, timeout=scaled(60)
    ) as watch:  # of the image, and not yet copied up
        box.mkdir("/usr/first")
        assert next(watch).path == "/usr/first"
        time.sleep(3)  # past a check that it is still the same folder
        box.mkdir("/usr/second")
        assert next(watch).path == "/usr/second"
    wait_until(lambda: "sandfleet_agent" not in sh(box, "ps"), "the watches' processes to end")


def test_a_watcher_gives_its_events_once_unless_a_request_is_repeated(box, http):
    watcher = box.start_watcher(box.mkdir("polled").path, entries=True)
    box.write_chunks("polled/a", iter([b"one", b"", b"two"]), xattrs={"user.from": "é"})
    first, again = (http.post(f"/watchers/{watcher.id}/take", json={"key": "k"}).json() for _ in range(2))
    [event] = first["events"]
    assert (event["kind"], event["written"], event["entry"]["xattrs"]) == (
        "created",
        "new",
        {"user.from": "é"},
    )
    assert (again, box.take_events(watcher.id).events) == (first, [])
    assert b"".join(box.read_chunks("polled/a", offset=2)) == b"etwo"
    assert names(box.walk("polled")) == ["a"]
    box.remove("polled", recursive=True)
    wait_until(lambda: box.take_events(watcher.id).ended, "the watcher to end")
    box.stop_watcher(watcher.id)
    with pytest.raises(NotFound):
        box.take_events(watcher.id)


def test_a_user_is_looked_up_and_owns_what_root_makes_for_them(box):
    nobody = box.user("nobody")
    assert (box.user().name, box.user().home, nobody.cwd) == ("root", "/root", "/workspace")
    with pytest.raises(Forbidden):
        box.mkdir("/etc/theirs", user="nobody")
    assert box.mkdir("/etc/theirs", user="nobody", as_root=True).uid == nobody.uid > 0
    with pytest.raises(InvalidRequest, match="has no user"):
        box.user("none")


@pytest.mark.full
def test_watchers_are_limited_and_one_that_is_behind_catches_up(box):
    with pytest.raises(NotFound):  # and it takes up no place
        box.start_watcher("busy")
    made = [box.start_watcher(box.mkdir("busy").path).id for _ in range(16)]
    with pytest.raises(QuotaExceeded):
        box.start_watcher("busy")
    for id in made[1:]:
        box.stop_watcher(id)
    sh(box, "cd busy; seq 5000 | xargs mkdir")
    batches = list(iter(lambda: box.take_events(made[0]).events, []))
    assert len(batches) > 1
    assert {os.path.basename(event.path) for batch in batches for event in batch} == {
        str(n + 1) for n in range(5000)
    }
    box.stop_watcher(made[0])
    wait_until(lambda: "sandfleet_agent" not in sh(box, "ps"), "the watchers' processes to end")


@pytest.mark.full
def test_neither_metrics_nor_a_watcher_keep_a_sandbox_awake(cluster, fleet):
    with fleet.sandbox(**SMALL, idle_timeout=scaled(3)) as box:
        watcher = box.start_watcher()
        assert box.metrics()[0].memory_used > 0
        wait_until(lambda: not box.metrics() and box.state == "frozen", "a freeze", 60)
        assert (box.metrics(), box.state) == ([], "frozen")
        box.mkdir("later")
        assert [event.path for event in box.take_events(watcher.id).events] == ["/workspace/later"]
        assert b" MiB" in cluster.cli("sandbox", "metrics", box.id, check=True).stdout


@pytest.mark.full
def test_secrets_are_masked_in_names_and_lines_and_no_range_shows_a_part(cluster, fleet):
    cluster.call("PUT", "/v1/secrets/KEY", json={"value": SECRET})
    with fleet.sandbox(**SMALL, secrets="KEY") as box, box.watch(timeout=scaled(60)) as watch:
        sh(box, "touch $KEY; ln -s $KEY link; (seq 1000; echo key=$KEY) > text")
        assert next(watch).path == "/workspace/***"
        assert [(each.name, each.target) for each in box.list()][:2] == [("***", None), ("link", "***")]
        assert [each.text for each in box.search("key=")] == ["key=***"]
        watcher = box.start_watcher(entries=True)
        box.write("noted", "", xattrs={f"user.{SECRET}": SECRET})
        sh(box, "ln -s link second")
        noted, second = (event.entry for event in box.take_events(watcher.id).events)
        assert (noted.xattrs, second.real_path) == ({"user.***": "***"}, "/workspace/***")
        assert box.read("text", length=4) == b"1\n2\n"
        with pytest.raises(Forbidden, match="contains a secret"):
            box.read("text", offset=box.stat("text").size - 8, length=3)


@pytest.mark.full
async def test_the_asyncio_client_and_the_command_line_have_the_same_calls(cluster, box):
    async with cluster.client(kind=AsyncClient) as fleet:
        twin = await fleet.get_sandbox(box.id)
        async with await twin.watch((await twin.mkdir("twin")).path) as watch:
            await asyncio.gather(*(twin.mkdir(f"twin/{number}") for number in range(6)))
            assert (await anext(watch)).is_folder
        assert names(await twin.list("twin", limit=2)) == ["0", "1"]

    def cli(command, *arguments):
        return cluster.cli("sandbox", command, box.id, *arguments, check=True).stdout

    box.write("cli/\udcff\x1b", "a TODO\n")
    cli("mkdir", "cli/d")
    cli("mv", "cli/\udcff\x1b", "cli/d/\udcfe\x1b")
    assert cli("ls", "cli/d").split()[-1] == rb"\xfe\x1b"
    [entry] = json.loads(cli("ls", "cli/d/\udcfe\x1b", "--json"))
    assert entry["name"] == "\0fe\x1b"
    assert cli("search", "-i", "todo", "cli") == rb"/workspace/cli/d/\xfe\x1b:1:a TODO" + b"\n"
    assert cli("cat", "cli/d/\udcfe\x1b", "--offset", 2, "--length", 4) == b"TODO"
    writer = box.spawn("while sleep 0.3; do touch cli/t; done", timeout=scaled(60))
    first, *_ = cli("watch", "cli", "--timeout", scaled(1), "--json").splitlines()
    assert json.loads(first)["path"] == "/workspace/cli/t"
    writer.kill()
    cli("rm", "-r", "cli")
    assert "cli" not in names(box.list())


def test_inputs_are_placed_once_and_a_webhook_hears_of_each_state(fleet, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a").write_text("first")
    with Receiver() as receiver:
        fields = {"inputs": [tmp_path / "src"], "files": {"b": "text", "c": b"\xff"}, **SMALL}
        fields |= {"idempotency_key": "chat-7", "webhook": f"{receiver.url}/hook"}
        with fleet.sandbox(**fields) as box:
            assert [box.read(path) for path in ("src/a", "b", "c")] == [b"first", b"text", b"\xff"]
            sh(box, "echo -n changed > src/a; rm b")
            box.freeze()
            assert fleet.sandbox(**fields).id == box.id
            with pytest.raises(Conflict, match=f"belongs to sandbox {box.id}"):
                fleet.sandbox(**fields, cpus=2)
            with box.fork()[0] as child:
                for each in (box, child):
                    assert (each.read("src/a"), names(each.list())) == (b"changed", ["c", "src"])
        wait_until(lambda: box.status().webhook == child.status().webhook == "delivered", "the webhooks")
    secret = fleet.webhook_secret("default")
    events = [verify_webhook(body, headers, secret) for headers, body in receiver.received["/hook"]]
    assert len({event.id for event in events}) == len(events)
    assert all(event.type == f"sandbox.{event.data.state}" for event in events)
    states = {each.id: [e.data.state for e in events if e.data.id == each.id] for each in (box, child)}
    assert states == {
        box.id: ["running", "frozen", "running", "destroyed"],
        child.id: ["running", "destroyed"],
    }


@pytest.mark.full
def test_a_sandbox_takes_artifacts_and_read_only_inputs_and_does_not_start_without_them(
    cluster, fleet, tmp_path
):
    (tmp_path / "fixed").write_text("fixed")
    job = fleet.submit("echo built > out", artifacts="out", **SMALL)
    flags = ("--input", f"job://{job.id}/out", "--input-ro", tmp_path / "fixed", "--write", "note=hi")
    made = cluster.cli("sandbox", "create", *SMALL_FLAGS, *flags, check=True).stdout.decode().strip()
    with fleet.get_sandbox(made) as box:
        box.freeze()
        assert sh(box, "cat out fixed note") == "built\nfixedhi"
        assert box.exec("echo > fixed").exit_code
    with pytest.raises(Conflict, match="has no artifact other"):
        fleet.sandbox(inputs=f"job://{job.id}/other", idempotency_key="lacking", **SMALL)
    assert next(fleet.sandboxes()).state == "destroyed"
    with pytest.raises(Forbidden, match="may not read s3://"):
        fleet.sandbox(inputs="s3://bucket/key", **SMALL)
    with pytest.raises(InvalidRequest, match="both a file and a folder"):
        fleet.sandbox(files={"a": "", "a/b": ""}, **SMALL)
