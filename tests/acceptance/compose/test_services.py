"""Jobs, commands, files, terminals and ports in a service's container."""

import json
import signal

import httpx
import pytest

from sandfleet import Forbidden, InvalidRequest, NotFound
from tests.support.checkouts import repository
from tests.support.containers import busybox_image
from tests.support.oci import Registry
from tests.support.processes import wait_until
from tests.support.stacks import output, succeeded, write_files
from tests.support.visitors import visitor

pytestmark = pytest.mark.full

STACK = """
services:
  app:
    image: busybox
    command: sleep 1000000
    user: nobody
    group_add: ["77"]
    working_dir: /tmp
    hostname: the-app
    environment: {ROLE: app, KEPT: own}
    mem_limit: 64m
    cpus: 0.75
  web:
    image: busybox
    command: sh -c 'httpd -p 127.0.0.1:81 -h /etc; exec httpd -f -p $$(hostname -i):80 -h /etc'
    deploy: {resources: {limits: {memory: 192M, cpus: "0.25"}}}
"""


@pytest.fixture(scope="module")
def stack(cluster, fleet, tmp_path_factory):
    file = write_files(tmp_path_factory.mktemp("services"), {"compose.yaml": STACK})
    built = cluster.cli("template", "build", "pair", "--compose", file, check=True, timeout=900)
    return built.stdout.decode().strip()


@pytest.fixture
def box(fleet, stack):
    with fleet.sandbox(template=stack, env={"SHARED": "all"}) as box:
        yield box


def test_the_size_follows_from_the_limits_unless_it_is_given(fleet, stack, box):
    assert (box.status().cpus, box.status().memory) == (1, 512 + 64 + 192)
    assert output(box, "cat /sys/fs/cgroup/cpu.max", service="web") == "25000 100000\n"
    assert fleet.warm_template("pair", 0).memory == 768
    job = fleet.submit("true", template=stack, memory="2G")
    assert (job.cancel().memory, job.status().cpus) == (2048, 1)


def test_a_command_has_the_containers_user_variables_and_folder(box):
    ask = "echo $(id -u) $(id -G) $PWD $HOSTNAME $(hostname) $ROLE $KEPT $SHARED ${COMPOSE_FILE:-}"
    assert output(box, ask, service="app") == "65534 65534 77 /tmp the-app the-app app own all\n"
    changed = output(box, ask, service="app", user="0", cwd="below", env={"ROLE": "other"})
    assert changed == "0 0 77 /tmp/below the-app the-app other own all\n"
    assert "httpd" not in output(box, "ps", service="app")
    assert output(box, "pwd; docker compose ps --services") == "/workspace\napp\nweb\n"


def test_timeouts_signals_input_and_terminals_behave_as_elsewhere(box):
    assert box.exec("setsid sleep 777 & sleep 777", service="app", timeout=3).timed_out
    assert "777" not in output(box, "ps", service="app")
    process = box.spawn("trap 'echo caught; exit 3' TERM; echo ready; sleep 777 & wait", service="app")
    assert next(iter(process.logs(follow=True))).data == b"ready\n"
    process.signal(signal.SIGTERM)
    assert (process.wait().exit_code, process.wait().stdout) == (3, b"ready\ncaught\n")
    assert output(box, "rev", stdin="abc\n", service="app") == "cba\n"
    assert (
        box.spawn("tty; stty size", terminal=(9, 70), service="app").wait().stdout
        == b"/dev/pts/0\r\n9 70\r\n"
    )
    assert box.exec(["nonesuch"], service="app").exit_code == 127
    end = box.exec("exec dd if=/dev/zero of=/dev/null bs=100M count=1", service="app")
    assert (end.exit_code, "raise the service's limit" in end.reason) == (137, True)


