"""`sandfleet-client`, in a Python that sees only the files and dependencies which it declares."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import sandfleet
from tests.support.cluster import clean_environment
from tests.support.embedded import assert_one_message

CHECKOUT = Path(__file__).parents[3]
CLIENT, WHOLE = (
    tomllib.loads((CHECKOUT / folder / "pyproject.toml").read_text())["project"] for folder in ("client", ".")
)
IMPORT_ALL = """
import importlib, pathlib, sandfleet, sandfleet_cli
site = pathlib.Path(sandfleet.__file__).parents[1]
cli = [f"sandfleet_cli/{name}" for name in ("batch", "commands", "console", "options")]
for folder in ("sandfleet", *cli):
    for file in (site / folder).rglob("[!_]*.py"):
        if "inspect" not in (parts := file.relative_to(site).with_suffix("").parts):
            print(importlib.import_module(".".join(parts)).__name__)
"""


def with_dependencies(requirements):
    found = {}
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            found |= {distribution.name: distribution, **with_dependencies(distribution.requires or [])}
    return found


@pytest.fixture
def site(tmp_path):
    (site := tmp_path / "site").mkdir()
    for package in ("client/sandfleet", "cli/sandfleet_cli"):
        (site / Path(package).name).symlink_to(CHECKOUT / package)
    for distribution in with_dependencies(CLIENT["dependencies"]).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(distribution.locate_file(name))
    return site


@pytest.fixture
def python(site, tmp_path):
    """A virtual environment, so that the processes which the SDK starts see no more than their parent."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    env = clean_environment(home=tmp_path / "home") | {"PYTHONPATH": str(site)}

    def python(*arguments):
        argv = [tmp_path / "venv/bin/python", *arguments]
        return subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True)

    return python


def test_it_brings_few_packages_and_none_of_the_servers():
    names = with_dependencies(CLIENT["dependencies"]).keys()
    assert len(names - with_dependencies(["pydantic"]).keys()) + 1 <= 20  # in a backend that has pydantic
    assert not names & {"celery", "kombu", "redis", "boto3", "fastapi"}


def test_the_whole_product_declares_all_that_the_client_does():
    client, whole = (
        {Requirement(each).name for each in project["dependencies"]} for project in (CLIENT, WHOLE)
    )
    assert client <= whole
    for field in ("scripts", "entry-points", "requires-python"):
        assert CLIENT[field] == WHOLE[field]


def test_the_sdk_and_the_client_commands_import_nothing_else(python):
    done = python("-c", IMPORT_ALL)
    assert done.returncode == 0, done.stderr.decode()
    assert {b"sandfleet.transfer.builds.images", b"sandfleet_cli.commands.run"} <= set(done.stdout.split())


def test_the_help_lists_every_command(python):
    done = python("-m", "sandfleet_cli", "--help")
    assert (done.returncode, b"worker" in done.stdout) == (0, True), done.stderr.decode()


@pytest.mark.parametrize(
    "command",
    [
        "run true",
        "up",
        "down",
        "setup",
        "doctor",
        "backup fleet.zip",
        "restore fleet.zip",
        "verify",
        "server",
        "worker",
        "dashboard",
        "key rotate",
        "token bootstrap",
    ],
)
def test_a_command_that_needs_the_rest_says_what_to_install(python, command):
    assert_one_message(
        python("-m", "sandfleet_cli", *command.split()), "only sandfleet-client", "pip install git+"
    )


def test_a_client_with_no_server_says_what_to_install_or_set(python):
    error = (
        python("-c", "from sandfleet import Client; Client().run('true')").stderr.decode().splitlines()[-1]
    )
    assert all(part in error for part in ("HostError", "pip install git+", "SANDFLEET_URL")), error


@pytest.mark.parametrize(
    ("client", "whole", "refused"),
    [
        (sandfleet.__version__, "0.0.1", True),
        ("0.0.1", sandfleet.__version__, False),
        (sandfleet.__version__, sandfleet.__version__, False),
    ],
    ids=["over an older product", "under a newer product", "over the same version"],
)
def test_only_a_mixture_of_two_versions_files_is_refused(python, site, client, whole, refused):
    (site / "sandfleet_store").symlink_to(CHECKOUT / "store/sandfleet_store")
    for name, version in {"sandfleet_client": client, "sandfleet": whole}.items():
        (folder := site / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    done = python("-m", "sandfleet_cli", "down")
    assert (done.returncode, b"has replaced parts of sandfleet 0.0.1" in done.stderr) == (
        125 * refused,
        refused,
    )
