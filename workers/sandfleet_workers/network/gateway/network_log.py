"""A bounded record of a guest's connections, lookups and packages."""

import time
from collections import Counter
from collections.abc import Callable

from sandfleet.models.results import NetworkDecision, NetworkReport, Package

MOST_DECISIONS = 1000  # of denials, and as many of the rest, so that neither kind can crowd out the other
MOST_PACKAGES = 5000
_RECENT_DENIALS = 5
_REPORT_SIZE = 30_000
_LONGEST_TEXT = 300

_Key = tuple[str, int | None, str | None]


class NetworkLog:
    def __init__(
        self, watch: Callable[[NetworkDecision | Package], None], earlier: NetworkReport | None = None
    ) -> None:
        """`earlier` is what the job had done before it was suspended."""
        self._watch = watch
        self._earlier = earlier or NetworkReport()
        self._decisions: dict[bool, Counter[_Key]] = {False: Counter(), True: Counter()}
        self._packages: dict[bool, dict[str, Package]] = {False: {}, True: {}}
        self._overflowed: set[str] = set()
        self._recent: dict[str, float] = {}  # when each of the last denials was last made

    def decide(self, host: str, port: int | None, *, allowed: bool, reason: str | None = None) -> None:
        key = host[:_LONGEST_TEXT], port, reason and reason[:_LONGEST_TEXT]
        counts = self._decisions[allowed]
        if not allowed:
            self._recent.pop(text := f"{key[0]}{f':{port}' if port else ''} ({key[2]})", None)
            self._recent = dict([*self._recent.items(), (text, time.monotonic())][-_RECENT_DENIALS:])
        if key not in counts and len(counts) >= MOST_DECISIONS:
            self._overflow("connections" if allowed else "denials", allowed)
            return
        counts[key] += 1
        if counts[key] == 1:
            self._watch(_decision(key, allowed, 1))

    def deny(self, host: str, port: int | None, reason: str) -> None:
        self.decide(host, port, allowed=False, reason=reason)

    def denied_since(self, moment: float) -> list[str]:
        """The last few, each with its reason. `moment` is on the monotonic clock."""
        return [text for text, at in self._recent.items() if at >= moment]

    def package(self, package: Package) -> None:
        known = self._packages[served := not package.denied]
        if (key := package.model_dump_json()) in known:
            return
        if len(known) >= MOST_PACKAGES:
            self._overflow("packages" if served else "denials", served)
        else:
            known[key] = package
            self._watch(package)

    def _overflow(self, what: str, allowed: bool) -> None:
        if what not in self._overflowed:
            self._overflowed.add(what)
            self._watch(NetworkDecision(host="*", allowed=allowed, reason=f"further {what} are not recorded"))

    def report(self, sent: int, received: int) -> NetworkReport | None:
        earlier = self._earlier
        sent, received = sent + earlier.sent, received + earlier.received
        entries = [*self._entries(allowed=False), *self._entries(allowed=True)]
        if not entries and not sent:
            return None
        kept, room = [], _REPORT_SIZE
        for entry in entries:
            if (room := room - len(entry.model_dump_json().encode()) - 1) < 0:
                break
            kept.append(entry)
        return NetworkReport(
            decisions=[entry for entry in kept if isinstance(entry, NetworkDecision)],
            packages=[entry for entry in kept if isinstance(entry, Package)],
            sent=sent,
            received=received,
            truncated=earlier.truncated or bool(self._overflowed) or len(kept) < len(entries),
        )

    def _entries(self, *, allowed: bool) -> list[NetworkDecision | Package]:
        before = (each for each in self._earlier.decisions if each.allowed == allowed)
        counts = Counter({(each.host, each.port, each.reason): each.count for each in before})
        counts.update(self._decisions[allowed])
        packages = {
            each.model_dump_json(): each for each in self._earlier.packages if allowed != bool(each.denied)
        }
        packages |= self._packages[allowed]
        return [*(_decision(key, allowed, count) for key, count in counts.items()), *packages.values()]


def _decision(key: _Key, allowed: bool, count: int) -> NetworkDecision:
    host, port, reason = key
    return NetworkDecision(host=host, port=port, allowed=allowed, reason=reason, count=count)
