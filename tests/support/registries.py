"""Small PyPI, npm and apt registries, as files behind a web server on loopback."""

import base64
import gzip
import hashlib
import io
import json
import zipfile
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from tests.support.internet import Web
from tests.support.processes import free_port
from tests.support.vms import archive

SUITE = "plain"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        files = self.server.files
        if self.headers["authorization"] != self.server.login and self.server.login:
            files = self.server.public_files
        content = files.get(unquote(self.path))
        self.send_response(404 if content is None else 200)
        json_type = "application/vnd.pypi.simple.v1+json" if "/simple/" in self.path else "application/json"
        self.send_header("content-type", json_type if (content or b"")[:1] == b"{" else "text/html")
        self.send_header("content-length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"" if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def wheel(name, version, padding=0, requires=()):
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    info, buffer = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as files:
        files.writestr(f"{name}.py", f"print('{name} {version} from pypi')\n" + "#" * padding)
        files.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


def npm_tarball(name, version, files=None):
    files = {
        "package.json": json.dumps({"name": name, "version": version}),
        "index.js": f"console.log('{name} {version} from npm')",
        **(files or {}),
    }
    return gzip.compress(archive(*((f"package/{path}", text.encode(), {}) for path, text in files.items())))


def publish_python(files, index, folder, project, file, data, metadata=None):
    """Add to `files` as PyPI does: the index beneath the path `index`, the file beneath the URL `folder`."""
    digest = hashlib.blake2b(data, digest_size=32).hexdigest()
    url = f"{folder}/{digest[:2]}/{digest[2:4]}/{digest[4:]}/{file}"
    files[urlsplit(url).path] = data
    entry = {"filename": file, "url": url, "hashes": {"sha256": sha256(data)}, "size": len(data)}
    entry["upload-time"] = "2024-05-06T07:08:09.123456Z"
    if metadata:
        files[urlsplit(url).path + ".metadata"], entry["core-metadata"] = (
            metadata,
            {"sha256": sha256(metadata)},
        )
    earlier = json.loads(files.get(f"{index}/{project}/", '{"files": []}'))["files"]
    page = {"meta": {"api-version": "1.1"}, "name": project, "files": [*earlier, entry]}
    files[f"{index}/{project}/"] = json.dumps(page).encode()
    return url


def publish_npm(files, base, name, version, data, **dist):
    """Add to `files` as the npm registry at the URL `base` does."""
    url, path = f"{base}/{name}/-/{name}-{version}.tgz", f"{urlsplit(base).path}/{name}"
    files[urlsplit(url).path] = data
    dist |= {"tarball": url, "integrity": integrity(data), "shasum": hashlib.sha1(data).hexdigest()}
    document = json.loads(files.get(path, '{"versions": {}}'))
    document["versions"][version] = {"name": name, "version": version, "dist": dist}
    files[path] = json.dumps(document | {"name": name, "dist-tags": {"latest": version}}).encode()
    return data


def integrity(data):
    return "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()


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
        self._server = Web("127.0.0.1", self.port, handler=Files)
        self._server.files, self._server.requests = self.files, self.requests
        self._server.login, self._server.public_files = self.login, self.public_files
        self._server.__enter__()
        return self

    def __exit__(self, *_):
        if self._server:
            self._server.__exit__()
            self._server = None

    def add_wheel(self, name, version, padding=0):
        return self.add_wheel_file(f"{name}-{version}-py3-none-any.whl", wheel(name, version, padding))

    def add_wheel_file(self, file, data):
        name, path = file.partition("-")[0].lower().replace("_", "-"), f"/wheels/{file}"
        self.files[path] = data
        link = f'<a href="{path}#sha256={sha256(data)}">{path}</a>\n'.encode()
        self.files[f"/simple/{name}/"] = self.files.get(f"/simple/{name}/", b"") + link
        return data

    def add_npm(self, name, version, files=None):
        return publish_npm(self.files, f"{self.url}/npm", name, version, npm_tarball(name, version, files))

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
