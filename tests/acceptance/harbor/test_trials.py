"""Whole trials, through Harbor's own command."""

import json
import signal

import pytest

from tests.support.processes import scaled, wait_until
from tests.support.stacks import UNTIL_HEALTHY, write_files

pytestmark = pytest.mark.full

IMAGE = "tools.test/bash:1"
SIZE = "[environment]\ncpus = 1\nmemory_mb = 256\nstorage_mb = 512\n"
OFFLINE = f'{SIZE}network_mode = "no-network"\n'
PREBUILT = f'{OFFLINE}docker_image = "{IMAGE}"\n'
REACHED = "for host in a b; do wget -qO /dev/null http://$host.test/ && echo -n $host; done"


def script(text):
    return f"#!/bin/bash\n{text}\n"


def passes_if(condition):
    return script(f"set -x; if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt")


@pytest.fixture
def task(tmp_path):
    def write(config, files=(), solve="true", check="true"):
        own = {"solution/solve.sh": script(solve), "tests/test.sh": passes_if(check)}
        files = {"task.toml": config, "instruction.md": "Do it.", **own, **dict(files)}
        (tmp_path / "task/environment").mkdir(parents=True, exist_ok=True)
        return write_files(tmp_path / "task", files).parent

    return write


def sandboxes(fleet, harbor):
    return list(fleet.sandboxes(labels={"harbor-job": harbor.job}))


def versions(fleet):
    return {(each.name, each.version) for each in fleet.templates() if each.name.startswith("harbor-")}


def test_a_dockerfile_is_built_once_and_its_entrypoint_runs(harbor, fleet, task):
    dockerfile = f"""\
        FROM {IMAGE}
        COPY --chmod=755 entry /entry
        ENTRYPOINT ["/entry"]
        HEALTHCHECK --interval=1s --retries=60 CMD test -e /healthy
        WORKDIR /app
    """
    entry = script('echo "$GREETING" > /started; (sleep 4; touch /healthy) & exec "$@"')
    folder = task(
        f'{OFFLINE}env = {{GREETING = "hello"}}',
        {"environment/Dockerfile": dockerfile, "environment/entry": entry},
        solve="test -e /healthy && cp /started answer",
        check='[ "$(cat /app/answer)" = hello ]',
    )
    before = versions(fleet)
    assert harbor.rewards(folder, "--agent", "oracle", "--n-attempts", "2") == [1, 1]
    sizes = [(box.state, box.memory, box.disk) for box in sandboxes(fleet, harbor)]
    assert sizes == [("destroyed", 256, 512)] * 2
    assert harbor.rewards(folder, "--agent", "nop", "--no-delete") == [0]
    assert [box.state for box in sandboxes(fleet, harbor)] == ["frozen"]
    assert [version for _, version in versions(fleet) - before] == [1]
    assert harbor.rewards(folder, "--agent", "nop", "--force-build") == [0]
    assert [version for _, version in versions(fleet) - before] == [2]


@pytest.mark.parametrize("docker", ["false", "true"])
def test_commands_and_files_behave_alike_in_the_vm_and_in_a_container(harbor, task, docker):
    config = f'[agent]\nuser = "nobody"\n{OFFLINE}env = {{OF_TASK = "$task"}}'
    folder = task(config, {"environment/Dockerfile": f"FROM {IMAGE}\nENV OF_IMAGE=image"})
    assert harbor.rewards(folder, "--agent", "probe:Probe", "--ek", f"docker={docker}") == [1]
    assert json.loads((harbor.folder / "seen.json").read_text()) == {
        "defaults": "nobody / image $task bash",
        "given": "0 /etc call",
        "failure": {"stdout": "a\n", "stderr": "b\n", "return_code": 7},
        "uploaded": "0 750\n0 750\n0 777",
        "downloaded": ["empty", "link", "tool"],
        "copies": [True] * 3,
        "kinds": [True, False],
        "background": "1",
        "errors": ["RuntimeError", "FileNotFoundError", "FileNotFoundError"],
    }


def test_steps_share_a_vm_that_an_image_and_the_tasks_files_make(harbor, fleet, task):
    files = {"environment/seed": "0"}
    for step, expected in {"1": "01", "2": "012"}.items():
        files[f"steps/s{step}/instruction.md"] = "Go on."
        files[f"steps/s{step}/solution/solve.sh"] = script(f"echo -n {step} >> seed")
        files[f"steps/s{step}/tests/test.sh"] = passes_if(f"[ $(cat /work/seed) = {expected} ]")
    folder = task(f'{PREBUILT}workdir = "/work"\n[[steps]]\nname = "s1"\n[[steps]]\nname = "s2"', files)
    assert harbor.rewards(folder, "--agent", "oracle") == [1]
    assert len(sandboxes(fleet, harbor)) == 1


def test_the_agent_and_the_verifier_each_have_their_own_network(harbor, task):
    config = '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.test"]\n'
    config += f'[verifier]\nnetwork_mode = "public"\n{PREBUILT}'
    folder = task(config, solve=f"{REACHED} > /agent", check=f'[ "$(cat /agent) $({REACHED})" = "a b" ]')
    assert harbor.rewards(folder, "--agent", "oracle", "--ek", 'network={"allow": ["b.test"]}') == [1]


