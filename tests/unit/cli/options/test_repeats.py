import pytest
import typer

from sandfleet import InvalidRequest
from sandfleet_cli.main import app, invoke
from sandfleet_cli.options.job import pairs, variables

ROOT = typer.main.get_command(app)


def leaves(command):
    for inner in command.commands.values():
        yield from leaves(inner) if hasattr(inner, "commands") else [inner]


def test_a_second_parent_is_an_error_and_not_a_replacement(capsys):
    assert invoke(["run", "--from", "job_a", "--from=job_b", "true"]) == 125
    assert (
        capsys.readouterr().err == "sandfleet: --from is given 2 times, but takes one value; give it once\n"
    )


def test_every_flag_with_one_value_is_refused_twice_in_every_command():
    refused = set()
    for command in leaves(ROOT):
        for flag in command.params:
            if flag.param_type_name != "option" or flag.multiple:
                continue
            if flag.secondary_opts:
                arguments = [flag.opts[0], flag.secondary_opts[0]]
            elif not flag.is_flag:
                arguments = [flag.opts[0], "1", flag.opts[-1], "2"]
            else:
                continue
            with pytest.raises(InvalidRequest, match=f"{flag.opts[0]}.* is given 2 times"):
                command.make_context(command.name, arguments)
            refused.add((command.name, flag.opts[-1]))
    assert refused >= {("run", "--template"), ("exec", "--timeout"), ("build", "--cache"), ("batch", "--out")}


def test_lists_switches_and_the_flags_of_the_job_s_own_command_may_repeat():
    arguments = ["--artifact", "a", "--artifact", "b", "--json", "--json", "--cwd", "x", "ls", "--cwd", "y"]
    given = ROOT.commands["run"].make_context("run", arguments).params
    assert (list(given["artifacts"]), list(given["command"])) == (["a", "b"], ["ls", "--cwd", "y"])


def test_a_value_that_looks_like_a_flag_is_no_repeat_and_a_joined_short_flag_is_one():
    run = ROOT.commands["run"]
    assert run.make_context("run", ["--stdin", "--cwd", "--cwd", "x", "ls"]).params["stdin"] == "--cwd"
    with pytest.raises(InvalidRequest, match="--template is given 2 times"):
        run.make_context("run", ["-itbase", "--template=code", "ls"])


def test_a_name_cannot_have_two_values_but_a_variable_is_overridden():
    with pytest.raises(InvalidRequest, match="--label gives 'a' two values"):
        pairs("--label", ["a=1", "a=2"])
    assert variables(["A=1", "A=2"]) == {"A": "2"}
