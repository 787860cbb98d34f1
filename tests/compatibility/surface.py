"""Today's public interface, as facts about each thing in it. A compatible change only adds facts.

The exception is a fact that begins with `needs`: it asks something of callers, so it may only go or loosen.
"""

import dataclasses
import inspect
import json
import re
import typing
from collections import defaultdict
from pathlib import Path
from types import NoneType, UnionType
from unittest.mock import Mock

import typer
import yaml
from pydantic import BaseModel

import sandfleet
import sandfleet.inspect
from sandfleet_cli.main import app
from sandfleet_scheduler.api.app import make_app
from sandfleet_scheduler.metrics import FleetMetrics
from sandfleet_store.ledger.scheduling.view import View
from sandfleet_store.runtime.settings import _CLIENT_SETTINGS, Settings
from sandfleet_templates import stock

# Only a client makes these, so their constructors are not public.
_HANDLES = re.compile(r"(Async)?(Job|Sandbox|Process)|Starting")
_BOUNDS = {
    "minimum": "value >=",
    "exclusiveMinimum": "value >",
    "minLength": "length >=",
    "minItems": "items >=",
    "maximum": "value <=",
    "exclusiveMaximum": "value <",
    "maxLength": "length <=",
    "maxItems": "items <=",
    "maxProperties": "entries <=",
}


