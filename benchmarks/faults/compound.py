"""Work of several steps: pipelines, jobs that share a volume, and graded jobs.

Each step writes the number of its attempt, so that a later step shows whose work it was given.
"""

from dataclasses import dataclass

from .workload import PATIENT, Task, wrong

_SIGN = 'echo "$WORD $SANDFLEET_JOB_ID $SANDFLEET_ATTEMPT"'
_GRADER_ATTEMPTS = 4


def _signature(word, result):
    return f"{word} {result.id} {result.attempts}\n".encode()


def _all_succeeded(results):
    return [problem for each in results for problem in wrong(each, "state", each.state, "succeeded")]


@dataclass(frozen=True)
class Pipeline:
    """One stage takes the first's artifact, one starts from its VM, and one joins those. One is skipped."""

    word: str
    jobs = 5

    def run(self, client):
        def stage(command, **fields):
            return client.submit(command, **PATIENT, env={"WORD": self.word}, **fields)

        first = stage(f"{_SIGN} | tee first > /dev/shm/first", artifacts=["first"], after="freeze")
        copy = stage(f"(cat first; {_SIGN}) > copy", inputs=[f"job://{first.id}/first"], artifacts=["copy"])
        clone = stage(f"(cat /dev/shm/first; {_SIGN}) > clone", from_=first.id, artifacts=["clone"])
        join = stage("cat copy clone", inputs=[f"job://{copy.id}/copy", f"job://{clone.id}/clone"])
        on_failure = stage("true", needs=[join.id], when="failure")
        *ran, skipped = results = [job.wait() for job in (first, copy, clone, join, on_failure)]
        right = b"".join(_signature(self.word, ran[n]) for n in (0, 1, 0, 2))
        return results, [
            *_all_succeeded(ran),
            *wrong(ran[-1], "stdout", ran[-1].stdout, right),
            *wrong(skipped, "(skipped, attempts)", (skipped.skipped, skipped.attempts), (True, 0)),
        ]


@dataclass(frozen=True)
class SharedVolume:
    """Three jobs each append a line to one volume, which must then have each line once."""

    word: str
    jobs = 4

    def run(self, client):
        mount = {"name": self.word, "path": "/shared"}
        writing = {**PATIENT, "env": {"WORD": self.word}, "volumes": [mount]}
        writers = [client.submit(f"{_SIGN} >> /shared/log; sleep 0.5", **writing) for _ in range(3)]
        reading = {"volumes": [{**mount, "mode": "read_only"}], "needs": [each.id for each in writers]}
        reader = client.submit("cat /shared/log", **PATIENT, **reading)
        *written, read = results = [job.wait() for job in (*writers, reader)]
        right = b"".join(_signature(self.word, each) for each in written)
        return results, [*_all_succeeded(results), *wrong(read, "stdout", read.stdout, right)]


@dataclass(frozen=True)
class Graded:
    """Its score is the number of the attempt whose work the grader saw."""

    word: str
    sees: str
    jobs = 1

    def run(self, client):
        grade = {"command": 'grep "$WORD" work | cut -d" " -f3 > $SANDFLEET_SCORE', "sees": self.sees}
        result = client.run(
            f"{_SIGN} > work", **PATIENT, env={"WORD": self.word}, artifacts=["work"], grade=grade
        )
        gave_up = result.grade and (result.grade.state, result.grade.attempts) == (
            "errored",
            _GRADER_ATTEMPTS,
        )
        right = None if gave_up else result.attempts
        return [result], [*_all_succeeded([result]), *wrong(result, "score", result.score, right)]


def draw_work(dice, jobs):
    """Work of that many jobs in all. It starts with single jobs, and has every other kind soon after."""
    work = []
    while left := jobs - sum(each.jobs for each in work):
        word, turn = dice.randbytes(12).hex(), len(work) % 20
        sees = dice.choice(["artifacts"] * 6 + ["machine"] * 3 + ["files"])
        compound = {4: Pipeline(word), 8: SharedVolume(word), 12: Graded(word, sees), 16: Graded(word, sees)}
        work.append(compound[turn] if turn in compound and compound[turn].jobs <= left else Task.draw(dice))
    return work
