import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from sircplus_calibration.evaluation.bootstrap import score_figures, with_intervals
from sircplus_calibration.evaluation.metrics import Costs, Sweep

RIGHT, WRONG, FIRST_OOD, SECOND_OOD = range(4)
ERROR_RATE = Costs(alpha=1, beta=1)

# Few distinct confidences, so that most examples have ties.
images_of_each_kind = st.tuples(*[st.lists(st.integers(0, 8), min_size=1, max_size=45)] * 4)


def population(*confidences):
    kinds = np.repeat(range(len(confidences)), list(map(len, confidences)))
    return np.concatenate(confidences).astype(float), kinds == RIGHT, np.maximum(kinds - 1, 0)


def figures(*confidences, costs=ERROR_RATE):
    confidence, correct, sets = population(*confidences)
    names = ["a", "b"][: sets.max()]
    return score_figures({"served": Sweep(confidence, correct, sets)}, sets, names, costs)["served"]


def by_scikit_learn(positives, negatives):
    truth, scores = [1] * len(positives) + [0] * len(negatives), [*positives, *negatives]
    false_rates, true_rates, _ = roc_curve(truth, scores, drop_intermediate=False)
    return roc_auc_score(truth, scores), false_rates[np.argmax(true_rates >= 0.95)]


@given(images_of_each_kind)
def test_auroc_and_fpr_match_scikit_learn(images):
    sweep = Sweep(*population(*images))
    curve = sweep.curve()
    wrong, *ood = (by_scikit_learn(images[RIGHT], negatives) for negatives in images[WRONG:])
    assert (curve.auroc(curve.wrong), curve.fpr_at_95(curve.wrong)) == pytest.approx(wrong)
    assert (curve.auroc(curve.ood), curve.fpr_at_95(curve.ood)) == pytest.approx(np.mean(ood, 0))
    for number, expected in enumerate(ood, start=1):
        one = sweep.curve_against(number)
        assert (one.auroc(one.ood), one.fpr_at_95(one.ood)) == pytest.approx(expected)


@given(images_of_each_kind, st.floats(0.05, 0.95))
def test_aurr_with_equal_costs_follows_from_average_precision(images, alpha):
    confidence, correct, sets = population(*images)
    weights = np.where(sets == 0, alpha, (1 - alpha) / 2) / np.bincount(sets)[sets]
    precision = average_precision_score(correct, confidence, sample_weight=weights)
    aurr = Sweep(confidence, correct, sets).curve().aurr(Costs(alpha, 0.5))
    assert aurr == pytest.approx((1 - precision) / 2, abs=1e-12)


@given(images_of_each_kind)
def test_augrc_follows_from_auroc_and_accuracy(images):
    """The identity of Traub et al. (2024)."""
    confidence, correct, sets = population(*images[:2])
    accuracy, auroc = correct.mean(), roc_auc_score(correct, confidence)
    expected = (1 - auroc) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2
    assert Sweep(confidence, correct, sets).curve().augrc(ERROR_RATE) == pytest.approx(expected)


def test_risks_worked_by_hand():
    # Each ID image is 0.2 of traffic; each of set a 0.05, and that of set b 0.1.
    # Down to:  4     3     2     1     0
    # Coverage: 0.2   0.65  0.85  0.95  1
    # Loss:     0     0.14  0.14  0.18  0.2     (an ID error costs 0.6, an OOD answer 0.4)
    found = figures([4, 3, 2], [3], [3, 0], [1], costs=Costs(alpha=0.8, beta=0.6))
    coverage = np.array([0.2, 0.65, 0.85, 0.95, 1])
    loss = np.array([0, 0.14, 0.14, 0.18, 0.2])
    risk = loss / coverage
    assert found.risk_at_95.value == pytest.approx(0.14 / 0.85)
    assert found.aurr.value == pytest.approx((0 + 0.14 / 0.65 + 0.14 / 0.85) / 3)
    assert found.aurc == pytest.approx(risk @ [0.2, 0.45, 0.2, 0.1, 0.05])
    assert found.augrc == pytest.approx(np.trapezoid(loss, coverage))


@pytest.mark.parametrize("count", [20, 60, 140, 1000])
def test_exactly_95_percent_is_enough(count):
    just_below_the_cut = count // 20 - 0.5
    assert figures(np.arange(count), [just_below_the_cut]).wrong_fpr_at_95.value == 0
    assert figures(np.arange(count), [just_below_the_cut + 1]).wrong_fpr_at_95.value == 1


def test_all_right():
    found = figures([1, 2, 3], [])
    assert found.wrong_auroc is found.wrong_fpr_at_95 is found.ood_auroc is None
    assert found.risk_at_95.value == found.aurr.high == found.aurc == found.augrc == 0


def test_all_wrong():
    found = figures([], [1, 2, 3], [0])
    assert found.wrong_auroc is found.ood_fpr_at_95 is found.risk_at_95 is found.aurr is None
    assert found.ood_sets["a"].auroc is None
    assert (found.aurc, found.augrc) == (1, 0.5)


def test_all_tied():
    found = figures([7, 7, 7], [7])
    assert (found.wrong_auroc.value, found.wrong_fpr_at_95.value) == (0.5, 1)
    assert found.risk_at_95.value == found.aurr.value == found.aurc == 2 * found.augrc == 0.25


@given(images_of_each_kind, st.integers(0, 100))
def test_a_draw_counts_like_repeated_images(images, seed):
    confidence, correct, sets = population(*images)
    random, costs = np.random.default_rng(seed), Costs(0.7, 0.4)
    rows = np.concatenate(
        [random.choice(np.flatnonzero(sets == n), (sets == n).sum()) for n in range(3)]
    )
    drawn = Sweep(confidence, correct, sets).curve(np.bincount(rows, minlength=len(sets))[None])
    repeated = Sweep(confidence[rows], correct[rows], sets[rows]).curve()
    for metric in ("risk_at_95", "aurr", "aurc", "augrc"):
        expected = getattr(repeated, metric)(costs)
        assert getattr(drawn, metric)(costs)[0] == pytest.approx(expected, nan_ok=True)


def test_the_interval_of_a_share_is_the_binomial_one():
    sets, hits = np.repeat([0, 1], [400, 50]), np.arange(450) < 120
    found = with_intervals(
        lambda counts: {"share": counts @ hits / 400, "ood": counts @ (sets == 1)}, sets, threads=2
    )
    expected = binom.ppf([0.025, 0.975], 400, 0.3) / 400
    assert found["share"].value == 0.3
    assert (found["share"].low, found["share"].high) == pytest.approx(expected, abs=0.008)
    assert found["ood"].low == found["ood"].high == 50


def test_scores_share_their_draws():
    random = np.random.default_rng(0)
    confidence, correct, sets = population(random.normal(1, 1, 300), random.normal(0, 1, 100))
    sweeps = {
        name: Sweep(values, correct, sets)
        for name, values in {
            "served": confidence,
            "same": 2 * confidence,
            "bad": -confidence,
        }.items()
    }
    found = score_figures(sweeps, sets, [], ERROR_RATE)
    same = found["same"].risk_at_95_minus_served
    assert same.low == same.high == 0
    assert found["bad"].risk_at_95_minus_served.low > 0
