import json
import shutil
from dataclasses import replace

import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from sircplus import SelectiveClassifier
from sircplus.backends.cpu import CpuBackend
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.errors import BundleError


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


def edit_manifest(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document))


def test_every_file_is_checked(copy):
    for name in Bundle.open(copy).manifest.files:
        content = (copy / name).read_bytes()
        (copy / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(BundleError, match=f"damaged: {name}"):
            Bundle.open(copy)
        (copy / name).unlink()
        with pytest.raises(BundleError, match=f"incomplete: {name}"):
            Bundle.open(copy)
        (copy / name).write_bytes(content)


def test_a_file_replaced_after_opening_is_not_used(copy):
    opened = Bundle.open(copy)
    (copy / "main-fp32.onnx").write_bytes(b"other")
    with pytest.raises(BundleError, match="checksum"):
        opened.read("main-fp32.onnx")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=99, novelty=1), "newer.*Upgrade"),
        (lambda m: m["operating_points"]["fp32"].update(threshold=-99.0), "retarget"),
        (lambda m: m["classes"].reverse(), "changed after"),
        (lambda m: m.pop("stages"), "stages"),
        (lambda m: m["files"].update({"../outside": "0"}), "damaged"),
    ],
)
def test_a_changed_manifest_is_refused_with_the_cause(copy, change, cause):
    edit_manifest(copy, change)
    with pytest.raises(BundleError, match=cause):
        Bundle.open(copy)


def test_a_reformatted_manifest_is_the_same_bundle(copy, bundle):
    edit_manifest(copy, lambda document: None)
    assert Bundle.open(copy).manifest == Bundle.open(bundle).manifest


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=3,
)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=7), JSON)
def test_any_edit_is_refused_or_changes_nothing_that_is_served(
    bundle, tmp_path_factory, route, value
):
    folder = tmp_path_factory.getbasetemp() / "edited"
    folder.mkdir(exist_ok=True)
    shutil.copy(bundle / "manifest.json", folder)

    def change(node):
        for step in route:
            parent, key = (
                node,
                list(node if isinstance(node, dict) else range(len(node)))[step % len(node)],
            )
            node = parent[key]
            if not node or not isinstance(node, dict | list):
                break
        parent[key] = value

    edit_manifest(folder, change)
    try:
        manifest = read_manifest(folder)
    except BundleError:
        return
    free = {"provenance": True, "files": {"report.html"}}
    assert manifest.model_dump(exclude=free) == read_manifest(bundle).model_dump(exclude=free)


def with_shifted_probes(opened, precision, shift):
    """As if this machine computed confidences `shift` away from the calibrating one's."""
    name = opened.manifest.stages[0].variants[precision].scores
    tensors = opened.tensors(name)
    tensors["probes/confidence"] = tensors["probes/confidence"] + shift
    return replace(opened, sources={**opened.sources, name: safetensors.numpy.save(tensors)})


def test_the_fastest_variant_that_passes_its_probes_is_served(calibrate_digits, caplog):
    opened = Bundle.open(calibrate_digits(precision="int8"))
    slight = with_shifted_probes(opened, "int8", 0.001)
    assert SelectiveClassifier.from_bundle(slight, CpuBackend()).precision == "int8"

    large = with_shifted_probes(opened, "int8", 1.0)
    assert SelectiveClassifier.from_bundle(large, CpuBackend()).precision == "fp32"
    assert "faster variant failed" in caplog.text

    with pytest.raises(BundleError, match=r"No variant .* passes its probes"):
        SelectiveClassifier.from_bundle(with_shifted_probes(large, "fp32", -1.0), CpuBackend())


def test_it_holds_no_path_of_this_machine(calibrate_digits, digit_net, digits):
    import torch

    folder = calibrate_digits(digit_net)
    assert {path.suffix for path in folder.iterdir()} == {".json", ".onnx", ".safetensors", ".html"}
    for path in folder.iterdir():
        for private in (str(digits), str(folder), torch.__path__[0]):
            assert private.encode() not in path.read_bytes(), path.name


def test_the_probes_notice_another_resizer(bundle, monkeypatch):
    monkeypatch.setattr("sircplus.images.preprocessing.simd", None)  # as on Linux on Arm
    assert (
        SelectiveClassifier.load(bundle).precision == Bundle.open(bundle).manifest.fastest_precision
    )
    monkeypatch.setattr(
        "sircplus.images.preprocessing.Preprocessing._resized",
        lambda self, picture, size, box: picture.resize(size, 0, box),
    )
    with pytest.raises(BundleError, match=r"passes its probes.*Pillow"):
        SelectiveClassifier.load(bundle)
