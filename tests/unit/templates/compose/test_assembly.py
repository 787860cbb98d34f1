import io
import random
import threading
from contextlib import ExitStack

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.compose.images import stack_images
from sandfleet.models.compose.project import ComposeProject
from sandfleet_store.chunks.cutting import cut
from sandfleet_templates.compose import assemble
from sandfleet_templates.compose.assembly import runnable
from sandfleet_templates.dockerfile import BuildFolder, BuiltImage
from sandfleet_templates.models import Startup
from sandfleet_templates.oci import ImageConfig
from sandfleet_templates.rootfs import ImageLimits
from sandfleet_templates.stock import docker


@pytest.fixture
def work(tmp_path):
    with ExitStack() as stack:
        yield BuildFolder(tmp_path, ImageLimits(), threading.Event(), stack)


def image(work, files, **env):
    chance = random.Random(files)
    with work.builder(path := work.new_file()) as builder:
        for number in range(files):
            builder.add_file(f"/{number}", io.BytesIO(chance.randbytes(chance.randrange(200_000))))
        builder.finish()
    return BuiltImage(path, ImageConfig(env=env), Startup(), ())


def stack(work, host, **images):
    printed = {"services": {name: {"image": name} for name in images}}
    planned = stack_images(ComposeProject.parse(printed), {}, {}).values()
    return assemble(work, host, printed, [(each, images[each.name]) for each in planned], None)


def chunks(built):
    with built.path.open("rb") as file:
        return {bytes(content) for _, content in cut(file.fileno())}


def test_an_image_has_the_same_chunks_in_each_stack_and_as_a_template(work):
    host, shared = image(work, 3, **{docker.MARKER: "1"}), image(work, 300)
    first, second = stack(work, host, db=shared), stack(work, host, app=image(work, 11), other_name=shared)
    common = chunks(shared) & chunks(first) & chunks(second)
    assert sum(map(len, common)) > 0.9 * shared.path.stat().st_size


def test_a_stack_needs_a_template_with_docker(work):
    with pytest.raises(InvalidRequest, match="FROM docker"):
        stack(work, image(work, 1), db=image(work, 2))


def as_run(service, **others):
    printed = {"services": {"app": {"image": "a", **service}, "db": {"image": "a"}}, **others}
    document, files = runnable(printed, {"app": "a:1", "db": "a:1"})
    return document["services"]["app"], document, files


def test_numbers_that_compose_prints_as_text_and_reads_only_as_numbers_are_numbers():
    service, *_ = as_run({"memswap_limit": "-1", "mem_swappiness": "60", "mem_limit": "1073741824"})
    assert [service[key] for key in ("memswap_limit", "mem_swappiness", "mem_limit")] == [
        -1,
        60,
        "1073741824",
    ]


def test_an_optional_dependency_on_a_service_of_an_inactive_profile_is_dropped():
    optional = {"condition": "service_started", "required": False}
    service, *_ = as_run({"depends_on": {"db": optional, "debugger": optional}})
    assert service["depends_on"] == {"db": optional}


def test_a_secret_from_a_variable_keeps_its_owner_and_mode():
    service, document, files = as_run(
        {"secrets": [{"source": "key", "uid": "1000", "mode": 0o400}, {"source": "key", "target": "plain"}]},
        secrets={"key": {"environment": "KEY", "content": "a$$b"}},
    )
    (copied,) = service["configs"]
    assert document["configs"][copied.pop("source")] == {"content": "a$$b"}
    assert copied == {"target": "/run/secrets/key", "uid": "1000", "mode": 0o400}
    assert service["secrets"] == [{"source": "key", "target": "plain"}]
    assert files == {document["secrets"]["key"]["file"]: b"a$b"}


def test_a_config_from_an_empty_variable_makes_no_file():
    configs = {"empty": {"environment": "EMPTY", "content": ""}, "full": {"content": "text"}}
    service, *_ = as_run({"configs": [{"source": name} for name in configs]}, configs=configs)
    assert service["configs"] == [{"source": "full"}]
