"""Real container images, made with umoci and skopeo, and a real registry on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.processes import Service, free_port

needs_image_tools = pytest.mark.skipif(
    not all(map(shutil.which, ("umoci", "skopeo", "docker-registry"))),
    reason="needs umoci, skopeo and docker-registry, which infra/test installs",
)


def tool(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Layout:
    """One tag in an OCI layout folder, which may hold others."""

    def __init__(self, folder, tag="latest", architecture="amd64"):
        self.folder, self.tag = Path(folder), tag
        self.name = f"{folder}:{tag}"
        if not self.folder.exists():
            tool("umoci", "init", "--layout", folder)
        tool("umoci", "new", "--image", self.name)
        tool("umoci", "config", "--image", self.name, "--os=linux", f"--architecture={architecture}")

    def add_layer(self, tar):
        """Takes an uncompressed tar: its path, or a stream from `tests.support.tars.tar`."""
        if isinstance(tar, Path):
            tool("umoci", "raw", "add-layer", "--image", self.name, tar)
            return self
        path = self.folder.with_name(f"{self.folder.name}-layer.tar")
        path.write_bytes(tar.getvalue())
        self.add_layer(path)
        path.unlink()
        return self

    def insert(self, *arguments):
        """Add a layer as `umoci insert` does: SOURCE TARGET, or --whiteout TARGET."""
        tool("umoci", "insert", "--rootless", "--image", self.name, *arguments)
        return self

    def configure(self, **settings):
        """umoci's --config.* options, such as env=["A=1"], workingdir="/app", user="1000"."""
        lists = {key: [value] if isinstance(value, str) else value for key, value in settings.items()}
        options = [f"--config.{key}={value}" for key, values in lists.items() for value in values]
        tool("umoci", "config", "--image", self.name, *options)
        return self

    def replace_configuration(self, configuration):
        """For Docker's own fields, which umoci does not know. The layout must hold no other image."""

        def stored(document):
            data = json.dumps(document).encode()
            (self.folder / "blobs/sha256" / (digest := hashlib.sha256(data).hexdigest())).write_bytes(data)
            return {"digest": f"sha256:{digest}", "size": len(data)}

        manifest = json.loads(tool("skopeo", "inspect", "--raw", f"oci:{self.name}"))
        manifest["config"] |= stored(configuration)
        index = {"schemaVersion": 2, "manifests": [self.descriptor | stored(manifest)]}
        (self.folder / "index.json").write_text(json.dumps(index))

    @property
    def descriptor(self):
        entries = json.loads((self.folder / "index.json").read_text())["manifests"]
        return next(entry for entry in entries if self.tag in entry["annotations"].values())

    def copy(self, destination, *options):
        """To one of skopeo's destinations: docker-archive:FILE:NAME, oci-archive:FILE, oci:FOLDER:TAG."""
        tool("skopeo", "copy", "--quiet", *options, f"oci:{self.name}", destination)


class Registry(Service):
    """docker-registry over plain HTTP. With `login`, it serves only `Registry.LOGIN`.

    `sections` go into its configuration.
    """

    LOGIN = "tester:sesame"
    _HASHED = "tester:$2b$04$0WPwnVwjrkFEk8e3TE8xYOTBUkEeav0pX/YV3HtkuZ6oe76TAtlKu"

    def __init__(self, folder, *, login=False, **sections):
        super().__init__(folder)
        self.address = f"127.0.0.1:{free_port()}"
        self.login, self._sections = login, sections

    def push(self, layout, name, *options):
        """Returns the reference."""
        credentials = [f"--dest-creds={self.LOGIN}"] if self.login else []
        layout.copy(f"docker://{self.address}/{name}", "--dest-tls-verify=false", *credentials, *options)
        return f"{self.address}/{name}"

    def _command(self):
        folder = self.folder.absolute()
        storage = {"filesystem": {"rootdirectory": str(folder / "data")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.address}, **self._sections}
        if self.login:
            (folder / "htpasswd").write_text(self._HASHED + "\n")
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(config))
        return ["docker-registry", "serve", str(folder / "config.yml")]

    def _environment(self):
        """It would take skopeo's REGISTRY_AUTH_FILE for one of its own settings."""
        return {name: value for name, value in os.environ.items() if not name.startswith("REGISTRY_")}

    def _answers(self):
        try:
            return httpx.get(f"http://{self.address}/v2/", trust_env=False).status_code in (200, 401)
        except httpx.TransportError:
            return False
