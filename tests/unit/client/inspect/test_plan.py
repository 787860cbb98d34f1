"""What a sample gets for a Compose project, on a fleet that has Compose's answer ready."""

import pytest

from sandfleet import ComposeCheck, InvalidRequest
from sandfleet.inspect import _plan
from sandfleet.inspect._config import describe
from sandfleet.inspect._guest import Place

OFFLINE, ONLINE = {"image": "a", "network_mode": "none"}, {"image": "a", "networks": {"default": None}}
REGISTRIES = ["pypi", "npm", "apt"]


@pytest.fixture
def built():
    """The options of the last build."""
    return {}


@pytest.fixture
def plan(monkeypatch, tmp_path, built):
    async def stack(*_, **options):
        built.update(options)
        return "stack@1"

    monkeypatch.setattr(_plan.TaskBuilder, "stack", stack)
    monkeypatch.delenv("SANDFLEET_EVAL_NETWORK", raising=False)

    def plan(services, **extension):
        class FakeFleet:
            async def check_compose(self, *_, **__):
                nothing = {name: [] for name in ("refusals", "missing_files", "images", "hosts")}
                return ComposeCheck(
                    accepted=True, project={"services": services, "x-sandfleet": extension}, **nothing
                )

            async def template(self, ref):
                pass

        return _plan.plan_sample(FakeFleet(), describe(str(tmp_path / "compose.yaml")), {})

    return plan


@pytest.mark.parametrize(
    ("choice", "network"),
    [("none", ([], [])), ("packages", ([], REGISTRIES)), ("any", (["*"], REGISTRIES))],
)
async def test_the_variable_decides_only_for_a_task_that_expects_the_internet(
    plan, monkeypatch, choice, network
):
    monkeypatch.setenv("SANDFLEET_EVAL_NETWORK", choice)
    assert tuple((await plan({"a": ONLINE})).fields["network"].values()) == network
    assert "network" not in (await plan({"a": OFFLINE})).fields
    assert (await plan({"a": ONLINE}, network={"allow": "a.test"})).fields["network"]["allow"] == ["a.test"]


@pytest.mark.parametrize("choice", ["", "all"])
async def test_without_a_valid_choice_such_a_task_is_refused(plan, monkeypatch, choice):
    monkeypatch.setenv("SANDFLEET_EVAL_NETWORK", choice)
    with pytest.raises(InvalidRequest, match=r"compose\.yaml: .*SANDFLEET_EVAL_NETWORK"):
        await plan({"a": ONLINE})


async def test_the_default_service_comes_first_and_gets_the_extensions_user(plan):
    found = await plan(
        {"a": OFFLINE, "default": OFFLINE, "none": OFFLINE | {"scale": 0}}, user="me", memory="4G"
    )
    assert list(found.places.items()) == [("default", Place("default", "", "me")), ("a", Place("a"))]
    assert found.fields == {"template": "stack@1", "memory": 4096, "idle_timeout": 600}
    with pytest.raises(InvalidRequest, match="x-default"):
        await plan({"a": OFFLINE, "b": OFFLINE})


@pytest.mark.parametrize(
    ("limit", "given", "size"),
    [
        (0, {"cpus": 4, "memory": "16G", "disk": "50G"}, {"cpus": 4, "memory": 16384, "disk": 51200}),
        (0, {"cpus": 1, "memory": "1G", "disk": "1G"}, {}),
        (64 << 30, {"memory": "4G"}, {"memory": 4096}),
        (64 << 30, {}, {}),
    ],
)
async def test_the_build_gets_the_size_that_the_stack_needs_to_start(plan, built, limit, given, size):
    await plan({"a": OFFLINE | {"mem_limit": limit}}, **given)
    assert {name: built[name] for name in ("cpus", "memory", "disk") if name in built} == size
    assert built["variant"] == size


async def test_a_builds_secrets_go_to_the_build_and_not_to_the_samples(plan, built):
    services = {"a": OFFLINE | {"build": {"secrets": [{"source": "npmrc"}]}}}
    with pytest.raises(InvalidRequest, match=r"write `build_secrets: \{npmrc: NAME\}`"):
        await plan(services)
    found = await plan(services, build_secrets={"npmrc": "NPMRC"}, secrets=["KEY"])
    assert built["secrets"] == {"npmrc": "NPMRC"}
    assert found.fields == {"template": "stack@1", "secrets": ["KEY"], "idle_timeout": 600}
    with pytest.raises(InvalidRequest, match="only for the builds"):
        await plan({"a": OFFLINE}, template="code", build_secrets={"npmrc": "NPMRC"})


async def test_a_template_in_the_extension_runs_without_docker(plan):
    service = OFFLINE | {"working_dir": "/app", "environment": {"A": "$$1"}, "mem_limit": str(2**30)}
    found = await plan({"agent": service}, template="code")
    assert found.places == {"agent": Place()}
    assert found.fields == {
        "template": "code",
        "cwd": "/app",
        "env": {"A": "$1"},
        "memory": 1024,
        "idle_timeout": 600,
    }


def test_only_the_metadata_that_the_file_names_becomes_variables(tmp_path):
    (file := tmp_path / "compose.yaml").write_text("services: {a: {image: '${SAMPLE_METADATA_MY_IMAGE}'}}")
    found = _plan.metadata_variables(describe(str(file)), {"my image": 3, "answer": "x"})
    assert found == {"SAMPLE_METADATA_MY_IMAGE": "3"}