def test_files_are_the_containers_and_its_links_stay_inside(box, tmp_path):
    box.write("deep/note", "text", service="app")
    assert output(box, "stat -c '%u %n' /tmp/deep/note", service="app") == "65534 /tmp/deep/note\n"
    for elsewhere in ("web", None):
        with pytest.raises(NotFound):
            box.stat("/tmp/deep/note", service=elsewhere)
    box.write("/etc/motd", "the VM's")
    output(box, "mkdir own; ln -s /etc/motd own/link; head -c 3145728 /dev/zero > deep/large", service="app")
    assert box.read("own/link", service="app") == b"from the image\n"
    box.download("deep", tmp_path / "out", service="app")
    box.upload(tmp_path / "out", "/copy", service="web")
    assert output(box, "cat /copy/note; wc -c < /copy/large", service="web") == f"text{3 << 20}\n"


@pytest.mark.parametrize("port", [80, 81])
def test_a_port_needs_no_publishing(box, port):
    with box.forward(port, service="web") as local:
        assert httpx.get(f"{local.url}/motd", trust_env=False).text == "from the image\n"


def test_a_preview_reaches_a_service(box):
    with visitor() as http:
        assert http.get(f"{box.url(81, service='web')}/motd").text == "from the image\n"
        assert http.get(box.url(81, service="db")).text == "Nothing answers on port 81 of the service db.\n"


def test_a_service_that_cannot_be_entered_is_named_and_a_restarted_one_is_found(box):
    assert box.exec("true", service="db").reason == "cannot enter the service db: the services are app, web"
    with pytest.raises(InvalidRequest, match="the services are app, web"):
        box.read("/etc/motd", service="db")
    running = box.spawn("sleep 777", service="app")
    container = output(box, "docker ps -qf name=app").strip()
    output(box, f"docker pause {container}")
    assert "paused" in box.exec("true", service="app").reason
    output(box, f"docker unpause {container} && docker kill {container}")
    assert running.wait().exit_code == 137
    wait_until(lambda: "it is not running" in box.exec("true", service="app").reason, "the record of its end")
    output(box, f"docker start {container}")
    assert output(box, "echo $ROLE", service="app") == "app\n"


def test_a_job_has_its_inputs_secrets_and_artifacts_in_the_service(cluster, fleet, stack, tmp_path):
    cluster.cli("secret", "set", "KEY", input=b"a-long-secret-value", check=True)
    (tmp_path / "given").write_text("input\n")
    done = cluster.cli(
        *("run", "-t", stack, "--service", "app", "--secret", "KEY", "--input", tmp_path / "given"),
        *("--artifact", "made", "--out", tmp_path / "out", "-c", "echo $KEY $ROLE; rev given > made"),
        check=True,
        timeout=900,
    )
    assert (done.stdout, (tmp_path / "out/made").read_text()) == (b"*** app\n", "tupni\n")
    with pytest.raises(InvalidRequest, match=r"has no service 'db'\. Its services are: app, web"):
        fleet.submit("true", template=stack, service="db")


def test_a_checkout_replaces_the_repository_in_the_service(cluster, box, tmp_path):
    box.write(".git/hooks/left", "", service="app")
    flags = "--from", box.snapshot().id, "--service", "app", "--checkout", ".", "--git-history", "1"
    folder, script = (
        repository(tmp_path / "project", {"a": "new"}),
        "cat a; ls .git/HEAD; find .git -name left",
    )
    done = cluster.cli("run", *flags, "-c", script, cwd=folder, check=True, timeout=900)
    assert done.stdout == b"new.git/HEAD\n"


def test_the_sandbox_commands_take_a_service(cluster, box, tmp_path):
    (tmp_path / "note").write_text("copied")
    cluster.cli("sandbox", "cp", "--service", "app", tmp_path / "note", f"{box.id}:note", check=True)
    for verb in ("exec", "shell"):
        assert (
            cluster.cli("sandbox", verb, box.id, "--service", "app", "--", "cat", "note").stdout == b"copied"
        )


