"""The reports' plots, as SVG. Users' text stays out of them: it is set in HTML."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sircplus.arrays import Array
from sircplus.scores.recipe import Recipe, Secondary
from sircplus_calibration.evaluation.metrics import Costs, Curve
from sircplus_calibration.evaluation.outcomes import Outcomes

Measure = Callable[[Curve, Costs], Array]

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
# Draws in the reports' style, whatever settings the user's matplotlib has.
_styled = matplotlib.style.context(["default", _STYLE])
_POINTS = 400
_SHARES = np.linspace(0.02, 1, 50)
# The few surest images make the curve leap, so they do not set the axis.
_SETTLED_COVERAGE = 0.05
_LINES: tuple[dict[str, Any], ...] = (
    {"color": INK, "linewidth": 2.0, "zorder": 3},
    {"color": "#8e6bbf", "linewidth": 1.3, "linestyle": "--"},
    {"color": "#2f9e85", "linewidth": 1.3, "linestyle": "-."},
    {"color": "#9aa4af", "linewidth": 1.3},
)
_DOTS_OF_EACH_KIND = 400
_PANELS_IN_A_ROW = 3
_CONTOURS = 12


class Kind(NamedTuple):
    """Images that are drawn in one colour."""

    name: str
    colour: str
    rows: Array


def kinds(outcomes: Outcomes, ood_name: str) -> list[Kind]:
    """Group the images by colour, leaving out the classes that are always reviewed."""
    inside, correct = outcomes.inside, outcomes.correct
    found = [Kind("Validation images", RIGHT, inside)]
    if outcomes.labelled:
        found = [
            Kind("Classified rightly", RIGHT, correct),
            Kind("Classified wrongly", WRONG, inside & ~correct),
        ]
    found.append(Kind(ood_name, OOD, ~inside))
    found = [kind._replace(rows=kind.rows & ~outcomes.decisions.withheld) for kind in found]
    return [kind for kind in found if kind.rows.any()]


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """Make a figure with a grid of axes."""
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


def _as_svg(figure: Figure) -> bytes:
    """Save the figure, with the first panel's legend along the top."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="upper center", ncols=max(1, len(labels)))
    for line in legend.get_lines():
        line.set(markersize=7, alpha=1)
    buffer = io.BytesIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=no_metadata)
    return buffer.getvalue()


@_styled
def risk_curves(outcomes: Outcomes, curves: Mapping[str, Curve], costs: Costs, risk: str) -> bytes:
    """Plot risk against recall and against coverage, as in the SIRC paper's figure 17.

    The first curve is the served one. `risk` names the vertical axis.
    """
    figure, (by_recall, by_coverage) = panels(2)
    highest = 0.0
    for (name, curve), line in zip(curves.items(), _LINES, strict=False):
        risks, coverage = 100 * curve.risk(costs), curve.coverage(costs)
        shown = np.unique(np.linspace(0, len(risks) - 1, _POINTS).astype(int))
        by_recall.plot(100 * curve.recall[shown], risks[shown], label=name, **line)
        by_coverage.plot(100 * coverage[shown], risks[shown], **line)
        highest = max(highest, risks[coverage >= _SETTLED_COVERAGE].max())

    shares, everything = outcomes.shares, next(iter(curves.values())).risk(costs)[-1]
    recall = outcomes.decisions.accepted[outcomes.correct].mean()
    for panel, position, title in (
        (by_recall, recall, "Recall: correctly classified images answered (%)"),
        (by_coverage, shares.coverage(costs), "Coverage: all traffic answered (%)"),
    ):
        panel.axhline(100 * everything, color=MUTED, linestyle=":", label="No rejection")
        point = (100 * position, 100 * shares.risk(costs))
        panel.plot(*point, "o", color=INK, mfc="white", mew=2, ms=8, zorder=4, label="Threshold")
        panel.set(xlim=(0, 101), xlabel=title)
        _finish(panel, risk, highest)
    return _as_svg(figure)


@_styled
def cost_curves(
    curves: Mapping[str, Curve], costs: Costs, measures: Mapping[str, Measure]
) -> bytes:
    """Plot each measure as α and β vary, as in the SIRC paper's figure 9."""
    figure, axes = panels(2, len(measures))
    alphas, betas = (
        [Costs(s, costs.beta) for s in _SHARES],
        [Costs(costs.alpha, s) for s in _SHARES],
    )
    settings = (
        (f"α: share of traffic in distribution (β = {costs.beta:g})", costs.alpha, alphas),
        (f"β: cost of an error in distribution (α = {costs.alpha:.0%})", costs.beta, betas),
    )
    for panel, (metric, (title, chosen, varied)) in zip(
        axes, product(measures, settings), strict=True
    ):
        highest = 0.0
        for (name, curve), line in zip(curves.items(), _LINES, strict=False):
            values = 100 * np.array([measures[metric](curve, each) for each in varied])
            panel.plot(_SHARES, values, label=name, **line)
            highest = max(highest, values.max())
        panel.axvline(chosen, color=MUTED, linestyle=":")
        panel.set(xlim=(0, 1), xlabel=title)
        if varied is alphas:
            panel.xaxis.set_major_formatter("{x:.0%}")
        _finish(panel, f"{metric} (%)", highest)
    return _as_svg(figure)


