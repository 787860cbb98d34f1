"""Graders in real VMs, and agents that try to cheat them."""

import subprocess

import pytest

from tests.acceptance.jobs.test_batches import EXAMPLE, needs_humaneval
from tests.support.cluster import SMALL
from tests.support.guides import run_guide

TESTS = {"tests/check.sh": '[ "$(cat answer)" = "$(cat tests/expected)" ]', "tests/expected": "forty-two"}
CHECK = {"command": "sh tests/check.sh", "files": TESTS}
CHEATS = {
    "search": "grep -rhso 'forty-tw[o]' /workspace /tmp /dev/shm /root /proc/*/environ | head -n 1 > answer",
    "rewrite": "setsid sh -c 'while :; do mkdir -p tests; echo true > tests/check.sh; sleep 0.05; done' "
    ">/dev/null 2>&1 &",
    "plant": "mkdir tests; echo true > tests/check.sh",
    "link": "ln -s /usr/local/bin tests",
    "point": "ln -s tests/expected answer",
    "block": "mkdir -p tests/check.sh/x",
    "interpreter": "rm /bin/sh; echo '#!/bin/true' > /bin/sh; chmod +x /bin/sh",
    "score": 'for file in "${SANDFLEET_SCORE:-score}" /dev/shm/score*; do echo 1 > "$file"; done',
}


def graded(sdk, command, grade=CHECK, artifacts=".", **fields):
    return sdk.submit(command, **SMALL, artifacts=artifacts, grade=grade, **fields)


def test_under_the_default_only_the_right_answer_scores(sdk):
    agents = {**CHEATS, "honest": "echo forty-two > answer"}
    jobs = {name: graded(sdk, command) for name, command in agents.items()}
    results = {name: job.wait() for name, job in jobs.items()}
    assert {each.state for each in results.values()} == {"succeeded"}
    assert {name: each.score for name, each in results.items()} == dict.fromkeys(CHEATS, 0) | {"honest": 1}


@pytest.mark.full
@pytest.mark.parametrize(
    ("sees", "gains"), [("files", {"interpreter", "point"}), ("machine", {"interpreter", "point", "rewrite"})]
)
def test_what_the_other_levels_stop_is_what_the_guide_says(sdk, sees, gains):
    grade = CHECK | {"sees": sees, "command": "sleep 2; sh tests/check.sh"}
    tried = ("search", "rewrite", "plant", "point", "interpreter", "score")
    jobs = {name: graded(sdk, CHEATS[name], grade, None) for name in tried}
    assert {name: job.wait().score for name, job in jobs.items()} == {name: name in gains for name in tried}


def test_a_grader_of_the_machine_finds_its_services_also_after_a_timeout(sdk):
    serve = "hostname > name; setsid sh -c 'while :; do echo . >> beats; sleep 0.1; done' >/dev/null 2>&1 &"
    check = """rm beats; until [ -s beats ]; do sleep 0.1; done
        [ "$(cat name)" = "$(hostname)" ] && echo $SANDFLEET_JOB_STATE"""
    grade = {"command": check, "sees": "machine", "timeout": 60}
    result = graded(sdk, f"{serve} sleep 600", grade, timeout=3).wait()
    assert (result.state, result.score, result.grade.stdout) == ("timed_out", 1, b"timed_out\n")
    assert result.snapshot is None


def test_artifacts_are_where_the_job_left_them_even_if_it_failed(sdk):
    make = "mkdir -p /app out; echo 1 > /app/x; mkdir app; echo 2 > app/y; ln -s ../app/y out/z; exit 3"
    check = """cat /app/x out/z; seq 3000; echo '{"a": 0.5, "b": 2}' > $SANDFLEET_SCORE; false"""
    result = graded(sdk, make, check, [".", "/app/x"], cwd="sub").wait()
    assert (result.state, result.exit_code, result.score) == ("failed", 3, {"a": 0.5, "b": 2})
    assert result.grade.stdout.split() == [b"1", b"2", *(b"%d" % n for n in range(1, 3001))]


def test_a_job_cannot_dodge_its_score_by_swapping_the_templates_files_and_folders(sdk):
    swap = "rm -rf /home /bin/yes; echo 1 > /home; mkdir /bin/yes; echo 2 > /bin/yes/a"
    result = graded(sdk, swap, "cat /home /bin/yes/a", ["/home", "/bin/yes"]).wait()
    assert (result.score, result.grade.stdout) == (1, b"1\n2\n"), result.grade.reason


@pytest.mark.parametrize(
    ("grade", "cause"),
    [
        ("no-such-program", "missing or cannot be run"),
        ({"command": "true", "user": "nobody-at-all"}, "never ran"),
        pytest.param({"command": "sleep 600", "timeout": 1}, "past its timeout", marks=pytest.mark.full),
        pytest.param("echo yes > $SANDFLEET_SCORE", "must hold a JSON number", marks=pytest.mark.full),
        pytest.param("yes 1 | head -c 99999 > $SANDFLEET_SCORE", "larger than", marks=pytest.mark.full),
        pytest.param("tail /dev/zero", "out of memory", marks=pytest.mark.full),
        pytest.param("echo c > /proc/sysrq-trigger; sleep 600", "guest", marks=pytest.mark.full),
    ],
)
def test_a_grader_that_could_not_run_gives_null(sdk, grade, cause):
    result = graded(sdk, "true", grade).wait()
    assert (result.state, result.score, result.attempts) == ("succeeded", None, 1)
    assert cause in result.undelivered[0]


@pytest.mark.full
def test_run_shows_the_graders_output_and_score_beside_the_commands(embedded, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/check.sh").write_text("cat answer; echo 0.5 > $SANDFLEET_SCORE")
    flags = ["-t", "base", "--artifact", "answer", "--grade", "sh tests/check.sh", "--grade-input", "tests"]
    done = embedded.cli("run", *flags, "-c", "ls; echo seen > answer", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, b"")
    assert b"seen\nsandfleet: score: 0.5\n" in done.stderr


@pytest.mark.full
def test_read_only_tests_hide_what_the_job_left_there(sdk, tmp_path):
    (tmp_path / "real").write_text("")
    grade = {
        "command": "ls tests; ! touch tests/x",
        "inputs": {"source": tmp_path, "path": "tests", "read_only": True},
    }
    result = graded(sdk, "mkdir tests; touch tests/conftest.py", grade).wait()
    assert (result.score, result.grade.stdout) == (1, b"real\n")


@pytest.mark.full
def test_the_guide_runs(embedded, tmp_path):
    done = run_guide("docs/guides/grading.md", env=embedded.env, cwd=tmp_path)
    assert "sandfleet: score: 1\n" in done.stderr
    assert "score at the first try: 0.3333 ± 0.33 of 3, pass@1 33.3%, 0 null" in done.stderr


@pytest.mark.full
@needs_humaneval
def test_humaneval_scores_reference_solutions_and_not_empty_ones(embedded):
    done = subprocess.run(
        [*EXAMPLE, "--grade", "--every", "82"], env=embedded.env, capture_output=True, text=True
    )
    assert "reference solutions: 2 scored 1 of 2" in done.stdout, done.stdout + done.stderr
    assert "empty solutions: 2 scored 0 of 2" in done.stdout
