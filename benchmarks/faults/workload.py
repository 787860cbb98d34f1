"""The single jobs, and what a user must see of each whatever happened to the fleet meanwhile."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from sandfleet import Undelivered
from tests.support.cluster import SMALL

PATIENT = {**SMALL, "max_faults": 100}
# All that a job writes names its attempt, so that nothing of an earlier one can pass for the result.
_SCRIPT = """
read -r word < word
echo "$word $SANDFLEET_ATTEMPT"
[ "$PAUSE" = 0 ] || sleep "$PAUSE"
echo "$SANDFLEET_JOB_ID $word $SANDFLEET_ATTEMPT" > artifact
echo "end of $SANDFLEET_JOB_ID"
echo "$word" >&2
exit "$CODE"
"""


@dataclass(frozen=True)
class Task:
    word: str
    pause: float
    exit_code: int
    follow: bool  # its log is also read live
    jobs = 1

    @classmethod
    def draw(cls, random):
        return cls(
            word=random.randbytes(12).hex(),
            pause=random.choice([0, 0, 0.5, 2]),
            exit_code=random.choice([0] * 9 + [3]),
            follow=random.random() < 0.2,
        )

    def run(self, client):
        """Return the results of its jobs, and what is wrong with them."""
        job = client.submit(
            _SCRIPT,
            **PATIENT,
            files={"word": self.word + "\n"},
            env={"PAUSE": str(self.pause), "CODE": str(self.exit_code)},
            artifacts=["artifact"],
            labels={"word": self.word},
        )
        live = list(job.logs(follow=True)) if self.follow else None
        result = job.wait()
        seen = {
            "state": result.state,
            "exit code": result.exit_code,
            "outcomes": [ended.outcome for ended in result.history],
            "stdout": result.stdout,
            "stderr": result.stderr,
            "artifacts": _download(job),
        }
        if live is not None:
            last = (chunk for chunk in live if (chunk.attempt, chunk.stream) == (result.attempts, "stdout"))
            seen["live stdout"] = b"".join(chunk.data for chunk in last)
        right = self._expected(job.id, result.attempts)
        return [result], [each for name in seen for each in wrong(result, name, seen[name], right[name])]

    def _expected(self, job_id, attempts):
        state = "failed" if self.exit_code else "succeeded"
        stdout = f"{self.word} {attempts}\nend of {job_id}\n".encode()
        return {
            "state": state,
            "exit code": self.exit_code,
            "outcomes": ["fault"] * (attempts - 1) + [state],
            "stdout": stdout,
            "live stdout": stdout,
            "stderr": f"{self.word}\n".encode(),
            "artifacts": {"artifact": f"{job_id} {self.word} {attempts}\n".encode()},
        }


def wrong(result, what, seen, right):
    """A list with the problem, if there is one."""
    problem = f"{result.id}: {what} is {seen!r}, not {right!r} (reason: {result.reason})"
    return [] if seen == right else [problem]


def _download(job):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return {Path(path).name: path.read_bytes() for path in job.download(folder)}
        except Undelivered as error:  # reported with the rest of what is wrong
            return error.undelivered
