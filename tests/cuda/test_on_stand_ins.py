"""The CUDA back end with no GPU: the real provider, over libraries that compute nothing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sircplus.backends.choice import default_workers
from sircplus.backends.cuda import backend
from sircplus.backends.onnx_runtime import ort
from tests.support.docs import ROOT
from tests.support.processes import Server, wait_until

COMMAND = [sys.executable, "-m", "tests.cuda.stand_ins"]
CUDA = "CUDAExecutionProvider"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The variables under which a program finds them."""
    if not all(map(shutil.which, ("g++", "nvcc"))) or CUDA not in ort.get_available_providers():
        pytest.skip("the stand-ins need g++, nvcc's headers and onnxruntime-gpu")
    folder = tmp_path_factory.mktemp("stand-ins")
    build = Path(__file__).parent / "stand_in/build.sh"
    subprocess.run(["bash", build, sys.executable, folder], check=True)
    return {"STAND_INS": str(folder), "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture(scope="module")
def half_bundle(calibrate_digits):
    return calibrate_digits(precision="fp16", device="cpu", recipe="paper")


def run(command, variables):
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def observe(bundle, variables):
    result = run([sys.executable, "-m", "tests.cuda.observe", bundle], variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def recorded(stand_ins, half_bundle):
    return observe(half_bundle, stand_ins)


@pytest.fixture(scope="module")
def unrecorded(stand_ins, half_bundle):
    return observe(half_bundle, stand_ins | {"STAND_IN_BAD_REPLAY": "1"})


@pytest.fixture(params=["recorded", "unrecorded"])
def seen(request):
    return request.getfixturevalue(request.param)


def test_fp16_takes_the_tensor_cores_and_fp32_does_not(seen):
    assert (seen["fp16"]["tensor_cores"], seen["fp32"]["tensor_cores"]) == (True, False)


def test_no_request_waits_with_the_gil_or_for_the_whole_device(seen):
    for counts in seen.values():
        assert counts["waits"] >= 70
        assert counts["waits_holding_gil"] == counts["device_waits"] == 0


def test_no_batch_size_is_planned_after_the_warm_up(seen):
    for counts in seen.values():
        assert counts["plans"] == 0 < counts["earlier_plans"]


def test_the_network_and_the_scoring_are_on_cuda(recorded):
    for counts in recorded.values():
        assert {provider for _, provider in counts["placed"]} == {CUDA}
        assert {"Conv", "Gemm", "TopK", "ReduceL2"} <= {node for node, _ in counts["placed"]}


def test_a_recording_is_used_only_if_it_replays_rightly(recorded, unrecorded):
    assert recorded["fp16"]["launches"] == 0 < recorded["fp16"]["replays"]
    assert unrecorded["fp16"]["replays"] == 0 < unrecorded["fp16"]["launches"]


def test_a_card_without_code_is_named_as_the_cause(stand_ins, half_bundle, digits):
    variables, image = stand_ins | {"STAND_IN_NO_CODE": "1"}, digits / "samples/clean/digit-0.png"
    demanded = run([*COMMAND, "predict", half_bundle, image, "--device", "cuda"], variables)
    assert demanded.returncode == 2
    assert "has no code for this card" in demanded.stderr
    assert "alibrate" not in demanded.stderr

    automatic = run([*COMMAND, "predict", half_bundle, image], variables)
    assert automatic.returncode == 0
    assert "CANNOT BE USED" in automatic.stderr
    assert "has no code for this card" in automatic.stderr
    assert "1 accepted" in automatic.stderr


def test_a_gpu_that_is_not_there_is_refused(stand_ins, half_bundle, digits):
    result = run([*COMMAND, "predict", half_bundle, digits, "--device", "cuda:2"], stand_ins)
    assert result.returncode == 2
    assert "there is no GPU 2" in result.stderr


@pytest.mark.parametrize(("device", "taken"), [("auto", [0, 0, 1]), ("cuda:1", [1, 1, 1])])
def test_workers_take_the_gpus_in_turn_unless_one_is_named(stand_ins, half_bundle, device, taken):
    options = ("--workers", 3, "--device", device)
    with Server(half_bundle, *options, command=COMMAND, env=stand_ins) as server:

        def loaded():
            return [line for line in server.log if line["message"] == "Loaded the bundle"]

        wait_until(lambda: len(loaded()) == 3)
        assert sorted(line["index"] for line in loaded()) == taken
        assert {(line["device"], line["precision"]) for line in loaded()} == {("cuda", "fp16")}


def predict_on_cuda(bundle, digits, variables, *options):
    image = digits / "samples/clean/digit-0.png"
    return run([*COMMAND, "predict", bundle, image, "--device", "cuda", *options], variables)


def test_a_bundle_without_fp16_says_how_to_get_it(stand_ins, bundle, digits):
    result = predict_on_cuda(bundle, digits, stand_ins)
    assert result.returncode == 0
    assert "--precision fp16" in result.stderr


def test_fp16_that_no_overflow_check_has_seen_is_not_served(
    stand_ins, half_bundle, digits, tmp_path
):
    unchecked = shutil.copytree(half_bundle, tmp_path / "bundle")
    manifest = json.loads((unchecked / "manifest.json").read_text())
    del manifest["provenance"]["half_range_checked"]
    (unchecked / "manifest.json").write_text(json.dumps(manifest))

    automatic = predict_on_cuda(unchecked, digits, stand_ins)
    assert "Using fp32" in automatic.stderr
    assert "never checked for overflow" in automatic.stderr
    assert predict_on_cuda(unchecked, digits, stand_ins, "--precision", "fp16").returncode == 2


def test_the_default_workers_fit_the_cores_and_both_memories(monkeypatch):
    def workers(device, cores, host_gigabytes, *gpu_gigabytes):
        gpus = [size << 30 for size in gpu_gigabytes]
        monkeypatch.setattr(backend, "device_memories", lambda: gpus)
        monkeypatch.setattr(backend, "available_cores", lambda: cores)
        monkeypatch.setattr(backend, "available_memory", lambda: host_gigabytes << 30)
        return default_workers(device)

    assert workers("cuda", 64, 512, 80, 16) == 8
    assert workers("cuda:1", 64, 512, 80, 16) == 4
    assert workers("cuda", 64, 12, 80) == 4
    assert workers("cuda", 1, 2, 2) == 1
    assert workers("cuda", 2, 512, 80, 80, 80) == 3
    assert workers("cpu", 64, 512, 80) == 1
