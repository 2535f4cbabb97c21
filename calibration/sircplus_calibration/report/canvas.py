"""The look that all plots share. Users' text stays out of them: it is set in HTML."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sircplus.arrays import Array
from sircplus_calibration.evaluation.outcomes import Outcomes

INK, MUTED = "#1c2530", "#66717e"
RIGHT, WRONG, OOD = "#2a7ab9", "#d1495b", "#dd9a1c"

# In inches. Fixed margins, since measuring the text would double the time to draw.
_WIDTH, _PANEL_HEIGHT = 9.0, 2.5
_LEFT, _RIGHT, _TOP, _BOTTOM, _GAP = 0.7, 0.2, 0.45, 0.55, 0.75
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sircplus",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#b9c1ca",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebef",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Kind:
    """Images that are drawn in one colour."""

    name: str
    colour: str
    rows: Array


def kinds(outcomes: Outcomes, ood_name: str) -> list[Kind]:
    """The groups of images that a plot tells apart, without those that no threshold decides."""
    inside, correct = outcomes.inside, outcomes.correct
    found = [Kind("Validation images", RIGHT, inside)]
    if outcomes.labelled:
        found = [
            Kind("Classified rightly", RIGHT, correct),
            Kind("Classified wrongly", WRONG, inside & ~correct),
        ]
    found.append(Kind(ood_name, OOD, ~inside))
    found = [replace(kind, rows=kind.rows & ~outcomes.decisions.withheld) for kind in found]
    return [kind for kind in found if kind.rows.any()]


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save within this, whatever settings the user's matplotlib has."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure with a grid of axes, in the reports' style."""
    height = _TOP + _BOTTOM + rows * _PANEL_HEIGHT + (rows - 1) * _GAP
    panel_width = (_WIDTH - _LEFT - _RIGHT - (columns - 1) * _GAP) / columns
    figure = Figure(figsize=(_WIDTH, height))
    grid = {
        "left": _LEFT / _WIDTH,
        "right": 1 - _RIGHT / _WIDTH,
        "top": 1 - _TOP / height,
        "bottom": _BOTTOM / height,
        "wspace": _GAP / panel_width,
        "hspace": _GAP / _PANEL_HEIGHT,
    }
    axes = list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=grid).flat)
    for panel in axes:
        panel.locator_params(nbins=5)
    return figure, axes


def as_svg(figure: Figure) -> bytes:
    """With the first panel's legend along the top."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="upper center", ncols=max(1, len(labels)))
    for line in legend.get_lines():
        line.set(markersize=7, alpha=1)
    buffer = io.BytesIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=no_metadata)
    return buffer.getvalue()
