"""E2B's template builder, through its stock SDK."""

import os
import traceback
from types import SimpleNamespace

import httpx
import pytest
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    Template,
    TemplateException,
    wait_for_file,
)

from tests.support.processes import scaled

SMALL = {"cpu_count": 1, "memory_mb": 128}
TRICKY = "a \"b\" 'c' \\ `id` $(id)\nRUN false"


@pytest.fixture(scope="module")
def app(front, tmp_path_factory):
    """A template with every kind of step."""
    folder = tmp_path_factory.mktemp("context")
    (folder / "site").mkdir()
    (folder / "site/index.txt").write_text("hello")
    (folder / "site/left.out").write_text("no")
    (folder / "site/link.txt").symlink_to("index.txt")
    (folder / "run $it.sh").write_text("echo ran")
    definition = (
        Template(file_context_path=folder)
        .from_template("base@1")
        .copy("site/*.txt", "site")
        .copy("run $it.sh", "/opt/tools/", mode=0o700, gzip=False)
        .set_envs({"TRICKY": TRICKY, "PATH": "/opt/tools:$PATH"})
        .set_workdir("/srv/app")
        .run_cmd('printf %s "$TRICKY" >built; echo "by $(whoami) in $PWD"; echo "$PATH" >path')
        .set_start_cmd(
            'printf %s "$TRICKY" >started; echo $$ >pid; touch up; sleep 9999', wait_for_file("up")
        )
    )
    log = []
    info = Template.build(definition, "app", tags=["default", "v1"], on_build_logs=log.append, **SMALL)
    return SimpleNamespace(
        info=info, definition=definition, folder=folder, log=[each.message for each in log]
    )


@pytest.fixture(scope="module")
def rival(front):
    """The options of another tenant's calls."""
    return {"api_key": front.add_tenant("templates-rival")}


@pytest.fixture
def http(front):
    with httpx.Client(base_url=front.servers[0].url, trust_env=False, timeout=scaled(60)) as client:
        yield client


def output(sandbox, command):
    return sandbox.commands.run(command).stdout


@pytest.mark.full
def test_a_sandbox_has_what_the_steps_made_and_the_size_of_the_build(app, create, front):
    sandbox = create(template="app:v1")
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 128)
    script = """whoami; pwd; echo "[$TRICKY]"; cut -d: -f1 path; ls ~/site; readlink ~/site/link.txt
        stat -c '%a %U' /opt/tools '/opt/tools/run $it.sh'
        kill -0 $(cat pid) && echo running; cat built started"""
    with front.client() as fleet:  # E2B's commands need Bash, which this template lacks
        found = fleet.get_sandbox(sandbox.sandbox_id.replace("sbx", "sbx_")).exec(script).stdout.decode()
    expected = ["user", "/srv/app", "[]", "/opt/tools", "index.txt", "link.txt", "index.txt"]
    assert found == "\n".join([*expected, "755 user", "700 user", "running", TRICKY * 2])


@pytest.mark.full
def test_the_log_has_the_steps_and_their_output(app):
    assert "by user in /srv/app" in app.log
    assert any(line.startswith('[5] RUN printf %s "$TRICKY" >built') for line in app.log)
    status = Template.get_build_status(
        app.info, Template.get_build_status(app.info).logs.index("FROM base@1") + 1
    )
    assert status.status.value == "ready"
    assert [each.message for each in status.log_entries] == status.logs
    assert status.logs == app.log[app.log.index("FROM base@1") + 1 :][: len(status.logs)]
    assert status.logs[0] == "[base] Setting up a user"


@pytest.mark.full
def test_a_failed_step_is_raised_at_the_line_that_defined_it(app):
    definition = Template().from_template("app").set_workdir("/srv")
    definition = definition.run_cmd('echo "${TRICKY%% *}"; exit 3')
    definition = definition.run_cmd("true")
    log = []
    with pytest.raises(BuildException, match=r"step 2 failed. RUN echo .*: it exited with 3") as caught:
        Template.build(definition, "app", on_build_logs=log.append)
    assert "exit 3" in traceback.extract_tb(caught.tb)[-1].line
    assert "a" in [each.message for each in log]
    builds = Template.list_builds("app").next_items()
    assert [(each.status.value, each.tags) for each in builds] == [
        ("error", []),
        ("ready", ["default", "v1"]),
    ]


