"""What programs expect of a container under Docker, or of a Debian VM. Most of these share one guest."""

import io
import subprocess
import tarfile

import pytest

from sandfleet.models.spec.inputs import Input
from sandfleet_workers.attempt.jobs import read_only
from sandfleet_workers.guest import GuestContext
from sandfleet_workers.vm.driver import Shape
from tests.support.vms import ENV, chunks, holding, run, shell, started, stock

ROOT, PLAIN, NAMELESS = (GuestContext("/tmp", user) for user in ("root", "nobody", "4321"))
NAMES = "hostname; cat /etc/hostname; echo $HOSTNAME; hostname -f"

# Each is a script with its output, and holds for root and for a plain user.
FOR_ALL = {
    "address": ("hostname -i", "127.0.1.1"),
    "mtab": ("cmp /etc/mtab /proc/mounts && df / | grep -c ^overlay", "1"),
    "copy of hosts": ("cp /etc/hosts h$USER; cmp /etc/hosts h$USER && grep -c $HOSTNAME h$USER", "1"),
    "login": ("id -un > u$USER; (logname; echo $USER; echo $LOGNAME) | grep -cxf u$USER", "3"),
    "umask": ("umask", "0022"),
    "descriptors": ("ls /proc/self/fd | xargs", "0 1 2 3"),
    "blocked signals": ("grep SigBlk /proc/self/status | cut -f2", "0" * 16),
    "ignored signals": ("grep SigIgn /proc/self/status | tail -c 8", "0" * 7),
    "standard streams": ("echo a > /dev/stdout; echo b > /proc/self/fd/1; echo > /dev/stderr", "a\nb"),
    "shared folders": ("stat -c %a /tmp /dev/shm /dev/mqueue /run/lock /var/tmp | uniq", "1777"),
    "devices": ("cd /dev; stat -c %a null zero full random urandom tty ptmx fuse net/tun | uniq", "666"),
    "modules on demand": (": <> /dev/fuse; : <> /dev/net/tun; grep -cE '^(fuse|tun) ' /proc/modules", "2"),
    "terminal": ("SHELL=/bin/sh script -qc tty /dev/null | cut -c-9", "/dev/pts/"),
    "limits": ("bash -c 'ulimit -Sn; ulimit -Hn; ulimit -u; ulimit -i'", "65536\n1048576\nunlimited\n65536"),
    "inotify": ("cd /proc/sys/fs/inotify; cat max_user_watches max_user_instances", "1048576\n8192"),
    "namespaces": ("unshare --map-root-user --mount --net --pid --fork id -u", "0"),
    "size": ("nproc; lscpu | grep -c '^CPU(s): *1$'; free -m | awk '/Mem/ { print ($2 > 200) }'", "1\n1\n1"),
    "processes": ("ps -o comm= -p $$", "sh"),
    "time zone": ("date +%Z%z", "UTC+0000"),
    "locks": ("flock l$USER flock -n l$USER true || echo held", "held"),
    "one device": ("touch d$USER; stat -c %d / /etc/hosts /usr/bin /usr/bin/env d$USER | uniq | wc -l", "1"),
}
FOR_ROOT = {
    "output after su": ("setpriv --reuid 65534 sh -c 'echo a > /dev/stdout'", "a"),
    "folder of the image": ('perl -e \'rename "/var/cache", "/var/c" or die\'; mv /var/c /var/cache', ""),
    "inode after a change": (
        "f=/etc/issue; (stat -c %d:%i $f; touch $f; stat -c %d:%i $f) | uniq | wc -l",
        "1",
    ),
    "signed inodes": ("for f in /etc/hosts /usr/bin/env; do test $(stat -c %i $f) -gt 0; done", ""),
    "hard link": ("ln /etc/debian_version v; stat -c %h v; test v -ef /etc/debian_version", "2"),
    "static nodes": ("cd /dev; stat -c %t:%T loop-control mapper/control", "a:ed\na:ec"),
    "cgroups": ("cd /sys/fs/cgroup; mkdir own; cat own/memory.max; rmdir own", "max"),
    "sysctls": (
        "sysctl -n vm.max_map_count kernel.pid_max net.core.somaxconn fs.file-max fs.protected_symlinks",
        f"1048576\n4194304\n4096\n{2**63 - 1}\n1",
    ),
}
PYTHON = """
import getpass, multiprocessing, os, socket
socket.create_server(("", 80))
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
multiprocessing.Lock()
open("attributes", "w").close()
os.setxattr("attributes", "user.a", b"b")
print(getpass.getuser(), os.getlogin(), socket.getfqdn(), os.getxattr("attributes", "user.a"))
"""
NODE = """
const net = require("net");
const attempt = (server, client) => new Promise((done) => {
    const listener = net.createServer((socket) => socket.end()).listen(0, server, () =>
        net.connect(listener.address().port, client).on("error", done).on("connect", () => done("ok")));
});
const pairs = [["localhost", "127.0.0.1"], ["127.0.0.1", "localhost"], ["::1", "::1"], ["::", "localhost"]];
Promise.all(pairs.map((pair) => attempt(...pair))).then((all) => { console.log(...all); process.exit(); });
"""
WATCHER = """
import ctypes, os
libc = ctypes.CDLL(None)
watcher, watches = libc.inotify_init(), set()
for number in range(20_000):
    os.makedirs(path := b"tree/%d/%d" % divmod(number, 100))
    watches.add(libc.inotify_add_watch(watcher, path, 0x100))
print(len(watches), min(watches), min(libc.inotify_init() for _ in range(300)) > 0)
"""


