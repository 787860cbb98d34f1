"""When a task's Dockerfile or image is built, on a fleet whose builds end at once."""

from types import SimpleNamespace

import pytest

from sandfleet.adapters.builds import TaskBuilder
from sandfleet.inspect import _plan
from sandfleet.inspect._config import SandfleetConfig


class FakeFleet:
    def __init__(self):
        self.versions, self.onbuild, self.started = {"tools": 1}, [], []

    async def templates(self):
        return [SimpleNamespace(name=name, version=version) for name, version in self.versions.items()]

    async def template(self, ref):
        return SimpleNamespace(recipe={"onbuild": {"parent": self.onbuild}} if self.onbuild else {})

    async def template_aliases(self, image):
        return []

    async def build_template(self, name, dockerfile, context):
        self.started.append("build")

    async def import_template(self, name, source):
        self.started.append(source)


@pytest.fixture
def fleet(monkeypatch):
    async def build(self, name, source, start):
        await start()
        fleet.versions[name] = 1
        return f"{name}@1"

    monkeypatch.setattr(TaskBuilder, "_build", build)
    return (fleet := FakeFleet())


@pytest.mark.parametrize(
    ("trigger", "follows"),
    [
        ("RUN make", (False, False)),
        ("COPY . /app", (True, False)),
        ("RUN --mount=target=/app make", (True, False)),
        ("COPY --from=tools /a /a", (True, True)),
    ],
)
async def test_the_name_follows_what_a_bases_onbuild_reads(fleet, tmp_path, trigger, follows):
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM parent\n")
    fleet.onbuild, config = [trigger], SandfleetConfig(dockerfile=dockerfile)
    first, builds = await _plan.template_for(fleet, config), len(fleet.started)
    assert (await _plan.template_for(fleet, config), len(fleet.started)) == (first, builds)
    (tmp_path / "data").touch()
    second = await _plan.template_for(fleet, config)
    fleet.versions["tools"] = 2
    assert (second != first, await _plan.template_for(fleet, config) != second) == follows


async def test_an_image_is_imported_once_unless_it_is_a_template(fleet):
    images = ["registry.test/app:onbuild"] * 2 + ["tools", "tools@7"]
    found = [await _plan.template_for(fleet, SandfleetConfig(image=each)) for each in images]
    assert (fleet.started, found[1:]) == ([f"docker://{images[0]}"], [found[0], "tools@1", "tools@7"])


async def test_a_stack_of_another_size_is_another_template(fleet):
    """Its size is the default of every sample that gives none."""
    found = SimpleNamespace(images=[], builds={}, copied=[], project={"services": {}})
    builder, options = TaskBuilder(fleet, "inspect", print), {"dockerfile": None, "context": None}
    variants = [{}, {"memory": 16384}, {}]
    first, large, again = [await builder.stack(found, "", variant=each, **options) for each in variants]
    assert first == again != large


async def test_a_file_that_moves_to_another_mounted_folder_makes_another_template(fleet, tmp_path):
    for folder in (folders := [tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
    found = SimpleNamespace(images=[], builds={}, copied=folders, project={"services": {}})
    builder, options = TaskBuilder(fleet, "inspect", print), {"dockerfile": None, "context": None}
    (tmp_path / "a/flag").touch()
    first = await builder.stack(found, "", **options)
    (tmp_path / "a/flag").rename(tmp_path / "b/flag")
    assert await builder.stack(found, "", **options) != first


async def test_the_name_follows_a_dockerfiles_own_ignore_file_outside_the_context(fleet, tmp_path):
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM parent\nCOPY . /\n")
    (context := tmp_path / "context").mkdir()
    config = SandfleetConfig(dockerfile=dockerfile, context=context)
    first = await _plan.template_for(fleet, config)
    (tmp_path / "Dockerfile.dockerignore").write_text("solution\n")
    assert await _plan.template_for(fleet, config) != first
