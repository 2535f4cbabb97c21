"""Risk as the threshold moves, and as α and β vary (the SIRC paper's figures 17 and 9)."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sircplus.arrays import Array
from sircplus_calibration.evaluation.metrics import Costs, Curve
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.report.canvas import INK, MUTED, as_svg, panels

Measure = Callable[[Curve, Costs], Array]

RISK_AT_95: dict[str, Measure] = {"Risk@95": Curve.risk_at_95}
AURR: dict[str, Measure] = {"AURR": Curve.aurr}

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


def risk_curves(outcomes: Outcomes, curves: Mapping[str, Curve], costs: Costs, risk: str) -> bytes:
    """The first curve is the served one. `risk` names the vertical axis."""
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
    return as_svg(figure)


def cost_curves(curves: Mapping[str, Curve], costs: Costs, measures: dict[str, Measure]) -> bytes:
    """The measures as α and β vary, as SVG."""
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
    return as_svg(figure)


def _finish(panel: Axes, title: str, highest: float) -> None:
    top = 1.08 * highest or 1
    panel.set(ylabel=title, ylim=(-0.02 * top, top))
    panel.grid(axis="y")
