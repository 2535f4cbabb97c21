import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sircplus_calibration.fitting.sums import Sample, TrainingSums


@given(
    st.lists(st.lists(st.integers(-30, 30), min_size=1, max_size=9), min_size=1), st.integers(1, 12)
)
def test_the_bank_is_the_lowest_hashes_however_they_arrive(parts, capacity):
    sample = Sample(np.empty(0, np.int64), np.empty((capacity, 1), np.float32))
    for part in parts:
        sample.offer(np.array(part), np.array(part)[:, None], capacity)
    assert sample.rows.ravel().tolist() == sorted({d for part in parts for d in part})[:capacity]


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
