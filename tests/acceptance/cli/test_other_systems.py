"""The client on Windows and macOS, as far as a Linux process without what they lack can show it."""

import json
import os
import subprocess

import pytest

from sandfleet_templates import reaper
from tests.support.checkouts import git, repository, write
from tests.support.cluster import SMALL, SMALL_FLAGS, Cluster, clean_environment
from tests.support.embedded import assert_one_message
from tests.support.other_system import python_on, sandfleet_on

SDK = f"""
import asyncio
from sandfleet import AsyncClient, Client

with Client() as fleet, fleet.sandbox(**{SMALL}) as box:
    box.upload("data")
    assert box.exec("cat data/in; ln -s in data/link").stdout == b"input"
    assert (box.download("data", "back") / "link").read_text() == "input"

async def main():
    async with AsyncClient() as fleet:
        job = await fleet.submit("echo async > a", artifacts=["a"], **{SMALL})
        await job.wait()
        print(*(path.read_text() for path in await job.download("out")), end="")

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("systems")) as cluster:
        cluster.add_server()
        cluster.add_worker()
        yield clean_environment(url=cluster.servers[0].url, token=cluster.token)


@pytest.fixture
def project(tmp_path):
    repository(tmp_path, {"src/deep/main.sh": "echo checkout", ".gitignore": "data"})
    git(tmp_path, "update-index", "--chmod=+x", "src/deep/main.sh")
    write(tmp_path, {"data/in": "input"})
    return tmp_path


def run(argv, env, folder=None, **options):
    return subprocess.run(argv, env=env, cwd=folder, capture_output=True, **{"input": b"", **options})


@pytest.mark.parametrize("system", ["win32", pytest.param("darwin", marks=pytest.mark.full)])
def test_a_job_runs_with_a_checkout_inputs_and_artifacts(server, project, system):
    if system == "darwin":  # only on Windows does the index stand for a file's mode
        (project / "src/deep/main.sh").chmod(0o755)
    script = "set -e; src/deep/main.sh; cat; mkdir -p o/d; cp data/in o/d; ln -s d/in o/l; touch 'o/..\\x'"
    flags = ["--checkout", ".", "--input", "data", "--artifact", "o", "--out", "out", "-i", "-c", script]
    done = run([*sandfleet_on(system), "run", *SMALL_FLAGS, *flags], server, project, input=b"\r\n\x1a")
    assert done.stdout == b"checkout\n\r\n\x1a", done.stderr.decode()
    assert (project / "out/o/l").read_text() == "input"
    expected = (125, ["d", "l"]) if system == "win32" else (0, ["..\\x", "d", "l"])
    assert (done.returncode, sorted(os.listdir(project / "out/o"))) == expected


def test_both_clients_of_the_sdk_work_on_windows(server, project):
    done = run(python_on("win32", SDK), server, project)
    assert (done.returncode, done.stdout) == (0, b"async\n"), done.stderr.decode()


@pytest.mark.full
def test_batches_sandboxes_and_builds_work_on_windows(server, project):
    def sandfleet(*arguments, **options):
        done = run([*sandfleet_on("win32"), *arguments], server, project, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    write(project, {"jobs": '{"command": "cat data/in"}', "Dockerfile": "FROM base\nCOPY data /data\n"})
    sandfleet("batch", "jobs", "--out", "results", "--junit", "junit", "--input", "data", *SMALL_FLAGS)
    assert json.loads((project / "results").read_text())["stdout"] == "input"
    box = sandfleet("sandbox", "create", *SMALL_FLAGS)
    assert sandfleet("sandbox", "exec", box, "-i", "cat", input=b"piped") == "piped"
    assert sandfleet("sandbox", "shell", box, input=b"echo typed") == "typed"
    sandfleet("sandbox", "destroy", box)
    assert sandfleet("template", "build", "app", ".", "--memory", "128M", "--disk", "256M") == "app@1"


@pytest.mark.parametrize(("system", "command"), [("win32", "run true"), ("win32", "up"), ("darwin", "jobs")])
def test_asking_for_the_embedded_fleet_says_what_to_do_instead(tmp_path, system, command):
    done = run([*sandfleet_on(system), *command.split()], clean_environment(home=tmp_path / "home"))
    assert_one_message(done, "only on Linux", "SANDFLEET_URL")
    assert os.listdir(tmp_path) == []


def test_every_command_and_all_that_clients_load_later_can_be_imported_on_windows():
    later = "sandfleet_templates.dockerfile, sandfleet_templates.oci, sandfleet_scheduler.dashboard.bridge"
    later += ", sandfleet_store.runtime.http_server"
    done = run(
        [*python_on("win32", f"import {later}, sandfleet_cli.__main__"), "--help"], clean_environment()
    )
    assert (done.returncode, b"sandbox" in done.stdout) == (0, True), done.stderr.decode()


def test_the_programs_that_pull_an_image_run_on_macos():
    argv = python_on("darwin", f"import runpy; runpy.run_path({reaper.__file__!r}, run_name='__main__')")
    with subprocess.Popen([*argv, "sh", "-c", "exit 7"], stdin=subprocess.PIPE) as process:
        assert process.wait() == 7
