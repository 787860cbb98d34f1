import pytest

from sandfleet_templates.agent.boot.network import GATEWAY
from tests.support.cluster import SMALL, Cluster
from tests.support.internet import need_network
from tests.support.processes import wait_until
from tests.support.registries import SUITE, Registries, sha256

INSTALL = {
    "pypi": "pip install -q tiny && python3 -c 'import tiny'",
    "npm": "npm install -s tiny && node -e \"require('tiny')\"",
    "apt": f"""rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] http://mirror.test/debian {SUITE} main' > /etc/apt/sources.list
        apt-get update >&2 && apt-get install -y tiny >&2 && tiny""",
}


@pytest.fixture(scope="module")
def registries():
    return Registries()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, registries):
    need_network()
    with Cluster(tmp_path_factory.mktemp("packages"), **registries.settings) as cluster:
        cluster.add_server()
        cluster.add_worker()
        yield cluster


@pytest.mark.parametrize(
    "registry", ["pypi", *(pytest.param(name, marks=pytest.mark.full) for name in ("apt", "npm"))]
)
def test_a_plain_install_works_and_again_with_the_registry_stopped(cluster, registries, registry):
    add = {"pypi": registries.add_wheel, "npm": registries.add_npm, "apt": registries.add_deb}[registry]
    pinned = add("tiny", "1.0.0")
    add("tiny", "2.0.0") if registry != "apt" else None
    token = cluster.add_tenant(registry, policy={"packages": {"pin": [f"{registry}:tiny==1.0.0"]}})
    with cluster.client(token=token) as fleet:
        with registries:
            first = fleet.run(INSTALL[registry], network={"packages": [registry]})
        cluster.workers[0].stop()  # so that nothing in its memory counts
        cluster.workers[0].start()
        second = fleet.run(INSTALL[registry], network={"packages": [registry]})
        for result in (first, second):
            assert result.stdout == f"tiny 1.0.0 from {registry}\n".encode(), result.stderr.decode()
            served = [
                (each.registry, each.name, each.version, each.sha256) for each in result.network.packages
            ]
            assert served == [(registry, "tiny", "1.0.0", sha256(pinned))]
        noted = [each["sha256"] for each in fleet.audit(first.id) if each["event"] == "package.served"]
        assert noted == [sha256(pinned)]


@pytest.mark.full
@pytest.mark.parametrize("registry", INSTALL)
def test_a_denied_package_fails_with_the_rule_in_the_clients_own_output(cluster, registries, registry):
    {"pypi": registries.add_wheel, "npm": registries.add_npm, "apt": registries.add_deb}[registry](
        "tiny", "1.0.0"
    )
    token = cluster.add_tenant(f"no-{registry}", policy={"packages": {"deny": [f"{registry}:tin*"]}})
    with cluster.client(token=token) as fleet, registries:
        result = fleet.run(
            INSTALL[registry].replace("install -s", "install"), network={"packages": [registry]}
        )
    assert (result.state, b"deny list" in result.stderr) == ("failed", True), result.stderr.decode()
    assert [each.name for each in result.network.packages if each.denied] == ["tiny"]


@pytest.mark.full
def test_a_job_reads_through_the_workers_login_only_while_its_tenant_is_granted_it(tmp_path):
    need_network()
    fetch = "wget -qO- http://index.test/simple/ours/"
    with Registries(login="Bearer hunter2") as private:
        private.add_wheel("ours", "1.0")
        url = private.settings["pypi_url"].replace("//", "//:hunter2@")
        with Cluster(
            tmp_path, pypi_url=url, egress_proxy="none", package_hosts='{"pypi": ["index.test"]}'
        ) as cluster:
            cluster.add_server()
            cluster.add_worker()
            with cluster.client(token=cluster.add_tenant("team", private_packages=["pypi"])) as fleet:
                granted = fleet.run(fetch, network={"packages": ["pypi"]}, **SMALL)
                cluster.call("PATCH", "/v1/tenants/team", json={"private_packages": []})
                refused = fleet.run(fetch, network={"packages": ["pypi"]}, **SMALL)
    assert b"ours-1.0-py3-none-any.whl" in granted.stdout, granted.stderr
    assert (refused.state, refused.stdout) == ("failed", b"")
    assert "private_packages has pypi" in refused.network.packages[0].denied


@pytest.mark.full
def test_a_sandboxs_tools_follow_its_network_and_its_connections_to_the_cache_are_cut(tmp_path):
    need_network()
    hold = f"import socket; s = socket.create_connection(('{GATEWAY}', 80)); print(flush=True); s.recv(1)"
    settings = "cat /etc/xdg/pip/pip.conf /etc/apt/apt.conf.d/99sandfleet /etc/sandfleet/ca.pem /etc/npmrc"
    with Registries() as registries, Cluster(tmp_path, **registries.settings) as cluster:
        registries.add_wheel("tiny", "1.0.0")
        registries.add_deb("tiny", "1.0.0")
        cluster.add_server()
        cluster.add_worker()
        with cluster.client() as fleet, fleet.sandbox(idle_timeout=0) as box:
            box.set_network({"packages": ["pypi", "apt", "npm"]})
            for registry in ("pypi", "apt"):
                result = box.exec(INSTALL[registry])
                assert result.stdout == f"tiny 1.0.0 from {registry}\n".encode(), result.stderr.decode()
            holding = box.spawn(["python3", "-c", hold])
            wait_until(lambda: any(holding.logs()), "the connection", 120)
            box.set_network(None)
            assert b"ConnectionResetError" in holding.wait(120).stderr
            assert box.exec(f"{settings}; env | grep -i cert").stdout == b""
            assert b"Sandfleet" not in box.read("/etc/ssl/certs/ca-certificates.crt")
            assert box.exec("pip download --retries 0 tiny").exit_code
