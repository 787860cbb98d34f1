"""The values of the instructions that only describe an image: ENV, LABEL, EXPOSE, STOPSIGNAL, HEALTHCHECK."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal

from ...errors import InvalidRequest
from ..oci.config import Healthcheck
from .syntax import Instruction, json_list
from .words import MalformedText, raw_words

_SIGNALS = (
    "ABRT|ALRM|BUS|CHLD|CLD|CONT|FPE|HUP|ILL|INT|IO|IOT|KILL|PIPE|POLL|PROF|PWR|QUIT|SEGV|STKFLT|STOP|SYS|TERM|"
    r"TRAP|TSTP|TTIN|TTOU|URG|USR1|USR2|VTALRM|WINCH|XCPU|XFSZ|RTMIN(\+1?[0-9])?|RTMAX(-1?[0-9])?"
)
_PORTS = re.compile(r"(?:.*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp)?)?")
_LONGEST_LISTED_RANGE = 1024
_SECONDS = {"ns": "1e-9", "us": "1e-6", "µs": "1e-6", "ms": "1e-3", "s": "1", "m": "60", "h": "3600"}
_DURATION = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]{{0,18}})?|\.[0-9]{{1,18}})({'|'.join(_SECONDS)})")


def pairs(step: Instruction, expand: Callable[[str], str]) -> dict[str, str]:
    """Of ENV or LABEL. All of them see the variables as they were before the instruction."""
    words = raw_words(step.text, step.escape)
    if "=" in words[0]:
        found = [word.partition("=") for word in words]
    else:  # the old form, whose value is the rest of the line
        value = step.text.removeprefix(words[0]).lstrip()
        found = [(words[0], value, value)]
    if wrong := [name or equals for name, equals, _ in found if not (name and equals)]:
        raise MalformedText(f"{wrong[0]!r:.70} is not like NAME=VALUE")
    return {expand(name): expand(value) for name, _, value in found}


def ports(text: str) -> Iterator[str]:
    """Such as 80/tcp. A long range stays one entry."""
    found = _PORTS.fullmatch(text.lower())
    if not found or not (first := int(found[1])) <= (last := int(found[2] or first)) < 65536:
        raise InvalidRequest(f"{text!r:.70} is not like 80, 53/udp or 8000-8010")
    protocol = found[3] or "tcp"
    if last - first >= _LONGEST_LISTED_RANGE:
        yield f"{first}-{last}/{protocol}"
    else:
        yield from (f"{port}/{protocol}" for port in range(first, last + 1))


def stop_signal(text: str) -> str:
    if not re.fullmatch(f"[1-9][0-9]?|(SIG)?({_SIGNALS})", text.upper()):
        raise InvalidRequest(f"{text!r:.70} is not a signal, such as SIGTERM or 15")
    return text


def healthcheck(step: Instruction) -> Healthcheck:
    kind, command = [*step.text.split(None, 1), ""][:2]
    if kind.upper() == "NONE" and not command:
        return Healthcheck(test=("NONE",))
    if kind.upper() != "CMD" or not command or (array := json_list(command)) == []:
        raise InvalidRequest("it takes CMD and a command, or NONE")
    if not re.fullmatch(r"[0-9]{0,9}", retries := step.value("retries")):
        raise InvalidRequest("--retries takes a number")
    return Healthcheck(
        test=("CMD", *array) if array else ("CMD-SHELL", command),
        interval=_seconds(step, "interval"),
        timeout=_seconds(step, "timeout"),
        start_period=_seconds(step, "start-period"),
        start_interval=_seconds(step, "start-interval"),
        retries=int(retries or 0),
    )


def _seconds(step: Instruction, flag: str) -> float:
    if _DURATION.sub("", text := step.value(flag)) and text != "0":
        raise InvalidRequest(f"--{flag} takes a time such as 30s or 1m30s, not {text!r:.70}")
    return float(sum(Decimal(number) * Decimal(_SECONDS[unit]) for number, unit in _DURATION.findall(text)))
