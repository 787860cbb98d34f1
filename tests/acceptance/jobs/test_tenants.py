"""What a tenant can bring in and get out: S3 inputs, output limits, traces and webhooks."""

import ssl
from contextlib import closing

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from sandfleet import Forbidden, TooLarge
from tests.support.cluster import SMALL, Cluster
from tests.support.processes import free_port, scaled, wait_until
from tests.support.receiver import Receiver
from tests.support.s3 import S3Server
from tests.support.tls import make_certificates

MIB = 2**20
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
OBJECTS = {"team/a.txt": b"A", "team/set/b.txt": b"B", "team/set/deep/c d.txt": b"C", "team2/a.txt": b"other"}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls"), "localhost")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tls, s3):
    folder = tmp_path_factory.mktemp("tenants")
    limits = {"max_log": "1M", "max_artifacts": "1M", "max_artifact_files": 3}
    hooks = {"webhook_retries": "0.1,0.1", "webhook_ca_file": tls.ca}
    with Cluster(folder, s3=s3, **limits, **hooks) as cluster:
        s3.wait_until_warm()
        with closing(s3.client()) as client:
            for key, body in OBJECTS.items():
                client.put_object(Bucket=s3.bucket, Key=key, Body=body)
        cluster.add_server()
        endpoint = {"worker_listen": f"127.0.0.1:{free_port()}", "tls_cert": tls.cert, "tls_key": tls.key}
        cluster.add_worker(webhook_allow="127.0.0.1/32", **endpoint)
        yield cluster


@pytest.fixture(scope="module")
def team(cluster):
    with cluster.client(token=cluster.add_tenant("team", s3_prefixes=["s3://sandfleet/team"])) as team:
        yield team


@pytest.fixture
def receiver(cluster):
    cluster.workers[0].start()
    with Receiver() as receiver:
        yield receiver


def verifier(cluster, tenant):
    return Webhook(cluster.call("GET", f"/v1/tenants/{tenant}/webhook-secret")["secret"])


def settled(job):
    def outcome():
        state = job.status().webhook
        return state.startswith(("delivered", "abandoned")) and state

    return wait_until(outcome, f"the webhook of {job}", 180)


def test_a_granted_file_and_folder_reach_the_guest(team):
    inputs = ["s3://sandfleet/team/a.txt", {"source": "s3://sandfleet/team/set/", "path": "/data"}]
    result = team.run("cat a.txt /data/b.txt '/data/deep/c d.txt'", inputs=inputs, **SMALL)
    assert (result.state, result.stdout) == ("succeeded", b"ABC")


@pytest.mark.parametrize("source", ["s3://other/team/a.txt", "s3://sandfleet/team2/a.txt", "s3://sandfleet/"])
def test_what_is_not_granted_is_refused(team, source):
    with pytest.raises(Forbidden, match="tenant team may not read"):
        team.submit("true", inputs=[source], **SMALL)


def test_no_grant_opens_the_fleets_own_store(cluster):
    with cluster.client(token=cluster.add_tenant("wide", s3_prefixes=["s3://sandfleet/"])) as wide:
        for source in ("s3://sandfleet/", f"{cluster.store_url}/", f"{cluster.store_url}/jobs/team/x"):
            with pytest.raises(Forbidden, match="the fleet's own object store"):
                wide.submit("true", inputs=[source], **SMALL)


@pytest.mark.parametrize("source", ["s3://sandfleet/team/missing", "s3://sandfleet/team/missing/"])
def test_a_missing_input_errors_the_job_at_once(team, source):
    result = team.run("echo ran", inputs=[source], **SMALL)
    assert (result.state, result.attempts, result.stdout) == ("errored", 1, b"")
    assert source in result.reason


def test_a_continued_batch_runs_again_the_items_whose_s3_inputs_changed(s3, team):
    def put(key, body):
        with closing(s3.client()) as client:
            client.put_object(Bucket=s3.bucket, Key=f"team/eval/{key}", Body=body)

    def run():
        sources = (
            {"source": f"s3://sandfleet/team/eval/{name}", "path": "in/x"} for name in ("a", "b", "set/")
        )
        jobs = [{"command": "cat $(find in -type f | sort)", "inputs": [each], **SMALL} for each in sources]
        return list(team.map(jobs, name="eval"))

    for key in ("a", "b", "set/1"):
        put(key, b"1")
    first = run()
    assert [result.id for result in run()] == [result.id for result in first]
    put("a", b"2")
    put("b", b"1")
    put("set/2", b"3")
    second = run()
    assert [result.stdout for result in second] == [b"2", b"1", b"13"]
    assert second[1].id == first[1].id


