"""E2B's steps as a Dockerfile, read back by the fleet's own planner."""

import subprocess

import pytest

from sandfleet import InvalidRequest, TemplateVersion
from sandfleet.models.dockerfile.actions import CopyAction, RunAction
from sandfleet.models.dockerfile.plan import parse
from sandfleet.models.oci.config import ImageConfig
from sandfleet.models.templates import Recipe
from sandfleet_scheduler.e2b.templates.marks import MARKS, Marks, build_id
from sandfleet_scheduler.e2b.templates.progress import step_at
from sandfleet_scheduler.e2b.templates.recipe import Base, translate
from sandfleet_scheduler.e2b.templates.reports import described
from sandfleet_scheduler.e2b.templates.steps import Definition

HASH, BUILD = "a" * 64, "11111111-2222-4333-8444-555555555555"
TEXTS = [
    "a\nRUN false",
    'say "hi" \\',
    "<<EOF",
    "it's `id` $(id) $ $$ $1 ${A#b}",
    "# no comment\r",
    '["json"]',
    "--from=other",
    "snow ☃ \u2028 \t end",
]


def step(kind, *args, **more):
    return {"type": kind, "args": list(args), **more}


def copy(*args):
    return step("COPY", *args, filesHash=HASH)


def translated(*steps, has_user=True, inherited=None, **fields):
    definition = Definition.model_validate({"steps": list(steps), **fields})
    base = Base("e2b@1", has_user, inherited or Marks())
    return translate(definition, base, Marks("app", BUILD, {"cpus": 2}), {HASH: f"upload:{'b' * 64}"})


def planned(*steps, **options):
    base = ImageConfig(env={"PATH": "/bin"}, workdir="/elsewhere", user="nobody", onbuild=("RUN false",))
    return parse(Recipe.parse(translated(*steps, **options).recipe), {"e2b@1": base})


def actions(kind, *steps, **options):
    return [each.action for each in planned(*steps, **options).steps if isinstance(each.action, kind)]


def version_of(plan, name="app"):
    return TemplateVersion(name=name, version=1, config=plan.config.model_dump())


@pytest.mark.parametrize("text", TEXTS)
def test_a_users_text_stays_text_in_every_step(text):
    steps = step("ENV", "V", text), step("WORKDIR", f"/{text}"), step("RUN", text), copy("f", f"/{text}")
    [run], [copied] = actions(RunAction, *steps), actions(CopyAction, *steps)
    assert (run.argv[-1], run.env["V"], run.cwd, copied.target) == (text, text, f"/{text}", f"/{text}")
    assert Marks.of(version_of(planned(*steps))).env == (("V", text),)


@pytest.mark.parametrize("text", TEXTS)
def test_a_start_command_gets_the_variables_and_keeps_its_path(text, tmp_path):
    steps = step("ENV", "V", text, "PATH", "/own:$PATH"), step("WORKDIR", str(tmp_path))
    argv = translated(*steps, startCmd='printf "%s|" "$V" "$PWD" $# "$PATH" >out').recipe["start"]
    (tmp_path / ".profile").write_text("PATH=/of-profile:/usr/bin:/bin")
    subprocess.run(argv, env={"HOME": str(tmp_path), "PATH": "/usr/bin"}, check=True)
    expected = f"{text}|{tmp_path}|0|/own:/of-profile:/usr/bin:/bin|"
    assert (tmp_path / "out").read_bytes().decode() == expected


def test_variables_are_expanded_and_last_only_for_the_build():
    steps = step("ENV", "PATH", "$HOME/bin:${PATH}", "A", "${UNSET:-b}", "EMPTY", ""), step("RUN", "x")
    [run] = actions(RunAction, *steps)
    assert [run.env[name] for name in ("PATH", "A", "EMPTY")] == ["/root/bin:/bin", "b", ""]
    assert planned(*steps).config.env == {"PATH": "/bin"}


def test_steps_run_as_user_in_their_home_until_they_say_otherwise():
    steps = step("RUN", "a"), step("RUN", "b", "root"), step("WORKDIR", "srv"), step("WORKDIR", "app")
    *runs, handover = actions(RunAction, *steps, step("RUN", "c"))
    found = [(each.user, "~" if each.argv[2].startswith("cd;") else each.cwd) for each in runs]
    assert found == [("user", "~"), ("root", "~"), ("user", "/srv/app")]
    assert (handover.user, "chown" in handover.argv[2]) == ("root", True)
    assert (planned().config.user, planned().config.workdir) == ("user", "/home/user")


