import pytest
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec

from sandfleet import InvalidRequest
from sandfleet.adapters.builds import fingerprint
from sandfleet.inspect import SandfleetConfig
from sandfleet.inspect._config import describe

SNAPSHOT = "snap_" + "0" * 25


@pytest.fixture
def read(tmp_path):
    def read(text, name="compose.yaml"):
        (path := tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
        return describe(str(path))

    return read


def given(described):
    return described.config.model_dump()


def test_a_word_is_a_template_even_if_inspect_made_a_path_of_it(tmp_path):
    assert given(describe("app@3")) == {"template": "app@3"}
    assert given(describe(str(tmp_path))) == {"template": tmp_path.name}
    with pytest.raises(InvalidRequest, match="image: NAME"):
        describe("python:3.12")


def test_a_file_takes_a_sandboxs_fields_and_paths_from_its_own_folder(read, tmp_path):
    text = "dockerfile: a/Dockerfile\nnetwork: {packages: pypi}\nenv: {DEBUG: no}\nidle_timeout: 0"
    described = read(text, "sandfleet.YAML")
    assert described.config.dockerfile == tmp_path / "a/Dockerfile"
    network = {"allow": [], "packages": ["pypi"]}
    assert described.sandbox_fields() == {"network": network, "env": {"DEBUG": "no"}, "idle_timeout": 0}


@pytest.mark.parametrize("fields", [{"from_": SNAPSHOT}, {"dockerfile": "Dockerfile", "env": {"A": "b"}}])
def test_a_configuration_comes_back_from_a_log_without_defaults(fields):
    spec = SandboxEnvironmentSpec("sandfleet", SandfleetConfig(**fields))
    again = SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json())
    assert {again} == {spec}
    assert again.config.model_fields_set == set(fields)


@pytest.mark.parametrize("name", ["compose.yaml", "stack.yml"])
def test_a_compose_file_is_left_for_compose_to_read(read, tmp_path, name):
    assert given(read("x-all: &all {image: a}\nservices:\n  a: {<<: *all}", name)) == {
        "compose": tmp_path / name
    }


def test_a_file_can_name_a_compose_file_and_the_folder_that_it_may_read(read, tmp_path):
    described = read("compose: a/compose.yaml\ncontext: .\nmemory: 2G", "sandfleet.yaml")
    assert (described.compose, described.config.context) == (tmp_path / "a/compose.yaml", tmp_path)
    assert described.sandbox_fields() == {"memory": 2048, "idle_timeout": 600}


def test_inspects_own_compose_model_is_taken():
    service = {"image": "registry.test/app:1", "x-default": True}
    assert describe(ComposeConfig(services={"a": service})).compose == {"services": {"a": service}}


def test_a_templates_name_follows_what_its_build_can_read(tmp_path):
    def name(dockerfile="FROM app\nCOPY . /", app="app@1", other="other@1"):
        return fingerprint(dockerfile, tmp_path, {"app": app, "other": other})

    (tmp_path / "logs").mkdir()
    first, without_copy = name(), name("FROM app")
    (tmp_path / "logs/2027-01-02T10-00-00-00-00_task_Xy3.eval").touch()
    (tmp_path / "__pycache__").mkdir()
    assert name(other="other@2") == first != name(app="app@2")
    (tmp_path / "data").touch()
    assert name() != first
    assert name("FROM app") == without_copy


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda top: (top / "spool").mkdir(), id="an empty folder"),
        pytest.param(lambda top: (top / "keys").chmod(0o700), id="a folder's mode"),
        pytest.param(lambda top: (top / "keys/id").chmod(0o600), id="a file's mode"),
        pytest.param(lambda top: (top / "cases.eval").touch(), id="a file that is no log"),
    ],
)
def test_contexts_that_give_different_images_have_different_names(tmp_path, change):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/id").touch()
    (tmp_path / "keys").chmod(0o755)
    (tmp_path / "keys/id").chmod(0o644)
    before = fingerprint("FROM app\nCOPY . /", tmp_path, {})
    change(tmp_path)
    assert fingerprint("FROM app\nCOPY . /", tmp_path, {}) != before


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_name_follows_a_template_on_a_continued_line(newline):
    text = "FROM scratch\nCOPY --link \\\n  # why\n  --from=tools /a /a\n".replace("\n", newline)
    assert fingerprint(text, None, {"tools": "tools@1"}) != fingerprint(text, None, {"tools": "tools@2"})
