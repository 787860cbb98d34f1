import pytest
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec

from sandfleet import InvalidRequest
from sandfleet.inspect import SandfleetConfig
from sandfleet.inspect._build import fingerprint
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


def test_a_compose_service_becomes_a_sandbox(read, tmp_path):
    (tmp_path / "vars").write_text("A=file\nB=file")
    described = read(
        """
        version: "3"
        services:
          agent:
            build: {context: src, dockerfile: Agentfile}
            command: [tail, -f, /dev/null]
            init: true
            working_dir: /app
            user: 1000
            env_file: vars
            environment: [B=$$5]
            deploy: {resources: {limits: {cpus: 1.5, memory: 1073741824}}}
        x-sandfleet: {network: {allow: a.test}, disk: 8G}
        """
    )
    assert described.name == "agent"
    assert given(described) == {
        "dockerfile": tmp_path / "src/Agentfile",
        "context": tmp_path / "src",
        "cwd": "/app",
        "user": "1000",
        "env": {"A": "file", "B": "$5"},
        "cpus": 2,
        "memory": 1024,
        "disk": 8192,
        "network": {"allow": ["a.test"], "packages": []},
    }


def test_inspects_own_compose_model_is_taken():
    service = {"image": "registry.test/app:1", "mem_limit": "2gb", "network_mode": "none"}
    described = describe(ComposeConfig(services={"default": service}))
    assert given(described) == {"image": "registry.test/app:1", "memory": 2048, "env": {}}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("services: {a: {}, b: {}}", r"has 2 services \(a, b\)"),
        ("volumes: {}", "has no `services`"),
        ("services: {a: b}", "must each hold fields"),
        ("services: {a: {image: a}}", "whole internet"),
        ("services: {a: {volumes: [a], cap_drop: [ALL]}}", "'cap_drop', 'volumes'"),
        ("services: {a: {command: nginx}}", r"does not run a service's command \(nginx\)"),
        ("services: {a: {image: '${SAMPLE_METADATA_IMAGE}'}}", "`image` has a .VARIABLE"),
        ('services: {a: {image: "a\\nRUN b", network_mode: none}}', "image: String should match"),
        ("services: {a: {cpus: many}}", "cpus: "),
        ("{services: {a: {network_mode: none}}, x-sandfleet: {memroy: 1G}}", "did you mean 'memory'"),
        ("{services: {a: {network_mode: none}}, x-sandfleet: {image: a, template: b}}", "only one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, text, says):
    with pytest.raises(InvalidRequest, match=f"compose.yaml: .*{says}"):
        read(text)


def test_a_templates_name_follows_what_its_build_can_read(tmp_path):
    def name(dockerfile="FROM app\nCOPY . /", app="app@1", other="other@1"):
        return fingerprint(dockerfile, tmp_path, {"app": app, "other": other})

    first, without_copy = name(), name("FROM app")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/run.eval").touch()
    assert name(other="other@2") == first != name(app="app@2")
    (tmp_path / "data").touch()
    assert name() != first
    assert name("FROM app") == without_copy
