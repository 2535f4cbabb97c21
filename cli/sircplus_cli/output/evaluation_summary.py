"""An evaluation for the terminal, in 80 columns: what happens at the threshold, then advice."""

from rich.table import Table

from sircplus.bundle.target_text import amount
from sircplus_calibration.evaluation.formatting import interval, percent, verdict
from sircplus_calibration.evaluation.results import Evaluation
from sircplus_cli.output.evaluation_tables import MOST_SETS, figure_table, score_tables
from sircplus_cli.output.terminal import printable, result_console

_WIDTH = 80
_CLASSES = 5


def print_evaluation(evaluation: Evaluation, *, all_scores: bool = False) -> None:
    """Print the figures, and last the verdict of --fail-above."""
    console = result_console()
    console.width = min(console.width, _WIDTH + 20) if console.is_terminal else _WIDTH
    ood_images = sum(facts.images for facts in evaluation.ood_sets)
    console.print(f"Bundle {evaluation.bundle_id}, {evaluation.precision}", style="bold")
    console.print(f"Served: {printable(evaluation.served_score)}")
    console.print(
        f"{evaluation.id_set.images:,} ID and {ood_images:,} OOD images; α = {evaluation.alpha:g}, "
        f"β = {evaluation.beta:g}.\n"
    )
    console.print(_threshold(evaluation))
    if not evaluation.ood_sets:
        console.print(
            "Without --ood, no figure counts images of no class, and risk is the error rate times "
            f"β = {evaluation.beta:g}."
        )
    for advice in evaluation.advice:
        console.print(f"\n{printable(advice)}", soft_wrap=console.is_terminal)
    tables = [_classes(evaluation), *(score_tables(evaluation) if all_scores else ())]
    for table in tables:
        if table.row_count:
            console.print()
            console.print(table)
    if len(evaluation.ood_sets) > MOST_SETS:
        console.print(f"\nOnly {MOST_SETS} OOD sets are listed. --json and --html hold them all.")
    if not all_scores:
        console.print(f"\n--all-scores compares {len(evaluation.scores) - 1} other scores.")
    if evaluation.gate:
        console.print()
        console.print(verdict(evaluation.gate), style="bold", soft_wrap=True)


def _threshold(evaluation: Evaluation) -> Table:
    found = evaluation.at_threshold
    among = ", ID only" if evaluation.ood_sets else ""
    rows = {
        "ID images answered": found.coverage,
        "Correct images accepted": found.recall,
        f"Error rate before rejection{among}": found.error_without_rejection,
        f"Error rate after rejection{among}": found.accepted_error,
    }
    if found.early_exit_rate:
        rows["Answered by the fast model"] = found.early_exit_rate
    for name, rate in list(found.ood_accepted.items())[:MOST_SETS]:
        rows[f"OOD answered: {printable(name)}"] = rate
    table = figure_table("At the bundle's threshold", "", " 95% interval")
    if evaluation.ood_sets:
        error = found.accepted_error_with_unknown
        title = f"Answers wrong, if {percent(1 - evaluation.alpha)} of traffic is OOD"
        table.add_row(title, percent(error), interval(error), style="bold")
    if (cost := found.cost) and evaluation.prices:
        ends = f"({amount(cost.low)}–{amount(cost.high)})"
        table.add_row("Cost of an image", amount(cost.value), ends, style="bold")
        table.add_row("Cost if every image is reviewed", amount(evaluation.prices.review))
    for name, figure in rows.items():
        table.add_row(name, percent(figure), interval(figure))
    table.add_row("Risk before rejection", percent(found.risk_without_rejection))
    table.add_row("Risk after rejection", percent(found.risk), interval(found.risk))
    return table


def _classes(evaluation: Evaluation) -> Table:
    table = figure_table(
        "Classes rejected most",
        *("  Rejected", "  Recall"),
        *("Wrong, of its\n  images answered", "  Wrong, of answers\nthat name it"),
    )
    for figures in evaluation.classes[:_CLASSES]:
        if figures.rejected:
            table.add_row(
                printable(figures.name),
                f"{figures.rejected:,} of {figures.images:,}",
                *map(percent, (figures.recall, figures.accepted_error, figures.error_when_said)),
            )
    return table
