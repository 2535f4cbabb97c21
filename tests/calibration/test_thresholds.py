"""The targets' statistical promises, on a population whose risk is known."""

import numpy as np
import pytest

from sircplus.errors import UsageError
from sircplus_calibration.fitting.thresholds.guarantee import (
    UnreachableTargetError,
    guaranteed_threshold,
    share_threshold,
)
from sircplus_calibration.fitting.thresholds.targets import choose_target
from sircplus_calibration.option_groups import TargetOptions

DRAWS = 1000
BASE_ERROR = 0.2


def draw(random, count):
    """Confidence is uniform, and an answer is wrong with probability 0.4·(1 − confidence)."""
    confidence = random.random(count)
    return confidence, random.random(count) < 2 * BASE_ERROR * (1 - confidence)


def true_error(threshold):
    return BASE_ERROR * (1 - threshold)


def guarantee(confidence, wrong, max_error):
    """As calibration does: half of the rows propose thresholds, and the others test them."""
    return guaranteed_threshold(confidence, wrong, np.arange(len(wrong)) % 2 == 1, max_error)


@pytest.mark.parametrize(
    ("count", "share", "rank"), [(19, 0.95, 1), (99, 0.9, 10), (100, 0.95, 5), (599, 0.95, 30)]
)
def test_the_rank_is_exact(count, share, rank):
    assert share_threshold(np.arange(count, 0, -1), share) == rank


def test_too_few_rows_are_refused_with_the_number_needed():
    with pytest.raises(UnreachableTargetError, match=r"at least 19 .* there are 18.* 0.94"):
        share_threshold(np.arange(18), 0.95)


@pytest.mark.parametrize("count", [19, 50, 580])
def test_mean_recall_is_as_promised(count):
    random = np.random.default_rng(count)
    recalls = np.array([1 - share_threshold(random.random(count), 0.95) for _ in range(DRAWS)])
    promised = 1 - ((count + 1) // 20) / (count + 1)
    assert abs(recalls.mean() - promised) < 3 * recalls.std() / np.sqrt(DRAWS)


def test_the_guarantee_holds_and_is_usually_found():
    random, errors = np.random.default_rng(0), []
    for _ in range(DRAWS):
        try:
            errors.append(true_error(guarantee(*draw(random, 2000), BASE_ERROR / 2)))
        except UnreachableTargetError:
            continue
    exceeded = np.sum(np.array(errors) > BASE_ERROR / 2)
    print(f"found {len(errors)}, exceeded {exceeded}, mean error {np.mean(errors):.3f}")
    assert len(errors) >= 0.9 * DRAWS
    assert exceeded <= 0.065 * DRAWS


def test_the_guarantee_holds_where_every_threshold_just_misses_it():
    random, granted = np.random.default_rng(1), 0
    for _ in range(200):
        try:
            guarantee(random.random(2000), random.random(2000) < 0.1001, 0.1)
            granted += 1
        except UnreachableTargetError:
            continue
    assert granted <= 0.065 * 200


def test_a_refusal_says_what_would_work():
    confidence, wrong = draw(np.random.default_rng(0), 300)
    with pytest.raises(UnreachableTargetError, match="would take about") as caught:
        guarantee(confidence, wrong, 0.06)
    best = float(str(caught.value).split("--max-error ")[1].split(". ")[0])
    assert 0 <= guarantee(confidence, wrong, best) <= 1
    with pytest.raises(UnreachableTargetError):
        guarantee(confidence, wrong, best - 0.001)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"recall": 95}, "write 0.95"), ({"recall": 0.9, "coverage": 0.8}, "only one")],
)
def test_a_mistaken_target(options, advice):
    with pytest.raises(UsageError, match=advice):
        choose_target(TargetOptions(**options), None)
