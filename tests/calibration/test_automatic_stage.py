import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models import ResNet50_Weights

from sircplus import SelectiveClassifier
from sircplus.bundle.manifest import Prices, Target
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.bundle.stored_scores import CalibrationRows, StoredScores
from sircplus.errors import UsageError
from sircplus_calibration import evaluate, recalibrate, retarget
from sircplus_calibration.fitting.members.graph import Graph
from sircplus_calibration.fitting.members.kernel_head import Embedded, FittedHead
from sircplus_calibration.fitting.speed.automatic import (
    debiased_ranks,
    held_out_ranks,
    unlearned_classes,
)
from sircplus_calibration.fitting.speed.cascade import is_imagenet
from sircplus_calibration.fitting.thresholds.exit import HELD_OUT_RANK, choose_exit
from sircplus_calibration.fitting.thresholds.operating_point import warn_if_cascade_is_slower
from sircplus_calibration.run_log import RunLog
from tests.support.models import export


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Random features of 16 × 16 colour pixels, where the digit model takes 32 × 32 grey ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten())
    return export(model, (3, 16, 16), tmp_path_factory.mktemp("encoder") / "small.onnx")


@pytest.fixture
def automatic(calibrate_digits, encoder, monkeypatch):
    """Calibrates as if the digit model took that many milliseconds."""
    timed = Graph.timed

    def run(milliseconds=1000, **changes):
        def slowed(graph, backend):
            is_main = graph.network.head  # the encoders have none
            return replace(graph, milliseconds=milliseconds) if is_main else timed(graph, backend)

        monkeypatch.setattr(Graph, "timed", slowed)
        return calibrate_digits(fast_model="auto", fast_checkpoint=encoder, **changes)

    return run


def answers_for(bundle, folder):
    paths = sorted(folder.glob("*/*"))
    answers = list(SelectiveClassifier.load(bundle, device="cpu").predict_many(paths))
    right = [a.prediction.label == path.parent.name for a, path in zip(answers, paths, strict=True)]
    return np.array(right), *np.array([(a.accepted, a.stage == 0) for a in answers]).T


@pytest.mark.parametrize("labelled", [True, False])
def test_it_builds_a_stage_that_keeps_the_quality(automatic, bundle, digits, tmp_path, labelled):
    train, changes = digits / "train", {"precision": "int8"}
    if not labelled:
        changes = {"train": tmp_path / "pile", "precision": "fp32"}
        changes["train"].mkdir()
        for number, path in enumerate(sorted(train.glob("*/*"))):
            shutil.copy(path, changes["train"] / f"{number}.png")
    cascade = automatic(**changes)
    right, accepted, early = answers_for(cascade, digits / "test")
    right_alone, accepted_alone, _ = answers_for(bundle, digits / "test")
    assert early.mean() > 0.3
    assert (accepted & right).mean() >= (accepted_alone & right_alone).mean() - 0.02
    assert (accepted & ~right).mean() <= (accepted_alone & ~right_alone).mean() + 0.01

    # The head in the graph gives what the head that was fitted in NumPy gave.
    opened = Bundle.open(cascade)
    promised = opened.manifest.operating_points[changes["precision"]].expected.early_exit_rate
    assert answers_for(cascade, digits / "val")[2].mean() == pytest.approx(promised.value, abs=0.02)
    evaluate(cascade, id=digits / "test", html=tmp_path / "report.html")
    assert retarget(cascade, out=tmp_path / "moved", recall=0.8).manifest.id != opened.manifest.id
    renewed = recalibrate(cascade, val=digits / "test", out=tmp_path / "renewed")
    first = renewed.scores(renewed.manifest.stages[0].variants["fp32"])
    assert np.isfinite(first.validation[HELD_OUT_RANK]).all()


def test_a_second_opinion_sees_early_answers_too(automatic, small_onnx, encoder, digits, tmp_path):
    for name, start in (("examples", 0), ("unseen", 1)):
        (tmp_path / name / "turned").mkdir(parents=True)
        for number, path in enumerate(sorted((digits / "train").glob("[237]/*"))[start::4]):
            Image.open(path).rotate(90).save(tmp_path / name / f"turned/{number}.png")
    bundle = automatic(
        model=small_onnx,
        input_size=8,
        second_opinion=encoder,
        outliers=tmp_path / "examples",
        precision="int8",
    )
    manifest = read_manifest(bundle)
    for point in manifest.operating_points.values():
        assert ["second_vote" in v.recipe.score_names for v in manifest.variants(point)] == [1, 1]
    assert answers_for(bundle, tmp_path / "unseen")[1].mean() < 0.2


def test_with_a_class_missing_every_early_ood_image_counts_as_a_loss(automatic, digits, tmp_path):
    train = shutil.copytree(digits / "train", tmp_path / "train")
    shutil.rmtree(train / "8")
    bundle = Bundle.open(automatic(train=train))
    ranks = bundle.scores(bundle.manifest.stages[0].variants["fp32"]).validation[HELD_OUT_RANK]
    early = bundle.manifest.operating_points["fp32"].expected.early_exit_rate.value
    assert (ranks[:, 0] > 1 - early).mean() < 0.025
    assert not ranks[:, 1].any()
    assert "such as '8'" in " ".join(bundle.manifest.provenance.notes)


