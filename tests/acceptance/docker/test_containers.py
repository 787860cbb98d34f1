"""Docker in the stock template: its containers have what the job has, and no more."""

import json
from contextlib import contextmanager
from pathlib import Path

import pip
import pytest

from tests.acceptance.docker.conftest import KEY, PLAIN
from tests.support.containers import DOCKER, busybox_image, docker_archive
from tests.support.oci import needs_image_tools
from tests.support.registries import sha256
from tests.support.stacks import SMALL_BUILD, output, succeeded

pytestmark = [
    pytest.mark.full,
    needs_image_tools,
    pytest.mark.xdist_group("docker"),
]

BUSYBOX, TOOLS = "images.test/busybox:1", "images.test/tools:1"
NETWORK = {"allow": ["a.test", "api.test"], "packages": ["hub", "pypi", "apt"]}
GRANTED = {"network": NETWORK, "secrets": ["KEY", "PLAIN"], "idle_timeout": 0}
CALL = 'curl -sS -H "Authorization: Bearer $KEY" https://api.test/'
COMPOSE = f"""
services:
  web:
    image: {BUSYBOX}
    command: sh -c 'echo served > /tmp/index.html; exec httpd -f -h /tmp'
    ports: ["8080:80"]
    healthcheck: {{test: "wget -qO- localhost", interval: 5s, timeout: 60s, retries: 20}}
  client:
    build: .
    depends_on: {{web: {{condition: service_healthy}}}}
"""


def last_key(world):
    return world.internet.https.requests.pop()[1]["authorization"]


@contextmanager
def restarted(worker, **settings):
    def restart(new):
        worker.stop()
        worker.settings = new
        worker.start()

    restart((usual := worker.settings) | settings)
    try:
        yield
    finally:
        restart(usual)


@pytest.fixture(scope="module")
def box(fleet):
    with fleet.sandbox(**DOCKER, **GRANTED) as box:
        yield box


def test_a_job_pulls_builds_and_composes_with_no_network_but_the_registry(fleet, world, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "Dockerfile").write_text(
        "FROM images.test/other:1\nRUN echo built > /a\nCMD cat /a; wget -qO- web"
    )
    script = """
        docker info --format '{{.Driver}}'
        docker compose build >&2 && docker compose run --rm client && curl -s localhost:8080
    """
    inputs = list(tmp_path.iterdir())
    result = fleet.run(
        script, inputs=inputs, network={"packages": ["hub"]}, user="user", timeout="20m", **DOCKER
    )
    assert result.stdout.split() == [b"overlay2", b"built", b"served", b"served"], result.stderr.decode()
    pulled = {(each.name, each.version, f"sha256:{each.sha256}") for each in result.network.packages}
    assert {(name, "1", world.busybox.descriptor["digest"]) for name in ("busybox", "other")} <= pulled
    assert [each.host for each in result.network.decisions if each.allowed] == []


def test_a_refused_pull_and_a_push_say_why(fleet, box):
    denied = box.exec("docker pull images.test/busybox:2")
    assert (denied.exit_code, b"hub:busybox==2 is on the tenant's deny list" in denied.stderr) == (1, True)
    mine = "images.test/mine:1"
    pushed = box.exec(f"docker pull {BUSYBOX} && docker tag {BUSYBOX} {mine} && docker push {mine}")
    assert (pushed.exit_code, b"the package cache is read-only" in pushed.stderr) == (1, True), pushed.stderr


def test_a_container_cannot_reach_a_server_that_the_policy_leaves_out(fleet, world):
    internet = world.internet
    port = internet.echo.port
    tries = f"""
        wget -qO- http://a.test/
        wget -qO- http://b.test/ || echo no other name
        nc a.test {port} < /dev/null || echo no other port
        wget -qO- --header 'Host: b.test' http://a.test/ || echo no other site
    """
    script = f"""
        docker run --rm {BUSYBOX} sh -c "$TRIES"
        docker run --rm --privileged --network host {BUSYBOX} sh -c "$TRIES"
        printf '%s\\n' 'FROM {BUSYBOX}' 'RUN <<END cat > /tries && sh /tries > /got' "$TRIES" END > Dockerfile
        docker build -o out . >&2 && cat out/got
    """
    internet.http.requests.clear()
    network = {"allow": ["a.test"], "packages": ["hub"]}
    result = fleet.run(script, env={"TRIES": tries}, network=network, timeout="20m", **DOCKER)
    expected = [internet.address, "no other name", "no other port", "no other site"]
    assert result.stdout.decode().splitlines() == 3 * expected, result.stderr.decode()
    assert [headers["host"] for _, headers, _ in internet.http.requests] == 3 * ["a.test"]
    assert internet.echo.connections == 0
    denied = {(each.host, each.port) for each in result.network.denied}
    assert {("b.test", None), ("a.test", port), ("b.test", 80)} <= denied


