"""The guide for backends runs as written, with its service, an embedded fleet and a VM."""

import json

from tests.support.cluster import Embedded
from tests.support.guides import CHECKOUT, blocks, run_script
from tests.support.processes import free_port

PAGE = "docs/guides/backends.md"
END_THE_SERVICE = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"  # also where a command fails


def test_a_run_is_enqueued_once_and_its_result_arrives_by_webhook(tmp_path):
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    with Embedded(tmp_path / "home", share_bases=True, pool_size=0) as fleet:
        env = {**fleet.env, "PORT": str(free_port()), "no_proxy": "127.0.0.1"}
        done = run_script(END_THE_SERVICE + "".join(blocks(PAGE, "sh")), env=env, cwd=tmp_path)
    started, ended, repeated = (line for line in done.stdout.splitlines() if line.startswith("{"))
    assert json.loads(ended) == {"state": "succeeded", "exit_code": 0, "stdout": "42\n"}
    job = json.loads(started)["job"]
    assert (json.loads(repeated)["job"], json.loads(repeated)["state"]) == (job, "succeeded")
    assert f"belongs to job {job}" in done.stdout


def test_the_pages_calls_are_those_of_the_service():
    service = (CHECKOUT / "examples/backend/service.py").read_text().replace("submission.code", "code")
    submit, verify = blocks(PAGE, "python")
    for line in [*submit.splitlines(), verify.splitlines()[0]]:
        assert line.partition("  #")[0].strip().replace("fleet.", "request.state.fleet.") in service
