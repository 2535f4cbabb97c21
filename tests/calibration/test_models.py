"""Importing models and checkpoints: the served graph must give the original's probabilities."""

import argparse
import os
import pickle
import warnings
from collections import OrderedDict, defaultdict, deque
from functools import partial

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from scipy.special import softmax
from torch import nn

from sircplus.backends.cpu import CpuBackend
from sircplus.errors import UsageError
from sircplus_calibration.graph.int8 import Quantizer
from sircplus_calibration.graph.network import build_network
from sircplus_calibration.graph.precision import in_fp16
from sircplus_calibration.sources.architectures import build
from sircplus_calibration.sources.input_options import InputOptions, resolve_preprocessing
from sircplus_calibration.sources.loading import load_source
from tests.support.models import export

PLAIN = {
    "input_size": (12, 20),
    "channels": 3,
    "resize": "squash",
    "mean": (0.4, 0.5, 0.6),
    "std": 0.25,
}
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 12, 20, 3), dtype=np.uint8)
INPUTS = torch.tensor((PIXELS / 255 - PLAIN["mean"]) / 0.25).float().permute(0, 3, 1, 2)


def imported(model, checkpoint=None, **options):
    source = load_source(model, checkpoint)
    preprocessing = resolve_preprocessing(source.name, source.declared, InputOptions(**options))
    return build_network(source, preprocessing, preprocessing)


def run(network, pixels=PIXELS):
    return CpuBackend().engine(network.graph).run(pixels)


def body():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


class Cooled(nn.Module):
    def forward(self, logits):
        return {"logits": logits / 1.7}


HEADS = {
    "linear": lambda: [nn.Flatten(), nn.Dropout(), nn.Linear(8, 4)],
    "softmax": lambda: [nn.Flatten(), nn.Linear(8, 4, bias=False), nn.Softmax(1)],
    "log softmax": lambda: [nn.Flatten(), nn.Linear(8, 4), nn.BatchNorm1d(4), nn.LogSoftmax(1)],
    "convolution": lambda: [nn.Conv2d(8, 4, 1), nn.Flatten()],
    "temperature": lambda: [nn.Flatten(), nn.Linear(8, 4), Cooled()],
}


@pytest.mark.parametrize("head", HEADS)
def test_the_last_linear_layer_is_found(head):
    model = nn.Sequential(body(), *HEADS[head]())
    network = imported(model, **PLAIN)
    assert model.training, "the caller's model must be left as it was"
    logits, features = run(network)
    with torch.no_grad():
        output = model.eval()(INPUTS)
        np.testing.assert_allclose(features, model[0](INPUTS).flatten(1), atol=1e-5)
    output = output["logits"] if head == "temperature" else output
    expected = output if head == "softmax" else output.softmax(1)
    np.testing.assert_allclose(softmax(logits, axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(
        features @ network.head["weight"].T + network.head["bias"], logits, atol=1e-5
    )


def test_one_sigmoid_output_becomes_two_classes():
    model = nn.Sequential(body(), nn.Flatten(), nn.Linear(8, 1), nn.Sigmoid()).requires_grad_(False)
    logits, _ = run(imported(model, **PLAIN))
    np.testing.assert_allclose(softmax(logits, axis=1)[:, 1:], model(INPUTS), atol=1e-5)


def test_an_onnx_file_for_one_batch_size_takes_any(tmp_path):
    model = nn.Sequential(body(), nn.Flatten(), nn.Linear(8, 4)).requires_grad_(False)
    path = export(model, (3, 12, 20), tmp_path / "fixed.onnx", dynamic=False)
    network = imported(path, **PLAIN | {"bgr": True, "mean": (102, 127.5, 153), "std": 63.75})
    np.testing.assert_allclose(
        run(network, PIXELS[..., ::-1].copy()).logits, model(INPUTS), atol=1e-5
    )


def test_an_old_channels_last_uint8_graph(tmp_path):
    text = """
    <ir_version: 4, opset_import: ["": 9]>
    keras (uint8[n, 12, 20, 3] x) => (float[n, 2] y)
    <float[3, 2] w = {0.01, 0, 0, 0.02, -0.01, 0}, float[2] b = {1, 0}> {
        f = Cast<to = 1>(x)
        z = ReduceMean<axes = [1, 2], keepdims = 0>(f)
        m = MatMul(z, w)
        v = Add(m, b)
        y = Softmax(v)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "keras.onnx")
    logits, features = run(imported(tmp_path / "keras.onnx", resize="squash", mean=0, std=1 / 255))
    means = PIXELS.mean(axis=(1, 2))
    np.testing.assert_allclose(features, means, rtol=1e-5)
    np.testing.assert_allclose(logits[:, 0], 0.01 * (means[:, 0] - means[:, 2]) + 1, rtol=1e-4)


def test_a_half_precision_graph_that_gives_its_answer_first(tmp_path):
    text = """
    <ir_version: 8, opset_import: ["": 13]>
    half (float16[1, 3, 12, 20] x) => (int64[1] top, float16[1, 2] y) {
        z = ReduceMean<axes = [2, 3], keepdims = 0>(x)
        y = Gemm(z, w)
        top = ArgMax<axis = 1, keepdims = 0>(y)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, 2, dtype="f2"), "w"))
    onnx.save(model, tmp_path / "half.onnx")
    logits, _ = run(imported(tmp_path / "half.onnx", **PLAIN))
    np.testing.assert_allclose(logits, INPUTS.mean((2, 3))[:, :2], atol=2e-3)


