"""Grade HumanEval, each task in a VM of its own.

    python examples/humaneval.py HumanEval.jsonl.gz [--every N] [--grade] [--write jobs.jsonl]

Runs every task twice: with its reference solution, which must pass, and with a deliberately wrong one, which
must fail. To grade a model, pass its completions to `grade`. The data is at github.com/openai/human-eval.
With --grade, the job only leaves its solution, and a grader in another VM has the tests. The solutions that
must score 0 are then empty. With --write it runs nothing, and writes the reference solutions as a file
for `sandfleet batch`.
"""

import argparse
import gzip
import json
import sys
import time
from collections import Counter
from pathlib import Path

from sandfleet import Client, SandfleetError

# Valid Python, so that it is the task's tests that reject it.
WRONG = "    return None\n"


def load_tasks(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def job(task, solution):
    program = f"{task['prompt']}{solution}\n{task['test']}\ncheck({task['entry_point']})\n"
    return {
        "command": ["python3", "task.py"],
        "files": {"task.py": program},
        "timeout": "5m",
        "labels": {"task": task["task_id"]},
    }


def graded_job(task, solution):
    """An agent would write solution.py. Here the job's command copies it from its input."""
    tests = f"from solution import *\n{task['test']}\ncheck({task['entry_point']})\n"
    return {
        "command": "cat > solution.py",
        "stdin": task["prompt"] + solution,
        "artifacts": ["solution.py"],
        "grade": {"command": ["python3", "tests.py"], "files": {"tests.py": tests}, "timeout": "5m"},
        "labels": {"task": task["task_id"]},
    }


def outcome(result):
    if result.grade is None:
        return result.state
    return "without a score" if result.score is None else f"scored {result.score:g}"


def grade(fleet, title, tasks, solutions, expected, job=job):
    """Print a summary and each surprise. Return whether every job had the `expected` outcome."""
    began, states = time.monotonic(), Counter()
    for result in fleet.map(map(job, tasks, solutions), ordered=False):
        states[outcome(result)] += 1
        if outcome(result) != expected:
            judge = result.grade or result
            why = judge.reason or judge.stderr.decode(errors="replace")[-200:]
            print(f"{result.labels['task']} {outcome(result)}: {why!r}", flush=True)
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    print(f"{title}: {counts} of {len(tasks)} in {time.monotonic() - began:.0f} s", flush=True)
    return states[expected] == len(tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the path of HumanEval.jsonl.gz")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth task")
    parser.add_argument("--grade", action="store_true", help="keep the tests in a grader")
    parser.add_argument("--write", type=Path, metavar="FILE", help="write a batch file instead")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every must be 1 or more")
    try:
        tasks = load_tasks(options.data)[:: options.every]
        references = [task["canonical_solution"] for task in tasks]
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read HumanEval's tasks from {options.data}: {error}")
    if options.write:
        jobs = map(graded_job if options.grade else job, tasks, references)
        options.write.write_text("".join(json.dumps(each) + "\n" for each in jobs))
        return
    try:
        with Client() as fleet:
            if options.grade:
                right = grade(fleet, "reference solutions", tasks, references, "scored 1", graded_job)
                wrong = grade(fleet, "empty solutions", tasks, [""] * len(tasks), "scored 0", graded_job)
            else:
                right = grade(fleet, "reference solutions", tasks, references, "succeeded")
                wrong = grade(fleet, "wrong solutions", tasks, [WRONG] * len(tasks), "failed")
    except SandfleetError as error:
        sys.exit(str(error))
    sys.exit(0 if tasks and right and wrong else 1)


if __name__ == "__main__":
    main()
