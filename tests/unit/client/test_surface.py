import inspect
import subprocess
import sys

import pytest

import sandfleet
from sandfleet import AsyncClient, AsyncJob, Client, InvalidRequest, Job, SandfleetError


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
    public = [(name, method) for name, method in methods if name == "__init__" or name[0] != "_"]
    return {name: list(inspect.signature(method).parameters.values()) for name, method in public}


@pytest.mark.parametrize(("blocking", "twin"), [(Client, AsyncClient), (Job, AsyncJob)])
def test_the_two_clients_mirror_each_other(blocking, twin):
    assert parameters(blocking) == parameters(twin)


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
