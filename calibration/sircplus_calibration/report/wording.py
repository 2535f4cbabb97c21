"""The table rows and sentences that take too much logic for a template."""

from collections.abc import Iterator

from sircplus.bundle.manifest import Manifest, OperatingPoint, Rate
from sircplus.bundle.reading import Bundle
from sircplus.bundle.target_text import amount, describe_target
from sircplus.decision import Rule
from sircplus_calibration.evaluation.production import Audit, Promise
from sircplus_calibration.evaluation.results import (
    UNDEFINED,
    BundleComparison,
    Change,
    Flip,
    Gate,
    ReleaseGate,
    interval,
    percent,
)

_COMPARED = {
    "answered_rightly": "Known images answered rightly",
    "accepted_error": "Wrong, of answers to known images",
    "recall": "Correctly classified images answered",
    "accuracy": "Right, without rejection",
    "unknown_accepted": "Images of no class answered",
    "accepted_error_with_unknown": "Wrong, of all answers",
    "cost": "Cost of an image",
}
_FLIPS = {
    "now_wrong": "Now answered wrongly",
    "right_lost": "Answered rightly before, now rejected",
    "wrong_avoided": "Answered wrongly before, now rejected",
    "now_right": "Now answered rightly",
}


def bundle_facts(manifest: Manifest) -> dict[str, str | None]:
    """Return what a bundle was made from and for, by title. Some facts may be empty."""
    given, counts, second = manifest.preprocessing, manifest.counts, manifest.second_opinion
    images = [f"{counts.validation:,} validation", f"{counts.training:,} training"]
    images += [f"{counts.outliers:,} outliers"] * bool(counts.outliers)
    images += [f"{counts.unreadable:,} unreadable"] * bool(counts.unreadable)
    more = ", …" if len(manifest.classes) > 4 else ""
    mean, std = (",".join(f"{level:.4g}" for level in each) for each in (given.mean, given.std))
    size = "{}×{}".format
    second_opinion = f"{second.model}, at {size(*second.preprocessing.size)}" if second else None
    return {
        "Name": manifest.name,
        "Note": manifest.note,
        "Made from": manifest.provenance.made_from,
        "Model": ", then ".join(stage.model for stage in manifest.stages),
        "Classes": f"{len(manifest.classes):,}: {', '.join(manifest.classes[:4])}{more}",
        "Input": f"{size(*given.size)}, {given.fit} from {size(*given.resize)}, "
        f"{given.interpolation}; mean {mean}; std {std}",
        "Images": f"{', '.join(images)}; a bank of {counts.bank:,}",
        "Target": describe_target(manifest.target, manifest.classes),
        "Second opinion": second_opinion,
    }


def validation_rows(bundle: Bundle) -> dict[str, list[Rate | str | None]]:
    """Return the figures that apply to a bundle, by title, with a cell for each precision."""
    columns = [_figures(bundle, point) for point in bundle.manifest.operating_points.values()]
    rows = {title: [column[title] for column in columns] for title in columns[0]}
    return {title: cells for title, cells in rows.items() if any(cells)}


def _figures(bundle: Bundle, point: OperatingPoint) -> dict[str, Rate | str | None]:
    manifest, expected = bundle.manifest, point.expected
    variants, times = manifest.variants(point), manifest.provenance.milliseconds_per_image
    network_time = point.mean_time([times[variant.graph] for variant in variants])
    opinion, right = variants[-1].opinion, expected.accuracy
    wrong = Rate(value=1 - right.value, low=1 - right.high, high=1 - right.low) if right else None
    every = [point.threshold, *point.class_thresholds.values()]
    by_class = f"; by class, {min(every):.4g} to {max(every):.4g}" if point.class_thresholds else ""
    return {
        "Score": str(variants[-1].recipe),
        "Accuracy": right,
        "Threshold": f"{point.threshold:.4g}{by_class}",
        "Expected rejection rate": expected.rejection_rate,
        "Rejected as unfamiliar": expected.unfamiliar_rate,
        "Error rate before rejection": wrong,
        "Error rate after rejection": expected.accepted_error,
        "Correct images accepted": expected.recall,
        "Answered by the fast model": expected.early_exit_rate,
        "Decisions that differ from fp32": _differing_decisions(bundle, point),
        "Network time per image": f"{network_time:.2f} ms",
        "Second opinion's time, on top": f"{times[opinion.graph]:.2f} ms" if opinion else None,
    }


def _differing_decisions(bundle: Bundle, point: OperatingPoint) -> str | None:
    points = bundle.manifest.operating_points
    if len(points) == 1:
        return None
    own, exact = (
        Rule.of(each).decide([stage.scores.validation for stage in bundle.scored_variants(each)])
        for each in (point, points["fp32"])
    )
    return percent((own.accepted != exact.accepted).mean())


