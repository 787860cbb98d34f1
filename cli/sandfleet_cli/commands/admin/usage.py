"""Usage, for billing."""

from collections.abc import Callable
from typing import Annotated

import typer

from sandfleet import Client, InvalidRequest, UsageReport, UsageTotals
from sandfleet.models.spec.units import format_bytes

from ...console.output import Json, notice, print_json, print_table
from ...console.spreadsheet import print_csv, text_cell
from ...options.common import option

commands = typer.Typer()

_COLUMNS: dict[str, Callable[[UsageTotals], str]] = {
    "RUNS": lambda used: f"{used.runs:,}",
    "CPU s": lambda used: f"{used.cpu_seconds:,.2f}",
    "MEMORY GiB-s": lambda used: f"{used.memory_gib_seconds:,.2f}",
    "KEPT GiB-days": lambda used: f"{used.stored_gib_days:,.4f}",
    "STORED": lambda used: format_bytes(used.stored_bytes),
    "SENT": lambda used: format_bytes(used.sent_bytes),
    "RECEIVED": lambda used: format_bytes(used.received_bytes),
}


@commands.command(epilog="Example: sandfleet usage --since 2027-01 --until 2027-02 --by label:customer --csv")
def usage(
    since: Annotated[
        str | None, option("TIME", "Such as 2027-01, 2027-01-31T09:00 (UTC) or 7d. Default: 30 days.")
    ] = None,
    until: Annotated[str | None, option("TIME", "Up to this, and not with it. Default: now.")] = None,
    by: Annotated[str, option("GROUPING", "day (the default), template, tenant or label:KEY.")] = "day",
    tenant: Annotated[
        str | None, option("NAME", "For operators; * is all. Default: your own, or all with --by tenant.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet, with no total.")] = False,
    json: Json = False,
) -> None:
    """Total the CPU time, memory, storage and traffic of jobs, sandboxes and builds."""
    if csv and json:
        raise InvalidRequest("give --csv or --json, not both")
    report = Client().usage(since=since, until=until, by=by, tenant=tenant)
    if json:
        return print_json(report)
    whose = f"tenant {report.tenant}" if report.tenant else "all tenants"
    notice(f"{whose}, from {report.since:%Y-%m-%d %H:%M} until {report.until:%Y-%m-%d %H:%M} UTC")
    return _print_csv(report) if csv else _print_table(report)


def _print_csv(report: UsageReport) -> None:
    names, cell = list(UsageTotals.model_fields), str if report.by == "day" else text_cell
    rows = (
        ["" if row.key is None else cell(row.key), *(getattr(row, name) for name in names)]
        for row in report.rows
    )
    print_csv(["key", *names], rows)


def _print_table(report: UsageReport) -> None:
    rows = [*((row.key, row) for row in report.rows), ("total", report.total)]
    print_table(
        [report.by.upper() if report.by.isalpha() else report.by, *_COLUMNS],
        ([key, *(cell(used) for cell in _COLUMNS.values())] for key, used in rows),
    )
