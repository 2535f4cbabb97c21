"""A comparison of two bundles, for the terminal."""

from rich import box
from rich.table import Column, Table

from sircplus_calibration.evaluation import differences_text as text
from sircplus_calibration.evaluation.differences import BundleComparison
from sircplus_cli.output.terminal import printable, result_console

_FLIPS_OF_EACH_KIND = 3
_COLOURS = {"better": "green", "worse": "red"}


def print_comparison(found: BundleComparison) -> None:
    """The figures, a few flips of each kind, and the gate."""
    console = result_console()
    for title, side in (("Old", found.old), ("New", found.new)):
        facts = filter(None, (side.name, f"bundle {side.bundle_id} in {side.precision}", side.note))
        console.print(printable(f"{title}: {'; '.join(facts)}"), soft_wrap=True)

    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Old", "New", "Change"))
    table = Table(
        Column("", overflow="fold"),
        *numbers,
        "95% interval",
        "",
        box=box.SIMPLE,
        padding=(0, 0, 0, 1),
    )
    for row in text.figure_rows(found):
        table.add_row(*map(printable, row), style=_COLOURS.get(row.verdict))
    console.print(table)

    for title, flips in text.flip_groups(found).items():
        console.print(f"{title}: {len(flips):,}", style="bold")
        for flip in flips[:_FLIPS_OF_EACH_KIND]:
            truth = "no class" if flip.label is None else flip.label
            change = f"{text.answer_text(flip.old)}, now {text.answer_text(flip.new)}"
            console.print(
                printable(f"  {flip.path or flip.set} ({truth}): {change}"), soft_wrap=True
            )
    if not found.flips:
        console.print("No decision flipped.")
    if found.gate:
        console.print(text.gate_text(found.gate), style="bold", soft_wrap=True)
