"""The cost target and thresholds by class, on populations whose truth is known."""

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import binomtest

from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.target_text import cost_verdict
from sircplus.decision import Rule
from sircplus.errors import UsageError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.fitting.thresholds.costs import image_costs, mean_cost
from sircplus_calibration.fitting.thresholds.operating_point import fit_operating_point
from sircplus_calibration.fitting.thresholds.rules import RuleFit
from sircplus_calibration.fitting.thresholds.targets import choose_target
from sircplus_calibration.option_groups import TargetOptions
from tests.support.population import Population, as_calibration

PRICES = Prices(wrong=10, review=1)
ALIKE, UNLIKE = Population(), Population(offsets=(-2, -1, 0, 0, 1, 2))
COSTS = {"cost_wrong": 10, "cost_review": 1}


def test_each_class_is_answered_from_where_that_pays():
    """Class 2's mistakes are all images of class 3."""
    prices = Prices(wrong=10, review=1, saying={1: 3}, missing={3: 40})
    point = UNLIKE.fit(np.random.default_rng(0), 20_000, Target.of_prices(prices))
    stakes = np.array([10, 3, 40, 10, 10, 10])
    best = logit(1 - 1 / stakes) - UNLIKE.level - np.array(UNLIKE.offsets)
    assert list(point.class_thresholds.values()) == pytest.approx(best, abs=0.4)


def test_a_cost_of_missing_the_only_class_that_was_seen():
    """Class 1 was never said, but whenever it is said wrongly, class 0 is missed."""
    columns, _ = ALIKE.images(np.random.default_rng(0), 100)
    columns["predicted"][:] = 0
    target = Target.of_prices(Prices(wrong=10, review=1, missing={0: 100}))
    point = fit_operating_point(*as_calibration(columns, np.zeros(100, int)), target)
    assert point.threshold < point.class_thresholds[1] < np.inf


def test_which_cost_applies():
    prices = Prices(wrong=10, review=1, saying={0: 3, 1: 80}, missing={2: 40})
    cases = {(0, 0): 0, (3, 0): 10, (0, 3): 3, (0, 2): 40, (1, 2): 80, (0, -1): 3, (3, -1): 10}
    predicted, labels = np.array(list(cases)).T
    accepted = np.ones(len(cases), bool)
    assert image_costs(prices, accepted, predicted, labels).tolist() == list(cases.values())
    assert set(image_costs(prices, ~accepted, predicted, labels)) == {1}


@pytest.mark.parametrize("mistakes", [0, 3, 50])
def test_with_two_possible_costs_the_interval_is_the_exact_one(mistakes):
    found = mean_cost(10.0 * (np.arange(200) < mistakes), PRICES)
    exact = binomtest(mistakes, 200).proportion_ci()
    assert (found.low, found.high) == pytest.approx((10 * exact.low, 10 * exact.high))


def test_the_expected_cost_is_not_optimistic():
    """Many classes with few images each are where thresholds can fit noise."""
    population, random = Population(offsets=(-1.5, 0, 1.5) * 5), np.random.default_rng(0)
    points = [population.fit(random, 300, Target.of_prices(PRICES)) for _ in range(40)]
    true = np.array([population.cost(point, PRICES) for point in points])
    value, low, high = np.array([list(vars(p.expected.cost).values()) for p in points]).T
    assert ((low <= true) & (true <= high)).mean() >= 0.9
    assert value.mean() >= 0.95 * true.mean()


@pytest.mark.parametrize(("population", "most"), [(ALIKE, 1.01), (UNLIKE, 0.92)])
def test_thresholds_by_class_gain_where_classes_differ_and_lose_nothing_elsewhere(population, most):
    random, target, costs = np.random.default_rng(0), Target.of_prices(PRICES), []
    for _ in range(25):
        drawn = population.calibration(random, 600)
        targets = target, target.model_copy(update={"by_class": False})
        costs.append(
            [np.dot(population.truth(RuleFit(*drawn, t).rule()), [1, 10]) for t in targets]
        )
    by_class, single = np.mean(costs, axis=0)
    assert by_class <= most * single


