"""Figures as text, the same on the terminal and in the reports."""

from sircplus.bundle.manifest import Rate
from sircplus_calibration.evaluation.results import Gate

UNDEFINED = "–"


def points(share: Rate | float | None) -> str:
    """× 100"""
    if share is None:
        return UNDEFINED
    return f"{100 * (share.value if isinstance(share, Rate) else share):.1f}"


def percent(share: Rate | float | None) -> str:
    """A share with its percent sign."""
    return UNDEFINED if share is None else f"{points(share)}%"


def interval(rate: Rate | None) -> str:
    """The 95% interval, in points and in brackets."""
    return f"({points(rate.low)}–{points(rate.high)})" if rate else ""


def verdict(gate: Gate) -> str:
    """Whether the gate passed, in a sentence."""
    if gate.risk is None:
        return "Failed: no image was answered, so the risk at the threshold cannot be computed."
    outcome, relation = ("Passed", "within") if gate.passed else ("Failed", "above")
    return (
        f"{outcome}: the risk at the threshold, {gate.risk:.4g}, is {relation} the limit of "
        f"{gate.limit:g}."
    )
