"""Tell from a CI runner's variables whether its run is for a stranger's code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandfleet import InvalidRequest

# A run that one of these started does not show whose code it was about.
_HIDES_ITS_ORIGIN = ("workflow_run", "issue_comment")


def untrusted_origin(env: Mapping[str, str]) -> str | None:
    """A name that all runs of one pull request share, or None for a trusted run. In doubt it is untrusted."""
    if given := env.get("SANDFLEET_UNTRUSTED"):
        return None if given == "off" else given
    if event := env.get("GITHUB_EVENT_NAME", ""):
        about_a_change = event.startswith("pull_request") or event in _HIDES_ITS_ORIGIN
        return _on_github(event, _payload(env), env) if about_a_change else None
    if number := env.get("CI_MERGE_REQUEST_IID"):
        source, target = env.get("CI_MERGE_REQUEST_SOURCE_PROJECT_ID"), env.get("CI_MERGE_REQUEST_PROJECT_ID")
        if not source or source != target:
            return f"{env.get('CI_MERGE_REQUEST_PROJECT_PATH', '')}#{number}"
    return None


def _payload(env: Mapping[str, str]) -> object:
    try:
        return json.loads(Path(env.get("GITHUB_EVENT_PATH", "")).read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidRequest(
            f"cannot tell whether this run is for a fork, as GITHUB_EVENT_PATH is unreadable ({error}); "
            "set SANDFLEET_UNTRUSTED to a name for the run, or to `off` if you trust its code"
        ) from None


def _at(document: Any, path: str) -> Any:
    """GitHub gives null for the repository of a fork that has been deleted."""
    for name in path.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def _on_github(event: str, payload: object, env: Mapping[str, str]) -> str | None:
    repository = env.get("GITHUB_REPOSITORY", "")

    def is_own(head: str) -> bool:
        """Not by `fork`, which is also true of a branch in a repository that began as one."""
        return _at(payload, f"{head}.id") == _at(payload, "repository.id") is not None

    def numbered(path: str) -> str:
        number = _at(payload, path)
        return f"{repository}#{number}" if number else f"{repository}@{env.get('GITHUB_RUN_ID', '')}"

    if event == "issue_comment":  # it does not say where a pull request comes from
        return numbered("issue.number") if _at(payload, "issue.pull_request") is not None else None
    if event != "workflow_run":
        return None if is_own("pull_request.head.repo") else numbered("pull_request.number")
    if is_own("workflow_run.head_repository"):
        first = str(_at(payload, "workflow_run.event"))
        # Should GitHub name this repository for a fork's pull request, it still leaves that out of the list.
        unclear = first in _HIDES_ITS_ORIGIN or (
            first.startswith("pull_request") and not _at(payload, "workflow_run.pull_requests")
        )
        return f"{repository}@{_at(payload, 'workflow_run.id')}" if unclear else None
    fork = _at(payload, "workflow_run.head_repository.full_name") or _at(payload, "workflow_run.id")
    return f"{repository}@{fork}/{_at(payload, 'workflow_run.head_branch')}"
