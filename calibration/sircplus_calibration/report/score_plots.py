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
    return as_svg(figure)


def planes(outcomes: Outcomes, kinds: Sequence[Kind], recipe: Recipe) -> bytes:
    """A panel for each secondary score. Without any, `knn` shows what the recipe cannot see."""
    secondaries: Sequence[Secondary | None] = recipe.secondaries or [None]
    count = len(secondaries)
    figure, axes = panels(min(count, _PANELS_IN_A_ROW), -(-count // _PANELS_IN_A_ROW))
    title = recipe.primary + ("" if recipe.secondaries is None else ", log scale")
    for panel, secondary in zip(axes, secondaries, strict=False):
        draw_plane(panel, outcomes, kinds, secondary)
        panel.set_xlabel("S₁, less the other penalties" if count > 1 else f"S₁: {title}")
    for panel in axes[count:]:
        panel.remove()
    return as_svg(figure)


def draw_plane(
    panel: Axes, outcomes: Outcomes, kinds: Sequence[Kind], secondary: Secondary | None
) -> None:
    """Each dot lies as far right of the threshold's curve as its confidence is above its threshold.

    So a dot is on the side of its decision, also when it is moved up to the panel's edge.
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
    """Without the far tails, which would squeeze the images near the threshold into a line."""
    ends = [*np.quantile(values[inside], [0.005, 0.96]), *marks]
    low, high = min(ends), max(ends)
    span = high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1)
    least, most = np.quantile(values, [0.01, 0.95]).clip(low - span, high + span)
    return min(low, least) - 0.05 * span, max(high, most) + 0.05 * span