def test_a_bare_onnx_file_asks_for_its_preprocessing(digit_onnx):
    with pytest.raises(UsageError, match=r"(?s)--mean .*--std .*--resize") as caught:
        imported(digit_onnx)
    assert "--input-size" not in str(caught.value)


def test_a_model_without_a_linear_head_is_refused():
    with pytest.raises(UsageError, match=r"last linear layer.*Tanh"):
        imported(nn.Sequential(body(), nn.Flatten(), nn.Linear(8, 4), nn.Tanh()), **PLAIN)


def test_a_graph_that_differs_from_the_original_is_refused():
    class Unfaithful(nn.Module):
        def forward(self, logits):
            return logits * 2 if torch.compiler.is_exporting() else logits

    with pytest.raises(UsageError, match="does not give the original"):
        imported(nn.Sequential(body(), nn.Flatten(), nn.Linear(8, 4), Unfaithful()), **PLAIN)


def test_torchvision_with_its_own_class_count(tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=7).eval().requires_grad_(False)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    source = load_source("torchvision:squeezenet1_1", tmp_path / "weights.pt")
    preprocessing = resolve_preprocessing("", source.declared, InputOptions())
    assert (preprocessing.size, preprocessing.resize) == ((224, 224), (256, 256))
    assert build_network(source, preprocessing, preprocessing).class_count == 7


def test_a_callable_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(
        "import torch\ndef build(): return torch.nn.Conv2d(1, 2, 3)"
    )
    monkeypatch.chdir(tmp_path)
    for spec in ("my_nets:build", "my_nets.py:build"):
        assert load_source(spec).declared.channels == 1


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_faster_precision_stays_close(precision, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), body(), nn.Flatten(), nn.Linear(8, 4))
    network = imported(model, **PLAIN)
    half = precision == "fp16"
    graph = in_fp16(network, PIXELS) if half else Quantizer(network, PIXELS, tmp_path).graph()
    np.testing.assert_allclose(
        CpuBackend().engine(graph).run(PIXELS).logits, run(network).logits, atol=0.01
    )
    weights = [
        onnx.numpy_helper.to_array(t) for t in onnx.load_from_string(graph).graph.initializer
    ]
    kernels = [w for w in weights if w.shape[2:] == (3, 3)]
    assert [kernel.dtype for kernel in kernels] == [
        {"int8": np.int8, "fp16": np.float16}[precision]
    ] * 2
    # Two products with 255 must fit in 16 bits, or a CPU without VNNI saturates.
    assert max(np.abs(kernel).max() for kernel in kernels) <= 64


@pytest.fixture(scope="module")
def tuned():
    return timm.create_model("test_resnet", num_classes=3, in_chans=1).eval()


def prefixed(prefix, weights):
    return OrderedDict((prefix + key, value) for key, value in weights.items())


def zeroed(weights):
    return {key: 0 * value for key, value in weights.items()}


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


