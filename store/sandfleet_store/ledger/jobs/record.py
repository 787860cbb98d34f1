"""A job's record: the same fields in Redis and, after retention has moved it, in the object store."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sandfleet.models.results import JobStatus

from ..connection import datetime_of

_BULK = ("stdout", "stderr", "artifacts", "skipped_artifacts", "network")


def job_prefix(tenant: str, job_id: str) -> str:
    return f"jobs/{tenant}/{job_id}/"


def attempt_prefix(tenant: str, job_id: str, attempt: int, token: str) -> str:
    """With the token in it, an attempt that has lost its job can overwrite nothing of a later one."""
    return f"{job_prefix(tenant, job_id)}{attempt}-{token}/"


@dataclass(frozen=True)
class LogPosition:
    prefix: str
    stored: int  # bytes in the object store; the rest is the tail in Redis


@dataclass(frozen=True)
class JobRecord:
    fields: dict[str, str]

    @property
    def id(self) -> str:
        return self.fields["id"]

    @property
    def tenant(self) -> str:
        return self.fields["tenant"]

    @property
    def state(self) -> str:
        return self.fields["state"]

    @property
    def attempts(self) -> int:
        return int(self.fields["attempts"])

    @property
    def done(self) -> bool:
        return "finished" in self.fields

    @cached_property
    def summary(self) -> dict[str, Any]:
        return dict(json.loads(self.fields["summary"]))

    @cached_property
    def result(self) -> dict[str, Any]:
        """What the last attempt committed. Empty while it runs, and if its worker was lost."""
        return dict(json.loads(self.fields.get("result", "{}")))

    def ended(self, attempt: int) -> dict[str, Any] | None:
        found = self.fields.get(f"ended:{attempt}")
        return dict(json.loads(found)) if found else None

    def log(self, attempt: int) -> LogPosition | None:
        if not (found := self.fields.get(f"log:{attempt}")):
            return None
        token, stored = found.split()
        return LogPosition(attempt_prefix(self.tenant, self.id, attempt, token), int(stored))

    @property
    def log_bytes(self) -> int:
        """In the object store, of all its attempts."""
        return sum(place.stored for attempt in range(1, self.attempts + 1) if (place := self.log(attempt)))

    def status(self, *, brief: bool = False, **more: Any) -> JobStatus:
        fields = self.fields
        history = [ended for attempt in range(1, self.attempts + 1) if (ended := self.ended(attempt))]
        last = history[-1] if history and self.done else {}
        result = self.result if self.done else {}
        size = None if self.attempts else 0
        return JobStatus.model_validate(
            {
                "id": self.id,
                "tenant": self.tenant,
                "state": self.state,
                "attempts": self.attempts,
                "history": history,
                "worker": fields.get("worker") or last.get("worker"),
                "exit_code": last.get("exit_code") if last.get("outcome") == self.state else None,
                "reason": fields.get("reason") or None,
                "webhook": fields.get("webhook_state", "pending") if "webhook" in fields else None,
                "export": "held" if "export" in fields else None,
                "batch": fields.get("batch"),
                "snapshot": fields.get("snapshot"),
                "built": fields.get("built"),
                "suspensions": fields.get("suspensions", 0),
                "stdout_size": size,
                "stderr_size": size,
                **{
                    f"{name}_at": datetime_of(fields[name])
                    for name in ("created", "started", "finished")
                    if name in fields
                },
                **self.summary,
                **{name: value for name, value in result.items() if not (brief and name in _BULK)},
                **more,
            }
        )
