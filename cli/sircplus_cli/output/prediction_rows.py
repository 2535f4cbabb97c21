"""Printing answers one row at a time, so that a million files take no more memory than ten."""

import csv
import json
from collections.abc import Callable
from typing import TextIO

import typer

from sircplus.classifier import Outcome
from sircplus.errors import SircplusError
from sircplus_cli.output.terminal import printable

_CSV_COLUMNS = (
    *("path", "decision", "reason", "label", "class_index", "probability", "confidence"),
    *("threshold", "percentile", "stage", "bundle_id", "error", "chance_right", "explanation"),
)
_TABLE_ROW = "{:<13}  {:<24}  {:>12}  {:>11}  {:>10}  {}"


def _table_row(out: TextIO, path: str, outcome: Outcome, first: bool) -> None:
    if first:
        typer.secho(
            "decision  "
            + _TABLE_ROW.format(
                "reason", "label", "chance_right", "probability", "confidence", "path"
            ),
            file=out,
            bold=True,
        )
    if isinstance(outcome, SircplusError):
        verdict, colour, rest = "error", "red", f"{path}: {outcome}"
    else:
        verdict, colour = outcome.decision, "green" if outcome.accepted else "yellow"
        top = outcome.prediction
        cells = (
            outcome.reason or "",
            top.label,
            "" if outcome.chance_right is None else f"{outcome.chance_right:.3f}",
            f"{top.probability:.3f}",
            f"{outcome.confidence:.3f}",
        )
        rest = _TABLE_ROW.format(*cells, path)
    typer.echo(typer.style(f"{verdict:<10}", fg=colour) + printable(rest), file=out)
    if not isinstance(outcome, SircplusError) and outcome.explanation:
        typer.secho(f"{'':<10}{printable(outcome.explanation)}", file=out, dim=True)


def _json_line(out: TextIO, path: str, outcome: Outcome, first: bool) -> None:
    if isinstance(outcome, SircplusError):
        fields = {"error": str(outcome), "code": outcome.code}
    else:
        fields = outcome.model_dump()
    print(json.dumps({"path": path, **fields}), file=out)


def _csv_row(out: TextIO, path: str, outcome: Outcome, first: bool) -> None:
    writer = csv.DictWriter(out, _CSV_COLUMNS, extrasaction="ignore")
    if first:
        writer.writeheader()
    if isinstance(outcome, SircplusError):
        fields = {"path": path, "error": str(outcome)}
    else:
        fields = {"path": path, **vars(outcome), **vars(outcome.prediction)}
    writer.writerow({k: _as_text(v) if isinstance(v, str) else v for k, v in fields.items()})


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = cell.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return (
        f"'{cell}"
        if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@"))
        else cell
    )


WRITERS: dict[str, Callable[[TextIO, str, Outcome, bool], None]] = {
    "table": _table_row,
    "jsonl": _json_line,
    "csv": _csv_row,
}