def test_a_tenant_that_fills_its_share_of_the_store_stops_only_itself(cluster, s3, team):
    def stored():
        with closing(s3.client()) as client:
            listed = client.list_objects_v2(Bucket=s3.bucket)["Contents"]
        size = sum(each["Size"] for each in listed if "/hoarder/" in each["Key"])
        assert cluster.call("GET", "/v1/tenants/hoarder")["stored_bytes"] == size
        return size

    fill = "head -c 700000 /dev/urandom > out; cat out"
    with cluster.client(token=cluster.add_tenant("hoarder", max_stored="1M", max_cpus=1)) as hoarder:
        first, queued = (hoarder.submit(fill, artifacts=["out"], **SMALL) for _ in range(2))
        assert first.wait().state == "succeeded"
        wait_until(lambda: "max_stored" in (queued.status().waiting or ""), "the next job to be held back")
        assert MIB < stored() < 2 * MIB
        with pytest.raises(TooLarge, match="max_stored"):
            hoarder.submit("true", **SMALL)
        assert team.run("touch out", artifacts=["out"], **SMALL).state == "succeeded"

        first.remove()
        assert queued.wait().state == "succeeded"
        assert stored() < 2 * MIB


def test_output_past_the_limits_is_dropped_and_the_result_says_so(team):
    script = "head -c 1100000 /dev/zero >large; cat large; echo kept >&2; mkdir out; cd out; touch 1 2 3 4 5"
    result = team.run(script, artifacts=["large", "out/*"], **SMALL)
    assert (result.state, result.truncated, result.stderr) == ("succeeded", True, b"kept\n")
    assert result.stdout == bytes(MIB)
    assert [artifact.path for artifact in result.artifacts if artifact.kind == "file"] == [
        "out/1",
        "out/2",
        "out/3",
    ]
    skipped = {each.path: each.reason for each in result.skipped_artifacts}
    assert "size limit" in skipped["large"]
    assert "limit of 3 artifacts" in skipped["out/4"]


def test_a_trace_reaches_the_logs_the_command_and_the_webhook(cluster, team, receiver):
    job = team.submit("printf $TRACEPARENT", traceparent=TRACE, webhook=receiver.url, **SMALL)
    assert (job.wait().stdout.decode(), settled(job)) == (TRACE, "delivered")
    [(headers, _)] = receiver.received["/"]
    assert headers["traceparent"] == TRACE
    for part in (cluster.servers[0], cluster.workers[0]):
        assert any((event.get("job"), event.get("traceparent")) == (job.id, TRACE) for event in part.events())


def test_a_worker_reports_its_health_over_tls(cluster, tls):
    url = "https://localhost:" + cluster.workers[0].settings["worker_listen"].rpartition(":")[2]
    trust = ssl.create_default_context(cafile=tls.ca)
    with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=scaled(60)) as http:
        assert http.get("/readyz").text == "ok\n"
        assert "sandfleet_worker_healthy 1.0" in http.get("/metrics").text


def test_a_webhook_is_signed_for_its_tenant_and_retried_with_one_id(cluster, team, receiver):
    receiver.answers["/hook"] += [500, 429]
    job = team.submit("echo bye; exit 3", webhook=f"{receiver.url}/hook", **SMALL)
    assert settled(job) == "delivered"
    tries = receiver.received["/hook"]
    assert (len(tries), len({headers["webhook-id"] for headers, _ in tries})) == (3, 1)
    for headers, body in tries:
        event = verifier(cluster, "team").verify(body, headers)
        assert (event["type"], event["data"]["id"], event["data"]["stdout"]) == (
            "job.failed",
            job.id,
            "bye\n",
        )
        with pytest.raises(WebhookVerificationError):
            verifier(cluster, "default").verify(body, headers)


def test_a_webhook_over_tls_checks_the_name(team, tls):
    with Receiver(tls) as receiver:
        host = f"localhost:{receiver.server_port}"
        by_name = team.submit("true", webhook=f"https://{host}/name", **SMALL)
        by_address = team.submit("true", webhook=f"{receiver.url}/address", **SMALL)
        assert settled(by_name) == "delivered"
        assert "CERTIFICATE_VERIFY_FAILED" in settled(by_address)
    [[(headers, _)]] = receiver.received.values()
    assert headers["host"] == host


@pytest.mark.parametrize(("answers", "last"), [([302, 307, 308], 308), ([410], 410)])
def test_a_webhook_follows_no_redirect_and_stops_at_gone(team, receiver, answers, last):
    receiver.answers["/"] += answers
    job = team.submit("true", webhook=receiver.url, **SMALL)
    assert settled(job) == f"abandoned: the receiver answered {last}"
    assert {path: len(tries) for path, tries in receiver.received.items()} == {"/": len(answers)}


def test_without_the_grant_the_same_receiver_gets_nothing(cluster, team, receiver):
    cluster.workers[0].stop()
    job = team.submit("true", webhook=receiver.url, **SMALL)
    job.cancel()
    ungranted = cluster.add_worker()
    try:
        assert settled(job).startswith("abandoned: 127.0.0.1 is not a public address")
    finally:
        ungranted.stop()
    assert receiver.received == {}
