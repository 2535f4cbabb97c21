"""ONNX files as other tools write them, with what they record about themselves."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from sircplus.errors import UsageError
from sircplus_calibration import calibrate
from sircplus_calibration.data.classes import choose_classes
from sircplus_calibration.graph.network import build_network
from sircplus_calibration.inputs import load_fast_model
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog
from sircplus_calibration.sources.hugging_face import declared_by_processor
from sircplus_calibration.sources.input_options import InputOptions, resolve_preprocessing
from sircplus_calibration.sources.loading import load_source
from tests.calibration.test_models import PIXELS, imported, run

PLAIN = {"mean": 0, "std": 1, "resize": "squash"}
WEIGHT = np.array([[4, 0], [0, 2], [-1, 3]], "f4")
EXPECTED = PIXELS.mean(axis=(1, 2)) / 255 @ WEIGHT
BODY = "p = GlobalAveragePool(x)  f = Flatten(p)  v = MatMul(f, w)"


@pytest.fixture
def saved(tmp_path):
    def save(nodes, given="float[1,3,12,20]", outputs="float[1,2] y", w=WEIGHT, opset=17, **notes):
        head = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 1]>'
        model = onnx.parser.parse_model(f"{head} net ({given} x) => ({outputs}) {{ {nodes} }}")
        model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
        onnx.helper.set_model_props(model, notes)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.mark.parametrize(
    "ending",
    [
        "s = Softmax(v)  y = Softmax(s)",
        "s = Softmax(v)  c = Constant<value = float {100}>()  y = Mul(s, c)",
        "s = LogSoftmax(v)  y = Exp(s)",
        "s = Sigmoid(v)  y = Softmax(s)",
    ],
)
def test_what_follows_the_logits_is_dropped(saved, ending):
    logits, _ = run(imported(saved(f"{BODY} {ending}"), **PLAIN))
    np.testing.assert_allclose(logits, EXPECTED, atol=1e-5)


def test_an_ending_that_changes_the_answer_is_named(saved):
    path = saved(f"{BODY} s = Softmax(v)  c = Constant<value = float[2] {{1, 9}}>()  y = Mul(s, c)")
    with pytest.raises(UsageError, match="Softmax is followed by a Mul"):
        imported(path, **PLAIN)


@pytest.mark.parametrize(
    ("batch", "nodes", "outputs"),
    [
        (1, "f = Squeeze(p)  y = MatMul(f, w)", "float[2] y"),
        (1, "f = Flatten(p)  v = MatMul(f, w)  y = Squeeze(v)", "float[2] y"),
        ("N", "f = Squeeze(p)  y = Gemm(f, w)", "float[N,2] y"),
    ],
)
def test_a_bare_squeeze_keeps_the_batch_of_one(saved, batch, nodes, outputs):
    path = saved(f"p = GlobalAveragePool(x) {nodes}", f"float[{batch},3,12,20]", outputs)
    network = imported(path, **PLAIN)
    for count in (1, 5):
        logits, features = run(network, PIXELS[:count])
        np.testing.assert_allclose(logits, EXPECTED[:count], atol=1e-5)
        assert features.shape == (count, 3)


def test_half_precision_with_a_softmax(saved):
    path = saved(
        f"{BODY} y = Softmax(v)", "float16[N,3,12,20]", "float16[N,2] y", WEIGHT.astype("f2")
    )
    np.testing.assert_allclose(run(imported(path, **PLAIN)).logits, EXPECTED, atol=1e-5)


def test_a_zip_map_gives_scores_and_names(saved):
    nodes = f"""{BODY}  s = Softmax(v)  i = ArgMax<axis=1>(s)
        top = ai.onnx.ml.LabelEncoder<classes_strings=["pear", "fig"]>(i)
        loss = ai.onnx.ml.ZipMap<classlabels_strings=["pear", "fig"]>(s)"""
    path = saved(nodes, outputs="string[1,1] top, seq(map(string, float)) loss", opset=7)
    network = imported(path, **PLAIN)
    np.testing.assert_allclose(run(network).logits, EXPECTED, atol=1e-5)
    assert network.class_entries == ["pear", "fig"]


@pytest.mark.parametrize(
    ("shape", "channels", "last"),
    [("N,12,20", 1, None), ("1,240", 1, None), ("N,720", 3, False), ("N,720", 3, True)],
)
def test_inputs_with_fewer_axes(saved, shape, channels, last):
    weight = np.random.default_rng(0).normal(size=(240 * channels, 2)).astype("f4")
    path = saved("f = Flatten(x)  y = MatMul(f, w)", f"float[{shape}]", "float[N,2] y", weight)
    source = load_source(path).switched(None, None, last)
    options = InputOptions(input_size=(12, 20), channels=channels, **PLAIN)
    preprocessing = resolve_preprocessing("", source.declared, options)
    pixels = np.ascontiguousarray(PIXELS[..., :channels])
    rows = (pixels if last else pixels.transpose(0, 3, 1, 2)).reshape(5, -1) / 255
    logits, _ = run(build_network(source, preprocessing, preprocessing), pixels)
    np.testing.assert_allclose(logits, rows @ weight, atol=1e-3)


def test_the_order_of_a_flat_row_is_found_on_the_images(saved, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(90):
        pixels = rng.integers(0, 160, (8, 8, 3)) + 60 * np.eye(3)[number % 3]
        (folder := tmp_path / f"val/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype("u1")).save(folder / f"{number}.png")
    weight = np.tile(np.eye(3, dtype="f4"), (64, 1)) / 10
    path = saved("y = MatMul(x, w)", "float[N,192]", "float[N,3] y", weight)
    options = {"val": tmp_path / "val", "out": tmp_path / "bundle", "channels": 3, **PLAIN}
    calibrate(path, input_size=8, recipe="paper", **options)
    assert "Took --channels-last" in (tmp_path / "bundle/manifest.json").read_text()
    with pytest.raises(UsageError, match=r"192 values .* give 300"):
        calibrate(path, input_size=10, **options)


def test_linked_weights_load_only_from_beside_the_model(saved, tmp_path):
    model = onnx.load(saved(f"{BODY} y = Identity(v)"))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (blobs, snapshot):
        folder.mkdir()
    onnx.save(model, blobs / "1", save_as_external_data=True, location="data", size_threshold=0)
    (snapshot / "model.onnx").symlink_to(blobs / "1")
    (snapshot / "data").symlink_to((blobs / "data").rename(blobs / "2"))
    logits, _ = run(imported(snapshot / "model.onnx", **PLAIN))
    np.testing.assert_allclose(logits, EXPECTED, atol=1e-5)
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to((blobs / "2").rename(tmp_path / "elsewhere"))
    with pytest.raises(UsageError, match="cp -L"):
        load_source(snapshot / "model.onnx")


def test_what_ultralytics_records(saved):
    network = imported(saved(f"{BODY} y = Softmax(v)", task="classify", names="{0: 'b', 1: 'a'}"))
    assert network.class_entries == ["b", "a"]
    np.testing.assert_allclose(run(network).logits, EXPECTED, atol=1e-5)


def test_what_optimum_writes_beside_the_file(saved, tmp_path):
    config = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 12, "width": 20}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"id2label": {"1": "fig", "0": "pear"}}')
    network = imported(saved(f"{BODY} y = Identity(v)", "float[N,C,H,W]", "float[N,2] y"))
    assert network.class_entries == ["pear", "fig"]
    np.testing.assert_allclose(run(network).logits, 4 * EXPECTED - 2 * WEIGHT.sum(0), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 224, "crop_pct": 0.875}, (224, 256, "crop")),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384, "squash")),
        ({"size": 224}, (224, 224, "squash")),
        ({"size": {"shortest_edge": 256}, "crop_size": 224}, (224, 256, "crop")),
        ({"size": 256, "crop_size": 224, "do_center_crop": False}, (256, 256, "squash")),
    ],
)
def test_the_geometry_of_a_processor(config, expected):
    options = InputOptions(channels=3, mean=0, std=1)
    used = resolve_preprocessing("", declared_by_processor(config), options)
    assert (used.size[0], used.resize[0], used.fit) == expected


def test_custom_visions_metadata_leaves_only_the_resize_to_give(saved):
    notes = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    declared = load_source(saved(f"{BODY}  y = Softmax(v)", **notes)).declared
    used = resolve_preprocessing("", declared, InputOptions(resize="squash"))
    assert (used.bgr, used.mean, used.std) == (True, (0,) * 3, (1 / 255,) * 3)
    with pytest.raises(UsageError, match="--resize") as refusal:
        resolve_preprocessing("", declared, InputOptions())
    assert "--mean" not in str(refusal.value)


def test_ultralytics_records_the_size_of_a_dynamic_graph(saved):
    path = saved(f"{BODY}  y = Softmax(v)", "float[1,3,H,W]", task="classify", imgsz="[12, 20]")
    assert resolve_preprocessing("", load_source(path).declared, InputOptions()).size == (12, 20)


@pytest.mark.parametrize("flip", ["do_flip_channel_order", "do_flip_channels"])
def test_mobilevit_flips_the_channels_and_ignores_its_mean(flip):
    config = {"size": 36, "crop_size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    declared = declared_by_processor(config | {flip: True})
    assert (declared.bgr, declared.mean, declared.std) == (True, [0], [1])


def test_decomposed_names_are_composed(saved):
    path = saved(f"{BODY}  y = Softmax(v)", names=repr({0: "dore\u0301", 1: "bleu"}))
    classes = choose_classes(2, None, load_source(path).class_entries(2), [])
    assert classes.names == ("doré", "bleu")


def test_a_fast_model_keeps_the_channel_order_that_it_records(saved):
    notes = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_0_1"}
    main = imported(path := saved(f"{BODY}  y = Softmax(v)"), **PLAIN)
    shared = resolve_preprocessing("", load_source(path).declared, InputOptions(**PLAIN))
    saved(f"{BODY}  y = Softmax(v)", **notes)
    options = CalibrateOptions(path, val=[], out=path, fast_model=path)
    fast = load_fast_model(options, main, shared, RunLog())
    np.testing.assert_allclose(run(fast, PIXELS[..., ::-1].copy()).logits, EXPECTED, atol=1e-4)
