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
    # With as many decimals as it takes to tell the two apart.
    decimals = next((n for n in range(1, 6) if f"{gate.risk:.{n}%}" != f"{gate.limit:.{n}%}"), 1)
    return (
        f"{outcome}: the risk at the threshold, {gate.risk:.{decimals}%}, is {relation} the limit "
        f"of {100 * gate.limit:g}%."
    )
