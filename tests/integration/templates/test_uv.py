"""The build's download of uv, with a real pip and an index of the test's own."""

import io
import os
import zipfile

import pytest

from sandfleet.errors import HostError
from sandfleet_templates.progress import silent
from sandfleet_templates.stock import uv, wheels
from sandfleet_templates.tree import Tree
from tests.support.registries import Registries, sha256

FILE = f"uv-{uv.VERSION}-py3-none-manylinux2014_x86_64.whl"


@pytest.fixture(autouse=True)
def no_pip_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_RETRIES", "0")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def wheel():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        info = f"uv-{uv.VERSION}.dist-info"
        archive.writestr(f"uv-{uv.VERSION}.data/scripts/uv", "a program")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: uv\nVersion: {uv.VERSION}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
    return packed.getvalue()


@pytest.fixture
def index(wheel):
    with Registries() as registries:
        registries.add_wheel_file(FILE, wheel)
        yield registries.settings["pypi_url"]


@pytest.mark.parametrize("source", ["setting", "folder", pytest.param("no pip", marks=pytest.mark.full)])
def test_the_pinned_wheel_is_installed(tmp_path, monkeypatch, wheel, index, source):
    monkeypatch.setattr(uv, "SHA256", sha256(wheel))
    if source == "folder":
        (tmp_path / FILE).write_bytes(wheel)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    elif source == "no pip":
        monkeypatch.setattr(wheels.importlib.util, "find_spec", lambda name: None)
        monkeypatch.setenv("PIP_INDEX_URL", index)
    tree = Tree(tmp_path / "tree")
    uv.install(uv.download(tmp_path, index if source == "setting" else None, None, silent), tree)
    assert (tree.path / "usr/local/lib/uv/uv").read_text() == "a program"
    assert os.access(tree.path / "usr/local/bin/uv", os.X_OK)


def test_another_wheel_is_refused_though_the_index_vouches_for_it(tmp_path, index):
    with pytest.raises(HostError, match="not the published one"):
        uv.download(tmp_path, index, None, silent)


def test_a_host_with_no_index_is_told_its_choices_and_no_password(tmp_path):
    stopped = Registries().settings["pypi_url"].replace("://", "://user:hunter2@")
    with pytest.raises(HostError, match=r"Cannot download uv.*pypi_url.*PIP_FIND_LINKS.*code@1") as raised:
        uv.download(tmp_path, stopped, None, silent)
    assert "hunter2" not in str(raised.value)
