import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sircplus.errors import UsageError
from sircplus_calibration.fitting.confidence.recipes import PAPER_RECIPE, fit_combination
from sircplus_calibration.fitting.members.training import Sample, Scatter, TrainingSums, check_width
from tests.support.scoring import Fitted


@given(
    st.lists(st.lists(st.integers(-30, 30), min_size=1, max_size=9), min_size=1), st.integers(1, 12)
)
def test_the_bank_is_each_class_s_and_then_all_lowest_hashes_however_they_arrive(parts, capacity):
    sample, quota = Sample(1, capacity, capacity // 4), capacity // 4
    for part in map(np.array, parts):
        sample.offer(part, np.int64(part > 20), part[:, None])
    seen = sorted({digest for part in parts for digest in part})
    first = [d for d in seen if d <= 20][:quota] + [d for d in seen if d > 20][:quota]
    expected = sorted([*first, *(d for d in seen if d not in first)][:capacity])
    assert sample.rows.ravel().tolist() == expected
    assert sample.classes.tolist() == [digest > 20 for digest in expected]


def test_what_is_kept_does_not_grow_with_the_rows():
    def kept_bytes(batches):
        random = np.random.default_rng(0)
        tracemalloc.start()
        sums = TrainingSums(4, 64, bank_size=100)
        for _ in range(batches):
            features = random.random((32, 64), np.float32)
            sums.add(random.integers(0, 2**62, 32), features[:, :4], features, np.zeros(32, int))
        assert sums.finish().count == 32 * batches
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    few, many = kept_bytes(32), kept_bytes(320)
    assert many < 1.3 * few


@pytest.mark.parametrize("count", [3, 19, 20, 100])
def test_the_spectrum_is_that_of_a_singular_value_decomposition(count):
    rows = np.random.default_rng(0).normal(3, 1, (count + 1, 40))
    scatter = Scatter(40)
    for part in np.array_split(rows[1:], 3):
        scatter.add(part)
    values, axes = scatter.spectrum([rows[0]], [np.sqrt(len(rows)) * rows.mean(axis=0)])
    _, singular, expected = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    np.testing.assert_allclose(values, singular[:count] ** 2)
    np.testing.assert_allclose(abs(np.vecdot(axes, expected[:count])), 1)


def test_few_rows_of_many_features_need_no_square_matrix():
    random = np.random.default_rng(0)
    tracemalloc.start()
    weight, features = random.normal(size=(3, 9000)), random.random((30, 9000))
    fit = Fitted(weight, np.zeros(3), features, np.arange(30) % 3).fit
    assert all(fit.statistics[group] for group in fit.groups)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9000**2


def test_too_many_images_for_the_width_are_refused():
    check_width("net", 8192, 10**7)
    check_width("net", 21_632, 3_102)
    with pytest.raises(UsageError, match=r"21,632 features.*at most 3,102 images"):
        check_width("net", 21_632, 3_103)


def test_a_rare_class_is_familiar_to_the_paper_recipe():
    random = np.random.default_rng(0)
    centres = 4 * np.eye(5, 32) + 1

    def draw(counts):
        labels = np.repeat(np.arange(5), counts)
        return centres[labels] + random.normal(0, 0.3, (len(labels), 32)), labels

    fitted = Fitted(np.eye(5, 32), np.zeros(5), *draw([8, 1000, 1000, 1000, 1000]))
    usual = fitted.batch(draw([1, 125, 125, 125, 125])[0])
    recipe = fit_combination(PAPER_RECIPE, usual, usual.parameters)
    threshold = np.quantile(recipe.apply(usual)["confidence"], 0.05)
    rare = recipe.apply(fitted.batch(draw([200, 0, 0, 0, 0])[0]))["confidence"]
    assert (rare >= threshold).mean() >= 0.75
