"""A measured value, its target, and how both are printed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """With `error`, it stands for a case that failed."""

    what: str
    value: float = 0.0
    unit: str = ""
    note: str = ""
    at_most: float | None = None
    at_least: float | None = None
    of_before: bool = False  # the target bounds the ratio to the other checkout's value
    error: str | None = None


def judge(now: Figure, before: Figure | None) -> str:
    if now.error:
        return "FAILED"
    if now.at_most is None and now.at_least is None:
        return ""
    if (judged := _ratio(now, before) if now.of_before else now.value) is None:
        return "not judged"
    return "met" if (judged >= now.at_least if now.at_most is None else judged <= now.at_most) else "MISSED"


def line(figure: Figure) -> str:
    return f"{figure.what}: {figure.error or _value(figure)}{f' ({figure.note})' if figure.note else ''}"


def table(now: list[Figure], before: dict[str, Figure]) -> str:
    rows = [["figure", "before", "now", "ratio", "target", ""], ["---"] * 6]
    for figure in now:
        ratio = _ratio(figure, earlier := before.get(figure.what))
        values = [_value(earlier), _value(figure), "" if ratio is None else _number(ratio)]
        rows.append([figure.what, *values, _target(figure), judge(figure, earlier)])
    notes = [
        f"- {side}, {line(figure)}"
        for side, figures in (("before", before.values()), ("now", now))
        for figure in figures
        if figure.note or figure.error
    ]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes])


def _ratio(now: Figure, before: Figure | None) -> float | None:
    return now.value / before.value if before and before.value and not now.error else None


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _value(figure: Figure | None) -> str:
    return f"{_number(figure.value)} {figure.unit}" if figure and not figure.error else ""


def _target(figure: Figure) -> str:
    for sign, bound in (("≤", figure.at_most), ("≥", figure.at_least)):
        if bound is not None:
            return f"{sign} {bound:g} {'of before' if figure.of_before else figure.unit}"
    return ""
