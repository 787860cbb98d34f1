from importlib.resources import files

import pytest
from lupa.lua51 import LuaRuntime

from sandfleet_store.ledger import scripts

FOLDERS = {folder.name: folder for folder in (files("sandfleet_store.ledger") / "lua").iterdir()}
SHARED = {
    word.partition("(")[0].rstrip(",")
    for file in FOLDERS.pop("lib").iterdir()
    for line in file.read_text().splitlines()
    if line.startswith("local ")
    for word in line.removeprefix("local ").removeprefix("function ").split()[:1]
}
NAMES = sorted(f"{name}/{file.stem}" for name, folder in FOLDERS.items() for file in folder.iterdir())


def first_undefined(text):
    """A shared name that the text uses without defining it. Lua itself finds out only when that line runs."""
    lua, names = LuaRuntime(), sorted(SHARED)
    for start in range(0, len(names), 100):  # a function has at most 200 locals
        declared = ", ".join(names[start : start + 100])
        if found := lua.execute(f"local {declared}\nreturn (debug.getupvalue(function()\n{text}\nend, 1))"):
            return found
    return None


@pytest.mark.parametrize("name", NAMES)
def test_a_script_gets_all_the_shared_code_that_it_uses(name):
    assert first_undefined(scripts.build(name)[0]) is None


def test_a_missing_library_would_be_noticed():
    assert first_undefined("if false then load_job('id') end") == "load_job"


def test_a_script_gets_no_library_that_it_does_not_use():
    text, _ = scripts.build("audit/append")
    assert "function audit(" in text
    assert "function load_job(" not in text
