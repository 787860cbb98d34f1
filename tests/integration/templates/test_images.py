"""What the builds put into their images, read with debugfs. Booting them is the workers' part."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from sandfleet.errors import HostError, InvalidRequest
from sandfleet.models.local import config
from sandfleet_templates import debian, ext4, kit, stock, system
from sandfleet_templates.kit import layer
from sandfleet_templates.progress import silent
from sandfleet_templates.stock import install
from sandfleet_templates.tree import Owner, Tree


def debugfs(image, request):
    argv = [system.program("debugfs"), "-R", request, image]
    return subprocess.run(argv, capture_output=True, check=True, text=True, errors="replace").stdout


def listing(image, folder):
    """Name to (permissions, uid, gid)."""
    rows = (line.split("/") for line in debugfs(image, f'ls -p "{folder}"').splitlines() if line)
    return {
        name: (int(mode, 8) & 0o7777, int(uid), int(gid))
        for _, inode, mode, uid, gid, name, *_ in rows
        if inode != "0" and name not in (".", "..")
    }


def scraps(cache):
    return list(cache.glob("*/.scratch-*")) + list(cache.glob("stock/*/.scratch-*"))


@pytest.fixture(scope="module")
def shared_layer():
    return layer.ensure_layer(config.cache(), None, silent)


@pytest.fixture
def cache(tmp_path, shared_layer):
    """A cache of the test's own that needs no download."""
    (tmp_path / "cache/layer").mkdir(parents=True)
    subprocess.run(["cp", "-a", "--reflink=auto", shared_layer.path, tmp_path / "cache/layer"], check=True)
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path / "cache")


@pytest.fixture
def agent(tmp_path, monkeypatch):
    (tmp_path / "agent").mkdir()
    monkeypatch.setattr(kit, "AGENT", tmp_path / "agent")
    return tmp_path / "agent/__main__.py"


@pytest.fixture
def dead_mirror():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://user:hunter2@127.0.0.1:{reserved.getsockname()[1]}/debian"


def test_an_image_has_the_owners_that_it_is_given_and_passes_fsck(tmp_path):
    tree = Tree(tmp_path / "tree", {'a dir/say "hi"': Owner(70000, 42)})
    tree.write('a dir/say "hi"', "hi", 0o2750)
    tree.link("a dir/link", 'say "hi"')
    if os.geteuid() == 0:
        for path in [tree.path, *tree.path.rglob("*")]:
            mode = path.stat().st_mode
            os.lchown(path, 1234, 1234)
            path.chmod(mode)
    ext4.write_image(tree, tmp_path / "image")
    assert listing(tmp_path / "image", "/") == {"a dir": (0o755, 0, 0)}
    assert listing(tmp_path / "image", "/a dir") == {'say "hi"': (0o2750, 70000, 42), "link": (0o777, 0, 0)}
    subprocess.run([shutil.which("e2fsck", path=system.search_path()), "-fn", tmp_path / "image"], check=True)


def test_a_changed_agent_makes_a_new_kit_without_a_download(cache, agent, dead_mirror):
    agent.write_text("print(1)")
    first = kit.ensure_kit(cache, mirror=dead_mirror)
    assert kit.cached_kit(cache) == first
    agent.write_text("print(2)")
    assert kit.cached_kit(cache) is None
    second = kit.ensure_kit(cache, mirror=dead_mirror)

    package = "/usr/lib/python3.11/sandfleet_agent"
    assert debugfs(first.tools, f"cat {package}/__main__.py") == "print(1)"
    assert debugfs(second.tools, f"cat {package}/__main__.py") == "print(2)"
    assert "__main__.cpython-311.pyc" in listing(second.tools, f"{package}/__pycache__")
    assert "os.cpython-311.pyc" in listing(second.tools, f"{package}/../__pycache__")
    content = b"".join(file.read_bytes() for file in (second.kernel, second.initramfs, second.tools))
    assert content.startswith(b"\x7fELF")
    assert hashlib.sha256(content).hexdigest() == second.digest != first.digest


def test_an_agent_with_a_syntax_error_is_named(cache, agent):
    agent.write_text("def (")
    with pytest.raises(HostError, match=r"does not compile.*__main__\.py.*SyntaxError"):
        kit.ensure_kit(cache)
    assert not scraps(cache)


def test_base_is_the_same_whatever_the_umask(cache):
    umask = os.umask(0o077)
    try:
        image = stock.ensure_stock("base", cache)
    finally:
        os.umask(umask)
    root = listing(image.path, "/")
    assert (root["tmp"], root["workspace"], root["usr"]) == ((0o1777, 0, 0), (0o755, 0, 0), (0o755, 0, 0))
    assert listing(image.path, "/etc")["passwd"] == (0o644, 0, 0)
    assert {"sh", "cat", "busybox"} <= listing(image.path, "/bin").keys()
    assert image.digest == hashlib.sha256(image.path.read_bytes()).hexdigest()
    assert image.env.keys() == {"PATH", "LANG"}


FIRST_TOOLS = "python pip node npm npx git curl ps"
MORE_TOOLS = "corepack cc c++ make pkg-config sudo jq rg unzip zip xz zstd patch less file wget ssh rsync ip"


