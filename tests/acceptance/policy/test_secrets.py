import base64
import json
import mmap
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from sandfleet import Forbidden, InvalidRequest, SandfleetError
from tests.support.cluster import SMALL, SMALL_FLAGS, processes_in, wait_for_output
from tests.support.processes import wait_until
from tests.support.receiver import Receiver

API = {"network": {"allow": ["api.test", "a.test", "liar.test"]}}


@pytest.fixture
def key(fleet):
    fleet.set_secret("KEY", value := f"sk-{secrets.token_hex(12)}")
    return value


@pytest.fixture
def brokered(fleet):
    fleet.set_secret("API_KEY", value := f"sk-{secrets.token_hex(12)}", hosts=["api.test", "liar.test"])
    return value


def files_with(folder, text):
    found = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(text.encode()) >= 0:
                found.append(path)
    return found


def memory_has(pid, text):
    """In any page that the process has mapped to write, which all of a guest's memory is."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            for at in range(start, end, 1 << 24) if line.split()[1].startswith("rw") else ():
                with suppress(OSError):
                    memory.seek(at)
                    if text.encode() in memory.read(min(end - at, (1 << 24) + 100)):
                        return True
    return False


def test_a_secret_is_masked_in_halves_in_lines_and_as_base64(fleet, key):
    lines = "\n".join(["-----BEGIN-----", secrets.token_hex(16), secrets.token_hex(16), "-----END-----"])
    fleet.set_secret("LINES", lines)
    script = """
        printf %s "${KEY:0:12}"; sleep 1; printf '%s\\n' "${KEY:12}"
        echo "$LINES"
        printf %s "$KEY" | base64
        echo "user:$KEY" | base64 >&2
        printf %s "$KEY" | wc -c
    """
    job = fleet.submit(script, secrets=["KEY", "LINES"], **SMALL)
    live = b"".join(chunk.data for chunk in job.logs(follow=True) if chunk.stream == "stdout")
    result = job.wait()
    assert live == result.stdout == b"***\n***\n***\n%d\n" % len(key)
    assert (b"***" in result.stderr, len(result.stderr) < 20) == (True, True)


def test_a_json_secret_leaves_unrelated_output_alone(fleet):
    fleet.set_secret("CREDENTIALS", json.dumps({"id": "a", "key": "k" * 8 + secrets.token_hex(8)}, indent=2))
    result = fleet.run("""echo "$CREDENTIALS"; echo '{hello}'; echo '}'""", secrets=["CREDENTIALS"], **SMALL)
    assert result.stdout == b"***\n{hello}\n}\n"


def test_no_record_log_message_argument_webhook_or_stored_object_has_it(cluster, fleet, key):
    with Receiver() as receiver, cluster.redis.client() as redis:
        script = 'echo "$KEY" | tee out/leak; echo fine > out/fine; nslookup "$KEY.test"; sleep 2'
        fields = {"artifacts": ["out"], "files": {"out/.keep": ""}, "webhook": f"{receiver.url}/hook"}
        job = fleet.submit(script, secrets=["KEY"], after="freeze", **fields, **SMALL)
        wait_for_output(job, b"***")
        assert not any(key in argv for argv in processes_in(cluster.folder).values())
        result = job.wait()
        [(_, hook)] = wait_until(lambda: receiver.received["/hook"], "the webhook")
        redis.config_set("rdbcompression", "no")
        redis.save()
    assert [(each.path, each.reason) for each in result.skipped_artifacts] == [
        ("out/leak", "withheld: it contains a secret")
    ]
    assert "out/fine" in [each.path for each in result.artifacts]
    assert "***.test" in [each.host for each in result.network.denied]
    assert key not in hook.decode() + json.dumps(list(fleet.audit()))
    store = urlsplit(cluster.store_url).path
    for place in (store, cluster.folder / "redis", cluster.servers[0].folder):
        assert files_with(place, key) == []
    assert key not in cluster.workers[0].log.read_text()
    assert files_with(cluster.folder / "redis", result.id), "the search finds what is there"
    headers = {part.read_bytes()[:8] for part in Path(store, "parts").rglob("*") if part.is_file()}
    assert headers == {b"SFENC001", b"SFPACK01"}  # both are encrypted


def test_a_sandbox_masks_results_terminals_and_errors_also_after_a_fork(fleet, key):
    with fleet.sandbox(secrets=["KEY"], **SMALL) as box:
        assert box.exec('echo "$KEY" | tee file; echo "$KEY" >&2').stderr == b"***\n"
        assert box.spawn('echo "$KEY"', terminal=(24, 80)).wait().stdout == b"***\r\n"
        with pytest.raises(SandfleetError, match="secret"):
            box.read("file")
        snapshot = box.snapshot()
    assert fleet.run('cat file; echo "[$KEY]"', from_=snapshot.id).stdout == b"***\n[]\n"
    fleet.remove_secret("KEY")
    assert fleet.run('cat file; echo "[$KEY]"', from_=snapshot.id, disk_only=True).stdout == b"***\n[]\n"


def test_a_brokered_key_reaches_its_api_and_is_nowhere_in_the_guest(cluster, fleet, internet, key, brokered):
    calls = {
        "curl": 'curl -sS -H "x-key: $API_KEY" https://api.test/headers',
        "python": """python3 -c "import os, urllib.request as r
