import subprocess
import sys

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_templates import stock
from sandfleet_templates.stock import recipes


@pytest.mark.parametrize("name", stock.STOCK)
def test_a_name_resolves_to_its_current_version(name):
    version = stock.STOCK[name]
    assert stock.resolve(name) == stock.resolve(f"{name}@{version}") == (name, version)
    assert name in recipes.RECIPES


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
