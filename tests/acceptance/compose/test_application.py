"""An application with PostgreSQL: as an Inspect task, and as a sandbox that forks, freezes and moves."""

import os
from unittest import mock

import httpx
import pytest
from inspect_ai.util import SandboxUnavailableError
from inspect_ai.util._sandbox import self_check

from sandfleet import InvalidRequest
from sandfleet.inspect import SandfleetEnvironment
from tests.support.cluster import clean_environment
from tests.support.containers import debian_image
from tests.support.processes import scaled
from tests.support.stacks import UNTIL_HEALTHY, output, succeeded, write_files

pytestmark = [pytest.mark.full, pytest.mark.skipif(os.geteuid() != 0, reason="making its image needs root")]

PROGRAMS = "/usr/lib/postgresql/15/bin"
FILES = {
    "compose.yaml": f"""
    services:
      setup: {{image: busybox, command: "true", network_mode: none, mem_limit: 64m}}
      db:
        x-default: true
        image: postgres.test/postgres:15
        mem_limit: 512m
        user: postgres
        command: >
          {PROGRAMS}/postgres --config-file=/etc/postgresql/15/main/postgresql.conf
          --listen-addresses=* --hba-file=/hba.conf --ssl=off --unix-socket-directories=/tmp
        volumes: ["./hba.conf:/hba.conf:ro", "data:/var/lib/postgresql"]
        healthcheck: {{test: "{PROGRAMS}/pg_isready -h localhost", {UNTIL_HEALTHY}}}
      app:
        image: ${{SAMPLE_METADATA_APP_IMAGE}}
        mem_limit: 512m
        init: true
        working_dir: /root
        command: busybox httpd -f -h /site
        environment: {{PGHOST: db, PGUSER: postgres, FLAG: "${{SAMPLE_METADATA_FLAG}}"}}
        volumes: ["./site:/site"]
        depends_on: {{db: {{condition: service_healthy}}}}
    volumes: {{data: }}
    x-sandfleet: {{idle_timeout: 0, user: nobody}}
    """,
    "hba.conf": "host all all all trust\n",
    "site/cgi-bin/add": f"""\
    #!/bin/sh
    printf 'Content-Type: text/plain\\r\\n\\r\\n'
    {PROGRAMS}/psql --quiet --tuples-only --no-align --set word="$QUERY_STRING" << 'END'
    CREATE TABLE IF NOT EXISTS words (id serial, word text);
    INSERT INTO words (word) VALUES (:'word');
    SELECT word FROM words ORDER BY id;
    END
    """,
}
METADATA = {"app image": "postgres", "flag": "flag{$1}", "unused": "x"}
STARTED = [f"{PROGRAMS}/psql", "-tAc", "SELECT pg_postmaster_start_time()"]


def add(box, word):
    with box.forward(80, service="app") as local:
        return httpx.get(f"{local.url}/cgi-bin/add?{word}", trust_env=False, timeout=scaled(120)).text.split()


@pytest.fixture(scope="module")
def as_user(cluster):
    def as_user(**settings):
        env = clean_environment(url=cluster.servers[0].url, token=cluster.token, **settings)
        return mock.patch.dict(os.environ, env, clear=True)

    return as_user


@pytest.fixture(scope="module")
def config(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    image = debian_image(folder / "image", ["postgresql", "busybox"])
    succeeded(fleet.import_template("postgres", image.folder))
    fleet.alias_template("postgres.test/postgres:15", "postgres")
    file = write_files(folder / "task", FILES)
    (file.parent / "site/cgi-bin/add").chmod(0o755)
    return str(file)


@pytest.fixture(scope="module")
async def environments(as_user, config):
    with as_user(eval_network="none"):
        await SandfleetEnvironment.task_init("task", config)
        environments = await SandfleetEnvironment.sample_init("task", config, METADATA)
    yield environments
    await SandfleetEnvironment.sample_cleanup("task", config, environments, False)


async def test_each_running_service_is_an_environment_with_the_default_first(environments):
    assert list(environments) == ["db", "app"]
    ask = ["sh", "-c", "echo $(id -un) $PWD $FLAG"]
    said = [(await each.exec(ask)).stdout for each in environments.values()]
    assert said == ["nobody /\n", "root /root flag{$1}\n"]
    assert (await environments["app"].connection()).command.endswith("--service app")


async def test_an_environment_gives_the_sandbox_and_the_service_for_the_sdks_calls(environments, tmp_path):
    db, app = environments.values()
    await db.write_file("/tmp/folder/note", "text")
    await db.box.download("/tmp/folder", tmp_path, service=db.service)
    await app.box.upload(tmp_path, "copy", service=app.service)
    assert await app.read_file("/root/copy/note") == "text"


@pytest.mark.parametrize("check", self_check.__all__)
async def test_a_service_that_is_not_the_default_conforms(environments, check):
    await getattr(self_check, check)(environments["app"])


async def test_a_later_sample_builds_nothing_and_reports_a_service_that_has_died(
    as_user, fleet, config, environments
):
    before = fleet.templates()
    with as_user(eval_network="none"):
        later = await SandfleetEnvironment.sample_init("task", config, METADATA | {"unused": "y"})
    try:
        assert [each.name for each in fleet.templates()] == [each.name for each in before]
        await later["app"].box.exec("docker compose kill app")
        with pytest.raises(SandboxUnavailableError, match="service app"):
            await later["app"].exec(["true"])
    finally:
        await SandfleetEnvironment.sample_cleanup("task", config, later, False)


async def test_a_task_that_expects_the_internet_is_refused_until_the_user_decides(as_user, config):
    with as_user():
        await SandfleetEnvironment.task_init("task", config)
        with pytest.raises(InvalidRequest, match="Set SANDFLEET_EVAL_NETWORK to none, packages or any"):
            await SandfleetEnvironment.sample_init("task", config, METADATA)


async def test_the_stack_shares_the_chunks_of_its_image(fleet, environments):
    stored = fleet.template("postgres")
    assert stored.exclusive_bytes < stored.shared_bytes / 10


async def test_forks_see_only_their_own_later_rows_and_a_frozen_one_resumes_on_another_worker(
    cluster, fleet, environments
):
    template = (await environments["db"].box.status()).template
    with fleet.sandbox(template=template, idle_timeout=0) as box:
        assert add(box, "before") == ["before"]
        started = output(box, STARTED, service="app")
        children = dict(zip("abc", box.fork(3), strict=True))
        for name, child in children.items():
            assert add(child, name) == ["before", name]
        for name, child in children.items():
            assert add(child, "again") == ["before", name, "again"]
            child.destroy()
        assert add(box, "parent") == ["before", "parent"]

        box.freeze()
        await environments["db"].box.freeze()  # or the drain would move it too
        first, second = cluster.workers[0], cluster.add_worker(cpus=4, memory="4G")
        cluster.cli("drain", first.name, "--wait", check=True)
        try:
            assert add(box, "moved") == ["before", "parent", "moved"]
            assert box.status().worker == second.name
            assert output(box, STARTED, service="app") == started
        finally:
            cluster.cli("drain", first.name, "--undo", check=True)
    second.stop()
