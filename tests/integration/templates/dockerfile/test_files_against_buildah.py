"""The Dockerfiles that need no VM give the image that buildah gives, but where BuildKit differs from it."""

import pytest

from sandfleet.models.dockerfile.mounts import MOUNT_TYPES, fields
from sandfleet.models.dockerfile.plan import parse
from sandfleet.models.dockerfile.syntax import FLAGS, instructions
from sandfleet.models.templates import Recipe
from sandfleet.transfer.builds.context import BuildContext
from sandfleet_templates.dockerfile import BaseImage
from sandfleet_templates.models import Startup
from sandfleet_templates.oci import import_image
from tests.support.buildah import Buildah, assert_same, base_image, need_buildah
from tests.support.builds import build_without_vm
from tests.support.dockerfile_cases import BASE, WITH_VM, WITHOUT_VM


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    need_buildah()
    folder = tmp_path_factory.mktemp("builders")
    layout = base_image(folder / "layout")
    imported = import_image(layout.folder, folder / "base")
    base = BaseImage(folder / "base", imported.digest, imported.config, Startup())
    return Buildah(folder / "buildah", layout), {BASE: base}


@pytest.mark.parametrize("name", WITHOUT_VM)
def test_both_builders_give_the_same_image(builders, tmp_path, name):
    (buildah, bases), case = builders, WITHOUT_VM[name]
    context = case.write(tmp_path / "context")
    sources = parse(Recipe(dockerfile=case.text, args=case.args, target=case.target)).context_paths
    BuildContext(context, context / "Dockerfile").pack(packed := tmp_path / "context.tar", sources)
    ours = build_without_vm(tmp_path, case.text, bases, packed, args=case.args, target=case.target).image
    assert_same(case, buildah.build(context, *case.flags), ours.path, ours.config.model_dump(mode="json"))


def test_the_cases_cover_every_instruction_flag_and_type_of_mount():
    steps = [step for case in (WITHOUT_VM | WITH_VM).values() for step in instructions(case.text)]
    assert {step.name for step in steps} == FLAGS.keys()
    used = {(step.name, flag) for step in steps for flag, _ in step.flags}
    # tests/acceptance/dockerfiles has these without it.
    unknown_to_buildah = {("RUN", "security"), ("RUN", "device"), ("ADD", "unpack"), ("ADD", "keep-git-dir")}
    assert used | unknown_to_buildah == {(name, flag) for name, flags in FLAGS.items() for flag in flags}
    mounts = [dict(fields(mount)) for step in steps for mount in step.values("mount")]
    assert {mount.get("type", "bind") for mount in mounts} == set(MOUNT_TYPES)
