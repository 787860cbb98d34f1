"""Images made by Debian's tools, imported by every route."""

import base64
import bz2
import gzip
import hashlib
import json
import lzma
import shutil

import pytest
import zstandard

from sandfleet.errors import InvalidRequest, TooLarge, Unavailable
from sandfleet.transfer.builds.images import packed
from sandfleet_templates.oci import ImageConfig, ImportedImage, import_image
from sandfleet_templates.rootfs import ImageLimits
from tests.support.oci import Layout, Registry, needs_image_tools, tool
from tests.support.tars import assert_sound, debugfs, file, tar

pytestmark = needs_image_tools

DPKG = b"Package: a\nStatus: install ok installed\nVersion: 1:2\n\n"
DPKG += b"Package: b\nStatus: deinstall ok config-files\n"
BASE = [
    file("var/lib/dpkg/status", DPKG + b"Version: 1\n"),
    file("lib/apk/db/installed", b"C:x\nP:musl\nV:1.2-r0\n\n"),
    file("opt/site-packages/rich-13.dist-info/METADATA", b"Metadata-Version: 2.1\nName: rich\nVersion: 13\n"),
    file("gone", b"x" * 50_000),
    file("app/old"),
]
COMPRESSORS = [gzip.compress, zstandard.compress, lzma.compress, bz2.compress]


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    (folder / "app").mkdir()
    (folder / "app/new").write_text("new")
    image = Layout(folder / "layout").add_layer(tar(*BASE))
    image.insert("--whiteout", "/gone").insert("--opaque", folder / "app", "/app")
    settings = {"entrypoint": "e", "cmd": ["c", "d"], "label": "k=v", "exposedports": "80/tcp"}
    return image.configure(env="A=1=2", workingdir="/app", user="1000", **settings)


@pytest.fixture(scope="module")
def expected(layout):
    return import_image(layout.folder, layout.folder.with_name("image.ext4"))


@pytest.fixture
def load(tmp_path):
    out = tmp_path / "out"
    out.mkdir()

    def load(source, image=None, **options):
        (out / "image").unlink(missing_ok=True)
        try:
            with packed(str(source), image=image, scratch=out) as upload:
                return import_image(upload, out / "image", image=image, **options)
        except Exception:
            assert not list(out.iterdir())
            raise

    return load


def add_blob(folder, document):
    data = json.dumps(document).encode()
    digest = hashlib.sha256(data).hexdigest()
    (folder / "blobs/sha256" / digest).write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def test_an_import_has_the_files_settings_and_packages(layout, expected):
    image = layout.folder.with_name("image.ext4")
    assert_sound(image)
    assert debugfs(image, "cat app/new") == b"new"
    assert debugfs(image, "stat app/old") == debugfs(image, "stat gone") == b""
    assert expected.config == ImageConfig(
        env={"A": "1=2"},
        workdir="/app",
        user="1000",
        entrypoint=("e",),
        cmd=("c", "d"),
        labels={"k": "v"},
        ports=("80/tcp",),
    )
    found = [(package.kind, package.name, package.version) for package in expected.packages]
    assert found == [("apk", "musl", "1.2-r0"), ("dpkg", "a", "1:2"), ("python", "rich", "13")]
    assert expected.source_digest == layout.descriptor["digest"]
    assert expected.digest == hashlib.sha256(image.read_bytes()).hexdigest()
    assert ImportedImage.model_validate_json(expected.model_dump_json()) == expected


def test_every_form_gives_the_same_image(layout, expected, load, tmp_path):
    layout.copy(f"docker-archive:{tmp_path}/saved:app:1")
    layout.copy(f"oci-archive:{tmp_path}/oci")
    layout.copy(f"oci:{tmp_path}/zstd:x", "--dest-compress-format=zstd")
    tool("tar", "-cf", tmp_path / "wrapped", "-C", layout.folder.parent, layout.folder.name)
    for number, compress in enumerate(COMPRESSORS):
        (tmp_path / f"whole{number}").write_bytes(compress((tmp_path / "saved").read_bytes()))
    for name in ("saved", "oci", "zstd", "wrapped", "whole0", "whole1", "whole2", "whole3", layout.folder):
        imported = load(tmp_path / name)
        assert (imported.digest, imported.config) == (expected.digest, expected.config), name


