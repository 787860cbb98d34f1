"""Projects as people have them, with real tools and with lock files that those make here."""

import hashlib
import json

import pytest

from sandfleet import InvalidRequest
from tests.support.internet import Web
from tests.support.registries import SUITE, npm_tarball, publish_python, sha256, wheel
from tests.support.s3 import TOOLS

YARN = TOOLS.parent / "yarn.tgz"
PYPROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["top"]\n'


def run(fleet, script, network, files=None):
    """Its result. `files` are put in the working folder first."""
    writes = "".join(f"cat > {name} <<'END'\n{text.rstrip()}\nEND\n" for name, text in (files or {}).items())
    result = fleet.run(f"set -e\n{writes}{script}", network=network, timeout="20m")
    assert result.state == "succeeded", (result.stdout + result.stderr).decode()
    return result


def served(result):
    return {(each.name, each.sha256) for each in result.network.packages}


@pytest.mark.full
def test_a_laptops_uv_lock_installs_on_a_cold_cache_and_a_job_writes_the_same(fleet, world):
    wheels = {"top": world.add_wheel("top", "1.0", ["below"]), "below": world.add_wheel("below", "2.0")}
    files = {"pyproject.toml": PYPROJECT}
    laptop = run(fleet, "uv lock && cat uv.lock", world.laptop, files)
    lock = laptop.stdout.decode()
    assert (world.pypi.files in lock, "upload-time" in lock, served(laptop)) == (True, True, set())
    before = len(world.public.requests)
    script = """
        uv sync --locked && .venv/bin/python -c 'import top, below' >&2 && cat uv.lock
        rm uv.lock && uv lock --no-cache && cat uv.lock
    """
    job = run(fleet, script, {"packages": ["pypi"]}, files | {"uv.lock": lock})
    assert job.stdout.decode() == lock * 2
    assert served(job) == {(name, sha256(data)) for name, data in wheels.items()}
    assert len(world.public.requests) == before


@pytest.mark.full
@pytest.mark.skipif(not YARN.exists(), reason="infra/test downloads Yarn where the host has npm")
def test_corepack_fetches_yarn_and_a_laptops_yarn_lock_installs_and_a_job_writes_the_same(fleet, world):
    yarn, data = world.add_npm("yarn", "1.22.22", YARN.read_bytes()), world.add_npm("left", "1.0.0")
    manager = f"yarn@1.22.22+sha512.{hashlib.sha512(yarn).hexdigest()}"
    files = {"package.json": json.dumps({"packageManager": manager, "dependencies": {"left": "^1"}})}
    lock = run(fleet, "corepack yarn install >&2 && cat yarn.lock", world.laptop, files).stdout.decode()
    assert world.node.yarn in lock
    script = """
        corepack yarn install --frozen-lockfile >&2 && test -f node_modules/left/index.js && cat yarn.lock
        rm -r yarn.lock node_modules && corepack yarn install --cache-folder new >&2 && cat yarn.lock
    """
    job = run(fleet, script, {"packages": ["npm"]}, files | {"yarn.lock": lock})
    assert job.stdout.decode() == lock * 2
    assert served(job) == {("yarn", sha256(yarn)), ("left", sha256(data))}


@pytest.mark.full
def test_npm_fetches_a_url_from_its_allowed_host_and_its_lock_file_works_on_a_laptop(fleet, world):
    data, url = world.add_npm("right", "1.0.0"), "https://downloads.test/linked/-/linked-1.0.0.tgz"
    world.public.files["/linked/-/linked-1.0.0.tgz"] = npm_tarball("linked", "1.0.0")
    files = {"package.json": json.dumps({"dependencies": {"right": "1", "linked": url}})}
    # With no variables, npm asks for an audit too.
    script = "env -i PATH=$PATH npm install >&2 && cat package-lock.json"
    job = run(fleet, script, {"packages": ["npm"], "allow": ["downloads.test"]}, files)
    resolved = {each.get("resolved") for each in json.loads(job.stdout)["packages"].values()}
    assert resolved == {None, url, f"{world.node.npm}right/-/right-1.0.0.tgz"}
    assert served(job) == {("right", sha256(data))}
    files["package-lock.json"] = job.stdout.decode()
    laptop = run(fleet, "npm ci --no-audit >&2 && ls node_modules", world.laptop, files)
    assert laptop.stdout.split() == [b"linked", b"right"]


@pytest.mark.full
def test_pip_checks_hashes_and_uses_the_cache_beside_an_extra_index_that_a_wildcard_allows(fleet, world):
    usual, extra = world.add_wheel("usual", "1.0"), wheel("extra", "1.0")
    file = "extra-1.0-py3-none-any.whl"
    publish_python(world.public.files, "/own/simple", "https://downloads.test/own", "extra", file, extra)
    lines = [
        f"{name}==1.0 --hash=sha256:{sha256(data)}" for name, data in (("usual", usual), ("extra", extra))
    ]
    files = {"requirements.txt": "\n".join(["--extra-index-url https://downloads.test/own/simple", *lines])}
    script = "env -i PATH=$PATH pip install -q -r requirements.txt && python -c 'import usual, extra'"
    job = run(fleet, script, {"packages": ["pypi"], "allow": ["*"]}, files)
    assert (job.stdout.count(b"from pypi"), served(job)) == (2, {("usual", sha256(usual))})


def test_apt_reads_an_https_source_and_an_allowed_host_is_its_own(fleet, world):
    data = world.mirror.add_deb("secure", "1.0")
    script = f"""
        rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] https://{world.debian}/debian {SUITE} main' > /etc/apt/sources.list
        apt-get update >&2 && apt-get download secure >&2 && cat secure*.deb | sha256sum
        /usr/lib/apt/apt-helper download-file http://downloads.test/debian/dists/{SUITE}/Release direct >&2
        cat direct
    """
    with Web(address := world.public.server_address[0], 80):
        job = run(fleet, script, {"packages": ["apt"], "allow": ["downloads.test"]})
    assert job.stdout.decode().split() == [sha256(data), "-", address]
    assert served(job) == {("secure", sha256(data))}


def test_a_registry_that_the_fleet_lacks_is_refused_in_a_job_and_in_a_rule(cluster, fleet):
    with pytest.raises(InvalidRequest, match="no registry 'pypy'; did you mean 'pypi'"):
        fleet.submit("true", network={"packages": ["pypy"]})
    with cluster.servers[0].http(cluster.token) as http:
        answer = http.patch("/v1/tenants/typo", json={"policy": {"packages": {"deny": ["crago:evil"]}}})
    assert (answer.is_client_error, "did you mean 'cargo'" in answer.text) == (True, True)
