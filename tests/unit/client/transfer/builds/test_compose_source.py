"""What is sent to Compose, and what is read for a build. Nothing outside the project's folder is."""

import tarfile

import pytest

from sandfleet import InvalidRequest
from sandfleet.transfer.builds.compose.source import ComposeSource
from sandfleet.transfer.builds.compose.stack import LocalStack
from tests.support.stacks import write_files


def gathered(file, context=None, env=None):
    source = ComposeSource(file, context, env or {})
    source.gather()
    return source


def test_compose_gets_the_files_that_the_project_names_and_no_others(tmp_path):
    main = """
        x-shared: &shared {env_file: [{path: a.env, required: false}, "${STAGE}.stage"]}
        include: [{path: db/compose.yaml, project_directory: other}]
        services:
          app: {<<: *shared, extends: {file: base.yaml, service: app}, ports: !reset []}
          second: {extends: app, environment: {include: /etc/passwd}}
          service: {env_file: [{path: "${DIR:-${OTHER-optional}}/${STAGE:+b}.env", required: false}]}
          include: {command: /bin/sh, env_file: "${FROM_ELSEWHERE}/c.env"}
        """
    named = {"db/compose.yaml": "services: {db: {env_file: db.env}}", "db/db.env": ""}
    named |= dict.fromkeys(["a.env", "test.stage", "base.yaml", "optional/b.env"], "")
    named |= dict.fromkeys([".env", "db/.env", "other/.env"], "STAGE=test")
    others = {"unrelated.env": "", "production.stage": "", "app": "\0"}
    file = write_files(tmp_path, {"compose.yaml": main, **named, **others})
    assert set(gathered(file).files) == {str(tmp_path / name) for name in ("compose.yaml", *named)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_reach_compose_as_plain_text(tmp_path, encoding):
    texts = {"compose.yaml": "services:\n  a:\n    env_file: a.env\n", "a.env": "A=é$B\n", ".env": "B=1\n"}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert gathered(tmp_path / "compose.yaml").files == {str(tmp_path / n): text for n, text in texts.items()}


def test_compose_gets_only_the_variables_that_the_files_name(tmp_path):
    text = """
        services:
          a: {image: "${A:-$B}", environment: [C, "D", OWN=1], env_file: a.env}  # not UNUSED
          b:
            environment:
              E:
              OWN: "1"
            build:
              args:
                - F  # bare
                # - UNUSED=${UNUSED}
            command: [printenv, UNUSED, $$UNUSED]
        """
    file = write_files(tmp_path, {"compose.yaml": text, "a.env": "G\nexport H\nX=${I}\n# Y=$UNUSED\n"})
    env = dict.fromkeys([*"ABCDEFGHI", "OWN", "UNUSED"], "value")
    assert list(gathered(file, env=env).variables) == [*"ABCDEFGHI"]


def test_variables_are_found_in_a_file_that_only_compose_can_parse(tmp_path):
    text = "x-a: &twice 1\nx-b: &twice $A\nservices:\n  a:\n    environment:\n      - B\n"
    source = gathered(write_files(tmp_path, {"compose.yaml": text}), env=dict.fromkeys("ABC", "value"))
    assert list(source.variables) == ["A", "B"]


def test_the_other_entries_of_a_dotenv_stay_here_unless_a_service_takes_the_file(tmp_path):
    lines = [
        "# KEY=old",
        "KEY=secret",
        "export HOST=$ZONE.test",
        "OTHER: secret",
        'PEM="a\nb"',
        "URL=//${HOST}",
    ]
    files = {"compose.yaml": "services: {a: {image: $URL, environment: }}", ".env": "\n".join(lines)}
    source = gathered(write_files(tmp_path, files), env={"ZONE": "eu", "KEY": "mine"})
    assert source.files[str(tmp_path / ".env")] == "\n\nexport HOST=$ZONE.test\n\n\n\nURL=//${HOST}"
    assert source.variables == {"ZONE": "eu"}
    files["compose.yaml"] = "services: {a: {env_file: .env}}"
    assert gathered(write_files(tmp_path, files)).files[str(tmp_path / ".env")] == files[".env"]


def test_a_secret_that_only_a_build_uses_is_not_put_into_the_template(tmp_path):
    file = write_files(tmp_path, {"compose.yaml": "", "npmrc": "", ".env": "TOKEN=built\nPASSWORD=mounted"})
    build = {"context": str(tmp_path), "secrets": [{"source": "npmrc"}, {"source": "token"}]}
    secrets = {name: {"environment": name.upper()} for name in ("token", "password")}
    services = {"a": {"build": build, "secrets": [{"source": "password"}]}}
    printed = {"services": services, "secrets": {"npmrc": {"file": str(tmp_path / "npmrc")}, **secrets}}
    stack = LocalStack(gathered(file), printed)
    assert stack.document["secrets"] == {"password": {"environment": "PASSWORD", "content": "mounted"}}
    assert stack.copied == []


@pytest.mark.parametrize(
    "text",
    [
        "include: [../outside]",
        "services: {a: {extends: {file: ../outside, service: a}}}",
        "services: {a: {env_file: [{path: ../outside, required: false}]}}",
        "services: {a: {env_file: /etc/hostname}}",
        "services: {a: {env_file: link}}",
        "services: {a: {env_file: [{path: '${UP}/outside', required: false}]}}",
    ],
)
def test_a_file_outside_the_folder_is_refused(tmp_path, text):
    file = write_files(tmp_path, {"task/compose.yaml": text, "outside": "SECRET=1"})
    (tmp_path / "task/link").symlink_to("../outside")
    with pytest.raises(InvalidRequest, match="is outside the project's folder"):
        gathered(file, env={"UP": ".."})


def test_the_folder_is_the_context_or_the_package_around_the_file_but_not_the_home(tmp_path, monkeypatch):
    file = write_files(tmp_path, {"home/eval/tasks/a/compose.yaml": "", "home/__init__.py": ""})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert gathered(file).folder.root == file.parent
    (tmp_path / "home/eval/__init__.py").touch()
    assert gathered(file).folder.root == tmp_path / "home/eval"
    assert gathered(file, context=tmp_path).folder.root == tmp_path


def test_mounts_are_copied_without_following_links_and_missing_ones_are_left_to_docker(tmp_path):
    file = write_files(tmp_path, {"task/compose.yaml": "", "task/site/$page": "", "outside": "secret"})
    (tmp_path / "task/site/link").symlink_to("../../outside")
    mounts = [{"type": "bind", "source": f"{file.parent}/{name}"} for name in ("site", "new$$")]
    stack = LocalStack(gathered(file), {"services": {"a": {"image": "a", "volumes": mounts}}})
    sources = [each["source"] for each in stack.document["services"]["a"]["volumes"]]
    assert sources == ["/srv/stack/site", "/srv/stack/new$$"]
    stack.source.folder.pack(stack.copied, tmp_path / "out.tar")
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert {each.name: each.issym() for each in tar} == {"site": 0, "site/$page": 0, "site/link": 1}


@pytest.mark.parametrize("link", ["Dockerfile", ".dockerignore", "Dockerfile.dockerignore"])
def test_a_build_reads_nothing_through_a_link_that_leads_outside(tmp_path, link):
    file = write_files(tmp_path, {"task/compose.yaml": "", "task/Dockerfile": "FROM a", "outside": "FROM b"})
    (file.parent / link).unlink(missing_ok=True)
    (file.parent / link).symlink_to("../outside")
    found = LocalStack(gathered(file), {"services": {"a": {"build": {"context": str(file.parent)}}}}).check(
        {}
    )
    assert [f"{link} is outside" in each.message for each in found.refusals] == [True]


def test_a_check_reports_the_dockerfiles_of_all_services(tmp_path):
    files = {"compose.yaml": "", "a/Dockerfile": "FROM x\nCOPY gone /", "b/Dockerfile": "FROM y\nFROB"}
    services = {name: {"build": {"context": str(tmp_path / name)}} for name in "abc"}
    found = LocalStack(gathered(write_files(tmp_path, files)), {"services": services}).check({})
    assert [each.message[:24] for each in found.refusals] == ["services.b.build: line 2"]
    assert [each.message[:26] for each in found.missing_files] == [
        "services.c.build: there is",
        "services.a.build: line 2, ",
    ]


def test_a_checked_project_can_be_given_to_compose_again(tmp_path):
    service = {"image": "a", "memswap_limit": "-1", "depends_on": {"debugger": {"required": False}}}
    source = gathered(write_files(tmp_path, {"compose.yaml": "services: {}"}))
    found = LocalStack(source, {"services": {"app": service}}).check({})
    assert found.project["services"]["app"] == {"image": "a", "memswap_limit": -1, "depends_on": {}}
