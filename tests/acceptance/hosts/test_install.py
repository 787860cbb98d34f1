"""Installed outside the checkout, with only their declared dependencies, both distributions run a job."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.cluster import SMALL, SMALL_FLAGS, Cluster, Embedded, clean_environment

CHECKOUT = Path(__file__).parents[3]
pytestmark = pytest.mark.full

FILES = {
    "job.yaml": "command:\techo $A $B\nenv: {A: 6}\n",
    "env": "B=7\n",
    "jobs": '{"command": "echo line"}\n',
    "context/Dockerfile": "FROM base\nCOPY Dockerfile /\n",
}
SDK = f"""
import asyncio, urllib.request
from sandfleet import AsyncClient, Client

with Client() as fleet, fleet.sandbox(**{SMALL}) as box:
    assert box.exec("printf 42 > index.html; httpd -p 8000").exit_code == 0
    with box.forward(8000) as local:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
        page = direct.open(f"http://127.0.0.1:{{local.port}}").read()

async def main():
    async with AsyncClient() as fleet:
        print(page, (await fleet.run("printf async", **{SMALL})).stdout)

asyncio.run(main())
"""


def call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_environment(folder, *requirements):
    """Returns the folder of its programs."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    pip(folder / "bin", "install", "--no-compile", *requirements)
    return folder / "bin"


def pip(programs, *arguments):
    return call(sys.executable, "-m", "pip", "--python", programs / "python", *arguments)


def installed(programs):
    return set(pip(programs, "list", "--format=freeze").split())


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each is built from its sdist."""
    folder = tmp_path_factory.mktemp("wheels")
    programs = make_environment(folder / "venv", "build", "hatchling")
    for project in (CHECKOUT, CHECKOUT / "client"):
        call(programs / "python", "-m", "build", "--no-isolation", "--outdir", folder, project)
    return {wheel.name.partition("-")[0]: wheel for wheel in folder.glob("*.whl")}


@pytest.fixture
def wheel(wheels):
    return wheels["sandfleet"]


@pytest.fixture
def git_url():
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this checkout is not a git repository")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("install")) as cluster:
        cluster.add_server()
        cluster.add_worker()
        yield clean_environment(url=cluster.servers[0].url, token=cluster.token)


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_setup_and_run_work_after_an_install(tmp_path, request, source):
    programs = make_environment(tmp_path / "venv", request.getfixturevalue(source))
    with Embedded(tmp_path / "home", share_bases=True, pool_size=0) as fleet:
        fleet.env.pop("PYTHONPATH", None)
        options = {"env": fleet.env, "cwd": tmp_path}
        where = call(programs / "python", "-c", "import sandfleet; print(sandfleet.__file__)", **options)
        assert where.startswith(str(programs.parent))
        call(programs / "sandfleet", "setup", "--yes", **options)
        assert call(programs / "sandfleet", "run", "--", "python3", "-c", "print(6*7)", **options) == "42\n"


def use_the_client(programs, server, folder):
    options = {"env": {name: value for name, value in server.items() if name != "PYTHONPATH"}, "cwd": folder}

    def sandfleet(*arguments):
        return call(programs / "sandfleet", *arguments, **options).strip()

    (folder / "context").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    assert sandfleet("run", "-f", "job.yaml", "--env-file", "env", *SMALL_FLAGS) == "6 7"
    assert call(programs / "python", "-c", SDK, **options) == "b'42' b'async'\n"
    sandfleet("batch", "jobs", "--out", "results", *SMALL_FLAGS)
    assert json.loads((folder / "results").read_text())["stdout"] == "line\n"
    built = sandfleet("template", "build", "app", "context", "--memory", "128M", "--disk", "256M")
    assert built.startswith("app@")
    assert "Example:" in sandfleet("--help")
    for wrong, says in {"--memroy=1G": "--memory", "--cpus=2": "2 times", "--disk=x": "not a size"}.items():
        argv = [programs / "sandfleet", "run", "--cpus=1", wrong, "true"]
        done = subprocess.run(argv, capture_output=True, text=True, **options)
        assert (done.returncode, says in done.stderr) == (125, True), done.stderr


def test_the_client_installs_beside_a_backends_older_libraries(server, git_url, tmp_path):
    programs = make_environment(tmp_path / "venv", "celery==5.4.*", "redis==5.*", "pydantic==2.8.*")
    before = installed(programs)
    pip(programs, "install", "--no-compile", f"{git_url}#subdirectory=client")
    after = installed(programs)
    assert before <= after, "it replaced one of the backend's packages"
    assert len(after - before) <= 20, after - before
    pip(programs, "check")
    use_the_client(programs, server, tmp_path)


def test_the_clients_wheel_works_with_the_oldest_libraries_that_it_allows(server, wheels, tmp_path):
    project = tomllib.loads((CHECKOUT / "client/pyproject.toml").read_text())["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    use_the_client(make_environment(tmp_path / "venv", wheels["sandfleet_client"], *oldest), server, tmp_path)


def test_either_distribution_can_be_installed_over_the_other(wheels, tmp_path):
    programs = make_environment(tmp_path / "venv", wheels["sandfleet_client"])
    env = clean_environment(home=tmp_path / "home")
    for name in ("sandfleet", "sandfleet_client"):
        again = ["--force-reinstall", "--no-deps"] if name == "sandfleet_client" else []
        pip(programs, "install", "--no-compile", *again, wheels[name])
        assert "down" in call(programs / "sandfleet", "down", env=env, cwd=tmp_path)


def test_the_inspect_extra_resolves_without_a_search_among_botos():
    options = ["--dry-run", "--ignore-installed", "--no-cache-dir"]
    output = call(sys.executable, "-m", "pip", "install", *options, f"{CHECKOUT}[inspect]")
    tried = set(re.findall(r"\b(?:aiobotocore|botocore|boto3)-[\d.]+(?=-py3)", output))
    assert 3 <= len(tried) <= 10, tried
