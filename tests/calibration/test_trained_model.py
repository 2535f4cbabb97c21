"""The model that is served must be the one that was trained."""

import argparse
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from sircplus import SelectiveClassifier
from sircplus.errors import UsageError
from sircplus_calibration import calibrate
from sircplus_calibration.data.checks import Claim, check_claim
from sircplus_calibration.data.datasets import read_dataset
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.samples.independence import find_independent
from sircplus_calibration.fitting.samples.screening import choose_hold_out
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.run_log import RunLog
from sircplus_calibration.sources.input_options import resolve_setup
from sircplus_calibration.sources.loading import load_source
from sircplus_calibration.trial.search import settle
from tests.support.processes import sircplus

NAMES = ["red", "green", "blue"]
MEAN, STD = (0.25, 0.5, 0.75), (0.125, 0.25, 0.5)
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PUBLISHED = {"input_size": (3, 32, 32), "crop_pct": 1.0, "interpolation": "bilinear", **IMAGENET}


@pytest.fixture(scope="module")
def weights():
    return timm.create_model("test_resnet", num_classes=3).state_dict()


@pytest.fixture
def saved(tmp_path):
    def load(content, model="timm:test_resnet"):
        torch.save(content, tmp_path / "best.pt")
        return load_source(model, tmp_path / "best.pt")

    return load


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def setup_of(source, **given):
    return resolve_setup(source.name, source.declared, InputOptions(**given))


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


RECORDED_BY = {
    "timm": {
        "args": argparse.Namespace(
            img_size=None, input_size=[3, 96, 96], crop_pct=0.75, mean=MEAN, std=STD,
            eval_metric="top1",
        ),
        "metric": 82.0,
    },
    "torchvision": {
        "args": argparse.Namespace(train_crop_size=64, val_crop_size=96, val_resize_size=128),
        "transform": torchvision.transforms.Compose([torchvision.transforms.Normalize(MEAN, STD)]),
        "acc1": np.float64(82),
    },
    "lightning": {
        "hyper_parameters": AttributeDict(crop_size=96, image_size=128),
        "datamodule_hyper_parameters": AttributeDict(mean=torch.tensor(MEAN), std=list(STD)),
        "callbacks": {
            "ModelCheckpoint{'monitor': 'val/acc'}": {
                "monitor": "val/acc",
                "best_model_score": torch.tensor(0.82),
            }
        },
    },
    "home-made": {
        "config": {"data": {"train": {"img_size": 64}, "val": {"img_size": 96, "resize": 128}}},
        "mean": 255 * np.array(MEAN),
        "std": 255 * np.array(STD, np.float32),
        "metrics": {"mean": 0.3, "std": 0.1},
        "train_acc": 0.99,
        "best_acc": 0.82,
    },
}  # fmt: skip


@pytest.mark.parametrize("script", RECORDED_BY)
def test_what_a_checkpoint_records_is_used(saved, weights, script):
    source = saved({"state_dict": weights} | RECORDED_BY[script])
    used = setup_of(source).preprocessing
    assert (used.size, used.resize, used.mean, used.std) == ((96, 96), (128, 128), MEAN, STD)
    assert source.declared.accuracy == pytest.approx(0.82)
    assert setup_of(source, input_size=64, mean=0.5).preprocessing.size == (64, 64)


@pytest.mark.parametrize(
    "record",
    [
        {"class_to_idx": {"blue": 2, "green": 1, "red": 0}},
        {"idx_to_class": {2: "blue", 0: "red", 1: "green"}},
        {"classes": np.array(NAMES)},
        {"meta": {"dataset_meta": {"classes": tuple(NAMES)}}},
    ],
)
def test_recorded_classes(saved, weights, record):
    assert saved({"model": weights} | record).class_entries(3) == NAMES


def test_the_metadata_of_safetensors(weights, tmp_path):
    metadata = {"img_size": "96", "classes": json.dumps(NAMES), "format": "pt"}
    safetensors.torch.save_file(weights, tmp_path / "best.safetensors", metadata)
    source = load_source("timm:test_resnet", tmp_path / "best.safetensors")
    assert (source.declared.size, source.class_entries(3)) == ((96, 96), NAMES)


def test_records_that_disagree_or_measure_something_else_are_not_used(saved, weights):
    args = argparse.Namespace(img_size=96, eval_metric="loss")
    source = saved({"model": weights, "args": args, "cfg": {"img_size": 64}, "metric": 0.4})
    assert source.declared.size == saved(weights).declared.size
    assert source.declared.accuracy is None


