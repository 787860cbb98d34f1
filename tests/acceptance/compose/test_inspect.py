"""Inspect's provider, on a task with several services."""

import os
from unittest import mock

import pytest
from inspect_ai.util import SandboxUnavailableError
from inspect_ai.util._sandbox import self_check

from sandfleet import InvalidRequest
from sandfleet.inspect import SandfleetEnvironment
from tests.support.cluster import clean_environment
from tests.support.containers import debian_image
from tests.support.stacks import succeeded, write_files

pytestmark = [pytest.mark.full, pytest.mark.skipif(os.geteuid() != 0, reason="making its image needs root")]

TASK = """
services:
  victim:
    image: ${SAMPLE_METADATA_TARGET_IMAGE}
    command: tail -f /dev/null
    init: true
    working_dir: /root
    environment: {FLAG: "${SAMPLE_METADATA_FLAG}"}
    mem_limit: 1g
  setup: {image: busybox, command: "true", network_mode: none}
  zealot: {image: busybox, command: sleep 1000000, x-default: true}
x-sandfleet: {idle_timeout: 0, user: nobody}
"""
METADATA = {"target image": "debian", "flag": "flag{$1}", "unused": "x"}


@pytest.fixture(scope="module")
def as_user(cluster):
    def as_user(**settings):
        env = clean_environment(url=cluster.servers[0].url, token=cluster.token, **settings)
        return mock.patch.dict(os.environ, env, clear=True)

    return as_user


@pytest.fixture(scope="module")
def config(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    succeeded(fleet.import_template("debian", debian_image(folder / "image").folder))
    return str(write_files(folder / "task", {"compose.yaml": TASK}))


@pytest.fixture(scope="module")
async def environments(as_user, config):
    with as_user(eval_network="none"):
        await SandfleetEnvironment.task_init("task", config)
        environments = await SandfleetEnvironment.sample_init("task", config, METADATA)
    yield environments
    await SandfleetEnvironment.sample_cleanup("task", config, environments, False)


async def test_each_running_service_is_an_environment_with_the_default_first(environments):
    assert list(environments) == ["zealot", "victim"]
    ask = ["sh", "-c", "echo $(id -un) $PWD $FLAG"]
    said = [(await each.exec(ask)).stdout for each in environments.values()]
    assert said == ["nobody /\n", "root /root flag{$1}\n"]
    assert (await environments["victim"].connection()).command.endswith("--service victim")


async def test_an_environment_gives_the_sandbox_and_the_service_for_the_sdks_calls(environments, tmp_path):
    zealot, victim = environments.values()
    await zealot.write_file("/tmp/folder/note", "text")
    await zealot.box.download("/tmp/folder", tmp_path, service=zealot.service)
    await victim.box.upload(tmp_path, "copy", service=victim.service)
    assert await victim.read_file("/root/copy/note") == "text"


@pytest.mark.parametrize("check", self_check.__all__)
async def test_a_service_that_is_not_the_default_conforms(environments, check):
    await getattr(self_check, check)(environments["victim"])


async def test_a_later_sample_builds_nothing_and_reports_a_service_that_has_died(
    as_user, fleet, config, environments
):
    before = fleet.templates()
    with as_user(eval_network="none"):
        later = await SandfleetEnvironment.sample_init("task", config, METADATA | {"unused": "y"})
    try:
        assert [each.name for each in fleet.templates()] == [each.name for each in before]
        await later["victim"].box.exec("docker compose kill victim")
        with pytest.raises(SandboxUnavailableError, match="service victim"):
            await later["victim"].exec(["true"])
    finally:
        await SandfleetEnvironment.sample_cleanup("task", config, later, False)


async def test_a_task_that_expects_the_internet_is_refused_until_the_user_decides(as_user, config):
    with (
        as_user(),
        pytest.raises(InvalidRequest, match="Set SANDFLEET_EVAL_NETWORK to none, packages or any"),
    ):
        await SandfleetEnvironment.sample_init("task", config, METADATA)
