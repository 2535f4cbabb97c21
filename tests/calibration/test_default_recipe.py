import numpy as np
import pytest

from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.fitting.confidence.recipes import default_recipe
from tests.support.scoring import Fitted

NAMES = ("margin", "nci", "residual")


def table(**constant):
    random = np.random.default_rng(0)
    columns = {name: random.normal(at, 10.0**at, 200) for at, name in enumerate(NAMES)}
    columns |= {name: np.full(200, value) for name, value in constant.items()}
    msp = random.uniform(0.5, 1, 200)
    return ScoreTable(columns | {"msp": msp, "log_gap.msp": np.log(1 - msp)})


def test_it_is_the_formula_of_the_manual():
    scores = table()
    margin, nci, residual = (scores[name] / scores[name].std() for name in NAMES)
    blend = 2 * margin + nci + residual
    z = (blend - blend.mean()) / blend.std()
    expected = -np.log(1 - scores["msp"]) - np.log1p(np.exp(-3 * (z + 1.25)))
    confidence = default_recipe(scores, Parameters()).apply(scores)["confidence"]
    assert confidence == pytest.approx(expected)


def test_scores_that_do_not_vary_are_left_out():
    (secondary,) = default_recipe(table(residual=0.0), Parameters()).secondaries
    assert list(secondary.blend) == ["margin", "nci"]
    assert default_recipe(table(**dict.fromkeys(NAMES, 1.0)), Parameters()).secondaries == ()


def test_a_class_with_three_training_rows_stays_familiar():
    random = np.random.default_rng(0)
    centres = np.kron(np.eye(5), np.ones(12))

    def draw(counts):
        labels = np.repeat(np.arange(5), counts)
        return np.maximum(centres[labels] + random.normal(0, 0.4, (len(labels), 60)), 0), labels

    fitted = Fitted(centres, np.zeros(5), *draw([3, 400, 400, 400, 400]))
    validation = fitted.batch(draw([1, 100, 100, 100, 100])[0])
    recipe = default_recipe(validation, Parameters())
    threshold = np.quantile(recipe.apply(validation)["confidence"], 0.05)
    rare = recipe.apply(fitted.batch(draw([200, 0, 0, 0, 0])[0]))["confidence"]
    assert (rare >= threshold).mean() >= 0.75
