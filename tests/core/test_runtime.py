"""The CPU's and the GPU's way of working agree. Without a GPU, both run on the CPU provider."""

import subprocess
import sys

import numpy as np
import pytest

from sircplus import SelectiveClassifier
from sircplus.backends.choice import open_backend
from sircplus.backends.cpu import CpuBackend
from sircplus.bundle.reading import Bundle
from tests.support.scoring import Fitted


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerated(request):
    return open_backend("cuda") if request.param == "cuda" else pytest.skip("needs CUDA")


def clustered(rows, length, seed):
    centres = np.random.default_rng(0).random((40, length)) ** 4
    noise = np.random.default_rng(seed).random((rows, length)) ** 4
    return centres[np.arange(rows) % 40] + 0.5 * noise


@pytest.mark.parametrize(("rows", "length"), [(300, 48), (2400, 512)], ids=["full", "shortlist"])
def test_both_backends_match_brute_force(accelerated, rows, length):
    train, query = clustered(rows, length, 1), clustered(50, length, 2)
    weight = np.random.default_rng(3).normal(size=(40, length))
    fitted = Fitted(weight, np.ones(40), train, np.arange(rows) % 40)
    assert ("axes" in fitted.statistics["bank"]) == (length == 512)

    bank, directions = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (train, query))
    distances = np.array([np.sort(np.square(bank - row).sum(axis=1))[4] for row in directions])
    origin = -np.linalg.pinv(weight) @ np.ones(40)
    outside = np.linalg.svd(train - origin, full_matrices=False)[2][length // 2 :]
    residuals = np.linalg.norm((query - origin) @ outside.T, axis=1)
    for backend in (CpuBackend(), accelerated):
        batch = fitted.batch(query, backend, neighbours=5)
        np.testing.assert_allclose(batch["knn"], -distances, atol=1e-4)
        np.testing.assert_allclose(batch["residual"], -residuals, rtol=1e-4)


def test_padded_batches_give_the_same_answers(accelerated, bundle, digits):
    images = sorted((digits / "test").glob("*/*"))[:70]
    plain = SelectiveClassifier.load(bundle, device="cpu").predict_batch(images)
    padded = SelectiveClassifier.from_bundle(Bundle.open(bundle), accelerated)
    for size in (1, 3, 8, 9, 70):
        answers = padded.predict_batch(images[:size])
        assert [a.confidence for a in answers] == pytest.approx(
            [a.confidence for a in plain[:size]], abs=1e-3
        )


@pytest.mark.gpu
def test_a_gpu_calibrates_and_serves_fp16(calibrate_digits, digits):
    bundle = calibrate_digits(precision="fp16", device="cuda")
    classifier = SelectiveClassifier.load(bundle, device="cuda")
    assert (classifier.backend.name, classifier.precision) == ("cuda", "fp16")
    assert classifier.predict(digits / "samples/clean/digit-0.png").prediction.label == "0"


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