@pytest.mark.full
def test_tags_are_assigned_listed_and_removed(app):
    assert Template.assign_tags("app:v1", ["Stable", "old"]).build_id == app.info.build_id
    Template.remove_tags("app", ["old", "never"])
    assert {each.tag: each.build_id for each in Template.get_tags("app")} == dict.fromkeys(
        ["default", "stable", "v1"], app.info.build_id
    )
    Template.remove_tags("app", "stable")
    for name in ("app", "App:v1", "default/app", f"app:{app.info.build_id}", "base", "code"):
        assert Template.exists(name), name
    for name in ("app:stable", "other/app", "nothing", "app:", "base@9"):
        assert not Template.exists(name), name
    with pytest.raises(TemplateException, match="not removed"):
        Template.remove_tags("app", "default")
    with pytest.raises(TemplateException, match="is not a tag"):
        Template.assign_tags("app", "app:")
    with pytest.raises(SandboxException, match="has no tag stable"):
        Sandbox.create("app:stable")


@pytest.mark.full
def test_templates_are_listed_and_described(app):
    listed = {each.template_id: each for each in Template.list().next_items()}
    assert (listed["app"].build_id, listed["app"].memory_mb) == (app.info.build_id, 128)
    assert Template.get_info("app").default_build.build_id == app.info.build_id
    assert Template.get_info("base").is_default