def _finish(panel: Axes, title: str, highest: float) -> None:
    top = 1.08 * highest or 1
    panel.set(ylabel=title, ylim=(-0.02 * top, top))
    panel.grid(axis="y")


@_styled
def histograms(outcomes: Outcomes, kinds: Sequence[Kind]) -> bytes:
    """Plot the confidence of each kind of image around the threshold."""
    figure, (panel,) = panels(1)
    confidence, threshold = outcomes.standing, outcomes.point.threshold
    low, high = _extent(confidence, outcomes.inside, threshold)
    # The threshold is an edge, so that no bar holds both answered and rejected images.
    width = (high - low) / np.clip(2 * math.sqrt(outcomes.inside.sum()), 20, 60)
    steps = np.arange((low - threshold) // width, (high - threshold) // width + 2)
    edges = threshold + width * steps
    for kind in kinds:
        counts, _ = np.histogram(confidence[kind.rows].clip(edges[0], edges[-1]), edges)
        shares, label = 100 * counts / counts.sum(), f"{kind.name} ({counts.sum():,})"
        panel.stairs(
            shares, edges, fill=True, fc=(kind.colour, 0.25), ec=kind.colour, lw=1.3, label=label
        )
    panel.axvline(threshold, color=INK, linewidth=1.6)
    for text, offset, side in (("← rejected", -6, "right"), ("answered →", 6, "left")):
        place = panel.get_xaxis_transform()
        panel.annotate(text, (threshold, 1), (offset, -9), place, "offset points", ha=side)
    panel.set(xlabel="Confidence", ylabel="Share of each kind (%)", xlim=(edges[0], edges[-1]))
    panel.set_ylim(0, 1.12 * panel.get_ylim()[1])
    panel.grid(axis="y")
    return _as_svg(figure)


@_styled
def planes(outcomes: Outcomes, kinds: Sequence[Kind], recipe: Recipe) -> bytes:
    """Plot each secondary score against the primary one, as in the SIRC paper's figure 6.

    A recipe without secondary scores is plotted against `knn`.
    """
    secondaries: Sequence[Secondary | None] = recipe.secondaries or [None]
    count = len(secondaries)
    figure, axes = panels(min(count, _PANELS_IN_A_ROW), -(-count // _PANELS_IN_A_ROW))
    title = recipe.primary + ("" if recipe.secondaries is None else ", log scale")
    for panel, secondary in zip(axes, secondaries, strict=False):
        draw_plane(panel, outcomes, kinds, secondary)
        panel.set_xlabel("S₁, less the other penalties" if count > 1 else f"S₁: {title}")
    for panel in axes[count:]:
        panel.remove()
    return _as_svg(figure)


def draw_plane(
    panel: Axes, outcomes: Outcomes, kinds: Sequence[Kind], secondary: Secondary | None
) -> None:
    """Draw one panel of `planes`.

    A dot's distance from the threshold's curve is its confidence minus its threshold. So it stays
    on the side of its decision when it is clipped to the panel's edge.
    """
    name = secondary.name if secondary else "knn"
    penalty = secondary.penalty if secondary else np.zeros_like
    confidence, threshold = outcomes.standing, outcomes.point.threshold
    values = outcomes.stages[-1][name]
    across = _extent(confidence + penalty(values), outcomes.inside, threshold)
    low, high = _extent(values, outcomes.inside)
    upward = (low, high + 0.2 * (high - low))
    values = values.clip(min=low)
    places = (confidence + penalty(values)).clip(min=across[0])
    judged = outcomes.decisions.stage == len(outcomes.stages) - 1
    for kind in kinds:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(kind.rows & judged))
        rows = rows[:_DOTS_OF_EACH_KIND]
        dots = places[rows], values[rows]
        panel.plot(*dots, "o", color=kind.colour, ms=3.2, mew=0, alpha=0.6, label=kind.name)

    heights = np.linspace(*upward, 200)
    step = (across[1] - across[0]) / _CONTOURS
    levels = threshold + step * np.arange(-2 * _CONTOURS, _CONTOURS + 1)
    curve = penalty(heights)
    panel.plot(levels + curve[:, None], heights, color="#d5dae0", linewidth=0.7, zorder=1)
    panel.plot(threshold + curve, heights, color=INK, linewidth=1.6, label="Threshold")
    panel.set(xlim=across, ylim=upward, ylabel=f"S₂: {name}")


def _extent(values: Array, inside: Array, *marks: float) -> tuple[float, float]:
    """Return an axis range without the far tails, which would squeeze the other images."""
    ends = [*np.quantile(values[inside], [0.005, 0.96]), *marks]
    low, high = min(ends), max(ends)
    span = high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1)
    least, most = np.quantile(values, [0.01, 0.95]).clip(low - span, high + span)
    return min(low, least) - 0.05 * span, max(high, most) + 0.05 * span
