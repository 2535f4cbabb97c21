"""An audit for the terminal. The findings come last."""

from collections.abc import Mapping

from rich.table import Table

from sircplus_calibration.evaluation.formatting import interval, percent
from sircplus_calibration.evaluation.production import Audit, Figures
from sircplus_calibration.evaluation.production_text import findings, promise_text
from sircplus_cli.output.evaluation_tables import figure_table
from sircplus_cli.output.terminal import printable, result_console

_WIDTH, _CLASSES, _PERIODS = 100, 5, 12


def print_audit(audit: Audit) -> None:
    """With the worst classes and the latest periods. `--json` and `--html` hold them all."""
    console = result_console()
    console.width = min(console.width, _WIDTH)
    if audit.unknown_share:
        console.print(_table("Bundle", audit.bundles), "")
        console.print(_table("From (UTC)", dict(list(audit.periods.items())[-_PERIODS:])), "")
        console.print(_table("Worst classes", dict(list(audit.classes.items())[:_CLASSES])), "")
    headline, *others = findings(audit)
    console.print(headline, style="bold")
    promises = [promise_text(key, bundle.promise) for key, bundle in audit.bundles.items()]
    for line in (*others, *promises, *(f"Warning: {warning}" for warning in audit.warnings)):
        console.print(printable(line))


def _table(heading: str, rows: Mapping[str, Figures]) -> Table:
    table = figure_table(heading, "Labels", "Wrong, of accepted", "Expected", "Of no class")
    for name, row in rows.items():
        wrong, unknown = (
            f" {percent(rate)} {interval(rate)}" for rate in (row.accepted_error, row.unknown_share)
        )
        table.add_row(
            printable(name), f"{row.labelled:,}", wrong, percent(row.expected_error), unknown
        )
    return table
