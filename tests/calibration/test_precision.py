import copy
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from sircplus import SelectiveClassifier
from sircplus.backends.cpu import CpuBackend
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.decision import Rule
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.execution import extraction
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.members.training import TopClasses
from sircplus_calibration.fitting.speed import precision
from sircplus_calibration.graph.int8 import Quantizer
from sircplus_calibration.graph.int8_weights import equalize
from sircplus_calibration.graph.network import build_network
from sircplus_calibration.sources.torch_source import TorchSource
from tests.support.models import export


def top_classes(digests, probabilities):
    logits = np.log(probabilities)
    return TopClasses.of(
        Features(np.arange(len(digests)), np.array(digests), logits, logits, logits)
    )


def test_a_changed_answer_costs_the_probability_that_it_gives_up():
    exact = top_classes([7, 8, 9], [[0.5, 0.45, 0.05], [0.1, 0.2, 0.7], [0.8, 0.1, 0.1]])
    other = top_classes([9, 8, 7, 1], [[0.4, 0.3, 0.3], [0.9, 0.05, 0.05], *[[0.2, 0.7, 0.1]] * 2])
    assert exact.regret(other) == pytest.approx([0.05, 0.6, 0])


@pytest.mark.parametrize(("lost", "gained", "drops"), [(0.02, 0.018, 0), (0.07, 0.01, 1)])
def test_luck_drops_no_sound_variant_and_saves_no_harmful_one(lost, gained, drops):
    chances = [lost, gained, 1 - lost - gained]
    splits = np.random.default_rng(0).choice([1, -1, 0], (1000, 700), p=chances)
    assert np.mean(list(map(precision.is_harm, splits))) == pytest.approx(drops, abs=0.01)


def test_a_worse_order_of_confidence_is_harm_and_a_lower_threshold_is_not():
    truth, confidence = (np.arange(100) < 20).astype(int), np.arange(100.0)

    def decisions(confidence, threshold):
        return Rule(threshold).decide([{"confidence": confidence, "predicted": 0 * truth}])

    exact, more = decisions(confidence, 20), precision.more_accepted_mistakes
    assert not more(exact, decisions(confidence, 5), truth).any()
    assert more(exact, decisions(confidence[::-1], 20), truth).sum() == 20


@pytest.mark.parametrize(("size", "sensitive"), [(300, False), (3e7, True)])
def test_a_large_channel_is_shrunk_or_else_its_layer_stays_in_fp32(
    calibrate_digits, digit_net, digits, tmp_path, size, sensitive
):
    # The same function, but one channel is so large that it leaves the others no levels.
    spread, gather = nn.Conv2d(1, 3, 1, bias=False), nn.Conv2d(3, 1, 1, bias=False)
    spread.weight.data = torch.tensor([1.0, 1, size]).view(3, 1, 1, 1)
    gather.weight.data = torch.tensor([0.5, 0.5, 0]).view(1, 3, 1, 1)
    model = nn.Sequential(spread, gather, copy.deepcopy(digit_net))
    bundle = calibrate_digits(export(model, (1, 32, 32), tmp_path / "net.onnx"), precision="int8")

    assert ("too sensitive" in " ".join(read_manifest(bundle).provenance.notes)) == sensitive
    paths, answers = sorted((digits / "test").glob("*/*")), []
    for name in ("fp32", "int8"):
        classifier = SelectiveClassifier.load(bundle, device="cpu", precision=name)
        answers.append([answer.prediction.label for answer in classifier.predict_many(paths)])
    assert np.equal(*answers).mean() > 0.98


class Tangled(nn.Module):
    """Streams that may be equalized, and others that a factor would change."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(6, 6, 3, padding=1, groups=g) for g in (1, 6, 2, 1))
        self.stem, self.single, self.last = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 1, 1), nn.Linear(6, 4)
        for layer in (self.stem, *self.layers):
            layer.weight.data[1] *= 30

    def forward(self, images):
        dense, depthwise, grouped, final = self.layers
        stream = nn.functional.max_pool2d(self.stem(images).relu(), 2)
        stream = stream + depthwise(stream)
        broadcast = grouped(stream) + self.single(stream)
        return self.last(final(dense(broadcast).sin() + 1).relu().mean((2, 3)))


def test_equalizing_changes_weights_and_no_output():
    torch.manual_seed(0)
    view = Preprocessing(size=(8, 8), resize=(8, 8), mean=(0.5,) * 3, std=(0.5,) * 3)
    network = build_network(TorchSource(Tangled()), view, view)
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    model = onnx.load_from_string(network.graph)
    equalize(model, network.exact_nodes, pixels)
    assert model.SerializeToString() != network.graph
    before, after = (
        CpuBackend().engine(graph).run(pixels).features
        for graph in (network.graph, model.SerializeToString())
    )
    assert after == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize(("max_drift", "reason"), [(0.01, "too much"), (9, "less accurate")])
def test_a_harmful_precision_is_dropped_with_a_note(
    calibrate_digits, monkeypatch, max_drift, reason
):
    # Ranges learned from nearly blank images clip every real one.
    monkeypatch.setattr(
        precision, "Quantizer", lambda n, images, folder: Quantizer(n, images // 32 + 248, folder)
    )
    monkeypatch.setattr(precision, "_STRETCHES_IN_FP32", ())
    monkeypatch.setattr(precision, "Fidelity", partial(precision.Fidelity, max_drift=max_drift))
    manifest = read_manifest(calibrate_digits(precision="int8", cache=None))
    assert list(manifest.operating_points) == ["fp32"]
    assert reason in " ".join(manifest.provenance.notes)
    assert "int8" not in " ".join(manifest.provenance.warnings)


def test_ten_more_images_are_all_that_a_rerun_computes(
    calibrate_digits, digits, tmp_path, monkeypatch
):
    sets = {name: shutil.copytree(digits / name, tmp_path / name) for name in ("train", "val")}
    options = {"precision": "int8", "cache": tmp_path / "cache", **sets}
    first = Bundle.open(calibrate_digits(**options))
    for number, path in enumerate(sorted((digits / "test").glob("*/*"))[::30][:10]):
        folder = sets["val" if number % 3 else "train"] / path.parent.name
        shutil.copy(path, folder / f"!{number}.png")

    decoded, decode = [], extraction.decode_views
    monkeypatch.setattr(
        extraction, "decode_views", lambda p, *a: decoded.append(p.name) or decode(p, *a)
    )
    second = Bundle.open(calibrate_digits(**options))
    assert sorted(decoded) == sorted(2 * [f"!{number}.png" for number in range(10)])
    assert first.read("main-int8.onnx") == second.read("main-int8.onnx")

    for path in sets["val"].glob("*/*"):
        Image.open(path).rotate(5, fillcolor=255).save(path)
    other_images = Bundle.open(calibrate_digits(**options))
    assert first.read("main-int8.onnx") != other_images.read("main-int8.onnx")