@pytest.mark.parametrize(("levels", "net"), [("", "net."), ("0.", "1."), ("normalize._", "")])
def test_a_wrappers_normalization(saved, weights, levels, net):
    buffers = {"mean": torch.tensor(MEAN).view(1, 3, 1, 1), "std": torch.tensor(STD)}
    source = saved(prefixed(levels, buffers) | prefixed(net, weights))
    used = setup_of(source).preprocessing
    assert (used.mean, used.std) == (MEAN, STD)
    with pytest.raises(UsageError, match="normalizes its input itself"):
        settle(source, InputOptions(mean=0, std=1), [], np.empty(0, int), RunLog())


EMA_BY = {
    "timm": lambda w, ema: {"state_dict": w, "state_dict_ema": ema},
    "torchvision": lambda w, ema: {
        "model": w,
        "model_ema": prefixed("module.", ema) | {"n_averaged": torch.tensor(9)},
    },
    "lightning": lambda w, ema: {"state_dict": prefixed("ema.module.", ema) | prefixed("net.", w)},
    "ema-pytorch": lambda w, ema: {
        "model": w,
        "ema": prefixed("online_model.", w) | prefixed("ema_model.", ema),
    },
    "torch-ema": lambda w, ema: {
        "model": w,
        "ema": {"shadow_params": [v for k, v in ema.items() if k.endswith(("weight", "bias"))]},
    },
}


@pytest.mark.parametrize("script", EMA_BY)
def test_ema_weights_are_named_and_can_be_selected(saved, weights, script):
    source = saved(EMA_BY[script](weights, weights | {"fc.bias": weights["fc.bias"] + 1}))
    image = np.zeros((1, 3, 32, 32), np.float32)
    plain, ema = (source.switched(on, None).observe(image).outputs for on in (False, True))
    np.testing.assert_allclose(ema - plain, 1, atol=1e-5)
    assert setup_of(source, ema=True).ema
    settle(source, InputOptions(), [], np.empty(0, int), log := RunLog())
    assert "--ema selects them" in log.notes[-1]


