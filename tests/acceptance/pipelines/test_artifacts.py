"""`job://` inputs, in real VMs."""

import pytest

from tests.support.cluster import SMALL

MAKE = """mkdir -p out/empty out/sub; echo a > out/a; ln -s a out/link; head -c 300000 /dev/zero > out/sub/big
    printf '#!/bin/sh\\necho ran' > tool; chmod +x tool"""


@pytest.fixture(scope="module")
def parent(sdk):
    return sdk.submit(MAKE, **SMALL, artifacts=["out", "tool", "absent"]).id


def taking(job, path, dest, **more):
    return {"source": f"job://{job}/{path}", "path": dest, **more}


@pytest.mark.parametrize("read_only", [False, True])
def test_files_and_folders_arrive_with_their_modes_and_links(sdk, parent, read_only):
    inputs = [
        taking(parent, "out", "in", read_only=read_only),
        taking(parent, "tool", "bin/", read_only=read_only),
    ]
    result = sdk.run("bin/tool; cat in/link; wc -c < in/sub/big; ls in", **SMALL, inputs=inputs)
    assert result.stdout.split() == b"ran a 300000 a empty link sub".split(), result.reason


@pytest.mark.parametrize(
    ("path", "cause"), [("ou", "it has no artifact ou"), ("", "its artifact absent is missing")]
)
def test_a_job_never_runs_without_what_a_successful_parent_should_have_left(sdk, parent, path, cause):
    result = sdk.run("true", **SMALL, inputs=[taking(parent, path, "in")])
    assert result.state == "errored"
    assert cause in result.reason


def test_a_report_gets_what_failed_parents_have_left_and_runs_without_the_rest(sdk):
    failed = sdk.submit("echo partial > log; false", **SMALL, artifacts="log").id
    skipped = sdk.submit("true", **SMALL, needs=[failed]).id
    inputs = [
        taking(failed, "log", "one"),
        taking(skipped, "log", "two"),
        taking(skipped, "", "r", read_only=True),
    ]
    assert sdk.run("ls; cat one", **SMALL, inputs=inputs, when="always").stdout == b"one\npartial\n"