asked = r.Request('https://api.test/headers', headers={'x-key': os.environ['API_KEY']})
print(r.urlopen(asked).read().decode())" """,
        "node": """node -e "require('https').get('https://api.test/headers',
{headers: {'x-key': process.env.API_KEY}}, answer => answer.pipe(process.stdout))" """,
    }
    [worker] = cluster.workers
    wait_until(lambda: not worker.vms(), "the VMs of other tests to end")
    with fleet.sandbox(secrets=["KEY", "API_KEY"], idle_timeout=0, **API) as box:
        placeholder = box.exec('printf %s "$API_KEY"').stdout.decode()
        for program, call in calls.items():
            internet.https.requests.clear()
            answer = box.exec(f"{call} | tee {program}")
            assert [headers["x-key"] for _, headers, _ in internet.https.requests] == [brokered], (
                answer.stderr
            )
            assert placeholder in answer.stdout.decode(), "an echo of the key comes back as the placeholder"
        box.exec("env > variables; sync")
        [pid] = worker.vms()
        [folder] = (worker.home / "worker/machines/vms").iterdir()
        assert (memory_has(pid, key), memory_has(pid, brokered)) == (True, False)
        assert (bool(files_with(folder, key)), files_with(folder, brokered)) == (True, [])
        box.freeze()
        internet.https.requests.clear()
        box.exec('curl -u "me:$API_KEY" https://api.test/')
        [(_, headers, _)] = internet.https.requests
        assert headers["authorization"] == "Basic " + base64.b64encode(f"me:{brokered}".encode()).decode()


def test_a_brokered_key_goes_only_to_its_own_hosts_in_headers_over_verified_tls(fleet, internet, brokered):
    internet.http.requests.clear()
    internet.https.requests.clear()
    script = """
        ask() { curl -sS -o /dev/null -w '%{http_code} ' -H "x-key: $API_KEY" "$@"; }
        ask http://api.test/; ask https://a.test/; ask https://liar.test/
        ask -H 'Host: a.test' https://api.test/
        curl -sS -o /dev/null -d "$API_KEY" "https://api.test/?$API_KEY"
    """
    result = fleet.run(script, secrets=["API_KEY"], **API)
    assert result.stdout == b"200 200 502 403 ", result.stderr
    seen = [
        f"{path} {headers} {body}" for path, headers, body in internet.http.requests + internet.https.requests
    ]
    assert [("sandfleet-" in text, brokered in text) for text in seen] == [(True, False)] * 3
    assert any("not trusted" in (each.reason or "") for each in result.network.decisions)


