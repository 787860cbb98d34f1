import subprocess
import sys

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_templates import stock
from sandfleet_templates.stock import layers, recipes


@pytest.mark.parametrize("name", stock.STOCK)
def test_a_name_resolves_to_its_current_version(name):
    version = stock.STOCK[name]
    assert stock.resolve(name) == stock.resolve(f"{name}@{version}") == (name, version)


def test_every_version_resolves_to_itself_and_has_a_recipe():
    every = [(name, version) for name in stock.STOCK for version in stock.versions(name)]
    assert [stock.resolve(f"{name}@{version}") for name, version in every] == every
    assert recipes.RECIPES.keys() ^ layers.LAYERS.keys() == set(every) >= {("code", 1), ("code", 2)}


@pytest.mark.parametrize("ref", ["code@3", "code@01", "code@ 1", "code@1.0", "code@\u0661"])
def test_a_wrong_version_gets_all_that_exist(ref):
    with pytest.raises(InvalidRequest, match="Use code or code@2 or code@1"):
        stock.resolve(ref)


def test_the_cache_keeps_all_versions_but_none_in_an_earlier_layout(tmp_path):
    """Each build has a process of its own, since a live one holds what it was given."""
    code = """
import pathlib, sys
from sandfleet_templates import cache, stock
def build(name, version, cache_, mirror, index, out, work, progress):
    (out / "image.ext4").write_text(str(version))
    return cache.stamp(out / "image.ext4")
stock._build = build
stock.STOCK["code"] = int(sys.argv[2])
stock.ensure_stock("code", pathlib.Path(sys.argv[1]))
"""
    for current in "123":
        subprocess.run([sys.executable, "-c", code, tmp_path, current], check=True)
    first, second = (stock.cached_stock("code", tmp_path, version=version) for version in (1, None))
    assert [(each.ref, each.path.read_text()) for each in (first, second)] == [
        ("code@1", "1"),
        ("code@2", "2"),
    ]
    first.path.parent.rename(tmp_path / "stock/code/a100c46ab535ca4e")  # where 0.1.0 kept it
    assert stock.cached_stock("code", tmp_path, version=1) is None


def test_a_misspelt_name_gets_the_nearest_and_the_list():
    with pytest.raises(InvalidRequest, match=r"no template 'cdoe'.*Did you mean 'code'.*base, code"):
        stock.resolve("cdoe")


@pytest.mark.parametrize(
    "ref", ["", "@1", "../base", "base@", "base@0", "base@99", "base@latest", "base@1@1"]
)
def test_a_bad_reference_is_refused_with_what_exists(ref):
    with pytest.raises(InvalidRequest, match=r"base, code|Use base or base@1"):
        stock.resolve(ref)


def test_an_unknown_version_builds_nothing(tmp_path):
    with pytest.raises(InvalidRequest, match="no version '99'"):
        stock.ensure_stock("base", tmp_path, version=99)
    assert stock.cached_stock("base", tmp_path) is None
    assert not list(tmp_path.iterdir())


def test_importing_stock_loads_no_builder():
    code = "import sys, sandfleet_templates.stock; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "sandfleet_templates.stock" in loaded
    assert "sandfleet_templates.debian" not in loaded
