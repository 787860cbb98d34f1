"""Runs infra/quickstart on freshly installed systems, as root and as a plain user with sudo.

    sudo python -m benchmarks.quickstart [--system debian-13] [--user root]

mmdebstrap makes each root file system, and a copy of it gets the checkout's last commit. The copy becomes
the root of new mount and PID namespaces. A chroot would not do: mmdebstrap is more lenient in one, and the
kernel allows no user namespace there. It has no /dev/kvm, so its guest is emulated.

The mirror, apt's proxy, pip's settings, the resolver and the trusted certificates are this host's.
"""

import argparse
import ast
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandfleet_templates import debian
from sandfleet_templates.progress import silent

CHECKOUT = Path(__file__).parents[1]
SYSTEMS = {
    "debian-12": ("Debian", "bookworm", "main"),
    "debian-13": ("Debian", "trixie", "main"),
    "ubuntu-24.04": ("Ubuntu", "noble", "main,universe"),
}
USERS = {"root": "/root", "plain": "/home/plain"}
MOST_LINES = 30

_APT_SETTINGS = ("Check-Valid-Until", "Check-Date", "http::Proxy", "https::Proxy")
_PASSED = ("http_proxy", "https_proxy", "no_proxy", "SANDFLEET_MIRROR", "SANDFLEET_DEADLINE_SCALE")
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "default-timeout")
_CERTIFICATES = "/etc/host-certificates.pem"
_ENTER = r"""
mount --bind "$1" "$1"
cd "$1"
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 tmpfs dev
mkdir -m 1777 dev/shm
mkdir dev/pts dev/net
cp --archive /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} dev
cp --archive /dev/net/tun dev/net
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . mnt
hash -r
umount --lazy /mnt
if ischroot; then echo 'this root counts as a chroot' >&2; exit 1; fi
if [ "$2" != root ]; then
    useradd --create-home "$2" 2> /dev/null
    chown -R "$2:" "$HOME"
    echo "$2 ALL=(ALL) NOPASSWD: ALL" > /etc/sudoers.d/quickstart
    PATH=/usr/local/bin:/usr/bin:/bin
fi
cd "$HOME/sandfleet"
setpriv --reuid "$2" --regid "$2" --init-groups infra/quickstart
"""


def output(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def host_mirror(vendor):
    """Where this host gets the vendor's packages. Without one, mmdebstrap takes the vendor's own."""
    return output("apt-get", "indextargets", "--format=$(REPO_URI)", f"Label: {vendor}").split()[:1]


def host_pip_settings():
    """As variables. pip lists those of the environment, which win, before those of its files."""
    settings = {}
    for line in output(sys.executable, "-m", "pip", "config", "list").splitlines():
        key, _, value = line.partition("=")
        if (name := key.rpartition(".")[2]) in _PIP_SETTINGS:
            settings.setdefault(f"PIP_{name.upper().replace('-', '_')}", ast.literal_eval(value))
    return settings | {"PIP_CERT": _CERTIFICATES}


def ubuntu_keyring(folder):
    """From Debian 13's package of it, which Debian 12 lacks."""
    selection = debian.Selection(["ubuntu-keyring"], *host_mirror("Debian"), suite="trixie")
    return debian.extract(selection, folder, silent).path / "usr/share/keyrings/ubuntu-archive-keyring.gpg"


def make_root(system, root):
    vendor, suite, components = SYSTEMS[system]
    apt = output("apt-config", "dump", "--no-empty", *(f"Acquire::{name}" for name in _APT_SETTINGS))
    options = ["--variant=minbase", "--include=apt,passwd,sudo", f"--components={components}"]
    options += [f"--aptopt={line}" for line in apt.splitlines()]
    if vendor == "Ubuntu":
        options.append(f"--keyring={ubuntu_keyring(root.parent)}")
    output("mmdebstrap", "--mode=unshare", *options, suite, root, *host_mirror(vendor))
    for source, name in ((ssl.get_default_verify_paths().cafile, _CERTIFICATES), ("/etc/hosts",) * 2):
        shutil.copyfile(source, root / name.lstrip("/"))
    # The root shares this host's network, where a package must start no server.
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)


def quickstart(root, user, commit):
    """Runs it, and returns what is wrong, if anything."""
    checkout = root / USERS[user].lstrip("/") / "sandfleet"
    checkout.mkdir(parents=True)
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", commit])
    subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    env = {"HOME": USERS[user], "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
    env |= host_pip_settings() | {name: os.environ[name] for name in _PASSED if name in os.environ}
    unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    with subprocess.Popen(
        [*unshare, "bash", "-ec", _ENTER, "bash", root, user],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = 0
        for line in process.stdout:
            lines += 1
            print("   ", line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        for log in root.glob("tmp/sandfleet-quickstart.*.log"):
            print(f"Its log is copied to {shutil.copy(log, tempfile.gettempdir())}", file=sys.stderr)
        return f"exit {process.returncode}"
    if not any(report.stat().st_size for report in root.glob("tmp/sandfleet-hello.*/report.txt")):
        return "no artifact"
    return f"{lines} lines of output" if lines > MOST_LINES else None


def check(system, users, commit):
    """For each user: what is wrong, if anything, and the seconds taken."""
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="sandfleet-fresh-") as name:
        folder = Path(name)
        folder.chmod(0o755)  # apt downloads as a user of its own
        try:
            make_root(system, folder / "fresh")
        except subprocess.CalledProcessError as error:
            print(error.stderr, file=sys.stderr)
            yield from ((user, "not run: the system could not be installed", 0) for user in users)
            return
        for user in users:
            output("cp", "--archive", folder / "fresh", folder / user)
            began = time.monotonic()
            yield user, quickstart(folder / user, user, commit), time.monotonic() - began
            shutil.rmtree(folder / user)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--system", choices=SYSTEMS, action="append")
    parser.add_argument("--user", choices=USERS, action="append")
    given = parser.parse_args()
    if os.geteuid():
        parser.error("this needs root, to make and enter the file systems")
    commit = output("git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD").strip()
    print("| system | user | commit | seconds | result |\n|---|---|---|---|---|", flush=True)
    failed = False
    for system in given.system or SYSTEMS:
        for user, wrong, seconds in check(system, given.user or USERS, commit):
            print(f"| {system} | {user} | {commit} | {seconds:.0f} | {wrong or 'ok'} |", flush=True)
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