def test_a_new_docker_archive_with_an_empty_index_is_read_by_its_manifest(layout, expected, load, tmp_path):
    copy = shutil.copytree(layout.folder, tmp_path / "copy")
    manifest = json.loads((copy / "blobs" / layout.descriptor["digest"].replace(":", "/")).read_text())
    names = [
        "blobs/" + blob["digest"].replace(":", "/") for blob in (manifest["config"], *manifest["layers"])
    ]
    (copy / "manifest.json").write_text(
        json.dumps([{"Config": names[0], "RepoTags": None, "Layers": names[1:]}])
    )
    (copy / "index.json").write_text('{"schemaVersion": 2, "manifests": null}')
    tool("tar", "-cf", tmp_path / "saved", "-C", copy, ".")
    assert load(tmp_path / "saved").digest == expected.digest


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_a_root_file_system_is_told_by_its_content(compress, expected, load, tmp_path):
    data = compress(tar(file("manifest.json", b"{}"), *BASE).getvalue())
    (tmp_path / "root").write_bytes(data)
    imported = load(tmp_path / "root")
    assert (imported.config, imported.packages) == (ImageConfig(), expected.packages)
    assert imported.source_digest == f"sha256:{hashlib.sha256(data).hexdigest()}"
    (tmp_path / "root").write_bytes(data[: len(data) // 2])
    with pytest.raises(InvalidRequest, match="truncated"):
        load(tmp_path / "root")


def test_the_platform_and_the_image_are_chosen(layout, expected, load, tmp_path):
    copy = shutil.copytree(layout.folder, tmp_path / "copy")
    arm, other = Layout(copy, "arm", "arm64"), Layout(copy, "other").configure(user="other")
    with pytest.raises(InvalidRequest, match=r"several images.*'latest', 'other'"):
        load(copy)
    with pytest.raises(InvalidRequest, match=r"is for 'linux/arm64'.*linux/amd64"):
        load(copy, "arm")
    with pytest.raises(InvalidRequest, match="no image 'nope'"):
        load(copy, "nope")
    assert load(copy, "other").config.user == "other"

    def entry(image, os, architecture, **more):
        return image.descriptor | {"platform": {"os": os, "architecture": architecture, **more}}

    entries = [entry(other, "unknown", "unknown"), entry(arm, "linux", "arm64")]
    entries += [entry(other, "linux", "amd64", variant="v3"), entry(layout, "linux", "amd64")]
    nested = add_blob(copy, {"manifests": [add_blob(copy, {"manifests": entries})]})
    (copy / "index.json").write_text(json.dumps({"manifests": [nested]}))
    assert load(copy) == expected


def test_what_an_index_lists_besides_images_is_passed_over(layout, expected, load, tmp_path):
    copy = shutil.copytree(layout.folder, tmp_path / "copy")
    notes = add_blob(copy, ["no", "manifest"]) | {"mediaType": "application/xml"}
    (copy / "index.json").write_text(json.dumps({"manifests": [notes, layout.descriptor]}))
    assert load(copy) == expected


def test_damage_to_any_blob_is_noticed(layout, load, tmp_path):
    layout.copy(f"oci:{tmp_path}/copy:x")
    blobs = list((tmp_path / "copy/blobs/sha256").iterdir())
    assert len(blobs) == 5
    for blob in blobs:
        data = blob.read_bytes()
        blob.write_bytes(data[:5] + bytes([data[5] ^ 1]) + data[6:])  # in gzip, only a time stamp
        with pytest.raises(InvalidRequest, match="damaged: its digest"):
            load(tmp_path / "copy")
        blob.write_bytes(data)


def test_a_bad_or_large_archive_is_refused(layout, load, tmp_path):
    saved = tmp_path / "saved"
    layout.copy(f"docker-archive:{saved}:app:1")
    data = saved.read_bytes()
    for limits in (ImageLimits(size=10_000), ImageLimits(entries=3)):
        with pytest.raises(TooLarge, match="limit"):
            load(saved, limits=limits)
    for bad, cause in [
        (data[:30_000], "truncated"),
        (data.replace(b"xxxx", b"xxxy"), "digest"),
        (b"", "not a tar"),
    ]:
        saved.write_bytes(bad)
        with pytest.raises(InvalidRequest, match=cause):
            load(saved)
    for source, cause in [
        ("./no.tar", "no file"),
        (tmp_path, "not an OCI layout"),
        ("--help", "no image reference"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            load(source)


def test_a_registry_is_read_with_the_users_login(layout, expected, load, tmp_path, monkeypatch):
    logins = tmp_path / "auth.json"
    logins.write_text("{}")
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(logins))
    with Registry(tmp_path / "registry", login=True) as registry:
        reference = registry.push(layout, "app:1")
        with pytest.raises(InvalidRequest, match="log in"):
            load(reference)
        login = {"auth": base64.b64encode(Registry.LOGIN.encode()).decode()}
        logins.write_text(json.dumps({"auths": {registry.address: login}}))
        assert load(reference) == load(f"docker://{reference}@{expected.source_digest}") == expected
        assert load(registry.push(layout, "app:docker", "--format=v2s2")).digest == expected.digest
        with pytest.raises(InvalidRequest, match="name and tag"):
            load(f"{registry.address}/app:2")
    with pytest.raises(Unavailable, match="network"):
        load(reference)
