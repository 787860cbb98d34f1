import re
import subprocess
import sys
import typing

import pytest

from sandfleet import (
    BuildOptions,
    GradeOptions,
    JobFields,
    JobOptions,
    JobSpec,
    SandboxOptions,
    TenantOptions,
)
from sandfleet.models.fleet import TenantRules
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import GradeSpec
from sandfleet.models.templates import BuildRequest, Recipe
from tests.support.guides import CHECKOUT

FILLED_BY_THE_SDK = {"recipe", "images", "onbuild", "keep_onbuild"}
ONLY_FOR_ENQUEUE_BUILD = {"contexts"}
BUILD_FIELDS = {*BuildRequest.model_fields, *Recipe.model_fields} - FILLED_BY_THE_SDK - ONLY_FOR_ENQUEUE_BUILD


@pytest.mark.parametrize(
    ("keywords", "fields"),
    [
        (JobFields, JobSpec.model_fields.keys()),
        (JobOptions, JobSpec.model_fields.keys() - {"command"}),
        (GradeOptions, GradeSpec.model_fields.keys()),
        (SandboxOptions, SandboxSpec.model_fields.keys()),
        (TenantOptions, TenantRules.model_fields.keys()),
        (BuildOptions, BUILD_FIELDS | {"base", "run", "env", "on_progress", "on_uploaded"}),
    ],
)
def test_the_typed_keywords_are_the_fields_of_their_model(keywords, fields):
    assert typing.get_type_hints(keywords).keys() == fields


CALLS = """\
from pathlib import Path
from sandfleet import AsyncClient, Client, JobFields

fleet = Client()
fleet.submit("true", memory="1G", timeout=60, labels={"n": 1}, network={"packages": ["pypi"]}, from_="job_1")
fleet.run(["cat"], stdin=b"x", files={"a": "text", "b": b"bytes"}, artifacts="out", network="none")
fleet.run("ls", inputs=["src", Path("a"), {"source": ".", "checkout": True}], priority="low", cpus=None)
fleet.sandbox(lifetime="1h", idle_timeout=0).exec("true", timeout="5m").exit_code
fleet.build_template("app", dockerfile="Dockerfile", context=".", args={"A": "1"}, start=["serve"]).wait()
fleet.set_tenant("evals", max_cpus=None, max_memory="8G")
good: list[JobFields] = [{"command": "true", "memory": "1G"}]
fleet.map(good)

fleet.submit("true", memroy="1G")  # rejected
fleet.run("true", memroy="1G")  # rejected
fleet.run("true", lifetime="1h")  # rejected
fleet.run("true", after="frozen")  # rejected
fleet.run("true", cpus=[2])  # rejected
fleet.sandbox(memroy="1G")  # rejected
fleet.sandbox(retries=1)  # rejected
fleet.sandbox().exec("true", timeuot=1)  # rejected
fleet.sandbox().spawn("true", timeuot=1)  # rejected
fleet.map(good, windwo=2)  # rejected
fleet.build_template("app", base="code", memroy="1G")  # rejected
fleet.import_template("app", "image.tar", target="test")  # rejected
fleet.set_tenant("evals", max_cpu=1)  # rejected
fleet.templates()[0].nmae  # rejected
bad: list[JobFields] = [{"command": "true", "memroy": "1G"}]  # rejected

async def main(fleet: AsyncClient) -> None:
    await fleet.run("true", memory="1G")
    await fleet.run("true", memroy="1G")  # rejected
    await fleet.submit("true", memroy="1G")  # rejected
    await fleet.sandbox(memroy="1G")  # rejected
"""
# Some examples go on from an earlier one.
HANDLES = {"fleet": "Client", "box": "Sandbox", "job": "Job"}
CALL_ERRORS = "call-arg|arg-type|attr-defined|dict-item|list-item|typeddict-[a-z-]+"


def docs_examples():
    for page in [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]:
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)):
            unbound = [name for name in HANDLES if not re.search(rf"(as|for) {name}\b|\b{name} = ", code)]
            declared = "".join(f"{name}: sandfleet.{HANDLES[name]}\n" for name in unbound)
            yield (
                f"docs_{page.parent.name}_{page.stem}_{number}".replace("-", "_"),
                f"import sandfleet\n{declared}{code}",
            )


@pytest.fixture(scope="module")
def mypy_errors(tmp_path_factory):
    """One run for both tests, as it takes seconds. Each error is a file's stem, a line and a message."""
    folder = tmp_path_factory.mktemp("typed")
    for name, code in [("calls", CALLS), *docs_examples()]:
        (folder / f"{name}.py").write_text(code)
    (folder / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {CHECKOUT / 'client'}\ncheck_untyped_defs = true\nfollow_imports = silent\n"
        "[mypy-inspect_ai.*,fastapi.*,sandfleet.inspect.*,rich.*,click.*]\nfollow_imports = skip\n"
    )
    done = subprocess.run([sys.executable, "-m", "mypy", "."], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return re.findall(r"^(\w+)\.py:(\d+): error: (.*)$", done.stdout, re.M)


def test_mypy_rejects_a_wrong_keyword_and_nothing_else(mypy_errors):
    lines = CALLS.splitlines()
    rejected = {lines[int(line) - 1] for file, line, _ in mypy_errors if file == "calls"}
    assert rejected == {line for line in lines if line.endswith("# rejected")}


def test_every_call_that_the_docs_show_type_checks(mypy_errors):
    assert len(list(docs_examples())) >= 10
    assert not [
        each for each in mypy_errors if each[0] != "calls" and re.search(rf"\[({CALL_ERRORS})]$", each[2])
    ]