def test_the_guarantee_holds_with_thresholds_by_class():
    errors = UNLIKE.guaranteed_errors(np.random.default_rng(0), 1500, 0.1, draws=100)
    assert len(errors) >= 90
    assert (errors > 0.1).sum() <= 7


def test_hold_out_images_do_not_shape_the_classes_thresholds():
    stages, rows = UNLIKE.calibration(np.random.default_rng(0), 3000)
    target = Target(kind="max_error", value=0.1, by_class=True)
    predicted = stages[0].scores.validation["predicted"]
    assert RuleFit(stages, rows, target).rule().class_thresholds
    rows.labels[~rows.held_out] = predicted[~rows.held_out]
    assert not RuleFit(stages, rows, target).rule().class_thresholds


def test_unknown_images_raise_the_threshold_and_are_in_the_cost():
    random = np.random.default_rng(0)
    drawn = ALIKE.calibration(random, 4000, unknown=random.normal(-2, 2, 400))
    plain, wary = (fit_operating_point(*drawn, Target.of_prices(PRICES, s)) for s in (0, 0.3))

    def true_cost(point):
        passing = (random.normal(-2, 2, 100_000) >= point.threshold).mean()
        return 0.7 * ALIKE.cost(point, PRICES) + 0.3 * (1 + 9 * passing)

    assert true_cost(wary) < 0.85 * true_cost(plain)
    assert wary.expected.cost.low < true_cost(wary) < wary.expected.cost.high


@pytest.mark.parametrize(("noise", "words"), [(0.3, "No threshold beats"), (0, "This saves")])
def test_it_says_whether_reviewing_everything_is_better(noise, words):
    target = Target.of_prices(Prices(wrong=20, review=1))
    point = Population(noise=noise).fit(np.random.default_rng(0), 1000, target)
    assert cost_verdict(target, point.expected).startswith(words)


@pytest.mark.parametrize(("kind", "share"), [("coverage", 0.6), ("recall", 0.9)])
def test_a_withheld_class_counts_against_coverage_but_not_against_recall(kind, share):
    stages, rows = ALIKE.calibration(np.random.default_rng(0), 2000)
    point = fit_operating_point(stages, rows, Target(kind=kind, value=share, always_review=(1,)))
    decisions = Rule.of(point).decide([stages[0].scores.validation])
    right = (decisions.predicted == rows.labels) & (decisions.predicted != 1)
    counted = decisions.accepted[right] if kind == "recall" else decisions.accepted
    assert counted.mean() == pytest.approx(share, abs=0.002)
    assert not decisions.accepted[decisions.predicted == 1].any()
    with pytest.raises(UsageError, match="withholds 2"):
        fit_operating_point(stages, rows, Target(kind="coverage", value=0.9, always_review=(1,)))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"cost_wrong": 10}, "both --cost-wrong and --cost-review"),
        ({"cost_wrong": 1, "cost_review": 10}, "swapped"),
        ({"cost_wrong": 1e20, "cost_review": 1}, "review everything"),
        (COSTS | {"recall": 0.9}, "only one"),
        (COSTS | {"unknown_share": 5}, "write 0.05"),
        ({"unknown_share": 0.1}, "goes with --cost-wrong"),
        (COSTS | {"cost_missing": ["glass"]}, "CLASS=COST"),
        (COSTS | {"cost_saying": {"glass": -1}}, "CLASS=COST"),
        (COSTS | {"cost_saying": ["glass=5", "Glass=6"]}, "two different"),
        ({"always_review": "glas"}, "nearest is 'glass'"),
        ({"always_review": "glass,paper"}, "repeat the option"),
        ({"always_review": ["glass", "paper"]}, "every class"),
    ],
)
def test_mistaken_costs(options, advice):
    with pytest.raises(UsageError, match=advice):
        choose_target(TargetOptions(**options), Classes(("glass", "paper"), {}))
