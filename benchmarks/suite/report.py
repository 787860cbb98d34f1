"""A run's results as Markdown and as a plot, and their way into the manual."""

import json
import math
import re
import textwrap
from html import escape

from .row import Figure
from .sizing import sizing

_STEM = "performance"


def _figures(results):
    for name, row in results["rows"].items():
        yield from ((name, Figure(**fields)) for fields in row.get("figures", ()))


def _number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _host(results):
    host = results["host"]
    accel = "on **KVM**" if host["accel"] == "kvm" else "**under emulation**"
    jail = "the jail" if host["jail"] and "user" in host["jail"] else "no jail"
    return (
        f"{'**A smoke run, too short to mean anything.** ' * results['quick']}"
        f"{host['cpus']} CPUs ({host['cpu']}) and {host['memory_gib']} GiB. QEMU {host['qemu']} {accel}, "
        f"with {jail} and {'a' if host['nic'] else 'no'} NIC. Python {host['python']}, Redis {host['redis']}."
    )


def _floor(results):
    if not (facts := results["rows"].get("floor", {}).get("facts")):
        return None
    return (
        "The floor is **{total_ms:.0f} ms**: {vmm_ms:.0f} for the VMM to start and load, "
        "{agent_ms:.0f} for the agent to set clock, entropy and name, {command_ms:.0f} for it to run `true`, "
        "and {kill_ms:.0f} for the kill."
    ).format_map(facts)


def _table(results):
    lines = ["| row | figure | value | baseline | ratio | target | |", "|---|---|---|---|---|---|---|"]
    for name, figure in _figures(results):
        value, baseline = (f"{_number(n)} {figure.unit}".strip() for n in (figure.value, figure.baseline))
        cells = [f"`{name}`", figure.what, value, f"{figure.against}: {baseline}", f"{figure.ratio:.2f}"]
        lines.append(f"| {' | '.join(cells)} | {_verdict(figure)} |")
    lines += [
        f"| `{name}` | **failed** | | | | | |" for name, row in results["rows"].items() if "error" in row
    ]
    return "\n".join(lines)


def _verdict(figure):
    if not figure.has_target:
        return "|"
    target = f"≤ {figure.at_most:g}" if figure.at_most else f"≥ {figure.at_least:g}"
    return f"{target}{f' {figure.unit}' * figure.absolute} | {'met' if figure.strain <= 1 else '**missed**'}"


def _wrapped(text):
    return "\n".join(line if line.startswith("|") else textwrap.fill(line, 120) for line in text.split("\n"))


def blocks(results):
    """By the name of the comments between which each stands in the manual."""
    found = {
        "figures": "\n\n".join(filter(None, [_host(results), _floor(results), _table(results)])),
        "sizing": sizing(results["rows"]),
    }
    return {name: _wrapped(text) for name, text in found.items() if text}


def markdown(results):
    return "\n\n".join(blocks(results).values()) + "\n"


def plot(results):
    """One bar for each figure, as long as the part of its target that it uses."""
    figures = [figure for _, figure in _figures(results) if figure.has_target]
    left, width, step = 340, 340, 20
    scale = width / max(1.25, math.ceil(max((figure.strain for figure in figures), default=1) * 4) / 4)
    bottom, goal = step * len(figures) + 26, left + scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 50} {bottom + 6}" role="img" '
        f'width="{left + width + 50}" font-family="sans-serif" font-size="12">',
        "<title>Each figure as a part of what its target allows</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<line x1="{goal:.0f}" x2="{goal:.0f}" y1="20" y2="{bottom}" stroke="#555" stroke-dasharray="3"/>',
        f'<text x="{goal:.0f}" y="14" text-anchor="middle">target (shorter is better)</text>',
    ]
    for number, figure in enumerate(figures):
        y, length = 26 + step * number, figure.strain * scale
        label = escape(figure.what.replace("`", ""))
        colour = "#3b7dbf" if figure.strain <= 1 else "#d9730d"
        parts += [
            f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="14" fill="{colour}"/>',
            f'<text x="{left + max(length, scale) + 5:.0f}" y="{y + 11}">{figure.strain:.0%}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def write(results, folder):
    _write_data(results, folder)
    (folder / f"{_STEM}.md").write_text(markdown(results))


def _write_data(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    (folder / f"{_STEM}.json").write_text(json.dumps(rounded, indent=1) + "\n")
    (folder / f"{_STEM}.svg").write_text(plot(results))


def publish(results, docs, order):
    """Put the rows that worked into the manual. Its other rows stay, if they are from such a host too."""
    stored = docs / f"{_STEM}.json"
    earlier = json.loads(stored.read_text()) if stored.exists() else {}
    rows = earlier["rows"] if earlier.get("host") == results["host"] else {}
    rows |= {name: row for name, row in results["rows"].items() if "error" not in row}
    merged = results | {"rows": {name: rows[name] for name in order if name in rows}}
    page, found = docs / f"{_STEM}.md", blocks(merged)
    page.write_text(
        re.sub(
            r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)",
            lambda match: f"{match[1]}{found.get(match[2], 'Not measured on this host.')}\n{match[3]}",
            page.read_text(),
            flags=re.DOTALL,
        )
    )
    _write_data(merged, docs)