def _types(hint):
    """The alternatives of an annotation, spelled alike by every Python."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _types(arguments[0])
    if origin in (typing.Union, UnionType):
        return sorted(name for each in arguments for name in _types(each))
    if origin is typing.Literal:
        return sorted(map(repr, arguments))
    if isinstance(hint, list):
        return [f"[{','.join(map(_type, hint))}]"]
    name = "None" if hint in (None, NoneType) else getattr(origin or hint, "__name__", str(hint))
    return [f"{name}[{','.join(map(_type, arguments))}]" if arguments else name]


def _type(hint):
    return "|".join(_types(hint))


def _function(name, function, *, method=False):
    signature = inspect.signature(function, eval_str=True)
    yield name, "async" if inspect.iscoroutinefunction(function) else "call"
    yield name, f"gives {_type(signature.return_annotation)}"
    for place, parameter in enumerate(list(signature.parameters.values())[method:], 1):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield name, "takes fields"
            continue
        own = f"{name}({parameter.name})"
        yield from ((own, each) for each in _types(parameter.annotation))
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield own, f"at {place}"
        if parameter.default is parameter.empty:
            yield name, f"needs {parameter.name}"
        else:
            yield own, f"default {parameter.default!r}"


def _class(name, kind):
    yield name, "class"
    own = [base for base in kind.__mro__ if base.__module__.startswith("sandfleet")]
    if issubclass(kind, Exception):
        yield from ((name, f"is {base.__name__}") for base in kind.__mro__[1:-2])
        yield from ((name, f"{field} {getattr(kind, field)}") for field in ("code", "status", "retryable"))
        if kind is not sandfleet.SandfleetError:
            return
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        yield from ((f"{name}.{key}", each) for key, hint in hints.items() for each in _types(hint))
    elif hasattr(kind, "_fields"):
        yield from ((f"{name}.{field}", f"at {place}") for place, field in enumerate(kind._fields, 1))
    elif issubclass(kind, BaseModel):
        kind.model_rebuild()
        yield from ((f"{name}.{field}", _type(info.annotation)) for field, info in kind.model_fields.items())
    elif dataclasses.is_dataclass(kind):
        yield from ((f"{name}.{field.name}", _type(field.type)) for field in dataclasses.fields(kind))
    elif "__init__" in vars(kind):
        assigned = re.findall(r"self\.([a-z]\w*)(?=[^=\n(]* = )", inspect.getsource(kind.__init__))
        yield from ((f"{name}.{attribute}", "attribute") for attribute in assigned)
        if not _HANDLES.fullmatch(name):
            yield from _function(name, kind.__init__, method=True)
    for member, value in {
        member: value for base in own[::-1] for member, value in vars(base).items()
    }.items():
        if member in ("__enter__", "__aenter__"):
            yield name, "with" if member == "__enter__" else "async with"
        elif isinstance(value, property) and member[0] != "_":
            yield f"{name}.{member}", _type(inspect.signature(value.fget).return_annotation)
        elif inspect.isfunction(value) and member[0] != "_":
            yield from _function(f"{name}.{member}", value, method=True)


def python():
    for name in sandfleet.__all__:
        value = getattr(sandfleet, name)
        yield from (_class if inspect.isclass(value) else _function)(name, value)
    # Inspect AI defines the provider's methods.
    yield from ((f"inspect.{name}", "class") for name in sandfleet.inspect.__all__)
    yield from _schema("inspect.SandfleetConfig", sandfleet.inspect.SandfleetConfig.model_json_schema(), True)


def _command(name, command):
    yield name, "command"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in (each for each in command.params if not each.hidden):
        option = parameter not in arguments
        label = max(parameter.opts, key=len) if option else f"#{arguments.index(parameter) + 1}"
        own = f"{name} {label}"
        yield own, "flag" if getattr(parameter, "is_flag", False) else "value"
        if option:
            yield from (
                (own, f"also {each}") for each in parameter.opts + parameter.secondary_opts if each != label
            )
        if parameter.multiple or parameter.nargs == -1:
            yield own, "many"
        if parameter.required:
            yield name, f"needs {label}"
        elif parameter.default not in (None, False, (), ""):
            yield own, f"default {parameter.default}"
    for word, each in getattr(command, "commands", {}).items():
        if not each.hidden:
            yield from _command(f"{name} {word}", each)


def cli():
    return _command("sandfleet", typer.main.get_command(app))


def _shapes(schema):
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return sorted(shape for branch in branches for shape in _shapes(branch))
    if "enum" in schema or "const" in schema:
        return sorted(map(json.dumps, schema.get("enum") or [schema["const"]]))
    inner = schema.get("items") or schema.get("additionalProperties")
    kind = schema.get("type", "any")
    return [f"{kind}[{shape}]" for shape in _shapes(inner)] if isinstance(inner, dict) else [kind]


def _taken(name, schema):
    """What callers send may come to take more. What they read may not."""
    yield from ((name, shape) for shape in _shapes(schema))
    default = schema.get("default", schema.get("x-default"))
    if default is not None and "$ref" not in schema:  # an object's own fields have theirs
        yield name, f"default {json.dumps(default, separators=(',', ':'))}"
    for branch in (schema, *schema.get("anyOf", ())):
        yield from (
            (name, f"needs {says} {branch[bound]:.15g}") for bound, says in _BOUNDS.items() if bound in branch
        )


def _schema(name, schema, sent):
    yield name, "object"
    required = schema.get("required", ())
    for field, inner in schema.get("properties", {}).items():
        if sent:
            yield from _taken(f"{name}.{field}", inner)
            if field in required:
                yield name, f"needs {field}"
        else:
            yield f"{name}.{field}", "|".join(_shapes(inner))
            if field in required:
                yield f"{name}.{field}", "always"


def _operation(name, operation):
    yield name, f"id {operation['operationId']}"
    if roles := sorted(
        {role for way in operation.get("security", ()) for each in way.values() for role in each}
    ):
        yield name, f"needs role {'|'.join(roles)}"
    for parameter in operation.get("parameters", ()):
        if parameter["in"] != "path":
            yield from _taken(f"{name} {parameter['in']} {parameter['name']}", parameter["schema"])
            if parameter.get("required"):
                yield name, f"needs {parameter['name']}"
    body = operation.get("requestBody", {})
    if body.get("required"):
        yield name, "needs a body"
    answers = {status: each for status, each in operation["responses"].items() if status < "400"}
    for verb, message in {"takes": body, **answers}.items():
        if message and "content" not in message:
            yield name, verb
        for media, content in message.get("content", {}).items():
            shapes = [each for each in _shapes(content.get("schema", {})) if each != "null"]
            yield from ((name, f"{verb} {media.removeprefix('application/')} {each}") for each in shapes)


def http():
    document = make_app(Mock(settings=Settings.model_construct())).openapi()
    schemas, sent = document["components"]["schemas"], set()

    def note_sent(node):
        for name in set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(node))) - sent:
            sent.add(name)
            note_sent(schemas[name])

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            note_sent(operation.get("requestBody"))
            yield from _operation(f"{method.upper()} {path}", operation)
    for name, schema in schemas.items():
        yield from _schema(name, schema, name in sent)


def operation():
    """Settings, metrics, stock templates, and the GitHub Action."""
    for name, field in Settings.model_fields.items():
        yield from ((f"setting {name}", kind) for kind in _types(field.annotation) if kind != "None")
    yield from ((f"setting {name}", "str") for name in _CLIENT_SETTINGS)
    for family in FleetMetrics(View([], [], {}), {}, {}, 0, {}).collect():
        yield f"metric {family.name}", family.type
        yield from ((f"metric {family.name}", f"by {label}") for label in family._labelnames)
    for name, newest in stock.STOCK.items():
        for version in range(1, newest + 1):
            try:
                stock.resolve(f"{name}@{version}")
            except sandfleet.InvalidRequest:
                continue
            yield f"template {name}", f"version {version}"
    action = yaml.safe_load((Path(__file__).parents[2] / "action.yml").read_text())
    for side in ("inputs", "outputs"):
        yield from ((f"action {side}", name) for name in action[side])
    yield from (
        ("action inputs", f"needs {name}") for name, each in action["inputs"].items() if each.get("required")
    )


AREAS = {area.__name__: area for area in (python, cli, http, operation)}


def today(area):
    facts = defaultdict(set)
    for thing, fact in AREAS[area]():
        facts[thing].add(fact)
    return dict(facts)
