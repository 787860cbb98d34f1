"""Images that are whole systems. Each takes minutes to make."""

import re
import socket
import struct

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.local.config import cache
from sandfleet_templates import debian
from sandfleet_templates.progress import silent
from sandfleet_templates.stock.install import install
from sandfleet_workers.vm.kvm import kvm_obstacle
from tests.support.cluster import SMALL, Embedded
from tests.support.oci import tool
from tests.support.processes import wait_until
from tests.support.templates import built, template

SERVICE = """\
FROM system
RUN useradd --system web
COPY <<EOF /etc/systemd/system/web.service
[Service]
User=web
ExecStart=/bin/busybox httpd -f -p 8000 -h /srv
[Install]
WantedBy=multi-user.target
EOF
RUN echo served > /srv/index.html && systemctl enable web
"""
AS_ROOT = """
    set -e
    busybox wget -qO- http://127.0.0.1:8000/
    systemctl restart web; ps -o user= -C busybox; cat /proc/1/comm
    journalctl -u web | grep -q Started
    nft add table inet t; nft add chain inet t c '{ type filter hook input priority 0; }'
    nft add rule inet t c tcp dport 8000 reject with tcp reset
    busybox wget -qO- http://127.0.0.1:8000/ || echo rejected
    modprobe dummy
"""


@pytest.mark.full
def test_root_can_mount_a_loop_device(fleet):
    script = (
        "truncate -s 4M fs; mke2fs -F fs >&2; mkdir m; mount -o loop fs m && grep -c /dev/loop /proc/mounts"
    )
    result = fleet.run(script, **SMALL)
    assert result.stdout == b"1\n", result.stderr


def test_a_sandbox_without_a_desktop_says_so(fleet):
    with fleet.sandbox(**SMALL) as box, pytest.raises(InvalidRequest, match="use the template `desktop`"):
        box.screenshot()


@pytest.mark.full
def test_a_systemd_service_answers_in_a_job_and_root_has_nftables(cluster, fleet, tmp_path):
    packages = debian.Selection(("busybox", "kmod", "nftables", "procps", "systemd"))
    (tmp_path / "work").mkdir()
    tree = install(packages, tmp_path / "work", cache(), silent)
    tool("tar", "-cf", tmp_path / "root.tar", "--owner=0", "--group=0", "-C", tree.path, ".")
    template(cluster, "import", "system", tmp_path / "root.tar")
    ready = ["--ready", "busybox wget -qO- http://127.0.0.1:8000/"]
    built(cluster, "service", tmp_path / "context", SERVICE, "--systemd", *ready, "--memory=512M")
    result = fleet.run(AS_ROOT, template="service")
    assert (result.exit_code, result.stdout) == (0, b"served\nweb\nsystemd\nrejected\n"), result.stderr

    ids = "cat /etc/machine-id; journalctl -n 1 -o export | sed -n s/^_MACHINE_ID=//p"
    first = fleet.run(ids, template="service", after="freeze")
    clones = [first, fleet.run(ids, template="service"), fleet.run(ids, from_=first.id)]
    seen = [each.stdout.split() for each in clones]
    assert [file for file, _ in seen] == [journal for _, journal in seen]
    assert len({file for file, _ in seen}) == 3


@pytest.mark.full
def test_a_window_on_the_desktop_takes_clicks_and_keys(cluster, fleet, tmp_path):
    with fleet.sandbox(template="desktop", idle_timeout=0) as box:
        empty = box.screenshot()
        for name, place in (("left", "+0+0"), ("right", "+640+0")):
            box.spawn(["xterm", "-T", name, "-geometry", place, "-e", f"cat > {name}"])
            assert box.exec(["xdotool", "search", "--sync", "--onlyvisible", "--name", name]).exit_code == 0
        box.click(100, 100)
        box.type("Hello, -desktop- $HOME\nsecond")
        box.press("Return")
        wait_until(lambda: box.read("left").endswith(b"second\n"), "the typed text")
        assert (box.read("left"), box.read("right")) == (b"Hello, -desktop- $HOME\nsecond\n", b"")
        with pytest.raises(InvalidRequest, match="No such key"):
            box.press("Retrun")

        cluster.cli("sandbox", "screenshot", box.id, "--out", tmp_path / "screen.png", check=True)
        picture = (tmp_path / "screen.png").read_bytes()
        assert (picture[1:4], struct.unpack(">II", picture[16:24]), picture != empty) == (
            b"PNG",
            (1280, 800),
            True,
        )
        with box.forward(5900) as local, socket.create_connection((local.host, local.port)) as vnc:
            assert re.fullmatch(rb"RFB 003\.\d+\n", vnc.recv(12))
        assert b"Firefox" in box.exec("firefox-esr --version").stdout


@pytest.mark.full
def test_tenants_share_no_running_desktop(cluster, fleet):
    with cluster.client(token=cluster.add_tenant("neighbour")) as neighbour:
        runs = [
            each.run("stat -c %y /tmp/.X0-lock", template="desktop") for each in (fleet, fleet, neighbour)
        ]
    started = [each.stdout for each in runs]
    assert ([each.exit_code for each in runs], list(map(started.index, started))) == ([0, 0, 0], [0, 0, 2])


@pytest.mark.full
@pytest.mark.skipif(bool(kvm_obstacle()), reason="under emulation, each start of Firefox takes many minutes")
def test_each_clone_of_the_desktop_has_a_browser_of_its_own(tmp_path):
    look = "xdotool search --onlyvisible --name 'Mozilla Firefox' >&2 && find ~ -name times.json"
    with Embedded(tmp_path) as embedded, embedded.client() as fleet:
        first, second = (set(fleet.run(look, template="desktop", memory="2G").stdout.split()) for _ in "ab")
    assert (bool(first), bool(second), first & second) == (True, True, set())
