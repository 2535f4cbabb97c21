"""The second opinion's head and weight, on embeddings that are drawn at random."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from sircplus.arrays import unit_rows
from sircplus.bundle.stored_scores import UNLABELLED as OUTLIER
from sircplus.scores.recipe import NEARNESS, VOTE, ScoreTable
from sircplus_calibration.fitting.confidence.weighing import (
    Trial,
    informed,
    neutral_lift,
    opinion_secondaries,
    unknown_stake,
)
from sircplus_calibration.fitting.members.kernel_head import (
    Embedded,
    FittedHead,
    bank_images,
    evenly_by_class,
)
from sircplus_calibration.fitting.second_opinion import held_out_classes
from sircplus_calibration.inputs import Images


def draw(counts, seed):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    rows = unit_rows(np.eye(24)[labels] + 0.3 + random.normal(0, 0.25, (len(labels), 24)))
    return Embedded(random.integers(1 << 62, size=len(labels)), np.float32(rows), labels)


def test_scores_match_scikit_learn_and_a_bank_row_is_left_out():
    bank, queries = draw([12, 12, 12, 6], 0), draw([4, 4, 4], 1)
    labels, answers = bank.labels, queries.labels
    labels[labels == 3] = OUTLIER
    head = FittedHead(bank, 3)
    known = bank.features[labels != OUTLIER]
    width = np.mean(1 - known @ known.T)
    targets = np.where(labels[:, None] == OUTLIER, -0.25, labels[:, None] == range(3))

    def expected(used, row, answer):
        model = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / width)
        votes = model.fit(bank.features[used], targets[used]).predict([row])[0]
        return votes[answer], (bank.features[used & (labels == answer)] @ row).max(), votes.argmax()

    def assert_same(images, predicted, wanted):
        votes, nearness, best = zip(*wanted, strict=True)
        scores = head.opinion(images, predicted)
        np.testing.assert_allclose([scores[VOTE], scores[NEARNESS]], [votes, nearness], atol=1e-4)
        assert tuple(head.votes(images).argmax(axis=1)) == best

    places = np.arange(len(labels))
    pairs = zip(queries.features, answers, strict=True)
    assert_same(queries, answers, [expected(places >= 0, *pair) for pair in pairs])
    assert_same(
        bank, places % 3, [expected(places != at, bank.features[at], at % 3) for at in places]
    )


def right_rows(head, counts, seed):
    images = draw(counts, seed)
    confidence = np.random.default_rng(seed).normal(size=len(images))
    return ScoreTable(head.opinion(images, images.labels) | {"confidence": confidence})


@pytest.mark.parametrize("rows", [3, 5, 20])
def test_a_rare_class_keeps_its_recall(rows):
    usual, recalls = [2, 200, 200, 200], []
    for seed in range(0, 15, 3):
        head = FittedHead(draw([rows, *usual[1:]], seed), 4)
        right, rare = right_rows(head, usual, seed + 1), right_rows(head, [300, 0, 0, 0], seed + 2)
        added = opinion_secondaries(right, 4)
        recalls.append(np.mean(informed(rare, added) >= np.quantile(informed(right, added), 0.05)))
    assert np.mean(recalls) >= 0.9


@pytest.mark.parametrize("rows", [0, 1])
def test_a_class_that_the_bank_lacks_is_decided_as_without_a_second_opinion(rows):
    head = FittedHead(draw([rows, 100, 100], 0), 3)
    usual = right_rows(head, [0, 200, 200], 1)
    added = opinion_secondaries(usual, 4)
    head.tensors["lift"][~head.covered] = neutral_lift(usual, 4)
    lacking = right_rows(head, [500, 0, 0], 2)
    before = lacking["confidence"] >= np.quantile(usual["confidence"], 0.05)
    after = informed(lacking, added) >= np.quantile(informed(usual, added), 0.05)
    assert not before.all()
    assert (before == after).all()


def trial(mistakes, unknown, stake=0.5):
    """Unit normal columns. The arguments shift the opinion's two in those sets."""
    random = np.random.default_rng(0)

    def table(count, shift):
        columns = {name: random.normal(shift, 1, count) for name in (VOTE, NEARNESS)}
        return ScoreTable(columns | {"confidence": random.normal(-bool(count < 900), 1, count)})

    return Trial(table(900, 0), table(300, mistakes), table(300, unknown), stake)


def test_only_an_opinion_that_tells_something_is_kept():
    assert trial(0, 0).best_weight() is None
    assert trial(-3, -3).best_weight() == 4


def test_it_does_not_pay_for_unknown_images_with_mistakes():
    judged = trial(0.5, -4)
    assert judged.accepted(4).mistakes > judged.accepted(0).mistakes + 0.1
    assert judged.accepted(judged.best_weight()).mistakes <= judged.accepted(0).mistakes + 0.045


def test_a_gain_on_unknown_images_counts_by_their_share():
    assert unknown_stake(0.1, error_rate=1 / 9) == pytest.approx(0.5)
    assert trial(0, -2, unknown_stake(0.3, 0.05)).best_weight()
    assert trial(0, -2, unknown_stake(0.001, 0.3)).best_weight() is None


@pytest.mark.parametrize("classes", [2, 7])
def test_held_out_classes_look_unknown(classes):
    head = FittedHead(draw([60] * classes, 0), classes)
    images, right = draw([40] * classes, 1), right_rows(head, [40] * classes, 1)
    stand_ins = held_out_classes(head, images, np.eye(classes)[images.labels], right)
    assert len(stand_ins[VOTE]) == len(images)
    assert np.median(stand_ins[NEARNESS]) < np.quantile(right[NEARNESS], 0.1)


def test_more_images_change_few_rows_of_the_bank():
    def bank(numbers):
        paths = [Path(f"{number}.jpg") for number in numbers]
        return set(bank_images(Images(paths, np.array(numbers) % 5), 2000).paths)

    assert len(bank(range(5010)) - bank(range(10, 5010))) <= 10


def test_the_bank_takes_small_classes_whole():
    labels = np.repeat([0, -1, 1, 2], [500, 50, 7, 90])
    chosen = evenly_by_class(labels, 107)
    assert np.bincount(labels[chosen]).tolist() == [50, 7, 50]
    assert len(set(chosen)) == 107
