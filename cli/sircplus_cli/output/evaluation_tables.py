"""An evaluation for the terminal, in 80 columns. What decides a release comes last."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from sircplus.parallel import batched
from sircplus_calibration.evaluation.formatting import interval, percent, points, verdict
from sircplus_calibration.evaluation.results import SERVED, Evaluation
from sircplus_cli.output.terminal import printable, result_console

_WIDTH = 80
_SETS_PER_TABLE = 4
_MOST_SETS = 12
_CLASSES = 5


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the figures, and last the verdict of --fail-above."""
    console = result_console()
    console.width = min(console.width, _WIDTH + 20) if console.is_terminal else _WIDTH
    ood_images = sum(facts.images for facts in evaluation.ood_sets)
    console.print(f"Bundle {evaluation.bundle_id}, {evaluation.precision}", style="bold")
    console.print(f"Served: {printable(evaluation.served_score)}")
    console.print(
        f"{evaluation.id_set.images:,} ID and {ood_images:,} OOD images; α = {evaluation.alpha:g}, "
        f"β = {evaluation.beta:g}. Figures are × 100.\nHigher is better for AUROC, lower for the "
        "rest. FPR is at 95% recall."
    )
    for table in (_scores(evaluation), *_sets(evaluation), _classes(evaluation)):
        if table.row_count:
            console.print()
            console.print(table)
    if len(evaluation.ood_sets) > _MOST_SETS:
        console.print(f"\nOnly {_MOST_SETS} OOD sets are listed. --json and --html hold them all.")
    console.print()
    console.print(_threshold(evaluation))
    if not evaluation.ood_sets:
        console.print(f"Without --ood, risk is the error rate times β = {evaluation.beta:g}.")
    if evaluation.gate:
        console.print()
        console.print(verdict(evaluation.gate), style="bold", soft_wrap=True)


def _table(first: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column(first, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _scores(evaluation: Evaluation) -> Table:
    ood = bool(evaluation.ood_sets)
    separations = ["Wrong\nAUROC", "Wrong\nFPR", *["OOD\nAUROC", "OOD\nFPR"] * ood]
    table = _table("Score", *separations, "Risk@95\n(95% interval)", " AURR", " AURC", "AUGRC")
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
    names: Sequence[str] = [facts.name for facts in evaluation.ood_sets[:_MOST_SETS]]
    for group in batched(names if len(names) > 1 else (), _SETS_PER_TABLE):
        table = _table("Score", *(f"{printable(name)}\nAUROC   FPR" for name in group))
        for column in table.columns[1:]:
            column.width = 13
        for name, figures in evaluation.scores.items():
            found = (figures.ood_sets[ood_name] for ood_name in group)
            cells = (f"{points(each.auroc)} {points(each.fpr_at_95):>5}" for each in found)
            table.add_row(name, *cells, style="bold" if name == SERVED else None)
        yield table


def _classes(evaluation: Evaluation) -> Table:
    table = _table(
        "Classes rejected most",
        "  Rejected",
        "  Recall",
        "Wrong, of its\n  images answered",
        "  Wrong, of answers\nthat name it",
    )
    for figures in evaluation.classes[:_CLASSES]:
        if figures.rejected:
            table.add_row(
                printable(figures.name),
                f"{figures.rejected:,} of {figures.images:,}",
                percent(figures.recall),
                percent(figures.accepted_error),
                percent(figures.error_when_said),
            )
    return table


def _threshold(evaluation: Evaluation) -> Table:
    found = evaluation.at_threshold
    rows = {
        "ID images answered": found.coverage,
        "Correct images accepted": found.recall,
        "Error rate before rejection": found.error_without_rejection,
        "Error rate after rejection": found.accepted_error,
    }
    if found.early_exit_rate:
        rows["Answered by the fast model"] = found.early_exit_rate
    for name, rate in list(found.ood_accepted.items())[:_MOST_SETS]:
        rows[f"OOD answered: {printable(name)}"] = rate
    table = _table(f"At the bundle's threshold, {found.threshold:.4g}", "", " 95% interval")
    for name, figure in rows.items():
        table.add_row(name, percent(figure), interval(figure))
    table.add_row("Risk before rejection", percent(found.risk_without_rejection))
    table.add_row("Risk after rejection", percent(found.risk), interval(found.risk), style="bold")
    return table
