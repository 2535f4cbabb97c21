"""A weak digit model for 8 × 8 grey pixels, checked by a tiny encoder for 16 × 16 colour ones."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image, ImageOps
from torch import nn

from sircplus import SelectiveClassifier
from sircplus.backends.cpu import CpuBackend
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.errors import UsageError
from sircplus.images.decoding import decode, decode_views
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration import evaluate, retarget
from sircplus_calibration.execution.extraction import pixel_digest
from sircplus_calibration.fitting.members.encoder import load_encoder
from sircplus_calibration.fitting.second_opinion import AUTOMATIC
from sircplus_calibration.graph.network import normalized
from sircplus_calibration.graph.probes import probe_pixels
from tests.calibration.test_calibration import derived, judge, warnings_of
from tests.support.models import export
from tests.support.processes import Server, sircplus


def random_encoder(length, path):
    """A random projection keeps distances, and near digits are mostly the same digit."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(768, length), nn.Tanh())
    return export(layers, (3, 16, 16), path)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return random_encoder(256, tmp_path_factory.mktemp("encoder") / "encoder.onnx")


@pytest.fixture(scope="module")
def checked(calibrate_digits, small_onnx, encoder):
    def run(**changes):
        return calibrate_digits(
            small_onnx, **{"input_size": 8, "second_opinion": encoder} | changes
        )

    return run


@pytest.fixture(scope="module")
def both(checked):
    return checked(precision="int8")


def test_it_refuses_more_mistakes_and_changes_no_prediction(checked, digits):
    bundle = checked()
    accepted, right, answers = judge(bundle, digits / "test")
    alone, _, own = judge(checked(second_opinion=None), digits / "test")
    assert [answer.top_k for answer in answers] == [answer.top_k for answer in own]
    assert accepted[~right].mean() < 0.5 * alone[~right].mean()
    assert 0.91 <= accepted[right].mean() <= 0.99
    assert list(answers[0].scores) == ["msp", "familiarity", "second_vote", "second_nearness"]
    summary = " ".join(sircplus("inspect", bundle).stdout.split())
    for fact in ("encoder.onnx, at 16×16", "opinion's time", "is kept", "own head gets"):
        assert fact in summary


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_it_serves_the_confidences_that_were_fitted_in_any_batch(both, digits, precision):
    classifier = SelectiveClassifier.load(both, precision=precision)
    assert classifier.opinion.files.graph == f"opinion-{precision}.onnx"
    paths = sorted((digits / "val").glob("*/*"))[::20]
    digests = [pixel_digest(classifier.decode(path)[0]) for path in paths]
    stored = classifier.stages[0].stored.validation["confidence"]
    fitted = dict(zip(classifier.rows.validation.tolist(), stored, strict=True))
    together = classifier.predict_batch(paths)
    for path, digest, answer in zip(paths, digests, together, strict=True):
        assert answer.confidence == pytest.approx(classifier.predict(path).confidence, abs=2e-3)
        assert digest not in fitted or answer.confidence == pytest.approx(fitted[digest], abs=2e-3)
    assert len(fitted.keys() & digests) > 20


def test_the_service_evaluate_and_retarget_agree_with_it(both, checked, digits, tmp_path):
    accepted, right, answers = judge(both, digits / "test")
    with Server(both) as server:
        served = server.predict(min((digits / "test").glob("*/*"))).json()
    assert served["scores"] == pytest.approx(answers[0].scores, abs=1e-4)
    measured = evaluate(
        both, id=digits / "test", ood="noise", noise_images=20, html=tmp_path / "report.html"
    )
    assert measured.at_threshold.recall.value == pytest.approx(accepted[right].mean())
    moved = retarget(both, out=tmp_path / "out", max_error=0.03)
    assert moved.manifest.id == read_manifest(checked(precision="int8", max_error=0.03)).id
    accepted, right, _ = judge(tmp_path / "out", digits / "test")
    assert 1 - right[accepted].mean() <= 0.03


def test_an_encoder_that_computes_otherwise_here_fails_its_probes(both):
    bundle = Bundle.open(both)
    other = bundle.read("opinion-int8.onnx").replace(b"\x04Tanh", b"\x04Relu")
    changed = Bundle(bundle.manifest, {**bundle.sources, "opinion-int8.onnx": other})
    assert SelectiveClassifier.from_bundle(changed, CpuBackend()).precision == "fp32"


def test_an_encoder_that_knows_nothing_is_dropped(checked, tmp_path):
    bundle = checked(second_opinion=random_encoder(1, tmp_path / "blind.onnx"))
    assert "second opinion was dropped" in warnings_of(bundle)
    assert read_manifest(bundle).id == read_manifest(checked(second_opinion=None)).id


