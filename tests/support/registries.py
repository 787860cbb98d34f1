"""Small PyPI, npm and apt registries, as files behind a web server on loopback."""

import base64
import gzip
import hashlib
import io
import json
import zipfile
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from tests.support.internet import Web
from tests.support.processes import free_port
from tests.support.vms import archive

SUITE = "plain"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        files = self.server.files
        if self.headers["authorization"] != self.server.login and self.server.login:
            files = self.server.public_files
        content = files.get(unquote(self.path))
        self.send_response(404 if content is None else 200)
        self.send_header("content-type", "application/json" if (content or b"")[:1] == b"{" else "text/html")
        self.send_header("content-length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *_):
        pass


def _wheel(name, version, padding):
    info, buffer = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr(f"{name}.py", f"print('{name} {version} from pypi')\n" + "#" * padding)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


def _deb(control, name, version):
    script = f"#!/bin/sh\necho {name} {version} from apt\n".encode()
    members = {
        "debian-binary": b"2.0\n",
        "control.tar": archive(("./control", control.encode(), {}), format=1),
        "data.tar": archive((f"./usr/bin/{name}", script, {"mode": 0o755}), format=1),
    }
    heads = (f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n" for name, data in members.items())
    return b"!<arch>\n" + b"".join(
        head.encode() + data for head, data in zip(heads, members.values(), strict=True)
    )


class Registries:
    """Each `add_` returns the package's file. It can be stopped and started again.

    With `login`, a request that lacks this Authorization header sees only `public_files`.
    """

    def __init__(self, login=None):
        self.login, self.public_files = login, {}
        self.port, self.files, self.requests = free_port(), {}, []
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {"pypi_url": f"{self.url}/simple", "npm_url": f"{self.url}/npm"}
        self.settings |= {"apt_url": f"{self.url}/debian", "egress_proxy": "none"}
        self._server, self._debs = None, {}

    def __enter__(self):
        self._server = Web("127.0.0.1", self.port, handler=_Files)
        self._server.files, self._server.requests = self.files, self.requests
        self._server.login, self._server.public_files = self.login, self.public_files
        self._server.__enter__()
        return self

    def __exit__(self, *_):
        if self._server:
            self._server.__exit__()
            self._server = None

    def add_wheel(self, name, version, padding=0):
        return self.add_wheel_file(f"{name}-{version}-py3-none-any.whl", _wheel(name, version, padding))

    def add_wheel_file(self, file, data):
        name, path = file.partition("-")[0].lower().replace("_", "-"), f"/wheels/{file}"
        self.files[path] = data
        link = f'<a href="{path}#sha256={sha256(data)}">{path}</a>\n'.encode()
        self.files[f"/simple/{name}/"] = self.files.get(f"/simple/{name}/", b"") + link
        return data

    def add_npm(self, name, version):
        manifest, path = {"name": name, "version": version}, f"/npm/{name}/-/{name}-{version}.tgz"
        script = f"console.log('{name} {version} from npm')".encode()
        members = (
            ("package/package.json", json.dumps(manifest).encode(), {}),
            ("package/index.js", script, {}),
        )
        self.files[path] = data = gzip.compress(archive(*members))
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()
        document = json.loads(self.files.get(f"/npm/{name}", '{"versions": {}}'))
        document["versions"][version] = manifest | {
            "dist": {"tarball": self.url + path, "integrity": integrity}
        }
        self.files[f"/npm/{name}"] = json.dumps(document | {"dist-tags": {"latest": version}}).encode()
        return data

    def add_deb(self, name, version):
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: n\nDescription: x\n"
        path = f"pool/main/{name}_{version}_all.deb"
        self.files[f"/debian/{path}"] = data = _deb(control, name, version)
        self._debs[path] = f"{control}Filename: {path}\nSize: {len(data)}\nSHA256: {sha256(data)}\n\n"
        listed, index = "".join(self._debs.values()).encode(), "main/binary-amd64/Packages"
        self.files[f"/debian/dists/{SUITE}/{index}"] = listed
        self.files[f"/debian/dists/{SUITE}/Release"] = (
            f"Suite: {SUITE}\nDate: Sat, 01 Jan 2022 00:00:00 UTC\nArchitectures: amd64\nComponents: main\n"
            f"SHA256:\n {sha256(listed)} {len(listed)} {index}\n"
        ).encode()
        return data