@pytest.mark.parametrize(
    ("version", "suite", "minor", "tools"),
    [
        pytest.param(1, "bookworm", 11, FIRST_TOOLS, marks=pytest.mark.full, id="1"),
        pytest.param(2, "trixie", 13, f"{FIRST_TOOLS} {MORE_TOOLS}", id="2"),
    ],
)
def test_code_has_its_tools_and_nothing_of_the_host(version, suite, minor, tools):
    image = stock.ensure_stock("code", config.cache(), version=version).path
    assert set(tools.split()) <= listing(image, "/usr/bin").keys()
    assert f"__init__.cpython-3{minor}.pyc" in listing(
        image, f"/usr/lib/python3.{minor}/ensurepip/__pycache__"
    )
    sources = [line.split()[2:] for line in debugfs(image, "cat /etc/apt/sources.list").splitlines()]
    assert sources == [[suite + kind, "main"] for kind in ("", "-updates", "-security")]
    assert "BEGIN CERTIFICATE" in debugfs(image, "cat /etc/ssl/certs/ca-certificates.crt")
    assert listing(image, "/etc")["shadow"] == (0o640, 0, 42)
    assert listing(image, "/usr/bin")["passwd"] == (0o4755, 0, 0)
    assert "resolv.conf" in listing(image, "/etc")
    assert debugfs(image, "cat /etc/resolv.conf") == ""
    assert debugfs(image, "cat /etc/hostname") == "sandfleet\n"
    assert not [name for name in listing(image, "/etc/apt/apt.conf.d") if "mmdebstrap" in name]


@pytest.mark.parametrize("mirror", ["", "deb http://mirror.test/debian trixie main"])
def test_a_host_that_is_older_than_the_suite_still_gives_it_updates(tmp_path, mirror):
    tree = Tree(tmp_path)
    tree.write("etc/apt/sources.list", "deb [signed-by=/of/the/host] http://debian.test/debian trixie main\n")
    hook = ["sh", "-c", debian._SOURCES_HOOK, "sh", tmp_path]
    subprocess.run(hook, env={**os.environ, "MIRROR_SOURCE": mirror}, check=True)
    debian.remove_host_traces(tree)
    assert (tmp_path / "etc/apt/sources.list").read_text().splitlines() == [
        "deb http://debian.test/debian trixie main",
        "deb http://debian.test/debian trixie-updates main",
        "deb http://debian.test/debian-security trixie-security main",
    ]


def test_an_unreachable_mirror_is_named_without_its_password(tmp_path, dead_mirror):
    with pytest.raises(
        HostError, match=r"Cannot download from the Debian mirror http://127\.0\.0\.1"
    ) as raised:
        kit.ensure_kit(tmp_path, mirror=dead_mirror)
    assert "hunter2" not in str(raised.value)
    assert {path.name for path in tmp_path.glob("*/*")} == {".lock"}


def test_a_mirror_that_is_no_url_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="is not a URL"):
        kit.ensure_kit(tmp_path, mirror="mirror.test")


@pytest.mark.parametrize("megabytes", [1, 100])
def test_a_full_disk_is_named_and_emptied_again(tmp_path, shared_layer, megabytes):
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "tmpfs", tmp_path]).returncode:
        pytest.skip("this user cannot mount a small disk in a namespace")
    code = """
import os, pathlib, shutil, subprocess, sys
from sandfleet_templates import kit
cache, layer, spare = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3]) * 2**20
subprocess.check_call(["mount", "-t", "tmpfs", "tmpfs", cache])
shutil.copytree(layer, cache / "layer" / layer.name, symlinks=True)
subprocess.check_call(["mount", "-o", f"remount,size={shutil.disk_usage(cache).used + spare}", cache])
try:
    kit.ensure_kit(cache)
except Exception as error:
    print(type(error).__name__, error, os.listdir(cache / "kit"))
"""
    argv = [*private, sys.executable, "-c", code, tmp_path, shared_layer.path, str(megabytes)]
    output = subprocess.check_output(argv, text=True)
    assert re.fullmatch(rf"HostError .* the disk that holds {tmp_path}/kit is full.* \['.lock'\]\n", output)


@pytest.mark.full
@pytest.mark.parametrize("suite", [debian.SUITE, debian.TRIXIE])
def test_a_vm_installs_packages_where_no_chroot_is_allowed(tmp_path, suite):
    selection = debian.Selection(
        ["procps", "passwd"], suite=suite, script="useradd --create-home --uid 1234 some"
    )
    tree = install.install_in_vm(selection, tmp_path, config.cache(), silent)
    assert tree.owners["home/some"].uid == 1234
    status = (tree.path / "var/lib/dpkg/status").read_text()
    assert "Package: procps\n" in status
    assert set(re.findall(r"^Status: (.*)", status, re.MULTILINE)) == {"install ok installed"}
    assert tree.owners["etc/shadow"] == Owner(0, 42)
    assert (tree.path / "usr/bin/passwd").stat().st_mode & 0o7777 == 0o4755