def risk_verdict(gate: Gate) -> str:
    """Say whether `evaluate --fail-above` passed."""
    if gate.risk is None:
        return "Failed: no image was answered, so the risk at the threshold cannot be computed."
    outcome, relation = ("Passed", "within") if gate.passed else ("Failed", "above")
    # With as many decimals as it takes to tell the two apart.
    decimals = next((n for n in range(1, 6) if f"{gate.risk:.{n}%}" != f"{gate.limit:.{n}%}"), 1)
    return (
        f"{outcome}: the risk at the threshold, {gate.risk:.{decimals}%}, is {relation} the limit "
        f"of {100 * gate.limit:g}%."
    )


def loss_verdict(gate: ReleaseGate) -> str:
    """Say whether `compare --max-loss` passed, and if not, why."""
    margin = f"{100 * gate.margin:g} points"
    if gate.passed:
        return f"Passed: the new bundle is not worse by more than {margin}, with 95% confidence."
    causes = (
        f"{_COMPARED[name]}: "
        + ("a bundle answered none." if loss is None else f"up to {100 * loss:.2f} points worse.")
        for name, loss in gate.failed.items()
    )
    return f"Failed: these images do not rule out a loss of over {margin}. {' '.join(causes)}"


def compared_rows(found: BundleComparison) -> Iterator[tuple[str, ...]]:
    """Yield title, old, new, difference, interval and verdict for each figure and OOD set."""
    for name, change in found.figures.items():
        mixed = name in ("accepted_error_with_unknown", "cost") and found.unknown_share
        traffic = f", if {found.unknown_share:.0%} are of no class" if mixed else ""
        yield _row(_COMPARED[name] + traffic, change, share=name != "cost")
        if name == "unknown_accepted" and len(found.ood_accepted) > 1:
            yield from (_row(f"– {each}", c, share=True) for each, c in found.ood_accepted.items())


def _row(title: str, change: Change | None, *, share: bool) -> tuple[str, ...]:
    if change is None:
        return title, UNDEFINED, UNDEFINED, UNDEFINED, "", ""
    old, new = (percent(v) if share else amount(v) for v in (change.old, change.new))
    value, low, high = (
        f"{100 * v:+.1f}" if share else f"{v:+.3g}" for v in change.difference.model_dump().values()
    )
    return title, old, new, value, f"({low} to {high})", change.verdict or ""


def flip_groups(found: BundleComparison) -> Iterator[tuple[str, str, list[Flip]]]:
    """Yield each kind of flip that occurred, with its title and its images."""
    for kind, title in _FLIPS.items():
        if flips := [flip for flip in found.flips if flip.kind == kind]:
            yield kind, title, flips


def findings(audit: Audit) -> list[str]:
    """Return the sentences of an audit, the most important first."""
    error, unknown = audit.accepted_error, audit.unknown_share
    lines = ["No accepted image has a reviewer's label yet, so the error is not known."]
    if error:
        lines = [
            f"{percent(error)} {interval(error)} of accepted answers are wrong, by "
            f"{audit.labelled:,} labels that stand for about {audit.accepted_answers:,} answers."
        ]
    if (seen := audit.accepted_error_seen) and interval(seen) != interval(error):
        lines.append(
            f"No label speaks for {percent(audit.unseen)} of those answers, which the folder "
            "missed or which came after the labelling. The interval lets them be all right or "
            f"all wrong; without them it is {interval(seen)}."
        )
    if audit.expected_error is not None:
        lines.append(f"`chance_right` expects {percent(audit.expected_error)} to be wrong.")
    if unknown:
        lines.append(f"{percent(unknown)} {interval(unknown)} of all images are of no class.")
    lines.append(f"{audit.waiting:,} of {audit.stored:,} stored images wait for a label.")
    if audit.volunteered:
        lines.append(
            f"Callers labelled {audit.volunteered:,} of those, {audit.volunteered_wrong:,} as "
            "mistakes. They chose which, so these labels are in no estimate."
        )
    if audit.labels_without_image:
        lines.append(f"{audit.labels_without_image:,} labels are for images that were not stored.")
    return lines


def promise_verdict(bundle_id: str, promise: Promise | None) -> str:
    """Say whether a bundle keeps its promised error, or what would settle that."""
    if promise is None:
        return f"Bundle {bundle_id}: the folder knows of no promise. Give one with --max-error."
    if promise.labels_needed is None:
        unsettled = "More labels of accepted images are needed to tell."
    else:
        unsettled = (
            f"About {promise.labels_needed:,} more labels of accepted images would settle it, "
            "if the error stays as it is."
        )
    outcome = {
        "kept": "That promise is kept.",
        "broken": "That promise is broken.",
        "kept_where_seen": "That holds where there are labels, but too many answers have none.",
        "open": unsettled,
    }[promise.verdict]
    return f"Bundle {bundle_id} allows {percent(promise.error)} wrong. {outcome}"