def test_a_limited_key_reaches_only_its_requests_and_follows_a_new_limit(cluster, token, fleet, internet):
    flags, key = ["--host", "api.test", "--request", "POST /v1/messages"], secrets.token_hex(12)
    cluster.cli("secret", "set", "API_KEY", *flags, input=key.encode(), token=token, check=True)
    assert [each.requests for each in fleet.secrets()] == [["POST /v1/messages"]]
    internet.https.requests.clear()
    with fleet.sandbox(secrets=["API_KEY"], **API) as box:

        def post(*paths):
            urls = " ".join(f"https://api.test/v1/{path}" for path in paths)
            ask = """curl -sS --path-as-is -d a -w '%{stderr}%{http_code}/%{num_connects} '"""
            return box.exec(f'{ask} -H "x-key: $API_KEY" {urls}')

        answer = post("messages", "messages", "keys", "messages/../keys")
        assert answer.stderr == b"200/1 200/0 403/0 403/1 "
        assert b"the secret API_KEY is not for POST /v1/keys\n" in answer.stdout
        seen = [(path, headers["x-key"]) for path, headers, _ in internet.https.requests]
        assert seen == [("/v1/messages", key)] * 2

        def denials():
            return {each["reason"] for each in fleet.audit(box.id) if each["event"] == "network.denied"}

        wait_until(lambda: "the secret API_KEY is not for POST /v1/keys" in denials(), "the audit trail")
        fleet.set_secret("API_KEY", key, hosts=["api.test"], requests=["GET /v1/*"])
        wait_until(lambda: post("messages").stderr.startswith(b"403"), "the new limit", 60)


def test_a_minter_runs_for_each_attempt(cluster, tenant, fleet):
    for name in ("counter", "broken"):
        cluster.call("PUT", f"/v1/secrets/{name.upper()}", params={"tenant": tenant}, json={"minter": name})
    script = 'echo "$COUNTER"; [ "$COUNTER" = "minted-for-$SANDFLEET_JOB_ID-2" ]'
    result = fleet.run(script, secrets=["COUNTER"], retries=1, **SMALL)
    assert (result.state, result.attempts, result.stdout) == ("succeeded", 2, b"***\n")
    failed = fleet.run("true", secrets=["BROKEN"], max_faults=0, **SMALL)
    assert (failed.state, "exited with status 3" in failed.reason) == ("errored", True)
    assert "a-credential" not in failed.reason + cluster.workers[0].log.read_text()


def test_a_missing_expired_or_misused_secret_is_refused_at_submit(fleet, brokered):
    fleet.set_secret("BRIEF", "soon-to-go", expires="1ms")
    fleet.set_secret("FOR_CODE", "only-for-code", templates=["code"])
    wait_until(lambda: "BRIEF" not in [each.name for each in fleet.secrets()], "its expiry")
    for name, error, cause in [
        ("NONE", InvalidRequest, "has no secret NONE"),
        ("BRIEF", InvalidRequest, "expired"),
        ("FOR_CODE", Forbidden, "not for the template base"),
        ("API_KEY", InvalidRequest, r"add one of these to `network\.allow`"),
    ]:
        with pytest.raises(error, match=cause):
            fleet.submit("true", secrets=[name], **SMALL)


def test_the_command_line_stores_lists_uses_and_removes_one(cluster, token):
    def cli(*arguments, **options):
        return cluster.cli(*arguments, token=token, check=True, **options).stdout

    cli("secret", "set", "TOKEN", input=b"from-the-shell\n")
    assert [each["name"] for each in json.loads(cli("secret", "list", "--json"))] == ["TOKEN"]
    script = 'echo "$TOKEN ${#TOKEN}"; wget -qO /dev/null http://a.test/'
    assert cli("run", *SMALL_FLAGS, "--secret", "TOKEN", "--allow", "a.test", "-c", script) == b"*** 14\n"
    cli("secret", "remove", "TOKEN")
    assert json.loads(cli("secret", "list", "--json")) == []
    denied = cluster.cli("run", *SMALL_FLAGS, "wget", "http://b.test/", token=token)
    assert b"sandfleet: the network denied b.test" in denied.stderr
