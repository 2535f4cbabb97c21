import subprocess
import sys

import numpy as np
import pytest

from sircplus import SelectiveClassifier
from sircplus.backends.base import Demand, Engine, InSlices, Turn
from sircplus.backends.cpu import CpuBackend
from sircplus.errors import UsageError
from tests.support.scoring import assert_algebra_is_right


@pytest.mark.parametrize(("rows", "length"), [(300, 48), (2400, 512)], ids=["full", "shortlist"])
def test_the_algebra_matches_brute_force(rows, length):
    assert_algebra_is_right(CpuBackend(), rows, length)


def test_a_cpu_gives_few_images_all_its_cores_and_many_images_one_each():
    cpu = CpuBackend(threads=4)
    assert cpu.turn(Demand(waiting=2, admitted=3, busy_lanes=0, seconds_per_image=1)).exclusive
    assert cpu.turn(Demand(waiting=8, admitted=8, busy_lanes=0, seconds_per_image=1)) == Turn(2)
    assert cpu.turn(Demand(waiting=1, admitted=2, busy_lanes=1, seconds_per_image=1)) == Turn(1)


@pytest.mark.parametrize(("seconds", "images"), [(1, 4), (0.0049, 10), (0.0001, 32)])
def test_a_quick_model_gets_larger_batches(seconds, images):
    assert CpuBackend(threads=2).turn(Demand(200, 200, 1, seconds)) == Turn(images)


@pytest.mark.parametrize(("most_pixels", "sizes"), [(0, [1] * 7), (18, [3, 2, 2]), (42, [7])])
def test_slices_keep_the_order_and_the_limit(most_pixels, sizes):
    seen = []

    class Echo(Engine):
        def _run(self, pixels):
            seen.append(len(pixels))
            return [pixels[:, 0, 0], pixels[:, 1, 2]]

    pixels = np.arange(7 * 6).reshape(7, 2, 3, 1)
    logits, features = InSlices(Echo(), most_pixels).run(pixels)
    assert seen == sizes
    assert (logits.ravel().tolist(), features[-1, 0]) == (list(range(0, 42, 6)), 41)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:one", "cpu:0", "auto:1", ""])
def test_a_mistyped_device_is_refused(bundle, device):
    with pytest.raises(UsageError, match="not a device: write auto, cpu, cuda, or cuda:N"):
        SelectiveClassifier.load(bundle, device=device)


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    program = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(watch)
import sircplus_calibration.jobs.calibrate
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["1"]
