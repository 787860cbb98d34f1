import inspect
import subprocess
import sys
import typing

import pytest

import sandfleet
from sandfleet import Client, InvalidRequest, SandfleetError

TWINS = [
    (getattr(sandfleet, name), getattr(sandfleet, f"Async{name}"))
    for name in ("Client", "Job", "Sandbox", "Process")
]


def test_importing_the_sdk_loads_no_server_library():
    listing = "from sandfleet import *; import sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True).stdout.split()
    loaded = {name.partition(".")[0] for name in modules}
    assert "sandfleet" in loaded
    assert not loaded & {"celery", "kombu", "boto3", "botocore", "redis", "fastapi", "sandfleet_store"}


def test_every_public_name_loads_and_no_other_does():
    assert [getattr(sandfleet, name).__name__ for name in sandfleet.__all__] == sandfleet.__all__
    assert set(sandfleet.__all__) <= set(dir(sandfleet))
    assert not hasattr(sandfleet, "Core")


def parameters(kind):
    methods = inspect.getmembers(kind, inspect.isfunction)
    constructed_by_users = kind.__name__.endswith("Client")
    public = [
        (name, method)
        for name, method in methods
        if name[0] != "_" or (name == "__init__" and constructed_by_users)
    ]
    signatures = {name: inspect.signature(method).parameters.values() for name, method in public}
    # Only the asyncio client takes a `transport`.
    return {name: [each for each in found if each.name != "transport"] for name, found in signatures.items()}


@pytest.mark.parametrize(("blocking", "twin"), TWINS)
def test_the_two_clients_mirror_each_other(blocking, twin):
    assert parameters(blocking) == parameters(twin)


@pytest.mark.parametrize("kind", [kind for twins in TWINS for kind in twins])
def test_every_public_call_has_a_docstring_and_types(kind):
    calls = {name: call for name, call in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    assert kind.__doc__
    assert [name for name, call in calls.items() if not call.__doc__] == []
    for name, call in calls.items():
        hints = typing.get_type_hints(call)
        assert hints.keys() == inspect.signature(call).parameters.keys() - {"self"} | {"return"}, name
        assert typing.Any not in hints.values(), name


def test_a_client_loads_only_what_a_job_needs():
    listing = "from sandfleet import Client; import sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())
    models = {
        f"sandfleet.models.{name}" for name in ("batches", "fleet", "sandboxes", "secrets", "templates")
    }
    assert "sandfleet.models.spec.job" in loaded
    assert not loaded & {*models, "asyncio", "yaml"}


def test_every_error_is_exported_and_has_its_own_code():
    errors = [kind for kind in SandfleetError.__subclasses__() if kind.__module__ == "sandfleet.errors"]
    assert {kind.__name__ for kind in errors} <= set(sandfleet.__all__)
    assert len({kind.code for kind in errors}) == len(errors)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"url": "fleet.test:8700"}, "must start with http"),
        ({"url": "http://fleet.test:port"}, "not valid"),
        ({"url": "http://me:hunter2@fleet.test"}, "must not hold a password"),
        ({"url": "http://fleet.test", "token": "hunter2\nx"}, "copy it again"),
        ({"url": "https://fleet.test", "ca_file": "missing.pem"}, "cannot load certificates"),
    ],
)
def test_a_bad_argument_is_named_without_its_secret(options, says):
    with pytest.raises(InvalidRequest, match=says) as caught:
        Client(**options)
    assert "hunter2" not in str(caught.value)
