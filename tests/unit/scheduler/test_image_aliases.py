import json
import subprocess
import tarfile

import pytest
from docker_image.reference import DEFAULT_DOMAIN, LEGACY_DEFAULT_DOMAIN

from sandfleet_scheduler.image_aliases import normalized
from tests.support.oci import Layout, needs_image_tools

DIGEST = "sha256:" + "a" * 64
TAGGED = {
    "python": "python:latest",
    "python:3.12": "python:3.12",
    "library/python": "python:latest",
    f"{DEFAULT_DOMAIN}/python:3.12": "python:3.12",
    f"{DEFAULT_DOMAIN}/library/python": "python:latest",
    f"{LEGACY_DEFAULT_DOMAIN}/library/python:RC_1": "python:RC_1",
    f"{DEFAULT_DOMAIN}/team/app": "team/app:latest",
    "library/team/app": "library/team/app:latest",
    f"{DEFAULT_DOMAIN}/registry.test/app": f"{DEFAULT_DOMAIN}/registry.test/app:latest",
    "registry.test/library/python": "registry.test/library/python:latest",
    "registry.test:5000/a__b/c--d.e": "registry.test:5000/a__b/c--d.e:latest",
    "localhost/app": "localhost/app:latest",
    "localhost:5000": "localhost:5000",
}
PINNED = {f"python@{DIGEST}": f"python@{DIGEST}", f"library/python:3.12@{DIGEST}": f"python@{DIGEST}"}


@pytest.mark.parametrize(("given", "name"), (TAGGED | PINNED).items(), ids=range(len(TAGGED | PINNED)))
def test_the_spellings_of_an_image_have_one_name(given, name):
    assert normalized(given) == normalized(name) == name


@needs_image_tools
def test_skopeo_takes_each_spelling_and_its_name_for_one_image(tmp_path):
    Layout(layout := tmp_path / "layout")
    archive, policy = tmp_path / "saved.tar", "--insecure-policy"

    def full_names(names):
        archive.unlink(missing_ok=True)
        tags = [f"--additional-tag={name}" for name in names]
        subprocess.run(
            ["skopeo", policy, "copy", "-q", *tags, f"oci:{layout}", f"docker-archive:{archive}"], check=True
        )
        with tarfile.open(archive) as saved:
            return json.load(saved.extractfile("manifest.json"))[0]["RepoTags"]

    # It wants a tag there.
    given = [name if ":" in name.rpartition("/")[2] else f"{name}:latest" for name in TAGGED]
    assert full_names(given) == full_names(map(normalized, TAGGED))


@pytest.mark.parametrize(
    "name",
    [
        "",
        "Python",
        "app@1",
        "app:",
        ":1",
        "a b",
        "a//b",
        "a/../b",
        "app\n",
        "ä",
        "app@sha256:12",
        "a" * 500 + "!",
        "a" * 600,
        "docker://app",
    ],
    ids=lambda name: ascii(name[:20]),
)
def test_what_is_no_image_has_no_name(name):
    assert normalized(name) is None
