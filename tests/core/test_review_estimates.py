"""The audit's intervals and the alert's bound, on streams whose true error is known."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from sircplus.review.estimates import Sample, error_floor, is_unknown, is_wrong
from sircplus.review.folder import Label, StoredImage
from sircplus.review.layout import Missed

RIGHT, WRONG, UNKNOWN = Label("cat"), Label("dog"), Label(None)
STREAMS, FOLDER = 1000, Path()


def stored(label, probability=1.0, decision="accept", day=1):
    key = f"202603{day:02}T000000-0"
    return StoredImage(key, FOLDER, None, probability, "one", decision, "cat", None, label)


def stream(seed, fills):
    """Its true error, and a folder's view of it. The error and the share kept each change once,
    the first day's images get more labels, and callers complain of a third of the mistakes."""
    random, answers = np.random.default_rng(seed), 10_000

    def changing(before, after):
        return np.where(np.arange(answers) < random.uniform(0.1, 0.9) * answers, before, after)

    wrong = random.random(answers) < changing(*np.exp(random.uniform(-5, -1, 2)))
    probability = changing(*random.choice([0.02, 0.05, 0.1], 2))
    labelled = random.random(answers) < changing(*sorted(random.uniform(0.1, 0.9, 2))[::-1])
    complained = wrong & (random.random(answers) < 1 / 3)
    kept = np.flatnonzero(random.random(answers) < probability)
    room = int(len(kept) * random.uniform(0.5, 1)) if fills else len(kept)
    images = [
        stored(
            (RIGHT, WRONG)[int(wrong[n])]
            if labelled[n]
            else (None, Label("dog", volunteered=True))[int(complained[n])],
            probability[n],
        )
        for n in kept[:room]
    ]
    dropped = float((1 / probability[kept[room:]]).sum())
    missed = Missed(bundle_id="one", decision="accept", until="", answers=dropped)
    return wrong.mean(), Sample.of(images, [missed])


@pytest.mark.parametrize("fills", [False, True])
def test_the_interval_covers_the_true_error(fills):
    found = [(truth, s.share(is_wrong)) for truth, s in (stream(n, fills) for n in range(STREAMS))]
    covered = np.mean([rate.low <= truth <= rate.high for truth, rate in found])
    width = np.median([rate.high - rate.low for _, rate in found])
    bias = np.mean([rate.value - truth for truth, rate in found])
    print(f"covered {covered:.1%}, median width {width:.1%}, bias {bias:+.2%}")
    assert covered >= 0.93
    if not fills:  # an interval from 0 to 1 would cover too
        assert width < 0.12
        assert abs(bias) < 0.005


@pytest.mark.parametrize(("wrong", "count"), [(0, 20), (1, 30), (12, 400), (50, 100), (10, 10)])
def test_equal_weights_give_wilsons_interval(wrong, count):
    labels = np.random.default_rng(0).permutation(count) < wrong
    rate = Sample.of([stored(WRONG if each else RIGHT, 0.02) for each in labels]).share(is_wrong)
    expected = binomtest(wrong, count).proportion_ci(method="wilsoncc")
    assert (rate.value, rate.low, rate.high) == pytest.approx((wrong / count, *expected), abs=1e-6)


def test_rejected_images_weigh_less_and_unlabelled_ones_widen_the_interval():
    accepted = [stored(UNKNOWN if n < 2 else RIGHT, 0.02) for n in range(18)]  # 900 answers
    rejected = [stored(UNKNOWN if n < 5 else RIGHT, 0.25, "reject") for n in range(25)]  # 100
    half = [image if n % 2 else image._replace(label=None) for n, image in enumerate(rejected)]
    assert Sample.of(accepted + half).share(is_unknown).value == pytest.approx(0.1 + 0.1 * 2 / 12)
    unlabelled = Sample.of(accepted + [image._replace(label=None) for image in rejected])
    assert unlabelled.unseen_share == pytest.approx(0.1)
    seen = unlabelled.share_seen(is_unknown)
    assert unlabelled.share(is_unknown).high == pytest.approx(0.9 * seen.high + 0.1)


def test_images_stored_after_the_labelling_are_unseen():
    sample = Sample.of([stored(RIGHT), stored(None)] * 100 + [stored(None)] * 49)
    assert sample.unseen == 50


def test_the_labels_that_it_asks_for_settle_the_promise():
    def sample(count):
        return Sample.of([stored(WRONG if n % 50 == 49 else RIGHT) for n in range(count)])

    needed = 100 + sample(100).labels_to_settle(is_wrong, 0.04)
    assert sample(needed + 50 - needed % 50).share(is_wrong).high < 0.04
    assert sample(needed - 50 - needed % 50).share(is_wrong).high > 0.04
    assert sample(100).labels_to_settle(is_wrong, 0.02) is None
    assert sample(100).labels_to_settle(is_wrong, 0.5) == 0


def alerts(seed, error, promise=0.05, labels=500):
    """Whether it ever fires. Only a mistake can raise the floor, so it is checked after each."""
    random = np.random.default_rng(seed)
    wrong, shares = random.random(labels) < error, random.choice([0.02, 0.04], 3)
    images = [
        stored(WRONG if each else RIGHT, shares[n * 3 // labels], day=1 + n * 3 // labels)
        for n, each in enumerate(wrong)
    ]
    return any(error_floor(images[: n + 1]) > promise for n in np.flatnonzero(wrong))


def test_the_alert_is_seldom_false_and_seldom_misses():
    streams = int(os.environ.get("SIRCPLUS_TEST_STREAMS", 60))
    false, true = (np.mean([alerts(n, error) for n in range(streams)]) for error in (0.05, 0.15))
    print(f"fired in {false:.1%} of streams at the promise, and {true:.1%} at three times that")
    assert false <= 0.05
    assert true >= 0.9


def test_a_long_good_past_does_not_hide_a_bad_day():
    past = [stored(WRONG if n % 50 == 0 else RIGHT, day=1 + n // 200) for n in range(5000)]
    today = [stored(WRONG if n % 4 == 0 else RIGHT, day=28) for n in range(100)]
    assert error_floor(past) < 0.02
    assert 0.05 < error_floor(past + today) < 0.25
