"""Prints each job's summary: the sections of its report that `terminal.html` lists."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring

from rich import box
from rich.table import Column, Table
from rich.text import Text

from sircplus.bundle.manifest import REPORT_FILE
from sircplus.bundle.reading import Bundle
from sircplus.parallel import batched
from sircplus_calibration.evaluation.production import Audit
from sircplus_calibration.evaluation.results import BundleComparison, Evaluation
from sircplus_calibration.report.page import render
from sircplus_cli.output.terminal import printable, result_console

_COMPARE = "If accuracy was higher in training, check the Input line against your preprocessing."
_HEADINGS = ("h2", "h3", "summary")
# The terminal's counterpart of style.css.
_STYLES = dict.fromkeys((*_HEADINGS, "lead", "served", "passed", "failed"), "bold")
_STYLES |= {"better": "green", "worse": "red"}


def print_summary(
    bundle: Bundle, path: Path, *, written: bool = False, warned: bool = False
) -> None:
    """Print what the bundle holds; if it was just `written`, also what to do next.

    `warned` says that its warnings were shown while it was made.
    """
    manifest, quoted = bundle.manifest, shlex.quote(str(path))
    _print_sections("calibration.html", bundle=bundle, path=quoted)
    warnings = [f"Warning: {warning}" for warning in manifest.provenance.warnings]
    if warnings and warned:
        warnings = [f"Read the {len(warnings)} warning(s) above. The report has them too."]
    lines = ["", *(f"Note: {note}" for note in manifest.provenance.notes)]
    lines += [*warnings, f"Report: {path / REPORT_FILE}"]
    if written:
        if manifest.operating_points["fp32"].expected.accuracy:
            lines.append(_COMPARE)
        lines.append(f"Next: sircplus serve {quoted}")
    result_console().print("\n".join(map(printable, lines)), soft_wrap=True)
    if question := manifest.provenance.question:
        result_console().print(f"\nQuestion: {printable(question)}", style="bold", soft_wrap=True)


def print_evaluation(evaluation: Evaluation, *, all_scores: bool = False) -> None:
    """Print the figures at the threshold, the advice, and last the verdict of --fail-above."""
    _print_sections("evaluation.html", log_width=80, evaluation=evaluation, all_scores=all_scores)


def print_comparison(found: BundleComparison) -> None:
    """Print the figures, a few flipped decisions of each kind, and the gate."""
    _print_sections("comparison.html", found=found)


def print_audit(audit: Audit) -> None:
    """Print the worst classes, the latest periods, and last the findings."""
    _print_sections("audit.html", audit=audit)


def _print_sections(template: str, log_width: int | None = None, **context: object) -> None:
    """Print a template's sections. Off a terminal, lines wrap at `log_width` if it is given."""
    console, whole_lines = result_console(), True
    if log_width and not console.is_terminal:
        console.width, whole_lines = log_width, False
    html = render(template, terminal=True, clean=printable, **context)
    # As in a browser, only <br> breaks a line. Users' text has neither, since it is escaped.
    sections = fromstring(re.sub(r"\s*\n\s*", " ", html).replace("<br>", "\n"))
    previous = None
    for element in _blocks(sections):
        if previous not in (None, *_HEADINGS) and element.tag != "figcaption":
            console.print()
        if element.tag in ("dl", "table"):
            console.print(_facts(element) if element.tag == "dl" else _table(element))
        else:
            console.print(_text(element), soft_wrap=whole_lines)
        previous = element.tag


def _blocks(parent: Element) -> Iterator[Element]:
    """Find the headings, paragraphs, captions, lists and tables below `parent`."""
    for element in _shown(parent):
        if element.tag not in (*_HEADINGS, "p", "figcaption", "dl", "table"):
            yield from _blocks(element)
        elif "".join(element.itertext()).strip():
            yield element


def _facts(element: Element) -> Table:
    grid = Table.grid("", Column(overflow="fold"), padding=(0, 2))
    for pair in batched(_shown(element), 2):
        grid.add_row(*map(_text, pair))
    return grid


def _table(element: Element) -> Table:
    """Convert a table whose first row is its header. Numbers align right and never wrap."""
    (header, *rows), classes = element, _classes(element)
    gap = 0 if "dense" in classes else 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, gap))
    for column, cell in enumerate(_shown(header)):
        if column == 0 or "prose" in classes:
            table.add_column(_text(cell), overflow="fold")
        else:
            table.add_column(_text(cell), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(_text, _shown(row)), style=_style(row))
    return table


def _text(element: Element) -> Text:
    if element.tag == "figcaption":
        return Text.assemble("  ", Text("; ").join(map(_text, element)))
    return Text("".join(element.itertext()).strip(), _style(element))


def _style(element: Element) -> str:
    return " ".join(_STYLES[name] for name in (element.tag, *_classes(element)) if name in _STYLES)


def _shown(parent: Element) -> list[Element]:
    return [element for element in parent if "page" not in _classes(element)]


def _classes(element: Element) -> list[str]:
    return element.get("class", "").split()
