import numpy as np

from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.fitting.scoring import KIND_SIMILARITIES
from sircplus_calibration.fitting.tuning import INGREDIENTS, SYNTHETIC_SCORE, Tuning


def tuning(outlier_shifts, *, images=600, mistake_shifts=None):
    """Unit normal scores, of which outliers and mistakes have some shifted."""
    random = np.random.default_rng(0)
    correct = np.arange(images) % 5 > 0

    def table(rows, shifts, affected):
        names = ("entropy", "msp", *INGREDIENTS)
        columns = {n: random.normal(size=rows) + shifts.get(n, 0) * affected for n in names}
        columns |= {"log_gap.entropy": -columns["entropy"], "log_gap.msp": -columns["entropy"]}
        kinds = random.normal(size=(rows, 6))
        return ScoreTable(
            columns | {KIND_SIMILARITIES: kinds, SYNTHETIC_SCORE: -kinds.mean(axis=1)}
        )

    validation = table(images, mistake_shifts or {}, ~correct)
    return Tuning(
        validation, correct, table(600, outlier_shifts, 1), np.arange(600) // 100, Parameters()
    )


def test_it_finds_the_useful_score_and_drops_the_one_that_points_the_wrong_way():
    tuned = tuning({"margin": -2, "l1_norm": 1.5}, mistake_shifts={"margin": -1})
    choice = tuned.choose()
    blend = tuned.recipe(choice.primary).secondaries[0].blend
    assert max(blend, key=lambda name: blend[name] * tuned.validation[name].std()) == "margin"
    assert "l1_norm" not in blend
    assert "l1_norm" in choice.why.partition("wrong way")[2]


def test_of_two_equal_outlier_scores_it_prefers_the_one_that_also_finds_mistakes():
    shifts = {"margin": -1.5, "knn": -1.5}
    for finder, other in (("margin", "knn"), ("knn", "margin")):
        blend = tuning(shifts, mistake_shifts={finder: -2}).recipe("entropy").secondaries[0].blend
        assert blend[finder] > 1.2 * blend[other]


def test_the_paper_recipe_stays_where_tuning_would_hide_mistakes():
    tuned = tuning({"margin": -2}, mistake_shifts={"entropy": -1, "margin": 2})
    assert tuned.choose().primary is None
    assert tuned.recipe(None).score_names == ["entropy", "knn", "residual", "l1_norm"]


def test_the_paper_recipe_stays_with_few_images():
    assert "too few" in tuning({"margin": -2}, images=30).choose().why