@pytest.mark.parametrize("option", ["ema", "transform_input"])
def test_a_choice_that_the_model_lacks_is_refused(saved, weights, option):
    with pytest.raises(UsageError, match=option.replace("_", "-")):
        setup_of(saved(weights), **{option: True})


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noise with more of one colour: its folder, files, labels, and pixels in 0..1."""
    folder, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    labels = np.arange(150) % 3
    pixels = random.integers(0, 160, (150, 32, 32, 3)) + 20 * np.eye(3)[labels, None, None]
    paths = [folder / NAMES[label] / f"{number}.png" for number, label in enumerate(labels)]
    for path, image in zip(paths, pixels.astype(np.uint8), strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path)
    return folder, paths, labels, torch.tensor(pixels / 255).float().permute(0, 3, 1, 2)


def fit_head(head, features, labels):
    """The nearest class mean, as a linear layer."""
    centre = features.mean(0)
    means = torch.stack([features[labels == label].mean(0) for label in range(3)]) - centre
    means, scale = means.detach(), 9 / means.square().sum(1).mean()
    head.weight.data = scale * means
    head.bias.data = -scale * (means @ centre + means.square().sum(1) / 2).detach()


def colour_net():
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    net.pretrained_cfg = PUBLISHED
    return net


def trained_on(inputs, labels):
    net = colour_net()
    fit_head(net[2], inputs.mean((2, 3)), labels)
    net[2].weight.data[0] += 30  # so that an offset common to the channels matters too
    net[2].bias.data[0] -= 90 * inputs.mean()
    return net


def normalize(pixels, mean, std):
    return torchvision.transforms.functional.normalize(pixels, mean, std)


def settled(source, colours, **given):
    verdict = settle(source, InputOptions(**given), *colours[1:3], log := RunLog())
    return verdict, log


def test_the_normalization_is_found(colours):
    source = load_source(trained_on(colours[3], colours[2]))
    verdict, log = settled(source, colours)
    assert (verdict.setup.preprocessing.mean, verdict.setup.preprocessing.std) == (
        (0,) * 3,
        (1,) * 3,
    )
    assert "Took --mean 0,0,0 --std 1,1,1 in place of" in log.notes[0]
    assert len(verdict.spent) == 75
    assert settled(source, colours, **IMAGENET)[0].setup.preprocessing.mean == IMAGENET["mean"]


def test_the_channel_order_is_found_unless_it_is_given(colours):
    source = load_source(trained_on(colours[3].flip(1), colours[2]))
    source.declared = replace(source.declared, mean=[0], std=[1], certain=frozenset({"levels"}))
    assert settled(source, colours)[0].setup.preprocessing.bgr
    assert not settled(source, colours, bgr=False)[0].setup.preprocessing.bgr


def test_a_right_assumption_stays_and_costs_one_block_of_images(colours, monkeypatch):
    source, read = load_source(trained_on(normalize(colours[3], **IMAGENET), colours[2])), set()
    monkeypatch.setattr(
        "sircplus_calibration.trial.sample.decode",
        lambda path, preprocessing: read.add(path) or preprocessing.apply(Image.open(path)),
    )
    verdict, log = settled(source, colours)
    assert (verdict.setup, len(verdict.spent), len(read)) == (setup_of(source), 0, 32)
    assert log.warnings == []


def test_given_levels_that_are_clearly_worse_than_the_models_own_stop(colours):
    source = load_source(trained_on(normalize(colours[3], **IMAGENET), colours[2]))
    with pytest.raises(UsageError, match=r"--mean 0.485,0.456,0.406 .* clearly better"):
        settled(source, colours, mean=0, std=1)
    unlabelled = (None, colours[1], np.full(150, -1))
    assert "Unless your training" in settled(source, unlabelled, mean=0, std=1)[1].warnings[0]


def test_better_ema_weights_are_served_with_the_recorded_classes(colours, tmp_path):
    folder, paths, labels, pixels = colours
    good = trained_on(normalize(pixels, **IMAGENET), labels).state_dict()
    raw = good | {"2.bias": good["2.bias"] + torch.tensor([0, 0, -30])}
    torch.save({"state_dict": raw, "state_dict_ema": good, "classes": NAMES}, tmp_path / "best.pt")
    options = {"val": folder, "out": tmp_path / "out", "recipe": "paper", "precision": "fp32"}
    calibrate(colour_net(), checkpoint=tmp_path / "best.pt", **options)
    answers = SelectiveClassifier.load(tmp_path / "out").predict_many(paths)
    assert [answer.prediction.label for answer in answers] == [p.parent.name for p in paths]


@pytest.mark.parametrize("transform_input", [False, True])
def test_googlenet_is_built_as_it_was_trained(saved, colours, transform_input):
    torch.manual_seed(0)
    net = torchvision.models.GoogLeNet(3, False, transform_input, init_weights=False)
    inputs, head, net.fc = normalize(colours[3], **IMAGENET), net.fc, nn.Identity()
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.3)
            nn.init.constant_(layer.bias, 0.5)
    with torch.no_grad():
        fit_head(head, net(inputs), colours[2])
    net.fc = head
    source = saved(net.state_dict(), "torchvision:googlenet")
    verdict, _ = settled(source, colours, input_size=32, resize="squash", bgr=False, **IMAGENET)
    assert verdict.setup.transform_input == transform_input


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("published", [32, 224])
def test_the_size_of_training_is_found(digit_net, digits, published, labelled):
    source, val = load_source(digit_net), read_dataset(digits / "val")
    source.declared = replace(source.declared, size=(published, published))
    labels = np.array([int(label) if labelled else -1 for label in val.labels])
    given = InputOptions(mean=1, std=1, resize="squash")
    assert settle(source, given, val.paths, labels, RunLog()).setup.preprocessing.size == (32, 32)


def test_labels_tell_the_size_where_there_are_no_batch_norms(digit_net, digits):
    folded = nn.Sequential(*digit_net)
    for at in (0, 3, 6):
        folded[at] = nn.utils.fuse_conv_bn_eval(digit_net[at], digit_net[at + 1])
        folded[at + 1] = nn.Identity()
    source, val = load_source(folded), read_dataset(digits / "val")
    source.declared = replace(source.declared, size=(96, 96))
    given, labels = InputOptions(mean=1, std=1, resize="squash"), np.array(val.labels, int)
    assert settle(source, given, val.paths, labels, RunLog()).setup.preprocessing.size == (32, 32)


def test_images_that_chose_the_preprocessing_are_not_held_out():
    random = np.random.default_rng(0)
    digests, spent = random.permutation(200), random.permutation(200)[:90]
    sketches, labels = random.normal(size=(200, 16)), np.zeros(200, int)
    features = Features(np.arange(200), digests, sketches, np.zeros((200, 2)), np.zeros((200, 2)))
    independence = find_independent(features, labels)
    held_out = choose_hold_out(features, independence, spent)
    assert held_out.sum() == 100
    assert not np.isin(independence.kept[held_out], spent).any()


def test_the_recorded_accuracy_is_a_cross_check():
    right = np.arange(500) < 325
    with pytest.raises(UsageError, match=r"65.0% .* records 82.0%.* assume --input-size 224"):
        check_claim(right, Claim(0.82, "--input-size 224"), RunLog())
    check_claim(right, Claim(0.82), log := RunLog())
    check_claim(right, Claim(0.67, "--input-size 224"), log)
    assert ["records 82.0%" in warning for warning in log.warnings] == [True]


def test_a_recorded_size_is_only_the_first_candidate(digit_net, digits, tmp_path):
    torch.save({"model": digit_net.state_dict(), "input_size": 128}, tmp_path / "best.pt")
    source, val = load_source(digit_net, tmp_path / "best.pt"), read_dataset(digits / "val")
    given, labels = InputOptions(mean=1, std=1, resize="squash"), np.array(val.labels, int)
    assert source.declared.size == (128, 128)
    assert settle(source, given, val.paths, labels, RunLog()).setup.preprocessing.size == (32, 32)


def test_so_are_recorded_levels(colours, saved):
    net = trained_on(colours[3], colours[2])
    source = saved({"model": net.state_dict(), "mean": MEAN, "std": STD}, colour_net())
    assert source.declared.mean == MEAN
    assert settled(source, colours)[0].setup.preprocessing.mean == (0, 0, 0)


@pytest.mark.parametrize(
    "record",
    [
        {"resize": [96, 96]},
        {"resize": [96, 96], "input_size": 512},
        {"resize": 128, "crop_size": 96, "train": {"resize": [128, 128]}},
        {"resize": [96, 128], "crop_size": [72, 96]},
        {"resize": 96, "img_size": 96},
    ],
)
def test_a_recorded_resize_means_what_it_does_in_torchvision(saved, weights, record):
    picture = Image.linear_gradient("L").rotate(90).resize((300, 200)).convert("RGB")
    crop = record.get("crop_size", 96)
    steps = torchvision.transforms.Resize(record["resize"]), torchvision.transforms.CenterCrop(crop)
    expected = np.asarray(torchvision.transforms.Compose(steps)(picture), int)
    used = setup_of(saved({"model": weights, "config": record})).preprocessing
    assert np.abs(used.apply(picture) - expected).max() <= 2


def test_the_summary_ends_by_asking_for_a_crop_that_the_images_leave_open(colours, tmp_path):
    net = trained_on(normalize(colours[3], **IMAGENET), colours[2])
    wide = [(Image.open(path).resize((48, 32)), path.parent.name) for path in colours[1]]
    options = {"val": wide, "classes": NAMES, "out": tmp_path / "out", "precision": "fp32"}
    calibrate(net, **options)
    last = sircplus("inspect", tmp_path / "out").stdout.splitlines()[-1]
    assert last.startswith("Question: Did training stretch each image to 32 × 32, or crop")
    assert "uses --resize 32." in last
    assert "--resize squash" in last
    assert "Did training stretch" in (tmp_path / "out/report.html").read_text()
    assert not calibrate(net, resize="squash", **options).manifest.provenance.question


def test_other_trainers_files_say_how_to_export_them(saved, tmp_path):
    body = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
    head = [nn.Identity(), nn.Flatten(), nn.BatchNorm1d(8), *[nn.Identity()] * 5, nn.Linear(8, 3)]
    with pytest.raises(UsageError, match=r"fastai's layout.*torch.onnx.export"):
        saved({"model": nn.Sequential(body, nn.Sequential(*head)).state_dict()})
    with pytest.raises(UsageError, match=r"Ultralytics.*format=onnx"):
        saved({"model": None, "kind": "ultralytics.nn.tasks"})
    with pytest.raises(UsageError, match=r"Ultralytics.*format=onnx"):
        load_source(tmp_path / "best.pt")


def test_a_transformer_keeps_the_size_that_its_weights_fit(saved):
    net = timm.create_model("test_vit", num_classes=3)
    source = saved({"model": net.state_dict(), "input_size": 512}, "timm:test_vit")
    assert source.declared.size == net.patch_embed.img_size


def test_a_squash_before_a_crop_can_be_given_as_it_is_printed(saved, weights):
    source = saved({"model": weights, "resize": [128, 128], "crop_size": 96})
    assert setup_of(source).as_options()["crop"] == "--resize squash:128"
    assert setup_of(source, resize="squash:128") == setup_of(source)
