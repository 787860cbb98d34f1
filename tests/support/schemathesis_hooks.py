"""What schemathesis needs to know of the fleet, and the three kinds of failure that are no faults."""

import hashlib
import json
import os
import re
from collections import Counter
from functools import cache

import httpx
import jsonschema
import schemathesis
from schemathesis.core.failures import AcceptedNegativeData
from schemathesis.openapi.checks import RejectedPositiveData, UseAfterFree

RUN = json.loads(os.environ["SCHEMATHESIS_RUN"])
http = httpx.Client(
    base_url=RUN["url"], headers={"authorization": f"Bearer {RUN['token']}"}, trust_env=False, timeout=120
)


@schemathesis.hook
def before_call(context, case, kwargs):
    names = case.path_parameters or {}
    if names and _may_be_aimed(case):
        names.update({name: value for name, value in RUN["stored"].items() if name in names})
        if case.operation.label == "PUT /v1/uploads/{sha256}" and isinstance(case.body, bytes):
            names["sha256"] = hashlib.sha256(case.body).hexdigest()
    # The run must not lock itself out, by revoking its token or by giving its tenant a policy.
    if names.get("token_id") == RUN["token"].split("_")[1]:
        names["token_id"] = "0" * len(names["token_id"])
    if case.method == "PATCH" and names.get("name") == "default":
        names["name"] = "another"
    # Nor must it remove the job that other operations read.
    if case.operation.label == "DELETE /v1/jobs/{job_id}" and names["job_id"] == RUN["stored"].get("job_id"):
        names["job_id"] = RUN["stored"]["spare_job"]


def _may_be_aimed(case):
    """A generated id names nothing, so three requests in four are aimed at an object that is stored."""
    if case.meta is None or case.meta.phase.name == "stateful" or "path" in _wrong_parts(case):
        return False
    _sent[case.operation.label] += 1
    return _sent[case.operation.label] % 4 != 0


_sent = Counter()


def _wrong_parts(case):
    return {place.value for place, part in case.meta.components.items() if part.mode.is_negative}


@schemathesis.hook
def after_call(context, case, response):
    if response.status_code < 300:
        with open("succeeded", "a") as record:
            print(case.operation.definition.raw["operationId"], file=record)
    if case.method == "POST" and response.status_code < 300 and "json" in _media_type(response).split("/"):
        _end_new_work(response.json())


def _end_new_work(answer):
    """No worker will run it, and a later request would wait for it."""
    for id in {answer.get("id", ""), *answer.get("ids", [])} - set(RUN["stored"].values()):
        if id.startswith("job_"):
            http.post(f"/v1/jobs/{id}/cancel").raise_for_status()
        elif id.startswith("sbx_"):
            http.delete(f"/v1/sandboxes/{id}").raise_for_status()


def _media_type(response):
    return response.headers.get("content-type", [""])[0]


@schemathesis.check
def every_line_conforms(context, response, case):
    if _media_type(response) == "application/x-ndjson":
        line = case.operation.definition.raw["responses"]["200"]["content"][_media_type(response)]
        validator = jsonschema.Draft202012Validator(line["x-itemSchema"] | _components())
        for text in response.content.splitlines():
            errors = [error.message for error in validator.iter_errors(json.loads(text))]
            assert not errors, errors


@schemathesis.hook
def filter_failure(context, failure, case, response):
    if isinstance(failure, RejectedPositiveData) and response.status_code == 422:
        return not _is_beyond_a_schema(response.json()["detail"], case.body)
    if isinstance(failure, AcceptedNegativeData):
        return not _is_another_spelling(case, response)
    if isinstance(failure, UseAfterFree):
        return not _is_the_record_of_a_destroyed_sandbox(case)
    return True


