"""Real models on real photographs, through the commands and HTTP."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import read_manifest
from tests.support.docs import code_blocks, run_shell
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
    paths = sorted((data / "imagenet/test").glob("*/*"))[::3]  # all would take minutes
    ours = SelectiveClassifier.load(resnet_bundle, precision="fp32").predict_many(paths)
    predicted = [answer.prediction.class_index for answer in ours]
    model = timm.create_model("resnet50.tv_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        theirs = [int(model(transform(Image.open(p).convert("RGB"))[None]).argmax()) for p in paths]
    agreement = np.mean(np.equal(predicted, theirs))
    print(f"agreement {agreement:.2%}")
    assert agreement >= 0.995


@pytest.fixture(scope="module")
def fruit_model(data):
    """It was fine-tuned at 128 pixels."""
    model = timm.create_model("resnet18", num_classes=28)
    model.load_state_dict(safetensors.torch.load_file(data / "fruit/model.safetensors"))
    return model


def fruit_recall(server, data):
    classes = sorted(path.name for path in (data / "fruit/train").iterdir())
    return recall(over_http(server, data / "fruit/test"), classes)


def test_the_readmes_commands_on_a_checkpoint_keep_the_recall(fruit_model, data, tmp_path):
    weights = torch.nn.DataParallel(fruit_model).state_dict()
    # 512 is the width of its head.
    torch.save({"state_dict": weights, "input_size": 512}, tmp_path / "best.pt")
    (tmp_path / "data").symlink_to(data / "fruit")
    shutil.copy(min((data / "fruit/test/Banana").iterdir()), tmp_path / "photo.jpg")
    _, own_model, request = code_blocks("README.md", "sh")
    *_, calibrate, serve = own_model.splitlines()
    run_shell(calibrate, tmp_path)
    assert read_manifest(tmp_path / "bundle").preprocessing.size == (128, 128)
    with Server(tmp_path / serve.removeprefix("sircplus serve ")) as server:
        answer = json.loads(run_shell(request.replace("8080", str(server.port)), tmp_path))
        assert 0.92 <= fruit_recall(server, data) <= 0.98
    (shown,) = map(json.loads, code_blocks("README.md", "json"))
    assert shown.keys() <= answer.keys()
    assert shown["prediction"]["label"] == answer["prediction"]["label"]


def test_an_onnx_file_with_validation_images_alone_keeps_the_recall(fruit_model, data, tmp_path):
    model = export(fruit_model, (3, 128, 128), tmp_path / "fruit.onnx", dynamic=False)
    options = ["--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225", "--resize=146"]
    options += ["--interpolation=bicubic", "--precision=fp32"]
    options += ["--val", data / "fruit/val", "--out", tmp_path / "b"]
    sircplus("calibrate", "--model", model, *options)
    with Server(tmp_path / "b") as server:
        assert 0.92 <= fruit_recall(server, data) <= 0.98


def test_a_second_opinion_refuses_defects_that_the_model_never_saw(data, tmp_path):
    steel = data / "steel"
    for name in ("train", "val"):
        for path in sorted((steel / name).glob("*/*"))[::2]:
            (tmp_path / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / name / path.parent.name)
    options = ["--model=timm:mobilenetv2_100", "--checkpoint", steel / "model.safetensors"]
    options += ["--input-size=128", "--resize=146", "--second-opinion=auto"]
    options += ["--train", tmp_path / "train", "--val", tmp_path / "val", "--out", tmp_path / "b"]
    sircplus("calibrate", *options)
    classifier = SelectiveClassifier.load(tmp_path / "b", device="cpu")
    assert classifier.opinion.files.graph == "opinion-int8.onnx"
    unknown, known = (
        np.mean([answer.accepted for answer in classifier.predict_many(paths)])
        for paths in (steel.glob("outliers/*/*"), sorted(steel.glob("val/*/*"))[1::2])
    )
    assert unknown <= 0.2 < 0.88 <= known  # the model alone accepts about half of them