def test_a_container_has_the_secrets_unless_it_sets_their_names_itself(box, world):
    output(box, f"docker run -d --name own -e KEY=its-own {BUSYBOX} sleep 3600")
    digest = sha256(PLAIN.encode())
    show = """sh -c 'echo "$KEY"; printf %s "$PLAIN" | sha256sum'"""
    assert output(box, f"docker exec -u nobody own {show}").split() == ["its-own", digest, "-"]
    output(box, ["docker", "run", "--rm", "-u", "nobody", TOOLS, "sh", "-c", CALL])
    assert last_key(world) == f"Bearer {KEY}"
    assert "PLAIN" not in output(box, "docker inspect own")
    assert output(box, "docker diff own") == ""
    assert box.exec("cat /dev/.containers/environment.json", user="nobody").exit_code == 1


def test_a_run_step_has_the_cache_and_the_secrets_and_leaves_nothing_of_them_in_its_image(box, world):
    step = f'apt-get update && apt-get download tiny && {CALL} && test -n "$PLAIN"'
    box.write("app/Dockerfile", f"FROM {TOOLS}\nRUN {step}\n")
    output(box, "docker build -t app app")
    assert last_key(world) == f"Bearer {KEY}"
    [image] = json.loads(output(box, "docker inspect app"))
    assert [each.partition("=")[0] for each in image["Config"]["Env"]] == ["PATH"]
    layer = image["GraphDriver"]["Data"]["UpperDir"]
    assert box.read(f"{layer}/tiny_1.0_all.deb") == world.mirror.files["/debian/pool/main/tiny_1.0_all.deb"]
    assert "sandfleet" not in output(box, ["find", layer])
    assert box.exec(["grep", "-rE", "of two lines|sandfleet|BEGIN CERTIFICATE", layer]).exit_code == 1


def test_pip_in_a_container_trusts_the_cache(box):
    """It borrows the VM's Python and our pip."""
    box.upload(Path(pip.__file__).parent, "/opt/pip")
    mounts = " ".join(f"-v {path}:{path}:ro" for path in ("/usr", "/lib", "/lib64", "/opt"))
    install = "python3 /opt/pip install -q --target /site --index-url https://registry.test/pypi/simple tiny"
    ran = output(box, f"docker run --rm {mounts} {BUSYBOX} sh -c '{install} && python3 /site/tiny.py'")
    assert ran == "tiny 1.0 from pypi\n"


def test_an_images_own_authorities_stay_and_its_links_lead_to_no_file_of_the_vm(box, tmp_path):
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    image = busybox_image(tmp_path / "own", {bundle: "its own authority\n"})
    box.upload(docker_archive(image, "own:1", tmp_path / "own.tar"), "own.tar")
    box.write("/root/private", "a file of the VM\n")
    box.write("linked/Dockerfile", f"FROM own:1\nRUN ln -sf /root/private {bundle}\n")
    output(box, "docker load -i own.tar && docker build -t linked linked")
    own, linked = (
        output(box, f"docker run --rm {name} sh -c 'cat $SSL_CERT_FILE'") for name in ("own:1", "linked")
    )
    assert own == box.read("/etc/sandfleet/ca.pem").decode() + "its own authority\n"
    assert ("a file of the VM" in linked, linked.count("BEGIN CERTIFICATE") > 50) == (False, True)


def test_a_container_that_fills_the_memory_is_killed_and_the_vm_lives(box):
    assert box.exec(f"docker run --rm {BUSYBOX} tail /dev/zero").exit_code == 137
    assert output(box, f"docker run --rm {BUSYBOX} echo alive") == "alive\n"


def test_images_volumes_and_containers_outlive_the_memory_and_secrets_do_not(fleet):
    with fleet.sandbox(disk="256M", **DOCKER, **GRANTED) as box:
        box.write("Dockerfile", f'FROM {BUSYBOX}\nRUN test -n "$PLAIN"\n')
        output(
            box,
            "docker build -t app . && docker run -d --name db --restart always -v data:/data app sleep 3600",
        )
        output(box, "docker exec db sh -c 'echo a-row > /data/rows; echo change > /changed'")
        snapshot = box.snapshot()
    script = """
        docker exec db sh -c 'cat /data/rows /changed; echo "[$PLAIN]"; wget -qO- a.test || echo offline'
        grep -o -z -a -F -e 'of two lines' -e a-row /dev/vdc | sort -z -u | tr '\\0' '\\n'
    """
    result = fleet.run(script, from_=snapshot.id, disk_only=True, timeout="20m")
    assert result.stdout.split() == [b"a-row", b"change", b"[]", b"offline", b"a-row"], result.stderr.decode()


