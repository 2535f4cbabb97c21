"""Where the images' scores lie: histograms, and the plane of the SIRC paper's figure 6."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from sircplus.arrays import Array
from sircplus.scores.recipe import Recipe, Secondary
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.report.canvas import INK, Kind, as_svg, panels

_DOTS_OF_EACH_KIND = 400
_PANELS_IN_A_ROW = 3
_CONTOURS = 12


def histograms(outcomes: Outcomes, kinds: Sequence[Kind]) -> bytes:
    """The confidence of each kind of image around the threshold, as SVG."""
    figure, (panel,) = panels(1)
    confidence, threshold = outcomes.decisions.confidence, outcomes.point.threshold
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
    return as_svg(figure)


def planes(outcomes: Outcomes, kinds: Sequence[Kind], recipe: Recipe) -> bytes:
    """A panel for each secondary score. Without any, `knn` shows what the recipe cannot see."""
    secondaries, columns = recipe.secondaries or (), outcomes.stages[-1]
    names = [secondary.name for secondary in secondaries] or ["knn"]
    figure, axes = panels(min(len(names), _PANELS_IN_A_ROW), -(-len(names) // _PANELS_IN_A_ROW))
    primary, threshold = columns["confidence"] + columns["penalty"], outcomes.point.threshold
    across = _extent(primary, outcomes.inside, threshold)
    title = recipe.primary + ("" if recipe.secondaries is None else ", on a log scale")
    for panel, name in zip(axes, names, strict=False):
        low, high = _extent(columns[name], outcomes.inside)
        upward = (low, high + 0.2 * (high - low))
        for kind in kinds:
            rows = np.random.default_rng(0).permutation(np.flatnonzero(kind.rows))
            rows = rows[:_DOTS_OF_EACH_KIND]
            dots = primary[rows].clip(min=across[0]), columns[name][rows].clip(min=upward[0])
            panel.plot(*dots, "o", color=kind.colour, ms=3.2, mew=0, alpha=0.6, label=kind.name)
        _contours(panel, secondaries, name, threshold, across, upward)
        panel.set(xlim=across, ylim=upward, xlabel=f"S₁: {title}", ylabel=f"S₂: {name}")
    for panel in axes[len(names) :]:
        panel.remove()
    return as_svg(figure)


def _contours(
    panel: Axes,
    secondaries: Sequence[Secondary],
    name: str,
    threshold: float,
    across: tuple[float, float],
    upward: tuple[float, float],
) -> None:
    """Confidence is S₁ less the penalties, so each contour is the penalty's curve, shifted."""
    values = np.linspace(*upward, 80)
    penalty = np.zeros(len(values))
    for secondary in secondaries:
        penalty += secondary.penalty(values if secondary.name == name else np.array(secondary.mean))
    step = (across[1] - across[0]) / _CONTOURS
    levels = threshold + step * np.arange(-2 * _CONTOURS, _CONTOURS + 1)
    panel.plot(levels + penalty[:, None], values, color="#d5dae0", linewidth=0.7, zorder=1)
    panel.plot(threshold + penalty, values, color=INK, linewidth=1.6, label="Threshold")


def _extent(values: Array, inside: Array, *marks: float) -> tuple[float, float]:
    """Without the far tails, which would squeeze the images near the threshold into a line."""
    ends = [*np.quantile(values[inside], [0.005, 0.96]), *marks]
    low, high = min(ends), max(ends)
    span = high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1)
    least, most = np.quantile(values, [0.01, 0.95]).clip(low - span, high + span)
    return min(low, least) - 0.05 * span, max(high, most) + 0.05 * span
