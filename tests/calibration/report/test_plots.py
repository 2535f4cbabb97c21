from xml.etree import ElementTree

import numpy as np
import pytest

from sircplus.bundle.manifest import OperatingPoint
from sircplus.scores.recipe import Recipe, Secondary
from sircplus_calibration.evaluation.outcomes import Outcomes
from sircplus_calibration.report.bundle_pages import headline_figures
from sircplus_calibration.report.plots import draw_plane, histograms, kinds, panels, planes


def answers_for(confidence, threshold, wrong=0, names=("knn",)):
    count = len(confidence)
    columns = dict.fromkeys(("confidence", *names), np.asarray(confidence, float))
    columns |= {"penalty": np.zeros(count), "predicted": np.zeros(count, int)}
    point = OperatingPoint.model_construct(threshold=threshold, exit_confidence=None)
    return Outcomes(point, [columns], np.zeros(count, int), (np.arange(count) < wrong).astype(int))


@pytest.mark.parametrize(
    "confidence",
    [[0, 0, 0], [1 - 1e-16, 1, 1], [-1e30, 0, 1e30], [-3e-300, -2e-300, 0]],
    ids=["constant", "saturated", "huge", "tiny"],
)
def test_odd_confidences_and_many_secondaries_are_drawn(confidence):
    names = ["$a$", "<b>x</b>", "$\\nope{$", "fourth"]
    blends = (Secondary(name=n, blend={"knn": 1}, mean=0, deviation=1, a=-3, b=1) for n in names)
    recipe = Recipe(primary="entropy", secondaries=tuple(blends))
    outcomes = answers_for(confidence, confidence[1], 1, names)
    groups = kinds(outcomes, "OOD")
    plots = histograms(outcomes, groups), planes(outcomes, groups, recipe)
    histogram, plane = (set(ElementTree.fromstring(svg).itertext()) for svg in plots)
    assert {"Classified rightly (2)", "Classified wrongly (1)"} <= histogram
    assert {f"S₂: {name}" for name in names} <= plane


def test_every_dot_is_on_the_side_of_its_decision():
    """The model is sure of the outliers, and only one of two scores stops them."""
    random, sets = np.random.default_rng(0), np.repeat([0, 1], [300, 200])
    terms = [Secondary(name=n, mean=0, deviation=1, a=-3, b=1) for n in ("knn", "residual")]
    scores = {"knn": random.normal(-40 * sets, 1 + 15 * sets), "residual": random.normal(0, 2, 500)}
    penalty = sum(term.penalty(scores[term.name]) for term in terms)
    confidence = random.normal(6 + 8 * sets, 3) - penalty
    columns = scores | {"confidence": confidence, "penalty": penalty, "predicted": 0 * sets}
    outcomes = Outcomes(OperatingPoint.model_construct(threshold=1.0), [columns], sets, -sets)
    groups = kinds(outcomes, "OOD")
    for panel, term in zip(panels(2)[1], terms, strict=True):
        draw_plane(panel, outcomes, groups, term)
        lines = {line.get_label(): line.get_data() for line in panel.lines}
        for kind in groups:
            across, upward = lines[kind.name]
            answered = across >= np.interp(upward, *lines["Threshold"][::-1])
            shown = upward <= panel.get_ylim()[1]
            assert answered[shown].sum() <= (confidence[kind.rows] >= 1).sum()
            assert (~answered[shown]).sum() <= (confidence[kind.rows] < 1).sum()


def test_a_rare_mistake_is_not_rounded_to_none():
    hundred = headline_figures(answers_for(-np.arange(5000), threshold=-4499, wrong=1))
    assert (hundred.answered, hundred.rejected, hundred.wrong) == (90, 10, 0.02)
