"""The comparison of every score, for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from sircplus.parallel import batched
from sircplus_calibration.evaluation.formatting import interval, points
from sircplus_calibration.evaluation.results import SERVED, Evaluation
from sircplus_cli.output.terminal import printable

MOST_SETS = 12
_SETS_PER_TABLE = 4


def score_tables(evaluation: Evaluation) -> list[Table]:
    """All metrics for each score; then, if there are several, each OOD set."""
    return [_scores(evaluation), *_sets(evaluation)]


def figure_table(first: str, *figures: str) -> Table:
    """A column of names, and columns of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column(first, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _scores(evaluation: Evaluation) -> Table:
    ood = bool(evaluation.ood_sets)
    separations = ["Wrong\nAUROC", "Wrong\nFPR", *["OOD\nAUROC", "OOD\nFPR"] * ood]
    table = figure_table(
        "Score", *separations, "Risk@95\n(95% interval)", " AURR", " AURC", "AUGRC"
    )
    table.caption = (
        "In percent. Higher is better for AUROC, lower for the rest. FPR is at 95% recall."
    )
    for name, figures in evaluation.scores.items():
        rates = [figures.wrong_auroc, figures.wrong_fpr_at_95]
        rates += [figures.ood_auroc, figures.ood_fpr_at_95] * ood
        risk = figures.risk_at_95
        table.add_row(
            name,
            *(f"{points(rate):>5}" for rate in rates),
            f"{points(risk)} {interval(risk)}",
            *map(points, (figures.aurr, figures.aurc, figures.augrc)),
            style="bold" if name == SERVED else None,
        )
    return table


def _sets(evaluation: Evaluation) -> Iterator[Table]:
    names: Sequence[str] = [facts.name for facts in evaluation.ood_sets[:MOST_SETS]]
    for group in batched(names if len(names) > 1 else (), _SETS_PER_TABLE):
        table = figure_table("Score", *(f"{printable(name)}\nAUROC   FPR" for name in group))
        for column in table.columns[1:]:
            column.width = 13
        for name, figures in evaluation.scores.items():
            found = (figures.ood_sets[ood_name] for ood_name in group)
            cells = (f"{points(each.auroc)} {points(each.fpr_at_95):>5}" for each in found)
            table.add_row(name, *cells, style="bold" if name == SERVED else None)
        yield table
