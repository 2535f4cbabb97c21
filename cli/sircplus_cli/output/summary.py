"""What a bundle holds and promises, for the terminal."""

import shlex
from collections.abc import Callable
from pathlib import Path

from rich import box
from rich.table import Table

from sircplus.bundle.manifest import REPORT_FILE, Manifest, OperatingPoint, Rate
from sircplus.bundle.reading import Bundle
from sircplus.bundle.target_text import amount, cost_verdict, describe_target, target_options
from sircplus.decision import Decisions, Rule
from sircplus_cli.output.terminal import printable, result_console

_COMPARE = "If accuracy was higher in training, check the Input line against your preprocessing."


def print_summary(
    bundle: Bundle, path: Path, *, written: bool = False, warned: bool = False
) -> None:
    """Print what the bundle holds; if it was just `written`, also what to do next.

    `warned` says that its warnings were shown while it was made.
    """
    manifest, console = bundle.manifest, result_console()
    provenance = manifest.provenance
    console.print(f"Bundle {manifest.id}", style="bold")
    console.print(_facts(manifest))
    console.print(_figures(bundle))
    if manifest.alternatives:
        console.print(_alternatives(manifest, path))
    expected = manifest.operating_points[manifest.fastest_precision].expected
    if verdict := cost_verdict(manifest.target, expected):
        console.print(verdict, style="bold", soft_wrap=True)
    warnings = [f"Warning: {warning}" for warning in provenance.warnings]
    if warnings and warned:
        warnings = [f"Read the {len(warnings)} warning(s) above. The report has them too."]
    for line in (*(f"Note: {note}" for note in provenance.notes), *warnings):
        console.print(printable(line), soft_wrap=True)
    console.print(printable(f"Report: {path / REPORT_FILE}"), soft_wrap=True)
    if written:
        if manifest.operating_points["fp32"].expected.accuracy:
            console.print(_COMPARE, soft_wrap=True)
        console.print(printable(f"Next: sircplus serve {shlex.quote(str(path))}"), soft_wrap=True)


def _facts(manifest: Manifest) -> Table:
    given, counts = manifest.preprocessing, manifest.counts
    images = [f"{counts.validation:,} validation", f"{counts.training:,} training"]
    images += [f"{counts.outliers:,} outliers"] * bool(counts.outliers)
    images += [f"{counts.unreadable:,} unreadable"] * bool(counts.unreadable)
    more = ", …" if len(manifest.classes) > 4 else ""
    facts = {
        "Name": manifest.name,
        "Note": manifest.note,
        "Made from": manifest.provenance.made_from or "",
        "Model": ", then ".join(stage.model for stage in manifest.stages),
        "Classes": f"{len(manifest.classes):,}: {', '.join(manifest.classes[:4])}{more}",
        "Input": f"{given.size[0]}×{given.size[1]}, "
        f"{given.fit} from {given.resize[0]}×{given.resize[1]}, "
        f"{given.interpolation}; mean {_levels(given.mean)}; std {_levels(given.std)}",
        "Images": f"{', '.join(images)}; a bank of {counts.bank:,}",
        "Target": describe_target(manifest.target, manifest.classes),
    }
    if second := manifest.second_opinion:
        height, width = second.preprocessing.size
        facts["Second opinion"] = f"{second.model}, at {height}×{width}"
    table = Table.grid(padding=(0, 2))
    for name, fact in facts.items():
        if fact:
            table.add_row(name, printable(fact))
    return table


def _figures(bundle: Bundle) -> Table:
    manifest = bundle.manifest
    exact = _decisions(bundle, manifest.operating_points["fp32"])

    def changed(point: OperatingPoint) -> str | None:
        if len(manifest.operating_points) == 1:
            return None
        return f"{(_decisions(bundle, point).accepted != exact.accepted).mean():.1%}"

    def milliseconds(point: OperatingPoint) -> str:
        times = [
            manifest.provenance.milliseconds_per_image[v.graph] for v in manifest.variants(point)
        ]
        return f"{point.mean_time(times):.2f} ms"

    def opinion_milliseconds(point: OperatingPoint) -> str | None:
        files = manifest.variants(point)[-1].opinion
        return (
            f"{manifest.provenance.milliseconds_per_image[files.graph]:.2f} ms" if files else None
        )

    def error_before(point: OperatingPoint) -> str | None:
        right = point.expected.accuracy
        if right is None:
            return None
        return _rate(Rate(value=1 - right.value, low=1 - right.high, high=1 - right.low))

    rows: dict[str, Callable[[OperatingPoint], str | None]] = {
        "Score": lambda point: str(manifest.variants(point)[-1].recipe),
        "Accuracy": lambda point: _rate(point.expected.accuracy),
        "Threshold": _thresholds,
        "Expected rejection rate": lambda point: _rate(point.expected.rejection_rate),
        "Error rate before rejection": error_before,
        "Error rate after rejection": lambda point: _rate(point.expected.accepted_error),
        "Correct images accepted": lambda point: _rate(point.expected.recall),
        "Answered by the fast model": lambda point: _rate(point.expected.early_exit_rate),
        "Decisions that differ from fp32": changed,
        "Network time per image": milliseconds,
        "Second opinion's time, on top": opinion_milliseconds,
    }
    table = Table(
        "On the validation images (95% interval)", *manifest.operating_points, box=box.SIMPLE
    )
    for name, figure in rows.items():
        if any(cells := list(map(figure, manifest.operating_points.values()))):
            table.add_row(name, *cells)
    return table


def _thresholds(point: OperatingPoint) -> str:
    every = [point.threshold, *point.class_thresholds.values()]
    return f"{point.threshold:.4g}" + (
        f"; by class, {min(every):.4g} to {max(every):.4g}" if point.class_thresholds else ""
    )


def _alternatives(manifest: Manifest, path: Path) -> Table:
    priced = bool(manifest.target.prices)
    table = Table(box=box.SIMPLE)
    for header in ("Answered", "Of those, wrong", *["Cost"] * priced):
        table.add_column(header, justify="right")
    command = printable(f"sircplus retarget {shlex.quote(str(path))} --out NEW")
    table.add_column(f"{command} …", overflow="fold")
    for each in manifest.alternatives:
        own = each.target == manifest.target
        table.add_row(
            f"{each.answered:.1%}",
            "–" if each.wrong is None else f"{each.wrong:.1%}",
            *([] if each.cost is None else [amount(each.cost)]),
            printable(target_options(each.target, manifest.classes)) + "  (this bundle)" * own,
            style="bold" if own else None,
        )
    return table


def _decisions(bundle: Bundle, point: OperatingPoint) -> Decisions:
    return Rule.of(point).decide([s.scores.validation for s in bundle.scored_variants(point)])


def _rate(rate: Rate | None) -> str | None:
    return f"{rate.value:.1%} ({100 * rate.low:.1f}–{100 * rate.high:.1f})" if rate else None


def _levels(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in values)