def test_a_user_is_added_only_where_it_may_be_missing():
    steps = [step("USER", name) for name in ("root", "user", "1000", "guest", "guest")]
    assert [each.argv[-1] for each in actions(RunAction, *steps)] == ["guest"]
    assert [each.argv[-1] for each in actions(RunAction, has_user=False)] == ["user"]
    assert planned(*steps).config.workdir == "/home/guest"


@pytest.mark.parametrize(
    ("pattern", "source"),
    [
        ("a/b.txt", "/a/b.txt"),
        ("./a/", "/a"),
        ("a/*.txt", "/a"),
        ("**/x", "/"),
        ("a/{b,c}/d", "/a"),
        (".", "/"),
    ],
)
def test_a_pattern_copies_the_folder_in_which_it_begins(pattern, source):
    [copied] = actions(CopyAction, copy(pattern, "to/"))
    assert (copied.sources, copied.target, copied.into_folder) == ((source,), "/home/user/to", True)
    assert (copied.owner, planned(copy(pattern, "to/")).outside) == ("user", ["e2b@1"])


@pytest.mark.parametrize("mode", ["0000", "0644", "4750", "1777", "2001"])
def test_a_copy_sets_the_mode_of_its_files_and_not_of_the_folders_above(mode):
    [copied] = actions(CopyAction, copy("f", "/a/f", "root:staff", mode))
    assert (copied.mode.apply(0o7777), copied.mode.octal, copied.owner) == (int(mode, 8), None, "root:staff")


def test_a_forced_step_changes_what_it_and_the_later_ones_are_cached_by():
    runs = actions(RunAction, step("RUN", "a"), step("RUN", "b", force=True), step("RUN", "c"))
    assert [BUILD in each.env.values() for each in runs] == [False, True, True]


def test_a_build_on_a_template_has_its_variables_and_folder_but_not_its_user():
    first = planned(step("ENV", "A", "1"), step("WORKDIR", "/srv"), step("USER", "root"))
    [run] = actions(RunAction, step("RUN", "x"), inherited=Marks.of(version_of(first)))
    assert (run.env["A"], run.cwd, run.user) == ("1", "/srv", "user")
    assert build_id(version_of(first)) == BUILD != build_id(version_of(first, "built-natively-on-it"))


def test_a_label_gives_a_sandbox_nothing_but_its_size():
    version = TemplateVersion(
        name="a", version=1, config={"labels": {MARKS: '{"size": {"cpus": 2, "inputs": 0}}'}}
    )
    assert Marks.of(version).size == {"cpus": 2}
    with pytest.raises(InvalidRequest, match="damaged"):
        Marks.of(TemplateVersion(name="a", version=1, config={"labels": {MARKS: "["}}))


@pytest.mark.parametrize("label", ["[", '{"format": 2}'])
def test_a_template_whose_label_cannot_be_read_is_listed_but_not_used(label):
    version = TemplateVersion(name="a", version=1, config={"labels": {MARKS: label}})
    assert described([version])["buildID"] == build_id(TemplateVersion(name="a", version=1))
    with pytest.raises(InvalidRequest, match="newer version"):
        Marks.of(version)


def test_each_line_is_traced_to_its_step():
    steps = step("USER", "root"), step("RUN", "a\nb", force=True), step("USER", "guest"), step("RUN", "c")
    options = {"has_user": False, "inherited": Marks(workdir="/a", env=(("A", "1"),))}
    lines = translated(*steps, **options).lines
    runs = [each.instruction for each in planned(*steps, **options).steps if each.instruction.name == "RUN"]
    assert [step_at(each.line, lines) for each in runs] == ["base", "2", "3", "4", "finalize"]


def test_either_of_the_start_and_ready_commands_replaces_both():
    assert not {"start", "ready"} & translated().recipe.keys()
    assert translated(readyCmd="true").recipe["start"] == []
    assert translated(startCmd="serve").recipe["ready"][-1] == "sleep 20"


@pytest.mark.parametrize(
    ("wrong", "says"),
    [
        (step("EXPOSE", "80"), "does not support such a step"),
        (step("RUN"), "arguments"),
        (step("RUN", "x", "root\nRUN false"), "not like USER"),
        (step("ENV", "A"), "a value for each name"),
        (step("ENV", "A B", "1"), "name of a variable"),
        (step("ENV", "_E2B_RUN", "1"), "name of a variable"),
        (step("COPY", "a", "b", filesHash="c" * 64), "not been uploaded"),
        (copy("a", "b", "--link x"), "not like USER"),
        (copy("a", "b", "", "9"), "mode"),
    ],
)
def test_a_wrong_step_is_refused_with_its_number(wrong, says):
    with pytest.raises(InvalidRequest, match=f"step 2, {wrong['type']}: .*{says}"):
        translated(step("RUN", "true"), wrong)