def test_a_head_has_not_learned_a_class_that_is_absent_rare_or_hidden_in_another():
    labels = np.repeat([0, 1, 3, 4], [200, 200, 9, 30])
    centres = 10 * np.eye(8)[np.where(labels == 4, 0, labels)]
    rows = centres + np.random.default_rng(0).normal(size=centres.shape)
    head = FittedHead(Embedded(np.arange(len(rows)), rows, labels), 5)
    assert unlearned_classes(head).tolist() == [2, 3, 4]


def test_only_imagenet_in_its_own_order_gets_a_published_classifier():
    names, log = list(ResNet50_Weights.DEFAULT.meta["categories"]), RunLog()
    assert is_imagenet(names, log)
    names[71], names[105] = names[105], names[71]
    assert not is_imagenet(names, log)
    assert "2 class(es), such as 'koala'" in log.notes[0]


def test_a_cascade_that_has_become_the_slower_is_pointed_out(automatic, caplog):
    bundle = Bundle.open(automatic(precision="fp32"))
    warn_if_cascade_is_slower(bundle)
    assert "save time" not in caplog.text
    bundle.manifest.provenance.milliseconds_per_image["fast-fp32.onnx"] = 999
    warn_if_cascade_is_slower(bundle)
    assert "save time" in caplog.text


def test_a_dear_mistake_holds_the_exit_back():
    labels = (np.arange(1000) == 800).astype(int)
    rows = CalibrationRows(np.arange(1000), labels, np.zeros(1000, bool), np.arange(0))
    ood = {"confidence": np.full(9, -1.0), "predicted": np.zeros(9, int)}
    fast, main = (
        StoredScores({"confidence": np.arange(1000.0), "predicted": said}, ood, {})
        for said in (0 * labels, labels)
    )
    target, prices = (
        Target(kind="coverage", value=0.95),
        Prices(wrong=5, review=1, missing={1: 100}),
    )
    assert choose_exit(fast, main, rows, target) < 200
    assert choose_exit(fast, main, rows, target, prices) > 800


def test_a_stage_that_saves_nothing_is_dropped(automatic):
    manifest = read_manifest(automatic(milliseconds=1e-6))
    assert len(manifest.stages) == 1
    assert "--fast-model auto was dropped" in " ".join(manifest.provenance.notes)


def test_it_needs_images_to_learn_from(automatic):
    with pytest.raises(UsageError, match="learns your classes from --train"):
        automatic(train=None)


def test_held_out_classes_rank_low_only_where_the_encoder_tells_them_apart():
    random, labels = np.random.default_rng(0), np.arange(400) % 4
    ranks = []
    for separation in (0, 10):
        rows = separation * np.eye(8)[labels] + random.normal(size=(400, 8))
        images = Embedded(np.arange(400), rows, labels)
        head = FittedHead(images.rows(slice(200)), 4)
        ranks.append(held_out_ranks(head, images.rows(slice(200, None)), np.ones(200, bool)).mean())
    assert ranks == pytest.approx([0.5, 0], abs=0.06)


def test_a_main_model_is_believed_only_where_it_refuses_every_held_out_image():
    encoder = np.linspace(0.8, 0.1, 8)
    assert debiased_ranks(np.full(8, 0.01), encoder) == pytest.approx(np.full(8, 0.01))
    one_passes = np.array([0, 0, 0, 0, 0, 0, 0, 0.6])
    assert debiased_ranks(one_passes, encoder) == pytest.approx([0.35, 0.3, 0.25, 0, 0, 0, 0, 0.6])
    assert debiased_ranks(encoder, encoder / 2) == pytest.approx(encoder)


@pytest.mark.parametrize("kind", ["synthetic", "real", "held out"])
def test_each_kind_of_unknown_image_can_hold_the_exit_back(kind):
    random, labels = np.random.default_rng(0), np.zeros(1000, int)
    rows = CalibrationRows(np.arange(1000), labels, np.zeros(1000, bool), np.arange(0))

    def columns(mean):
        return {"confidence": random.normal(mean, 1, 1000), "predicted": labels}

    def early_share(fooled):
        main = StoredScores(columns(0), columns(-9), {}, columns(-9))
        means = {name: 0 if name == fooled else -9 for name in ("synthetic", "real")}
        ranks = random.uniform(0.8, 1, 1000) if fooled == "held out" else np.full(1000, 0.001)
        validation = columns(0) | {HELD_OUT_RANK: np.c_[ranks, np.full(1000, 0.001)]}
        fast = StoredScores(validation, columns(means["synthetic"]), {}, columns(means["real"]))
        lowest = choose_exit(fast, main, rows, Target(kind="recall", value=0.95))
        return (validation["confidence"] >= (np.inf if lowest is None else lowest)).mean()

    assert early_share(None) > 0.85
    assert early_share(kind) < 0.1
