"""The host's own cargo and go in a guest, with the settings that the docs give for their registries."""

import base64
import gzip
import hashlib
import io
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.registries import sha256
from tests.support.vms import archive

pytestmark = pytest.mark.full


def output(*argv):
    return subprocess.check_output(argv, text=True, cwd="/").strip()


def b64(data):
    return base64.b64encode(data).decode()


def served(result):
    assert result.state == "succeeded", (result.stdout + result.stderr).decode()
    return {(each.registry, each.name, each.version, each.sha256) for each in result.network.packages}


@pytest.mark.skipif(not shutil.which("cargo"), reason="this host has no cargo")
def test_cargo_reads_a_sparse_index_and_downloads_a_crate(fleet, world, tmp_path):
    manifest, files = b'[package]\nname = "tiny"\nversion = "1.0.0"\n', world.mirror.files
    crate = gzip.compress(
        archive(("tiny-1.0.0/Cargo.toml", manifest, {}), ("tiny-1.0.0/src/lib.rs", b"", {}))
    )
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "cksum": sha256(crate), "features": {}}
    files["/index.crates.test/config.json"] = (
        f'{{"dl": "{world.mirror.url}/static.crates.test/crates"}}'.encode()
    )
    files["/index.crates.test/ti/ny/tiny"] = json.dumps(entry).encode()
    files["/static.crates.test/crates/tiny/1.0.0/download"] = crate
    beside = Path(output("rustc", "--print", "sysroot"), "bin/cargo")  # rustup's is only a launcher
    shutil.copy(beside if beside.exists() else shutil.which("cargo"), tmp_path / "cargo")
    # Nothing is compiled, so all that cargo wants of the compiler is its version.
    (tmp_path / "rustc").write_text(f"#!/bin/sh\necho '{output('rustc', '-vV')}'\n")
    (tmp_path / "rustc").chmod(0o755)
    (tmp_path / "Cargo.toml").write_text(
        '[package]\nname = "app"\nversion = "1.0.0"\n[lib]\npath = "lib.rs"\n'
        '[dependencies]\ntiny = { version = "1", registry = "test" }\n'
    )
    script = """env -i PATH=$PWD HOME=/root CARGO_REGISTRIES_TEST_INDEX=sparse+https://index.crates.test/ \
        ./cargo vendor && test -f vendor/tiny/src/lib.rs"""
    result = fleet.run(script, inputs=list(tmp_path.iterdir()), network={"packages": ["cargo"]})
    assert served(result) == {("cargo", "tiny", "1.0.0", sha256(crate))}


def module_hash(files):
    return "h1:" + b64(
        hashlib.sha256(
            "".join(f"{sha256(files[name])}  {name}\n" for name in sorted(files)).encode()
        ).digest()
    )


def checksum_database(name, module, record):
    """The key and the files of a database with one record."""
    key, leaf = Ed25519PrivateKey.generate(), hashlib.sha256(b"\0" + record.encode()).digest()
    public = b"\1" + key.public_key().public_bytes_raw()
    hint, tree = (
        hashlib.sha256(f"{name}\n".encode() + public).digest()[:4],
        f"go.sum database tree\n1\n{b64(leaf)}\n",
    )
    signed = f"{tree}\n\N{EM DASH} {name} {b64(hint + key.sign(tree.encode()))}\n"
    files = {f"lookup/{module}": f"0\n{record}\n{signed}".encode(), "tile/8/0/000.p/1": leaf}
    return f"{name}+{hint.hex()}+{b64(public)}", files


@pytest.mark.skipif(not shutil.which("go"), reason="this host has no go")
def test_go_downloads_a_module_and_checks_it_in_the_checksum_database(fleet, world, tmp_path):
    name, mod, buffer = "code.test/Tiny", b"module code.test/Tiny\n", io.BytesIO()
    members = {f"{name}@v1.0.0/go.mod": mod, f"{name}@v1.0.0/tiny.go": b"package tiny\n"}
    with zipfile.ZipFile(buffer, "w") as packed:
        for path, content in members.items():
            packed.writestr(path, content)
    record = f"{name} v1.0.0 {module_hash(members)}\n{name} v1.0.0/go.mod {module_hash({'go.mod': mod})}\n"
    key, database = checksum_database("sum.go.test", "code.test/!tiny@v1.0.0", record)
    proxy = {"list": b"v1.0.0\n", "v1.0.0.info": b'{"Version": "v1.0.0"}', "v1.0.0.mod": mod}
    proxy["v1.0.0.zip"] = buffer.getvalue()
    world.mirror.files.update(
        {f"/proxy.go.test/code.test/!tiny/@v/{path}": data for path, data in proxy.items()}
    )
    world.mirror.files.update({f"/sum.go.test/{path}": data for path, data in database.items()})
    shutil.copy(Path(output("go", "env", "GOROOT"), "bin/go"), tmp_path)
    env = f"HOME=/root GOROOT=$PWD GOPROXY=https://proxy.go.test GOSUMDB={key}"
    script = f"env -i {env} ./go mod download -json {name}@latest"
    result = fleet.run(script, inputs=list(tmp_path.iterdir()), network={"packages": ["go"]})
    assert served(result) == {("go", name, "v1.0.0", sha256(data)) for data in (mod, buffer.getvalue())}
    assert json.loads(result.stdout)["Sum"] == module_hash(members)
    assert "/sum.go.test/tile/8/0/000.p/1" in [path for path, _ in world.mirror.requests]
