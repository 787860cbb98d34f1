"""Boots the deployment host, and runs scripts in it. It has no network."""

import json
import socket
from contextlib import contextmanager
from pathlib import Path

from sandfleet.models.local import config
from sandfleet_templates import process
from sandfleet_templates.progress import silent
from tests.support.processes import scaled, wait_until
from tests.testhost.deploy import build
from tests.testhost.run import machine

_GUEST = Path(__file__).with_name("guest")
_PORTS = (1, 2, 3)  # tests use the first, and the others let you look in meanwhile


class DeploymentHost:
    def __init__(self, folder, port=1):
        self.folder = folder
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(folder / f"port{port}"))
        self._replies = self._socket.makefile()

    def run(self, script, timeout=1800):
        """Run it in bash, as root in the checkout. It must succeed. Returns its standard output."""
        code, out, err = self._ask(script, timeout)
        assert code == 0, f"exit code {code} from {script}\n{out}{err}"
        return out.strip()

    def request(self, port, method, url, body=None, headers=None):
        """The status and text of a response on its loopback, or 0 and an error. curl starts slowly."""
        return self._ask({"port": port, "method": method, "url": url, "body": body, "headers": headers or {}})

    def _ask(self, question, timeout=1800):
        self._socket.settimeout(scaled(timeout))
        self._socket.sendall(json.dumps(question).encode() + b"\n")
        reply = self._replies.readline()
        assert reply, f"The host stopped:\n{(self.folder / 'console').read_text(errors='replace')[-6000:]}"
        return json.loads(reply)

    def close(self):
        self._replies.close()
        self._socket.close()


@contextmanager
def deployment_host(weed, progress=silent):
    images = build.ensure_images(config.cache().absolute(), weed, progress)
    files = {path.name: path.read_bytes() for path in _GUEST.iterdir() if path.is_file()}
    templates = ["base", "code"]
    with machine(build.ensure_system, files, templates, progress, more_disks=[images]) as (qemu, folder):
        qemu += ["-serial", f"file:{folder}/console", "-device", "virtio-serial-device"]
        for port in _PORTS:
            qemu += ["-chardev", f"socket,id=port{port},path={folder}/port{port},server=on,wait=off"]
            qemu += ["-device", f"virtserialport,chardev=port{port},nr={port}"]
        with process.supervised(qemu):
            wait_until((folder / f"port{_PORTS[-1]}").exists, "QEMU to start")
            host = DeploymentHost(folder)
            try:
                yield host
            finally:
                host.close()