def test_a_running_container_gets_the_trust_of_each_job_that_takes_its_vm(fleet, world, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        f"FROM docker\nRUN start-docker && docker pull {TOOLS} && docker save -o /saved.tar {TOOLS}\n"
        "RUN chmod 644 /saved.tar\nUSER user\n"
    )
    # What the container's first process runs has the variables with which it started.
    serve = "mkfifo /in /out; sh /in > /out 2>&1; exec sleep 1000000"
    start = f"docker load -i /saved.tar && docker run -d --name app {TOOLS} sh -c '{serve}'"
    options = {"dockerfile": tmp_path / "Dockerfile", "context": tmp_path, "network": {"packages": ["hub"]}}
    built = fleet.build_template("stack", start=start, **options).wait()
    assert built.state == "succeeded", (built.reason, built.stderr.decode())
    first = "docker exec -i app sh -c 'until test -p /out; do sleep 1; done; cat /out & cat > /in; wait'"
    with fleet.sandbox(template="stack", memory="1G", **GRANTED) as box:
        served = output(box, first, stdin="curl -sS https://registry.test/pypi/simple/tiny/; echo [$KEY]")
        assert ("tiny-1.0" in served, served.endswith("[]\n")) == (True, True), served
        output(box, ["docker", "exec", "app", "sh", "-c", CALL])
        assert last_key(world) == f"Bearer {KEY}"
        snapshot = box.snapshot()
    look = 'echo "[$KEY]"; cat /dev/.sandfleet/ca.pem $APT_CONFIG; readlink $SSL_CERT_FILE'
    later = fleet.run(["docker", "exec", "app", "sh", "-c", look], from_=snapshot.id, timeout="10m")
    assert later.stdout.split() == [b"[]", b"/etc/ssl/certs/ca-certificates.crt"], later.stderr.decode()


def test_a_saved_stacks_services_have_the_network_of_each_job_and_no_more(fleet, world, tmp_path):
    succeeded(fleet.import_template("small", world.busybox.folder, **SMALL_BUILD))
    idle = {"image": "small", "command": "sleep 1000000"}
    services = {"open": idle, "inner": idle | {"networks": ["inner"]}}
    project = {"services": services, "networks": {"inner": {"internal": True}}}
    stack = succeeded(fleet.build_template("two", compose=project, context=tmp_path, cpus=1, memory="1G"))
    tries = "for host in a.test b.test; do wget -qO- http://$host/ || echo refused; done"
    world.internet.http.requests.clear()
    with fleet.sandbox(template=stack, network={"allow": ["a.test"]}) as box:
        assert output(box, tries, service="open").split() == [world.internet.address, "refused"]
        assert output(box, tries, service="inner").split() == ["refused", "refused"]
    assert fleet.run(tries, template=stack, service="open").stdout.split() == [b"refused", b"refused"]
    assert [headers["host"] for _, headers, _ in world.internet.http.requests] == ["a.test"]


def test_the_daemon_and_a_running_container_follow_a_change_of_network(fleet):
    fetch = ["docker", "exec", "app", "curl", "-sS", "https://registry.test/pypi/simple/tiny/"]
    with fleet.sandbox(**DOCKER, idle_timeout=0) as box:
        assert box.exec(["docker", "pull", TOOLS]).exit_code
        box.set_network({"packages": ["hub"]})
        output(box, ["docker", "run", "-d", "--name", "app", TOOLS, "sleep", "3600"])
        box.set_network(None)
        assert output(box, "docker exec app cat /dev/.sandfleet/ca.pem") == ""
        box.set_network({"packages": ["pypi"]})
        assert "tiny-1.0" in output(box, fetch)


def test_a_name_without_a_host_is_pulled_once_the_operator_names_the_host_that_was_denied(
    cluster, fleet, world
):
    refused = fleet.run("docker pull busybox:1", **DOCKER)
    [host] = {each.host for each in refused.network.denied if f"//{each.host}/" in refused.stderr.decode()}
    world.hub.push(world.busybox, "library/busybox:1")
    [worker], registries = cluster.workers, world.hub.settings(url=f"https://{host}")["registries"]
    with restarted(worker, registries=json.dumps(registries)):
        result = fleet.run("docker pull busybox:1", network={"packages": ["hub"]}, **DOCKER)
    assert result.state == "succeeded", result.stderr.decode()
    assert {each.name for each in result.network.packages} == {"library/busybox"}
