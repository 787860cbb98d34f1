import pytest

from sandfleet import InvalidRequest
from sandfleet_cli.ci_origin import untrusted_origin
from tests.support.github import FORK, OURS, event, pull_request, workflow_run

COMMENT = {"issue": {"number": 12, "pull_request": {"url": "https://api.github.test/pulls/12"}}}
MERGE_REQUEST = {
    "CI_MERGE_REQUEST_IID": "12",
    "CI_MERGE_REQUEST_PROJECT_ID": "1",
    "CI_MERGE_REQUEST_PROJECT_PATH": "acme/app",
}


@pytest.mark.parametrize(
    ("name", "payload", "origin"),
    [
        ("push", {}, None),
        ("merge_group", {}, None),
        ("pull_request", pull_request(OURS), None),
        ("pull_request_target", pull_request(OURS | {"fork": True}), None),
        ("pull_request", pull_request(FORK), "acme/app#12"),
        ("pull_request_target", pull_request(FORK), "acme/app#12"),
        ("pull_request_review", pull_request(FORK), "acme/app#12"),
        ("pull_request_review_comment", pull_request(FORK), "acme/app#12"),
        ("pull_request_target", pull_request(None), "acme/app#12"),
        ("pull_request", {"repository": None}, "acme/app@7"),
        ("issue_comment", COMMENT, "acme/app#12"),
        ("issue_comment", {"issue": {"number": 12}}, None),
        ("workflow_run", workflow_run(OURS, "push"), None),
        ("workflow_run", workflow_run(OURS, "pull_request", pull_requests=[{"number": 12}]), None),
        ("workflow_run", workflow_run(FORK, "pull_request"), "acme/app@stranger/app/main"),
        ("workflow_run", workflow_run(None, "pull_request"), "acme/app@5/main"),
        ("workflow_run", workflow_run(OURS, "pull_request_target"), "acme/app@5"),
        ("workflow_run", workflow_run(OURS, "workflow_run"), "acme/app@5"),
        ("workflow_run", workflow_run(OURS, "issue_comment"), "acme/app@5"),
    ],
)
def test_a_github_run_is_trusted_only_if_its_code_is_known_to_be_the_repositorys(
    name, payload, origin, tmp_path
):
    assert untrusted_origin(event(tmp_path, name, payload)) == origin


@pytest.mark.parametrize(("source", "origin"), [("1", None), ("2", "acme/app#12"), ("", "acme/app#12")])
def test_a_merge_request_is_trusted_only_within_one_project(source, origin):
    assert untrusted_origin(MERGE_REQUEST | {"CI_MERGE_REQUEST_SOURCE_PROJECT_ID": source}) == origin


def test_an_event_that_cannot_be_read_is_an_error():
    with pytest.raises(InvalidRequest, match="cannot tell whether this run is for a fork"):
        untrusted_origin({"GITHUB_EVENT_NAME": "pull_request_target"})


def test_the_variable_decides_where_it_is_set(tmp_path):
    forks = event(tmp_path, "pull_request_target", pull_request(FORK))
    assert untrusted_origin(forks | {"SANDFLEET_UNTRUSTED": "off"}) is None
    assert untrusted_origin(forks | {"SANDFLEET_UNTRUSTED": ""}) == "acme/app#12"
    assert untrusted_origin({"SANDFLEET_UNTRUSTED": "change-3"}) == "change-3"
    assert untrusted_origin({}) is None