def test_with_two_images_a_class_it_is_dropped_before_it_is_loaded(checked, digits, tmp_path):
    train = derived(digits / "train", tmp_path, lambda picture: picture, step=45)
    assert "a typical class has 2" in warnings_of(checked(train=train, second_opinion="timm:none"))


def test_it_sees_what_the_model_cannot_also_in_a_cascade(checked, small_onnx, digits, tmp_path):
    def tinted(picture):  # about the same in grey
        return ImageOps.colorize(
            picture, black=(0, 0, 255), white=(255, 255, 0), mid=(220, 80, 130)
        )

    examples = derived(digits / "train", tmp_path / "examples", tinted, step=30)
    unseen = derived(digits / "test", tmp_path / "unseen", tinted, step=5)
    bundle = checked(outliers=examples, fast_model=small_onnx, precision="int8")
    accepted, right, answers = judge(bundle, digits / "test")
    assert 0.91 <= accepted[right].mean() <= 0.99
    assert any(answer.stage == 0 and "second_vote" in answer.scores for answer in answers)
    assert not judge(bundle, unseen)[0].any()


def test_without_training_images_hold_out_rows_still_shape_nothing(checked, digits, tmp_path):
    options = {"train": None, "classes": list("0123456789")}
    path = checked(**options)
    accepted, right, _ = judge(path, digits / "test")
    assert 0.91 <= accepted[right].mean() <= 0.99
    before = Bundle.open(path)
    rows = before.rows()
    spoiled = set(rows.validation[rows.held_out][::3].tolist())
    for file in (digits / "val").glob("*/*"):
        wrong = pixel_digest(decode(file, before.manifest.preprocessing)) in spoiled
        folder = tmp_path / str((int(file.parent.name) + wrong) % 10)
        folder.mkdir(exist_ok=True)
        shutil.copy(file, folder)
    old, new = before.manifest, read_manifest(checked(val=tmp_path, **options))
    assert new.operating_points["fp32"].expected.accuracy.value < 0.8
    assert old.stages[0].variants["fp32"].recipe == new.stages[0].variants["fp32"].recipe
    assert old.files["opinion-fp32.head.safetensors"] == new.files["opinion-fp32.head.safetensors"]


def test_a_bundles_own_encoder_can_be_given_again(checked, both):
    again = Bundle.open(checked(second_opinion=both / "opinion-fp32.onnx"))
    old, new = (b.tensors("opinion-fp32.head.safetensors") for b in (Bundle.open(both), again))
    np.testing.assert_allclose(old["rows"], new["rows"], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"second_opinion": "dinov2"}, "takes auto, timm:NAME"),
        ({"second_opinion": "timm:dinov2"}, "timm has no model"),
        ({"score": "msp"}, "--second-opinion adds"),
    ],
)
def test_mistakes_are_named(checked, changes, advice):
    with pytest.raises(UsageError, match=advice):
        checked(**changes)


def test_offline_it_says_how_to_give_a_local_encoder(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.fspath(tmp_path))
    with pytest.raises(UsageError, match=r"hf download timm/vit_small.*--second-opinion encoder"):
        load_encoder("auto", AUTOMATIC)


def test_a_timm_folder_becomes_an_encoder(tmp_path):
    shape = {"depth": 1, "embed_dim": 12, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=32, **shape).eval()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    published = {"input_size": [3, 32, 32], "fixed_input_size": True}
    published |= {"mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": shape}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": published}))

    encoder = load_encoder(str(tmp_path), AUTOMATIC)
    pixels = probe_pixels(encoder.preprocessing)
    features = CpuBackend().engine(encoder.network().graph).run(pixels).features
    with torch.inference_mode():
        tokens = model.forward_features(torch.tensor(normalized(pixels, encoder.preprocessing)))
    parts = [
        part / part.norm(dim=1, keepdim=True) for part in (tokens[:, 0], tokens[:, 1:].mean(1))
    ]
    np.testing.assert_allclose(features, np.hstack(parts), atol=1e-4)
    assert encoder.preprocessing.std == (0.25,) * 3


def test_the_second_view_is_the_models_window_in_colour_and_detail(encoder):
    main = Preprocessing(size=(4, 4), resize=(8, 8), channels=1, mean=(0,), std=(1,))
    view = load_encoder(str(encoder), AUTOMATIC).framed_like(main)
    picture = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    first, second = decode_views(Image.fromarray(picture), [main, view])
    assert (first == decode(picture, main)).all()
    assert (second == picture[8:24, 8:24]).all()
