import pkgutil
import re
import shlex

import pytest
import typer

from sandfleet_cli import commands, main
from sandfleet_cli.main import app, invoke

ROOT = typer.main.get_command(app)
SERVICES = {("server",), ("worker",)}


def walk(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*path, name))


COMMANDS = dict(walk(ROOT))
LEAVES = [path for path, command in COMMANDS.items() if not hasattr(command, "commands")]


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_every_command_has_help_with_an_example_of_itself(path, capsys):
    assert invoke([*path, "--help"]) == 0
    example = capsys.readouterr().out.partition("Example:")[2]
    assert " ".join(["sandfleet", *path]) in " ".join(example.split())


@pytest.mark.parametrize("path", LEAVES, ids=" ".join)
def test_every_example_parses(path):
    command = COMMANDS[path]
    arguments = re.search(rf"sandfleet {' '.join(path)}([^<>;]*)", command.epilog)[1]
    arguments = arguments.removesuffix('"').removesuffix(")") if "$(" in command.epilog else arguments
    assert command.make_context(path[-1], shlex.split(arguments)).args == []


@pytest.mark.parametrize("path", sorted(set(LEAVES) - SERVICES - {("sandbox", "shell")}), ids=" ".join)
def test_every_command_that_reports_has_json(path):
    assert any("--json" in parameter.opts for parameter in COMMANDS[path].params)


def test_a_usage_error_exits_125_and_suggests_the_flag(capsys):
    assert invoke(["run", "--memroy", "1G", "true"]) == 125
    out, err = capsys.readouterr()
    assert (out, "--memory" in err) == ("", True)


def test_the_table_of_commands_lists_all_that_the_modules_declare():
    found = pkgutil.walk_packages(commands.__path__, f"{commands.__name__}.")
    modules = {module.name.removeprefix("sandfleet_cli.") for module in found if not module.ispkg}
    modules |= {f"host.{name}" for name in ("setup", "up_down", "services", "dashboard", "key", "backup")}
    declared = {module: list(main._load(module)) for module in modules - set(main._CONTINUED.values())}
    assert declared == main._MODULES


def test_an_unknown_command_suggests_the_nearest(capsys):
    assert invoke(["sandbx"]) == 125
    assert "Did you mean 'sandbox'" in capsys.readouterr().err