@pytest.fixture(scope="module")
async def shared(machines):
    async with holding(machines.restore(stock("code"), Shape(cpus=1, memory=256, disk=512))) as machine:
        yield machine


@pytest.mark.parametrize("context", [ROOT, PLAIN], ids=["root", "plain"])
@pytest.mark.parametrize("point", FOR_ALL)
async def test_any_user_finds(shared, point, context):
    script, output = FOR_ALL[point]
    assert await shell(shared, f"set -e; {script}", context=context) == output


@pytest.mark.parametrize("point", FOR_ROOT)
async def test_root_finds(shared, point):
    script, output = FOR_ROOT[point]
    assert await shell(shared, f"set -e; {script}", context=ROOT) == output


async def test_a_plain_user_has_a_name_low_ports_ping_and_attributes(shared):
    output = await shell(shared, ["python3", "-c", PYTHON], context=PLAIN)
    assert output == f"nobody nobody {shared.name} b'b'"


async def test_sudo_knows_the_host_and_the_streams(shared):
    script = "sudo sh -c 'logname > /dev/stdout' && sudo -u nobody sh -c 'id -un > /dev/stdout'"
    outcome = await run(shared, script, context=GuestContext("/tmp", "user"))
    assert (outcome.stdout, outcome.stderr) == (b"user\nnobody\n", b"")


async def test_a_job_can_set_its_own_variables(shared):
    env = ENV | {"HOSTNAME": "0.0.0.0", "USER": "me"}
    assert (
        await shell(shared, "echo $HOSTNAME $USER $LOGNAME", context=NAMELESS, env=env) == "0.0.0.0 me 4321"
    )


@pytest.mark.full
async def test_du_finds_one_file_system(shared):
    sizes = (await shell(shared, "du -sx /usr | cut -f1; du -s /usr | cut -f1")).split()
    assert sizes[0] == sizes[1]
    assert int(sizes[0]) > 100_000


async def test_localhost_and_its_addresses_connect_in_node(shared):
    assert await shell(shared, ["node", "-e", NODE], context=PLAIN) == "ok ok ok ok"


@pytest.mark.full
async def test_a_small_guest_watches_20_000_folders(shared):
    assert await shell(shared, ["python3", "-c", WATCHER], context=PLAIN) == "20000 1 True"


async def test_any_user_can_run_git_in_roots_inputs_but_not_in_a_plain_users(shared, tmp_path):
    git = ["git", "-C", tmp_path / "repository", "-c", "user.name=a", "-c", "user.email=a@a.test"]
    (tmp_path / "repository").mkdir()
    for words in (["init", "--template="], ["commit", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.add(tmp_path / "repository", "inner")
    await shell(shared, "mkdir /real; ln -s real /linked")
    odd = '/linked/a "b" \\ #c'
    async with read_only.open_drive(tmp_path / "drive", 64) as (drive, file):
        item = Input(source="upload:" + "0" * 64, path=odd, archive=True)
        await drive.add(item, drive.name_for(odd), chunks(packed.getvalue()))
        await drive.finish()
        await shared.mount_read_only(file, read_only.MOUNT)
    for context, path in ((ROOT, "/roots"), (PLAIN, "/plain")):
        await shared.guest.unpack(context, path, chunks(packed.getvalue()))

    script = 'cd "$0/inner" && git status -s && git clone -q . $(mktemp -d) && git log --format=%s'
    for path in (odd, "/roots"):
        assert await shell(shared, ["sh", "-c", script, path], context=NAMELESS) == "first"
    assert b"dubious ownership" in (await run(shared, ["sh", "-c", script, "/plain"])).stderr
    assert await shell(shared, ["sh", "-c", script, "/plain"], env=ENV | {"SUDO_UID": "65534"}) == "first"


async def test_the_names_agree_after_each_renaming_also_once_the_files_are_replaced(machine):
    assert (await shell(machine, NAMES)).split() == [machine.name] * 4
    edits = ("true", "touch /etc/hosts", "sed -i '1i 127.0.0.9 db.test' /etc/hosts; rm /etc/hostname")
    for name, edit in zip(("a-name-that-is-longer-than-the-first", "b", "c"), edits, strict=True):
        await shell(machine, edit)
        machine.guest.settle(name)
        assert (await shell(machine, NAMES)).split() == [name] * 4
    assert (
        await shell(machine, f"head -1 /etc/hosts; grep -c {machine.name} /etc/hosts")
        == "127.0.0.9 db.test\n1"
    )
    await shell(machine, "cd /etc; rm hosts hostname; mkfifo hosts; mkdir hostname")
    machine.guest.settle("d")
    assert await shell(machine, "hostname") == "d"


async def test_a_server_on_the_host_name_can_be_reached_from_outside(shared):
    serve = "import os, socket; socket.create_server((os.environ['HOSTNAME'], 3000)).accept()[0].send(b'hi')"
    await started(shared, f'python3 -c "{serve}"')
    await shell(shared, "until grep -q :0BB8 /proc/net/tcp; do sleep 0.2; done")
    assert await anext((await shared.guest.connect(3000)).output()) == b"hi"
