"""Real models on real photographs, through the commands and HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from benchmarks.fruit_model import ARCHITECTURE, train_fruit_model
from sircplus import SelectiveClassifier
from tests.support.models import export
from tests.support.processes import Server, sircplus


def over_http(server, folder):
    paths = sorted(folder.glob("*/*"))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(paths, (r.json() for r in pool.map(server.predict, paths)), strict=True))


def recall(answers, classes):
    right = [
        a
        for path, a in answers.items()
        if classes[a["prediction"]["class_index"]] == path.parent.name
    ]
    assert len(right) > len(answers) / 2
    share = np.mean([answer["decision"] == "accept" for answer in right])
    print(f"recall {share:.1%}")
    return share


@pytest.fixture(scope="module")
def synsets(data):
    return [line.split()[0] for line in (data / "imagenet/synsets.txt").read_text().splitlines()]


@pytest.fixture(scope="module")
def resnet_server(resnet_bundle):
    with Server(resnet_bundle) as server:
        yield server


def test_resnet50_keeps_its_recall_and_refuses_outliers(resnet_server, data, synsets):
    assert 0.92 <= recall(over_http(resnet_server, data / "imagenet/test"), synsets) <= 0.98
    by_set = {}
    for path, answer in over_http(resnet_server, data / "imagenet/ood").items():
        by_set.setdefault(path.parent, []).append(answer["decision"] == "accept")
    accepted = np.mean([np.mean(decisions) for decisions in by_set.values()])
    print(f"OOD accepted {accepted:.1%}")
    assert len(by_set) == 4
    assert accepted <= 0.22


def test_every_interface_and_batch_gives_one_confidence(resnet_server, resnet_bundle, data):
    paths = sorted((data / "photos").iterdir())[:20]
    listed = sircplus("predict", resnet_bundle, *paths, "--format", "jsonl").stdout.splitlines()
    files = [("file", path.read_bytes()) for path in paths]
    classifier = SelectiveClassifier.load(resnet_bundle)
    expected = [classifier.predict(path).confidence for path in paths]
    for answers in (
        map(json.loads, listed),
        (resnet_server.predict(path).json() for path in paths),
        resnet_server.client.post("/v1/predict/batch", files=files).json()["results"],
    ):
        assert [answer["confidence"] for answer in answers] == pytest.approx(expected, abs=1e-3)

    validation = sorted((data / "imagenet/val").glob("*/*"))[::12]
    stored = classifier.stages[0].stored.validation["confidence"]
    for answer in classifier.predict_many(validation):
        assert np.abs(stored - answer.confidence).min() < 1e-4 * max(1, abs(answer.confidence))


def test_one_photo_gets_one_confidence_in_every_lossless_form(resnet_server, data, tmp_path):
    photo, exif = Image.open(min((data / "photos").iterdir())).convert("RGB"), Image.Exif()
    exif[274] = 6
    photo.save(tmp_path / "plain.bmp")
    for suffix in ("png", "tiff", "webp"):
        photo.save(tmp_path / f"plain.{suffix}", lossless=True)
        photo.transpose(Image.Transpose.ROTATE_90).save(
            tmp_path / f"turned.{suffix}", exif=exif, lossless=True
        )
    assert (
        len({resnet_server.predict(path).json()["confidence"] for path in tmp_path.iterdir()}) == 1
    )


def test_fp32_agrees_with_timms_own_pipeline(resnet_bundle, data):
    paths = sorted((data / "imagenet/test").glob("*/*"))
    ours = SelectiveClassifier.load(resnet_bundle, precision="fp32").predict_many(paths)
    predicted = [answer.prediction.class_index for answer in ours]
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        theirs = [int(model(transform(Image.open(p).convert("RGB"))[None]).argmax()) for p in paths]
    agreement = np.mean(np.equal(predicted, theirs))
    print(f"agreement {agreement:.2%}")
    assert agreement >= 0.995


def test_validation_images_alone_keep_the_recall(data, synsets, tmp_path):
    val = data / "imagenet/val"
    sircplus("calibrate", "--model", "timm:resnet50.tv_in1k", "--val", val, "--out", tmp_path / "b")
    with Server(tmp_path / "b") as server:
        assert 0.92 <= recall(over_http(server, data / "imagenet/test"), synsets) <= 0.98


@pytest.fixture(scope="module")
def fruit_model(data):
    return train_fruit_model(data / "fruit/train")


@pytest.mark.parametrize("form", ["checkpoint", "onnx"])
def test_a_users_own_model_keeps_the_recall(fruit_model, data, form, tmp_path):
    if form == "checkpoint":
        torch.save(
            {"state_dict": torch.nn.DataParallel(fruit_model).state_dict()}, tmp_path / "best.pt"
        )
        model = [f"timm:{ARCHITECTURE}", "--checkpoint", tmp_path / "best.pt"]
    else:
        model = [export(fruit_model, (3, 224, 224), tmp_path / "fruit.onnx", dynamic=False)]
        model += ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225", "--resize", "235", "--interpolation", "bicubic"]
    fruit = data / "fruit"
    sircplus(
        "calibrate",
        "--model",
        *model,
        "--train",
        fruit / "train",
        "--val",
        fruit / "val",
        "--out",
        tmp_path / "b",
    )
    with Server(tmp_path / "b") as server:
        classes = sorted(path.name for path in (fruit / "train").iterdir())
        assert 0.92 <= recall(over_http(server, fruit / "test"), classes) <= 0.98
