"""Formats shares and their intervals."""

from sircplus.bundle.manifest import Rate

UNDEFINED = "–"


def points(share: Rate | float | None) -> str:
    """Format a share in percentage points, without the sign."""
    if share is None:
        return UNDEFINED
    return f"{100 * (share.value if isinstance(share, Rate) else share):.1f}"


def percent(share: Rate | float | None) -> str:
    """Format a share with its percent sign."""
    return UNDEFINED if share is None else f"{points(share)}%"


def interval(rate: Rate | None) -> str:
    """Format a rate's 95% interval, in points and in brackets."""
    return f"({points(rate.low)}–{points(rate.high)})" if rate else ""
