"""Holds every request, as it goes on the wire, against Firecracker's own description of its API."""

import ast
import itertools
import json
import re
from functools import cache
from pathlib import Path

import h11
import jsonschema
import pytest
import yaml

from sandfleet_workers.vm import firecracker
from sandfleet_workers.vm.firecracker.requests import ApiRequest, Number

DESCRIPTION = Path(__file__).resolve().parents[6] / "shared/data/firecracker-v1.16.1.yaml"

described = pytest.mark.skipif(not DESCRIPTION.exists(), reason=f"{DESCRIPTION} is missing")


@cache
def description():
    found = yaml.safe_load(DESCRIPTION.read_text())
    assert found["info"]["version"] == "1.16.1"
    for definition in found["definitions"].values():
        if fields := definition.get("properties"):  # Firecracker refuses unknown fields, but does not say so
            definition["additionalProperties"] = False
            for name in [name for name, field in fields.items() if "deprecated" in str(field).lower()]:
                del fields[name]
    return found


def validate(message):
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(message)
    head, *data = itertools.takewhile(
        lambda event: not isinstance(event, h11.EndOfMessage), iter(parser.next_event, h11.NEED_DATA)
    )
    assert parser.trailing_data[0] == b""
    paths = description()["paths"]
    matches = {
        path: re.fullmatch(re.sub(r"{(\w+)}", r"(?P<\1>\\w+)", path), head.target.decode()) for path in paths
    }
    [(path, match)] = [(path, match) for path, match in matches.items() if match]
    parameters = paths[path][head.method.decode().lower()].get("parameters", [])
    schemas = [parameter["schema"] for parameter in parameters if parameter["in"] == "body"]
    assert bool(data) == bool(schemas)
    for schema in schemas:
        body = json.loads(b"".join(event.data for event in data))
        jsonschema.Draft4Validator({**schema, "definitions": description()["definitions"]}).validate(body)
        assert match.groupdict().items() <= body.items()


def extremes(request):
    numbers = []
    json.dumps(request.value, default=numbers.append)
    assert all(isinstance(number, Number) for number in numbers)
    for values in itertools.product(*((number.least, number.most) for number in numbers)):
        yield {number.name: value for number, value in zip(numbers, values, strict=True)}


@described
@pytest.mark.parametrize("each", ApiRequest, ids=lambda each: each.name)
def test_a_request_is_valid_with_any_numbers_that_it_takes(each):
    for numbers in extremes(each):
        validate(each.encode(**numbers))


@described
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (b"PUT /", b"POST /"),
        (b"/drives/", b"/drivez/"),
        (b"/drives/disk", b"/drives/else"),
        (b'"drive_id"', b'"drive_ib"'),
        (b'"io_engine"', b'"io_enginz"'),
        (b'"Writeback"', b'"Writebuck"'),
        (b"false", b'"no" '),
    ],
)
def test_the_check_finds_a_wrong_request(right, wrong):
    with pytest.raises((jsonschema.ValidationError, AssertionError, KeyError, ValueError)):
        validate(ApiRequest.ADD_DISK.encode().replace(right, wrong))


def test_a_number_beyond_the_bounds_that_were_checked_is_never_sent():
    with pytest.raises(ValueError, match="cpus from 1 to 32, not 33"):
        ApiRequest.SET_MACHINE.encode(cpus=33, memory=128)


def test_nothing_else_can_talk_to_the_api():
    """One place opens its socket for the client, whose one send is of what `ApiRequest` encodes."""
    uses = {"API_SOCKET": [], "sock_sendall": [], "send": [], "sendall": [], "ApiClient": []}
    for file in Path(firecracker.__file__).parent.glob("*.py"):
        assert file.name == "requests.py" or "api.sock" not in file.read_text()
        for call in (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)):
            for word in {
                ast.unparse(call.func).rpartition(".")[2],
                *map(ast.unparse, call.args),
            } & uses.keys():
                if (word, file.name) != ("sock_sendall", "vsock.py"):  # that is the agent's stream
                    uses[word].append(ast.unparse(call))
    assert uses == {
        "API_SOCKET": ["PinnedSocket(self.child.pid, API_SOCKET)"],
        "ApiClient": ["ApiClient(api_socket.connect(), self._spec.deadline_scale)"],
        "sock_sendall": ["asyncio.get_running_loop().sock_sendall(self._socket, message)"],
        "send": [],
        "sendall": [],
    }
