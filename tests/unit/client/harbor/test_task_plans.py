"""What is built for a task and when, on a fleet that has Compose's answer ready."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from sandfleet import ComposeCheck, InvalidRequest, NotFound
from sandfleet.harbor._plans import TaskPlans
from sandfleet.harbor._task import TaskDefinition


class FakeBuilder:
    again = False

    def __init__(self):
        self.fleet, self.built, self.removed, self.may_end = self, [], set(), asyncio.Event()
        self.services, self.refusals = {"main": {"image": "a"}}, []
        self.may_end.set()

    async def template(self, ref):
        if ref in self.removed:
            raise NotFound(ref)

    async def dockerfile(self, file, context, **options):
        self.built.append(options)
        await self.may_end.wait()
        return f"task@{len(self.built)}"

    async def check_compose(self, compose, *, context, env):
        self.texts = [(context / name).read_text() for name in compose["include"][0]["path"]]
        self.env, lists = env, {"missing_files": [], "images": [], "hosts": [], "refusals": self.refusals}
        return ComposeCheck(accepted=True, project={"services": self.services}, **lists)

    async def stack(self, found, source, *, compose, context, **options):
        self.found, self.compose, self.context = found, compose, context
        self.copied = sorted(each.name for each in context.iterdir())
        return "stack@1"


@pytest.fixture
def builder():
    return FakeBuilder()


@pytest.fixture
def stack(tmp_path):
    (file := tmp_path / "docker-compose.yaml").write_text("services: {}  # ${HOST_AGENT_LOGS_PATH}")
    (tmp_path / "Dockerfile").write_text("FROM a")
    return TaskDefinition(tmp_path, compose_files=(file,), in_docker=True, cpus=0.5, memory=300)


async def test_trials_that_start_together_share_one_build(builder):
    plans, task = TaskPlans(), TaskDefinition(Path("task"))
    found = await asyncio.gather(*(plans.get(builder, task, "v1") for _ in range(5)))
    assert {plan.template for plan in found} == {"task@1"}
    assert (await plans.get(builder, task, "v2")).template == "task@2"
    builder.removed.add("task@1")
    assert (await plans.get(builder, task, "v1")).template == "task@3"


async def test_another_trial_takes_over_the_build_of_one_that_is_cancelled(builder):
    builder.may_end.clear()
    plans, task = TaskPlans(), TaskDefinition(Path("task"))
    first, second = (asyncio.create_task(plans.get(builder, task, "")) for _ in range(2))
    await asyncio.sleep(0)
    assert len(builder.built) == 1
    first.cancel()
    builder.may_end.set()
    assert (await second).template == "task@2"


async def test_a_small_task_is_built_in_a_vm_of_the_usual_size(builder):
    plan = await TaskPlans().get(builder, TaskDefinition(Path("task"), cpus=1.5, memory=128, disk=99), "")
    assert plan.size == {"cpus": 2, "memory": 128, "disk": 99}
    assert [builder.built[0][name] for name in plan.size] == [2, 2048, 10240]


async def test_a_stack_lays_the_tasks_file_over_harbors_main_service(builder, stack):
    plan = await TaskPlans().get(builder, stack, "")
    base, own = builder.texts
    assert yaml.safe_load(base)["services"]["main"] == {
        "build": {"context": "."},
        "command": ["sh", "-c", "sleep infinity"],
        "cpus": 0.5,
        "mem_limit": "300M",
        "volumes": ["./.harbor/logs/agent:/logs/agent"],
    }
    assert (own, builder.copied) == (
        stack.compose_files[0].read_text(),
        ["Dockerfile", "docker-compose.yaml"],
    )
    assert (plan.size, builder.env["MEMORY"]) == ({"cpus": 2, "memory": 2560, "disk": 10240}, "300M")


async def test_the_variables_of_services_reach_the_trial_and_not_the_template(builder, stack):
    builder.services["db"] = {"image": "b", "scale": 2, "environment": {"KEY": "of-$$db"}}
    plan = await TaskPlans().get(builder, replace(stack, variables={"TOKEN": "of-$main"}), "")
    assert plan.services == {
        "main": {"scale": 1, "deploy": {"replicas": 1}, "environment": {"TOKEN": "of-$$main"}},
        "db": {"scale": 2, "deploy": {"replicas": 2}, "environment": {"KEY": "of-$$db"}},
    }
    assert "of-$" not in repr((builder.found, builder.compose, plan))


async def test_the_template_is_built_from_the_merged_project_with_no_container_started(builder, stack):
    mount = {"type": "bind", "source": "/srv/stack/data", "target": "/srv/stack/data"}
    builder.services = {"main": {"build": {"context": "/srv/stack"}, "volumes": [mount]}}
    await TaskPlans().get(builder, stack, "")
    assert builder.compose["services"]["main"] == {
        "build": {"context": str(builder.context)},
        "volumes": [mount | {"source": f"{builder.context}/data"}],
        "scale": 0,
        "deploy": {"replicas": 0},
        "environment": {},
    }


async def test_a_refusal_names_the_tasks_own_file(builder, stack):
    builder.refusals = [{"message": "a VM has no GPU"}]
    with pytest.raises(InvalidRequest, match=r"docker-compose\.yaml.*no GPU"):
        await TaskPlans().get(builder, stack, "")
