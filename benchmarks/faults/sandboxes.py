"""Sandboxes that write numbered, synced files all through the run, and must have every one at its end."""

import time

from sandfleet import Conflict, NotFound
from tests.support.cluster import SMALL

# Two never freeze, so they may have no snapshot at all. One freezes between some of its writes.
IDLE_TIMEOUTS = (0, 0, 0.5)
_PAUSES = (0, 0, 0.2, 0.2, 1, 3)
_RESUMES = 20  # in a row: a VM may be killed again while it starts


class Writer:
    def __init__(self, client, idle_timeout, dice):
        self._box = client.sandbox(**SMALL, idle_timeout=idle_timeout)
        self._dice, self._word = dice, dice.randbytes(8).hex()
        self.acknowledged = 0
        self.rescues = set()

    def write_until(self, over):
        while not over.is_set():
            number = self.acknowledged + 1
            self._exec(f"echo {self._word} {number} > {number} && sync")
            self.acknowledged = number
            time.sleep(self._dice.choice(_PAUSES))

    def finish(self):
        """Destroy the sandbox, and return what is wrong with its files."""
        found = set(self._exec("grep . *").stdout.decode().splitlines())
        numbers = range(1, self.acknowledged + 1)
        missing = [number for number in numbers if f"{number}:{self._word} {number}" not in found]
        status = self._box.destroy()
        problems = [f"{status.id} lacks the acknowledged files {missing}"] if missing else []
        return problems + ([f"{status.id} {status.rollback}"] if status.rollback else [])

    def _exec(self, command):
        """Run a command to its end, as a user would whose sandbox may be lost at any moment."""
        for tries in range(_RESUMES):
            try:
                if tries:
                    self.rescues |= {self._box.resume().rescued_at} - {None}
                result = self._box.exec(command)
            except (Conflict, NotFound) as error:  # it is lost, or was rescued without its processes
                failure = error
                continue
            if result.exit_code:
                raise RuntimeError(f"{command!r} failed in {self._box.id}: {result}")
            return result
        raise failure