def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(harbor, fleet, task):
    check = "[ $(cat /out/answer) = 42 ] && [ ! -e /left ] && ! ps | grep '[s]leep 600'"
    folder = task(
        f'artifacts = ["/out"]\n[verifier]\nenvironment_mode = "separate"\n{PREBUILT}',
        {"tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/"},
        solve="mkdir /out; test -e /tests || echo 42 > /out/answer; touch /left; (sleep 600 &)",
        check=check,
    )
    assert harbor.rewards(folder, "--agent", "oracle") == [1]
    assert [box.state for box in sandboxes(fleet, harbor)] == ["destroyed"] * 2


def test_services_start_with_the_trials_network_and_variables(harbor, fleet, task, tmp_path):
    config = f"""
artifacts = [{{source = "/evidence", service = "web"}}]
[verifier]
environment_mode = "separate"
[[verifier.collect]]
service = "web"
command = "cat /shared/answer > /evidence; ping -c 1 main || echo stopped >> /evidence"
{SIZE}network_mode = "allowlist"
allowed_hosts = ["a.test"]
"""
    compose = f"""\
        services:
          main:
            depends_on: {{web: {{condition: service_healthy}}}}
            stop_grace_period: 1s
            volumes: ["${{HOST_ARTIFACTS_PATH}}:/also"]
          web:
            image: {IMAGE}
            mem_limit: 128M
            environment: [KEY]
            volumes: ["${{HOST_ARTIFACTS_PATH}}:/shared", ./serve:/serve]
            command: bash /serve
            healthcheck: {{test: wget -qO- localhost/page, {UNTIL_HEALTHY}}}
    """
    folder = task(
        config,
        {
            "environment/Dockerfile": f"FROM {IMAGE}",
            "environment/docker-compose.yaml": compose,
            "environment/serve": f'echo "$({REACHED}) $KEY $EXTRA" > /tmp/page; httpd -f -h /tmp',
            "tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/",
        },
        solve="wget -qO /logs/artifacts/answer web/page",
        check="""[ "$(echo $(cat /evidence))" = 'a se$cret overlay stopped' ]""",
    )
    extra = write_files(tmp_path, {"extra.yaml": "services: {web: {environment: {EXTRA: overlay}}}"})
    before = versions(fleet)
    assert harbor.rewards(folder, "--agent", "oracle", "--extra-docker-compose", extra, KEY="se$cret") == [1]
    recipes = [fleet.template(name).recipe for name, _ in versions(fleet) - before]
    assert any(recipe.get("compose") for recipe in recipes)
    assert "cret" not in json.dumps(recipes).replace("secret", "")


@pytest.mark.parametrize(
    ("config", "dockerfile", "kind", "message"),
    [
        (SIZE, "", "InvalidRequest", "SANDFLEET_EVAL_NETWORK"),
        (f'[verifier]\nnetwork_mode = "public"\n{OFFLINE}', "", "InvalidRequest", "SANDFLEET_EVAL_NETWORK"),
        (OFFLINE, "RUN --network=none echo wh''y; false", "SandboxBuildFailedError", "why"),
        (OFFLINE, "ENTRYPOINT echo why; exit 4", "HostError", "ENTRYPOINT exited with 4: why"),
    ],
    ids=["public", "public-verifier", "build", "entrypoint"],
)
def test_a_task_that_cannot_start_is_an_error_and_no_score(
    harbor, fleet, task, config, dockerfile, kind, message
):
    [result] = harbor.run(task(config, {"environment/Dockerfile": f"FROM {IMAGE}\n{dockerfile}"}))
    assert (result["exception_info"]["exception_type"], result["verifier_result"]) == (kind, None)
    assert message in result["exception_info"]["exception_message"]
    assert {box.state for box in sandboxes(fleet, harbor)} <= {"destroyed"}


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [(["--ek", "priority=999"], {}, "priority"), ([], {"SANDFLEET_TOKEN": "wrong"}, "token")],
)
def test_a_wrong_option_or_token_ends_the_job_before_any_trial(harbor, task, options, env, message):
    assert harbor.run(task(PREBUILT), *options, **env) == []
    assert message in harbor.output


@pytest.mark.parametrize("phase", ["build", "agent"])
def test_ctrl_c_leaves_nothing_running(harbor, fleet, task, phase):
    dockerfile = f"FROM {IMAGE}\n" + "RUN --network=none sleep 3000" * (phase == "build")
    process = harbor.start(task(OFFLINE, {"environment/Dockerfile": dockerfile}, solve="sleep 3000"))

    def has_begun():
        if phase == "build":
            return any(job.template.startswith("harbor-") for job in fleet.jobs(state="running"))
        running = [fleet.get_sandbox(box.id) for box in sandboxes(fleet, harbor) if box.state == "running"]
        return any("oracle.txt" in each.command for box in running for each in box.processes())

    try:
        wait_until(has_begun, f"the {phase}", timeout=200)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=scaled(60))
    finally:
        process.kill()
    assert [box.state for box in sandboxes(fleet, harbor)] == ["destroyed"] * (phase == "agent")
    wait_until(lambda: not list(fleet.jobs(state="running")), "the build to end", timeout=60)
