"""What only a real GPU can show. `make test-gpu` runs these."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import timm
import torch

from sircplus import SelectiveClassifier
from sircplus.backends.choice import open_backend
from sircplus.backends.cpu import CpuBackend
from sircplus_calibration.graph.precision import in_fp16
from tests.calibration.test_models import imported
from tests.support.processes import Server
from tests.support.scoring import assert_algebra_is_right

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    return open_backend("cuda")


@pytest.fixture(scope="module")
def images(digits):
    return sorted((digits / "test").glob("*/*"))


@pytest.fixture(scope="module")
def cpu_bundle(calibrate_digits):
    return calibrate_digits(precision="fp16", device="cpu")


def confidences(answers):
    return [answer.confidence for answer in answers]


@pytest.mark.parametrize(("rows", "length"), [(300, 48), (2400, 512)], ids=["full", "shortlist"])
def test_the_algebra_matches_brute_force(gpu, rows, length):
    assert_algebra_is_right(gpu, rows, length)


def test_fp32_gives_the_cpus_answers_at_any_batch_size_from_any_thread(cpu_bundle, images):
    on_cpu, on_gpu = (
        SelectiveClassifier.load(cpu_bundle, device=device, precision="fp32")
        for device in ("cpu", "cuda")
    )
    expected = confidences(on_cpu.predict_batch(images[:140]))
    with ThreadPoolExecutor(8) as threads:
        batches = threads.map(lambda size: on_gpu.predict_batch(images[size : 2 * size]), range(71))
        for size, answers in enumerate(batches):
            assert confidences(answers) == pytest.approx(expected[size : 2 * size], abs=1e-3)


@pytest.mark.parametrize("calibrated_on", ["cpu", "cuda"])
def test_fp16_is_served_and_decides_as_fp32_does(calibrate_digits, images, calibrated_on):
    bundle = calibrate_digits(precision="fp16", device=calibrated_on)
    exact = SelectiveClassifier.load(bundle, device="cpu", precision="fp32").predict_batch(images)
    with Server(bundle, "--device", "cuda", "--workers", 2) as server:
        model = server.client.get("/v1/model").json()
        served = [server.predict(path).json()["decision"] for path in images]
    assert (model["device"], model["precision"]) == ("cuda", "fp16")
    assert np.mean([a.decision == b for a, b in zip(exact, served, strict=True)]) >= 0.99


def test_bundles_load_and_unload_beside_a_running_one(cpu_bundle, images):
    running, done = SelectiveClassifier.load(cpu_bundle, device="cuda"), threading.Event()
    expected = confidences(running.predict_batch(images[:9]))

    def keep_running():
        while not done.is_set():
            assert confidences(running.predict_batch(images[:9])) == expected

    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(keep_running)
        try:
            for _ in range(3):
                loaded = SelectiveClassifier.load(cpu_bundle, device="cuda")
                assert confidences(loaded.predict_batch(images[:9])) == pytest.approx(expected)
                del loaded
                gc.collect()
        finally:
            done.set()
        beside.result()


def test_a_graph_with_a_step_on_the_host_still_gives_the_right_outputs(gpu, caplog):
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (uint8[n, 2, 2, 1] pixels) => (float[n, 4] logits, float[n, 4] features) {
            values = Cast<to = 1>(pixels)
            features = Flatten(values)
            logits = Hardmax(features)
        }""").SerializeToString()
    pixels = np.random.default_rng(0).integers(256, size=(5, 2, 2, 1), dtype=np.uint8)
    with caplog.at_level("INFO", "sircplus"):
        logits, features = gpu.engine(graph).run(pixels)
    assert "cannot be recorded" in caplog.text
    np.testing.assert_array_equal(features, pixels.reshape(5, 4))
    np.testing.assert_array_equal(logits, np.eye(4)[features.argmax(axis=1)])


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_other_families_are_recorded_and_give_the_cpus_outputs(gpu, name, caplog):
    caplog.set_level("INFO", "sircplus")
    torch.manual_seed(0)
    network = imported(timm.create_model(name), input_size=160, resize=160, mean=0.5, std=0.25)
    pixels = np.random.default_rng(0).integers(256, size=(3, 160, 160, 3), dtype=np.uint8)
    expected = CpuBackend().engine(network.graph).run(pixels).features
    for graph, tolerance in ((network.graph, 1e-4), (in_fp16(network, pixels), 2e-2)):
        found = gpu.engine(graph).run(pixels).features
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
    assert "cannot be recorded" not in caplog.text
