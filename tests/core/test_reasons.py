import numpy as np
import pytest

from sircplus.decision import Rule
from sircplus.reasons import disputed, fit_usual, reasons
from sircplus.scores.recipe import Recipe, ScoreTable, Secondary

GATE = {"mean": 0, "deviation": 1, "a": -1.25, "b": 2.5}
RECIPE = Recipe(
    primary="msp",
    secondaries=(
        Secondary(name="knn", **GATE),
        Secondary(name="margin", measures="agreement", **GATE),
    ),
)


def columns(certainty, familiarity, agreement):
    scores = {"msp": certainty, "log_gap.msp": -certainty, "knn": familiarity, "margin": agreement}
    return RECIPE.apply(ScoreTable(scores)) | {"predicted": np.zeros(len(certainty), int)}


def known_images(seed):
    """As with real models, a hard image is both less certain and less familiar."""
    ease, *noise = np.random.default_rng(seed).normal(size=(3, 2000))
    return columns(6 + 2.5 * ease, 0.8 * ease + 0.6 * noise[0], 1 + noise[1])


def reasons_for(images):
    validation = known_images(0)
    threshold = np.quantile(validation["confidence"], 0.1)
    usual = fit_usual(RECIPE, validation, threshold)
    return reasons(Rule(threshold).decide([images]), RECIPE, usual, images)


def test_most_rejections_of_known_images_are_uncertain():
    found = reasons_for(known_images(1))
    assert (found == "uncertain").sum() > 3 * (found == "unfamiliar").sum() > 0


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ((7, 0, 1), ""),
        ((0.7, -1.3, 1), "uncertain"),
        ((7, -5, 1), "unfamiliar"),
        ((0.7, -3, 1), "unfamiliar"),
        ((7, 0, -5), "uncertain"),
    ],
    ids=["ordinary", "torn", "sure but strange", "torn and strange", "disputed"],
)
def test_the_reason_names_the_cause(scores, reason):
    assert reasons_for(columns(*np.array(scores, float)[:, None])).tolist() == [reason]


def test_a_dispute_is_told_from_the_models_own_doubt():
    usual = fit_usual(RECIPE, known_images(0), threshold=0)
    sure_and_torn = columns(np.array([7, 0.7]), np.zeros(2), np.array([-5, -1.0]))
    assert disputed(RECIPE, usual, sure_and_torn).tolist() == [True, False]
