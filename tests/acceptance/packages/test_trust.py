"""The gateway's authority is part of a machine, and of nothing that is made from it."""

import pytest

from tests.support.cluster import SMALL
from tests.support.templates import built

PYPI = {"packages": ["pypi"]}
AUTHORITY = "cat /etc/sandfleet/ca.pem"


def fetches(world, box, prefix, **options):
    done = box.exec(f"{prefix} curl -fsS {world.pypi.site}simple/trusted/", **options)
    return b"trusted-1.0-py3-none-any.whl" in done.stdout or done.stderr.decode()


def test_trust_needs_no_variable_and_is_the_tenants_own(cluster, fleet, world):
    world.add_wheel("trusted", "1.0")
    with fleet.sandbox(network=PYPI, idle_timeout=0) as box:
        assert fetches(world, box, "env -i", user="nobody") is True
        assert box.exec("sudo printenv NODE_EXTRA_CA_CERTS").stdout == b"/etc/sandfleet/ca.pem\n"
        ours = box.exec(AUTHORITY).stdout
    with cluster.client(token=cluster.add_tenant("stranger")) as stranger:
        theirs = stranger.run("cat /etc/ssl/certs/ca-certificates.crt", network=PYPI, **SMALL).stdout
    assert (theirs.count(b"BEGIN CERTIFICATE"), ours in theirs) == (1, False)


@pytest.mark.full
def test_trust_outlasts_the_systems_own_tools_a_move_to_another_worker_and_a_fork(cluster, fleet, world):
    world.add_wheel("trusted", "1.0")
    with fleet.sandbox(network=PYPI, idle_timeout=0) as box:
        assert box.exec("update-ca-certificates", timeout="10m").exit_code == 0
        assert box.exec("grep -c Sandfleet /etc/ssl/certs/ca-certificates.crt").stdout == b"0\n"  # it is new
        box.freeze()
        first = cluster.workers[-1]
        first.stop()
        cluster.add_worker(slots=4, memory="6G")
        assert fetches(world, box, "env -i") is True
        [child] = box.fork(1)
        with child:
            assert fetches(world, child, "env -i") is True


@pytest.mark.full
def test_a_built_template_has_none_of_it(cluster, fleet, world, tmp_path):
    world.add_wheel("trusted", "1.0")
    fetch = f"env -i curl -fsS {world.pypi.site}simple/trusted/"
    dockerfile = f"""FROM code
        RUN {fetch}
        RUN update-ca-certificates && {fetch} && echo fund=false >> /etc/npmrc
    """
    built(cluster, "clean", tmp_path, dockerfile, "--memory=512M")
    script = """
        find /etc /usr/local/share /usr/etc /usr/local/etc -iname '*sandfleet*' -o -lname '*sandfleet*' | sort
        find /etc/ssl -xtype l; sort /etc/ssl/certs/ca-certificates.crt | sha256sum; cat /etc/npmrc
    """
    stock, result = fleet.run(script), fleet.run(script, template="clean")
    assert result.stdout == stock.stdout + b"fund=false\n"