def test_a_pulled_service_that_does_not_come_up_fails_the_build_with_its_log(fleet, tmp_path):
    image = busybox_image(tmp_path / "image", cmd=["sh", "-c", "seq 1001 1090; echo no disk; exit 3"])
    with Registry(tmp_path / "registry") as registry:
        project = {"services": {"db": {"image": registry.push(image, "team/db:1"), "network_mode": "none"}}}
        result = fleet.build_template("broken", compose=project, context=tmp_path, cpus=1).wait()
    assert (result.state, result.built) == ("failed", None)
    assert "no disk" in result.reason
    assert result.reason.endswith("The service db exited with 3.")
    assert b"1001\n1002\n" in result.stderr


def test_a_service_that_never_becomes_healthy_fails_the_build_with_its_log(fleet, tmp_path):
    check = {"test": "echo not yet; false", "start_period": "1h", "start_interval": "10s", "timeout": "5m"}
    service = {"image": "busybox", "command": "sh -c 'echo loading; sleep 1000000'", "healthcheck": check}
    options = {"compose": {"services": {"db": service}}, "context": tmp_path, "ready_timeout": 120, "cpus": 1}
    result = fleet.build_template("slow", **options).wait()
    assert "waited 120 s" in result.reason
    assert result.reason.endswith("The service db is starting.")
    assert b"loading\nIts health check said: not yet\n" in result.stderr


def test_what_cannot_be_had_is_refused_by_name_before_anything_is_built(cluster, fleet, tmp_path):
    text = """
        services:
          a:
            image: busybox
            volumes: ["../outside:/a", "./link:/b", "/etc:/c", "./inside:/d"]
            deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}
          b: {image: busybox, devices: ["/dev/sda:/dev/sda"]}
        """
    file = write_files(tmp_path, {"task/compose.yaml": text, "task/inside": "", "outside": ""})
    (tmp_path / "task/link").symlink_to("../outside")
    checked = cluster.cli("template", "build", "--check", "--compose", file, "--json", timeout=900)
    causes = [each["message"] for each in json.loads(checked.stdout)["refusals"]]
    expected = ["GPU", f"{tmp_path}/outside is outside", "link is outside", "/etc is outside", "/dev/sda"]
    assert checked.returncode == 125
    assert [sum(part in cause for cause in causes) for part in expected] == [1] * len(causes), causes
    with pytest.raises(InvalidRequest, match="has 5 problems"):
        fleet.build_template("refused", compose=file)
    assert not [job for job in fleet.jobs() if job.template == "refused"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("services: {a: {image: busybox, volums: []}}", "Compose says: .*volums"),
        ("services: {a: {image: mine, x-local: true}}", "mine is not to be pulled; import it"),
        (
            "services: {a: {build: {dockerfile_inline: FROM busybox, secrets: [npmrc]}}}\n"
            "secrets: {npmrc: {file: ../npmrc}}",
            "build.secrets: .* --secret npmrc=NAME$",
        ),
    ],
)
def test_a_file_that_cannot_be_built_gives_the_cause(fleet, tmp_path, text, says):
    with pytest.raises(InvalidRequest, match=says):
        succeeded(fleet.build_template("refused", compose=write_files(tmp_path, {"compose.yaml": text})))


def test_files_are_listed_changed_searched_and_watched_as_the_containers_user(box):
    with box.watch(service="app", timeout=120) as watch:
        made = box.mkdir("made", service="app")
        assert (made.path, made.uid, next(watch).path) == ("/tmp/made", 65534, "/tmp/made")
    box.write("made/a", "TODO", service="app")
    box.move("made/a", "made/b", service="app")
    assert [each.path for each in box.search("TODO", service="app")] == ["/tmp/made/b"]
    assert [entry.name for entry in box.list("made", service="app")] == ["b"]
    for elsewhere in (None, "web"):
        with pytest.raises(NotFound):
            box.entry("/tmp/made", service=elsewhere)
    with pytest.raises(Forbidden):
        box.mkdir("/etc/made", service="app")
    box.remove("made", recursive=True, service="app")
    assert output(box, "ls /tmp", service="app") == ""
