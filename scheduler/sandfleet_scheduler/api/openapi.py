"""Complete the OpenAPI description with what FastAPI cannot see: problems, streams and the webhook."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from sandfleet.models.guest.code import CellStatus
from sandfleet.models.guest.files import FileEvent
from sandfleet.models.guest.processes import ProcessStatus
from sandfleet.models.http.webhooks import SandboxWebhookBody, WebhookBody

from .middleware.problems import MEDIA_TYPE, Problem
from .streams import BYTES, NDJSON

Json = dict[str, Any]

INTRODUCTION = """\
Errors are RFC 9457 problem documents, whose `code` and `retryable` are for programs.

The schemas give the usual spelling of each field. For the sake of files that people write, the server also
takes a number for a text, `"2"` for 2, `"yes"` or 1 for true, and in most places one text for a list of
them, and null for a default. A request that fits its schema can still get 422, for a template that does
not exist, say. Later versions add routes, parameters and fields, so ignore the fields that you do not know.
"""

_SCHEMAS = "#/components/schemas/"
_PROBLEMS = {
    400: ("Unreadable", "The body cannot be decoded. In plain text: the head is malformed or too long"),
    401: ("Unauthorized", "The token is missing, unknown, expired or revoked"),
    403: ("Forbidden", "The token's roles or its tenant's rules do not allow this"),
    404: ("NotFound", "This tenant has no such object"),
    409: ("Conflict", "The object's state does not allow this, or a key was used for other content"),
    413: ("TooLarge", "The body is past the server's limit, or the tenant is past a quota in bytes"),
    422: ("Invalid", "A parameter or a field is wrong; nothing was stored or run"),
    429: ("QuotaExceeded", "The tenant is at one of its limits for now, which `detail` names"),
    500: ("Failed", "The server's log has the cause"),
    503: ("Unavailable", "A part of the fleet is away, or what was asked is still under way; ask again"),
    507: ("HostError", "A host lacks something, such as disk space"),
}
_RETRY_AFTER = {"Retry-After": {"required": True, "schema": {"type": "integer"}, "description": "Seconds"}}
_PROBLEM_HEADERS = {
    401: {"WWW-Authenticate": {"required": True, "schema": {"const": "Bearer"}}},
    429: _RETRY_AFTER,
    503: _RETRY_AFTER,
}

# The refusals that do not follow from an operation's roles, parameters and body, by its id or its tag.
_REFUSALS = {
    **dict.fromkeys(("submit_job", "create_sandbox", "fork_sandbox", "build_template"), (404, 409)),
    **dict.fromkeys(("approve_job", "reject_job", "approve_sandbox", "reject_sandbox"), (409,)),
    **dict.fromkeys(
        ("extend_sandbox", "resume_sandbox", "freeze_sandbox", "pause_sandbox", "set_e2b"), (409,)
    ),
    **dict.fromkeys(("roll_back", "remove_template", "remove_job"), (409,)),
    **dict.fromkeys(("list_jobs", "wait_for_jobs", "create_token", "set_alias", "remove_alias"), (404,)),
    "reset_sandbox": (409,),
    "set_sandbox_network": (409, 507),
    "snapshot_sandbox": (409, 507),
    "put_upload": (507,),
    "create_preview": (409, 507),
    "link_artifact": (507,),
    "sandbox traffic": (409, 507),
    "sandbox files": (409, 507),
    "sandbox code": (409, 507),
}

_PATH_PARAMETERS = {
    "job_id": "The `id` of a job or a build",
    "batch_id": "The `id` of a batch",
    "sandbox_id": "The `id` of a sandbox",
    "snapshot_id": "The `id` of a snapshot",
    "process_id": "The `id` of a process in this sandbox",
    "connection_id": "The `id` of a connection to this sandbox",
    "cell_id": "The `id` of a cell in this sandbox",
    "context_id": "The `id` of a context in this sandbox",
    "token_id": "The `id` of a token, not its value",
    "template": "A template's name, without a version",
    "secret": "A secret's name, which is that of its variable",
    "path": "The `path` of one of the job's `artifacts`",
}
# Pydantic leaves these in its own words on a field that a parser of ours reads, such as a size.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class LogLine(BaseModel):
    stream: Literal["stdout", "stderr", "notice", "alive", "end"]
    attempt: int
    cursor: str = Field(description="Pass it as `cursor` to go on after this line")
    data: str = Field(description="In base64")


class OutputLine(BaseModel):
    stream: Literal["stdout", "stderr", "dropped", "alive", "pause", "end"]
    cursor: int = Field(description="Pass it as `cursor` to go on after this line")
    data: str = Field("", description="With `stdout` and `stderr`, in base64")
    size: int = Field(0, description="With `dropped`: the bytes that are no longer kept")
    id: str | None = Field(None, description="With `alive`: that of the process or the connection")
    process: ProcessStatus | None = Field(None, description="With the `end` of a process")
    error: str | None = Field(None, description="With the `end` of a connection that was reset")


class CellLine(BaseModel):
    stream: Literal["stdout", "stderr", "result", "dropped", "alive", "pause", "end"]
    cursor: int = Field(description="Pass it as `cursor` to go on after this line")
    data: str = Field("", description="With `stdout` and `stderr`, in base64")
    result: dict[str, Any] | None = Field(
        None, description="With `result`: `is_value`, and `data` by media type"
    )
    size: int = Field(0, description="With `dropped`: the bytes that are no longer kept")
    id: str | None = Field(None, description="With `alive`: that of the cell")
    cell: CellStatus | None = Field(None, description="With `end`")


class AuditLine(BaseModel):
    """Each kind of `event` adds fields of its own."""

    model_config = ConfigDict(extra="allow")

    format: int
    tenant: str
    seq: int
    time: datetime
    event: str
    subject: str
    actor: str | None = None
    prev: str = Field(description="The `hash` of the line before")
    hash: str = Field(description="SHA-256 of the line without it, as JSON with sorted keys and no spaces")


# What one line of each JSON Lines stream holds, by the operation's id.
_LINES: dict[str, type[BaseModel]] = {
    "get_logs": LogLine,
    "exec_command": OutputLine,
    "get_output": OutputLine,
    "read_connection": OutputLine,
    "run_code": CellLine,
    "get_cell_output": CellLine,
    "export_audit": AuditLine,
    "watch_files": FileEvent,
}


def complete(description: Json) -> Json:
    components = description["components"]
    components["responses"] = {name: _problem(status, why) for status, (name, why) in _PROBLEMS.items()}
    components["schemas"] = _schemas(components["schemas"])
    for operations in description["paths"].values():
        for operation in operations.values():
            _describe(operation)
    _leave_defaults_optional(description)
    description["webhooks"] = {
        "job_ended": {"post": _webhook()},
        "sandbox_changed": {"post": _sandbox_webhook()},
    }
    return description


def _problem(status: int, why: str) -> Json:
    headers = {"headers": _PROBLEM_HEADERS[status]} if status in _PROBLEM_HEADERS else {}
    plain = {"text/plain": {"schema": {"type": "string"}}} if status == 400 else {}
    return {"description": why, "content": {MEDIA_TYPE: {"schema": _ref(Problem)}, **plain}, **headers}


def _ref(model: type) -> Json:
    return {"$ref": _SCHEMAS + model.__name__}


def _schemas(generated: Json) -> Json:
    models = [
        (model, "serialization") for model in (Problem, WebhookBody, SandboxWebhookBody, *_LINES.values())
    ]
    schemas: Json = models_json_schema(models, ref_template=_SCHEMAS + "{model}")[1]["$defs"] | generated  # type: ignore[arg-type]
    for replaced in ("HTTPValidationError", "ValidationError"):
        schemas.pop(replaced, None)
    for node in _nodes(schemas):
        for ours in [name for name in _BOUNDS if isinstance(node.get(name), int | float)]:
            node[_BOUNDS[ours]] = node.pop(ours)
        if "patternProperties" in node:  # or a key that misses the pattern would be free to hold anything
            node.setdefault("additionalProperties", False)
    for schema in schemas.values():
        _show_null_defaults(schema)
    return dict(sorted(schemas.items()))


def _show_null_defaults(schema: Json) -> None:
    """FastAPI drops them, with every other null."""
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()) and {"type": "null"} in field.get("anyOf", ()):
            field.setdefault("default", None)


def _leave_defaults_optional(description: Json) -> None:
    """Generators such as openapi-typescript take a field with a `default` for one that is always there.

    That is right for a response. In a request's schemas the default is `x-default`, and is told in words.
    """
    schemas, seen = description["components"]["schemas"], set()
    left = [each.get("requestBody") for path in description["paths"].values() for each in path.values()]
    while left:
        for node in _nodes(left.pop()):
            if isinstance(ref := node.get("$ref"), str) and ref not in seen:
                seen.add(ref)
                left.append(schemas[ref.removeprefix(_SCHEMAS)])
    for ref in seen:
        for field in schemas[ref.removeprefix(_SCHEMAS)].get("properties", {}).values():
            if "default" in field:
                field["x-default"] = default = field.pop("default")
                if default and not isinstance(default, dict):
                    words = field.get("description"), f"Default: `{json.dumps(default)}`"
                    field["description"] = ". ".join(filter(None, words))


def _nodes(value: object) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _nodes(each)


def _describe(operation: Json) -> None:
    operation.setdefault("security", [])
    operation["summary"] = operation["summary"].capitalize()
    for parameter in operation.get("parameters", []):
        if parameter["in"] == "path" and parameter["name"] in _PATH_PARAMETERS:
            parameter.setdefault("description", _PATH_PARAMETERS[parameter["name"]])
        _never_null(parameter["schema"])
    responses = operation["responses"]
    for status in sorted(_refusals(operation)):
        responses[str(status)] = {"$ref": f"#/components/responses/{_PROBLEMS[status][0]}"}
    content = responses.get("200", {}).get("content", {})
    if BYTES in content:
        content[BYTES] = {"schema": {"type": "string", "format": "binary"}}
    if NDJSON in content and (line := _LINES.get(operation["operationId"])):
        # OpenAPI 3.1 has no word for a stream's items, and 3.2 calls them `itemSchema`.
        content[NDJSON] = {"schema": {"type": "string"}, "x-itemSchema": _ref(line)}
        responses["200"]["description"] = f"JSON Lines, each a `{line.__name__}`"


def _never_null(schema: Json) -> None:
    """A URL cannot say null: the parameter is left out."""
    branches = [branch for branch in schema.get("anyOf", []) if branch != {"type": "null"}]
    if len(branches) == 1:
        del schema["anyOf"]
        schema.update(branches[0])


def _refusals(operation: Json) -> set[int]:
    parameters, body = operation.get("parameters", []), operation.get("requestBody")
    follows = {
        400: True,
        401: operation["security"],
        403: operation["security"],
        404: any(each["in"] == "path" or each["name"] == "tenant" for each in parameters),
        413: body,
        422: body or parameters,
        429: operation["security"],
        500: True,
        503: operation["operationId"] != "health",
    }
    names = (operation["operationId"], *operation.get("tags", []))
    listed = {status for name in names for status in _REFUSALS.get(name, ())}
    return listed | {status for status, applies in follows.items() if applies}


def _webhook() -> Json:
    headers = {
        "webhook-id": "The same on every try, so that a receiver can drop repeats",
        "webhook-timestamp": "When this try was signed, in seconds since 1970",
        "webhook-signature": "`v1,` and the base64 of the HMAC-SHA256 of `ID.TIMESTAMP.BODY`",
        "traceparent": "The one that the job was submitted with",
    }
    return {
        "operationId": "job_ended",
        "summary": "A job has ended",
        "description": "Sent to the job's `webhook`, and signed as Standard Webhooks specifies.",
        "tags": ["jobs"],
        "security": [],
        "parameters": [
            {"name": name, "in": "header", "required": name != "traceparent"}
            | {"description": text, "schema": {"type": "string"}}
            for name, text in headers.items()
        ],
        "requestBody": {"required": True, "content": {"application/json": {"schema": _ref(WebhookBody)}}},
        "responses": {
            "2XX": {"description": "It is delivered"},
            "410": {"description": "It is not tried again"},
            "default": {"description": "It is tried again later"},
        },
    }


def _sandbox_webhook() -> Json:
    return _webhook() | {
        "operationId": "sandbox_changed",
        "summary": "A sandbox's state has changed",
        "description": "Sent to the sandbox's `webhook` in order, and signed like a job's.",
        "tags": ["sandboxes"],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": _ref(SandboxWebhookBody)}},
        },
    }