# 1. A request can fit its schema and still be wrong, for a cause that JSON Schema cannot state.
_ABOUT_THE_WHOLE = [
    # It depends on what is stored, or on the workers.
    r"There is no template ",
    r"The template .* has no version ",
    r"there is no upload ",
    r"tenant \S+ has no secret ",
    r"the job is too large for this fleet",
    r"this fleet has no registry ",
    r"\w+: (snap|job)_\w+ has .*; leave it out to inherit it",
    # It depends on a guest's files, users or processes.
    r"cannot .*: the image has no (user|group) ",
    r".* in the sandbox is not a (file|folder)$",
    r"cannot .*: (File name too long|Not a directory|Is a directory)$",
    r"process \w+ has no terminal$",
    r"cannot enter the service ",
    # It is in a language of its own, or it is a hash.
    r"cannot unpack into .*: .*archive",
    r"the Dockerfile |line \d+[,:] ",
    r".* is not the name of an image, ",
    r"the upload's SHA-256 is ",
    r"must be a JSON object whose values are text",
    r"(since|until|ended_since): .* is not a time since 1970",
    r"the path of .*, so no request could match it",
    r".* (has a query, but only paths are compared|would be taken for an id)",
    r"cursor: it is not the `next` of a page",
    # Two fields do not go together.
    r"`wait` needs `follow`",
    r"since: .* is later than `until`",
    r"`(disk_only|when: \w+)` needs `from`",
    r"give either a `value` or a `minter`",
    r"the value cannot stand in a header",
    r"a token for one sandbox has the role ",
    r".* only the jobs of a batch can call each other by name",
    r"`(supersede|requests)` needs `(group|hosts)`",
    r"an `archive` takes ",
    r"a `(repository|service)` (needs `checkout`|takes no read-only inputs)",
    r"with `sees: \w+`",
    r"`fallback` and `save` are for `mode: cache`",
    r"`service` goes with neither ",
    r"to put a service's artifacts back in their places",
    r"two volumes have the |\w+ is in both `env` and `secrets`",
]
_ABOUT_A_FIELD = re.compile(
    r".* (is not a host name|is neither a host name nor an IPv4 address|does not end in a port from 1 to)"
    r"|.* (has an empty, `.` or `..` part|is a folder, so it cannot be an archive)"
    r"|.*a `checkout` needs `archive` and `touch`",
    re.DOTALL,
)
_OUT_OF_RANGE = re.compile(r"must be|is more than|Input should be (greater|less)|.* is too (small|large)")


def _is_beyond_a_schema(detail, body):
    if _is_about_the_whole(detail):
        return True
    causes = [cause.partition(": ")[::2] for cause in re.split(r"; (?=[a-z_.0-9]+: )", detail)]
    return all(
        _is_about_the_whole(cause)
        or _ABOUT_A_FIELD.match(cause)
        or (_OUT_OF_RANGE.match(cause) and _has_no_bounds(body, place))
        for place, cause in causes
    )


def _is_about_the_whole(text):
    return any(re.match(cause, text, re.DOTALL) for cause in _ABOUT_THE_WHOLE)


def _has_no_bounds(value, place):
    """A schema's bounds apply neither to text such as `90d`, nor to the 0 that 1e-300 s is rounded to."""
    for name in place.split("."):
        value = value[int(name)] if isinstance(value, list) else value[name]
    return isinstance(value, str) or (isinstance(value, float) and 0 < value < 1e-12)


# 2. The server takes more spellings than the schemas give, as the description's introduction says.
_NUMBER = {"type": "string", "pattern": r"^\s*[+-]?[0-9][0-9_]*(\.0*)?\s*$"}
_TRUTH = {"enum": [0, 1, "0", "1", "true", "false", "t", "f", "yes", "no", "y", "n", "on", "off"]}
_SPELLINGS = {"string": [{"type": "number"}], "integer": [_NUMBER], "number": [_NUMBER], "boolean": [_TRUTH]}


def _lenient(schema):
    if isinstance(schema, list):
        return [_lenient(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    wider = {"anyOf" if key == "oneOf" else key: _lenient(value) for key, value in schema.items()}
    kind = schema.get("type")
    others = [*_SPELLINGS.get(kind, [])] if isinstance(kind, str) and "enum" not in schema else []
    if kind == "array" and schema["items"].get("type") == "string":
        others.append(schema["items"])
    if "default" in schema:
        others.append({"type": "null"})
    return {"anyOf": [wider, *others]} if others else wider


@cache
def _description():
    return http.get("/openapi.json").json()


def _components():
    return {"components": _description()["components"]}


@cache
def _lenient_validator(path, method):
    body = _description()["paths"][path][method].get("requestBody", {})
    if not (content := body.get("content", {}).get("application/json")):
        return None
    schemas = {name: _lenient(each) for name, each in _description()["components"]["schemas"].items()}
    return jsonschema.Draft202012Validator({**content["schema"], "components": {"schemas": schemas}})


def _is_another_spelling(case, response):
    validator = _lenient_validator(case.operation.path, case.operation.method.lower())
    return bool(
        _wrong_parts(case) == {"body"} and validator and validator.is_valid(json.loads(response.request.body))
    )


# 3. Destroying a sandbox ends its VM. Its record stays, as that of a finished job does.
def _is_the_record_of_a_destroyed_sandbox(case):
    return (
        case.operation.definition.raw["operationId"] in ("get_sandbox", "get_sandbox_spec")
        and http.get(f"/v1/sandboxes/{case.path_parameters['sandbox_id']}").json()["state"] == "destroyed"
    )
