"""A comparison of two bundles in words, the same on the terminal and in its report."""

from collections.abc import Iterator
from typing import NamedTuple

from sircplus.bundle.target_text import amount
from sircplus_calibration.evaluation.differences import (
    Answer,
    BundleComparison,
    Change,
    Flip,
    ReleaseGate,
)
from sircplus_calibration.evaluation.formatting import UNDEFINED, percent

_TITLES = {
    "answered_rightly": "Known images answered rightly",
    "accepted_error": "Wrong, of answers to known images",
    "recall": "Correctly classified images answered",
    "accuracy": "Right, without rejection",
    "unknown_accepted": "Images of no class answered",
    "accepted_error_with_unknown": "Wrong, of all answers",
    "cost": "Cost of an image",
}
_KINDS = {
    "now_wrong": "Now answered wrongly",
    "right_lost": "Answered rightly before, now rejected",
    "wrong_avoided": "Answered wrongly before, now rejected",
    "now_right": "Now answered rightly",
}


class Row(NamedTuple):
    title: str
    old: str
    new: str
    difference: str
    interval: str
    verdict: str


def figure_rows(found: BundleComparison) -> Iterator[Row]:
    """Every figure, and each OOD set if there are several. Differences of shares are in points."""
    for name, change in found.figures.items():
        mixed = name in ("accepted_error_with_unknown", "cost") and found.unknown_share
        title = _TITLES[name] + (f", if {found.unknown_share:.0%} are of no class" if mixed else "")
        yield _row(title, change, share=name != "cost")
        if name == "unknown_accepted" and len(found.ood_accepted) > 1:
            yield from (_row(f"– {each}", c, share=True) for each, c in found.ood_accepted.items())


def flip_groups(found: BundleComparison) -> dict[str, list[Flip]]:
    """By title, without the empty ones."""
    groups = {title: [f for f in found.flips if f.kind == kind] for kind, title in _KINDS.items()}
    return {title: flips for title, flips in groups.items() if flips}


def answer_text(answer: Answer) -> str:
    """What a caller would be told."""
    return f"said {answer.predicted}" if answer.accepted else "rejected"


def gate_text(gate: ReleaseGate) -> str:
    """Whether the gate passed, and if not, why."""
    margin = f"{100 * gate.margin:g} points"
    if gate.passed:
        return f"Passed: the new bundle is not worse by more than {margin}, with 95% confidence."
    causes = (
        f"{_TITLES[name]}: "
        + ("a bundle answered none." if loss is None else f"up to {100 * loss:.2f} points worse.")
        for name, loss in gate.failed.items()
    )
    return f"Failed: these images do not rule out a loss of over {margin}. {' '.join(causes)}"


def _row(title: str, change: Change | None, *, share: bool) -> Row:
    if change is None:
        return Row(title, UNDEFINED, UNDEFINED, UNDEFINED, "", "")
    old, new = (percent(v) if share else amount(v) for v in (change.old, change.new))
    value, low, high = (
        f"{100 * v:+.1f}" if share else f"{v:+.3g}" for v in change.difference.model_dump().values()
    )
    return Row(title, old, new, value, f"({low} to {high})", change.verdict or "")