SAVED_AS = {
    "plain": lambda w: w,
    "double": lambda w: {key: value.double() for key, value in w.items()},
    "data parallel": lambda w: {"state_dict": prefixed("module.", w), "epoch": 3},
    "lightning": lambda w: {
        "state_dict": prefixed("model.", w) | {"criterion.weight": torch.ones(3)}
    },
    "compiled": lambda w: {"model": prefixed("module._orig_mod.", w), "optimizer": {"state": {}}},
    "with options": lambda w: {
        "net_g": w,
        "args": argparse.Namespace(lr=1),
        "best": np.float64(0.9),
    },
    "with histories": lambda w: {
        "state_dict": w,
        "hyper_parameters": AttributeDict(lr=1),
        "losses": defaultdict(list, train=[1.0]),
        "recent": deque([1.0, 2.0]),
    },
    "tuple": lambda w: (w, {"state": {}}, 3),
    "partly compiled": lambda w: {k.replace("er1.", "er1._orig_mod."): v for k, v in w.items()},
    "profiled": lambda w: w | {"layer1.total_ops": torch.zeros(1)},
    "average first": lambda w: {"model_ema": zeroed(w), "network": w},
    "teacher first": lambda w: prefixed("teacher.", zeroed(w)) | prefixed("student.", w),
    "named head": lambda w: {key.replace("fc.", "fc.out."): value for key, value in w.items()},
    "mmpretrain": lambda w: {
        "state_dict": {("head." if k.startswith("fc.") else "backbone.") + k: w[k] for k in w}
    },
    "dropout head": lambda w: {key.replace("fc.", "fc.1."): value for key, value in w.items()},
}


@pytest.mark.parametrize("form", [*SAVED_AS, "safetensors"])
def test_checkpoints_as_people_save_them(tuned, form, tmp_path):
    path = tmp_path / f"weights.{'safetensors' if form == 'safetensors' else 'ckpt'}"
    if form == "safetensors":
        safetensors.torch.save_file(tuned.state_dict(), path)
    else:
        torch.save(SAVED_AS[form](tuned.state_dict()), path)
    source, image = load_source("timm:test_resnet", path), torch.rand(1, 1, 32, 32)
    assert torch.equal(source.module(image), tuned(image))
    assert (source.declared.channels, source.declared.mean) == (1, None)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_format_and_pickle_protocol(tuned, protocol, zipped, tmp_path):
    content = {
        "state_dict": tuned.state_dict(),
        "val_acc": np.float64(0.9),
        "args": argparse.Namespace(classes=["b", "a", "é"], seen={1, 2}, last=np.ones(2)),
        "counts": defaultdict(int, a=1),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(content, tmp_path / "weights.pt", **options)
    source, image = (
        load_source("timm:test_resnet", tmp_path / "weights.pt"),
        torch.rand(1, 1, 32, 32),
    )
    assert torch.equal(source.module(image), tuned(image))
    assert (source.declared.accuracy, source.class_entries(3)) == (0.9, ["b", "a", "é"])


def test_a_torchvision_transformer_is_built_for_the_given_size():
    with torch.device("meta"):
        _, module, _ = build("torchvision:vit_b_32", False, (64, 64))
        assert module.encoder.pos_embedding.shape[1] == 2 * 2 + 1
        with pytest.raises(UsageError, match="--input-size"):
            build("torchvision:vit_b_32", False, (70, 70))


@pytest.mark.parametrize("call", [os.mkdir, os.makedirs])
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, pickle_protocol=4),
        partial(torch.save, _use_new_zipfile_serialization=False),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
    ],
)
def test_pickled_code_never_runs(call, save, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return call, (str(tmp_path / "ran"),)

    save({"extra": MakesFolder()}, tmp_path / "weights.pt")
    with pytest.raises(UsageError, match="state_dict"), warnings.catch_warnings(action="ignore"):
        load_source("timm:test_resnet", tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda model: model, "state_dict"),
        (
            lambda model: (
                {key.replace("fc.", "fc.0."): v for key, v in model.state_dict().items()}
                | {"fc.2.weight": torch.ones(2, 3)}
            ),
            "Only `fc` differs.*file.py:function",
        ),
        (lambda model: dict(list(model.state_dict().items())[:-2]), "2 missing .*fc.weight"),
        (
            lambda model: (
                prefixed("backbone.", model.state_dict()) | {"head.weight": torch.ones(2, 3)}
            ),
            "head.weight",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tuned, content, cause, tmp_path):
    torch.save(content(tuned), tmp_path / "weights.pt")
    with pytest.raises(UsageError, match=cause):
        load_source("timm:test_resnet", tmp_path / "weights.pt")


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("resnet18", "timm:resnet18"),
        ("best.pt", "--checkpoint best.pt"),
        ("timm:resnet_18", "nearest are: .*resnet18"),
        ("torchvision:resnet_18", "nearest are: resnet18"),
        ("timm:resnet18.imagenet", "It has: .*resnet18.a1_in1k"),
        ("nets.py", "nets.py:NAME"),
        ("model.keras", "to ONNX"),
        ("missing.onnx", "does not exist"),
        ("no_such_module:build", "No module named"),
    ],
)
def test_a_mistaken_model_gets_advice(spec, advice):
    with pytest.raises(UsageError, match=advice):
        load_source(spec)