@pytest.mark.parametrize(
    ("definition", "name", "options", "says"),
    [
        (Template().from_image("registry.test/app:1"), "x", {}, "template import NAME registry.test/app:1"),
        (Template().from_image("registry.test/app", "me", "hunter2"), "x", {}, "registry's login"),
        (Template().from_template("nothing"), "x", {}, "no template nothing"),
        (Template().from_template("base@1").set_user("a b"), "x", {}, "step 1, USER"),
        (Template().from_base_image(), "base", {}, "is reserved"),
        (Template().from_base_image(), "other/x", {}, "not a template of tenant default"),
        (Template().from_base_image(), "x", {"max_cpu_count": 4}, "maxCpuCount"),
        (Template().from_base_image(), "x", {"memory_mb": 1}, "memory"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(definition, name, options, says):
    with pytest.raises(BuildException, match=says) as caught:
        Template.build(definition, name, **options)
    assert "hunter2" not in str(caught.value)


def test_an_upload_needs_the_url_as_it_was_signed(http, front, rival):
    def link(key, files_hash="a" * 64):
        return http.get(f"/templates/x/files/{files_hash}", headers={"x-api-key": key}).json()

    url = link(front.token)["url"]
    for changed in (url.replace("a" * 64, "b" * 64), url.replace("expires=", "expires=1"), url.split("?")[0]):
        assert http.put(changed, content=b"data").status_code == 401
    assert not link(front.token)["present"]
    assert http.put(url, content=os.urandom(3 << 20)).status_code == 200
    assert (link(front.token)["present"], link(rival["api_key"])["present"]) == (True, False)


def test_an_upload_counts_against_its_tenant_and_ends_with_its_key(http, front):
    with front.client() as fleet:
        fleet.set_tenant("small", max_stored="1M")
        made = fleet.create_token(tenant="small", roles=["submit"])
        url = http.get(f"/templates/x/files/{'a' * 64}", headers={"x-api-key": made.token}).json()["url"]
        assert "max_stored" in http.put(url, content=bytes(2 << 20)).json()["message"]
        fleet.revoke_token(made.id)
    assert http.put(url, content=b"data").status_code == 401


@pytest.mark.full
def test_another_tenant_reaches_nothing(app, rival):
    assert not Template.exists("app", **rival)
    assert not Template.exists("default/app", **rival)
    assert not Template.delete("app", **rival)
    assert Template.list(**rival).next_items() == []
    for call in (
        lambda: Template.get_build_status(app.info, **rival),
        lambda: Template.get_info("app", **rival),
        lambda: Template.get_tags("app", **rival),
        lambda: Template.list_builds("app", **rival).next_items(),
        lambda: Template.assign_tags("app", "mine", **rival),
        lambda: Template.remove_tags("app", "v1", **rival),
        lambda: Template.build(Template().from_template("app"), "copy", **rival),
        lambda: Sandbox.create("app", **rival),
    ):
        with pytest.raises((BuildException, SandboxException), match=r"no template|no build|not found"):
            call()
    assert Template.exists("app:v1")


@pytest.mark.full
def test_a_build_with_a_tag_leaves_the_default_until_that_is_moved(app):
    first, second = (Template.build(Template().from_template("app"), name) for name in ("web", "web:next"))

    def tags():
        return {each.tag: each.build_id for each in Template.get_tags("web")}

    assert tags() == {"default": first.build_id, "next": second.build_id}
    Template.assign_tags("web:next", "default")
    assert tags() == dict.fromkeys(["default", "next"], second.build_id)
    pages = Template.list_builds("web", limit=1)
    assert [pages.next_items()[0].build_id for _ in range(2)] == [second.build_id, first.build_id]
    with pytest.raises(TemplateException, match="with no tag"):
        Template.delete("web:next")
    assert (Template.delete("web"), Template.delete("web"), Template.exists("web:next")) == (
        True,
        False,
        False,
    )


@pytest.mark.full
def test_steps_are_cached_up_to_skip_cache(app):
    def printed(definition, **options):
        log = []
        Template.build(definition, "cached", on_build_logs=log.append, **options)
        return [each.message for each in log if each.message in ("one", "two")]

    def start():
        return Template().from_template("app").run_cmd("echo one")

    assert printed(start().run_cmd("echo two")) == ["one", "two"]
    assert printed(start().run_cmd("echo two")) == []
    assert printed(start().skip_cache().run_cmd("echo two")) == ["two"]
    assert printed(start().run_cmd("echo two"), skip_cache=True) == ["one", "two"]


@pytest.mark.full
def test_a_start_command_that_fails_is_the_last_step(app):
    definition = Template().from_template("app").set_start_cmd("echo broken; exit 4", "false")
    info = Template.build_in_background(definition, "broken")
    assert Template.get_build_status(info).status.value == "building"
    with pytest.raises(BuildException, match=r"exited with 4.*broken") as caught:
        Template.build(definition, "broken")
    assert "set_start_cmd" in traceback.extract_tb(caught.tb)[-1].line
    assert not Template.exists("broken")


@pytest.mark.full
def test_the_base_image_has_a_user_with_sudo_and_steps_can_add_another(create):
    definition = (
        Template()
        .from_base_image()
        .run_cmd("sudo touch /home/user/by-root && [[ $PWD == /home/user ]]")
        .set_user("guest")
        .run_cmd("whoami >name")
    )
    Template.build(definition, "guests")
    found = output(create(template="guests"), "pwd; cat name; stat -c %U /home/user/by-root")
    assert found.split() == ["/home/guest", "guest", "user"]


@pytest.mark.full
def test_an_image_is_its_alias(front):
    with front.client() as fleet:
        fleet.alias_template("registry.test/tiny:1", "base")
        Template.build(Template().from_image("registry.test/tiny:1"), "tiny", **SMALL)
        assert list(fleet.template("tiny").sources.values()) == ["base@1"]


@pytest.mark.full
def test_deleting_a_name_deletes_its_snapshots(create):
    create().create_snapshot(name="saved")
    assert Template.exists("saved")
    assert (Template.delete("saved"), Template.exists("saved")) == (True, False)
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create("saved")
