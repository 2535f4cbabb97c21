"""Whole calibrations of the digit model, judged on images that they have not seen."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.errors import UsageError
from sircplus.scores import SCORES
from sircplus_calibration import retarget
from sircplus_calibration.execution.extraction import pixel_digest
from sircplus_calibration.fitting.confidence.recipes import KNOWN_SCORES

# Three standard errors under 95%, on 600 and 297 images. Each machine trains another network.
LEAST_RECALL = 0.9


def judge(bundle, folder):
    """For each image: whether it is accepted, whether it is right, and its answer."""
    paths = sorted(folder.glob("*/*"))
    answers = list(SelectiveClassifier.load(bundle).predict_many(paths))
    right = [a.prediction.label == path.parent.name for a, path in zip(answers, paths, strict=True)]
    return np.array([answer.accepted for answer in answers]), np.array(right), answers


def recall(bundle, digits):
    accepted, right, _ = judge(bundle, digits / "test")
    return accepted[right].mean()


def warnings_of(bundle):
    return " ".join(read_manifest(bundle).provenance.warnings)


def derived(source, target, change, step=1):
    for path in sorted(source.glob("*/*"))[::step]:
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        change(Image.open(path)).save(target / path.parent.name / path.name)
    return target


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
@pytest.mark.parametrize("train", ["train", None])
def test_recall_holds_on_new_images(calibrate_digits, digits, train, recipe):
    # With k = 1, a row that met itself in the bank would ruin the threshold.
    bundle = calibrate_digits(train=train and digits / train, recipe=recipe, neighbours=1)
    assert 0.91 <= recall(bundle, digits) <= 0.99  # three standard errors, with 600 images a set
    assert not judge(bundle, digits / "samples")[0][-6:].any(), "the non-digits"


def test_the_bank_is_bounded(calibrate_digits):
    counts = read_manifest(calibrate_digits(bank_size=100)).counts
    assert (counts.training, counts.bank) == (900, 100)


def test_every_score_can_be_served(calibrate_digits, digits):
    for name in [
        *(n for n in SCORES if SCORES[n].offered and n not in KNOWN_SCORES),
        "gen+vim+nci",
    ]:
        bundle = calibrate_digits(score=name)
        accepted, right, answers = judge(bundle, digits / "test")
        assert list(answers[0].scores) == name.split("+")
        assert accepted[right].mean() >= 0.9, name


@pytest.mark.parametrize(
    ("score", "advice"), [("odin", "gradients"), ("energy+knn", "upper bound"), ("mps", "'msp'")]
)
def test_a_score_that_cannot_be_served(calibrate_digits, score, advice):
    with pytest.raises(UsageError, match=advice):
        calibrate_digits(score=score)


def test_accuracy_near_chance_stops_it(calibrate_digits):
    with pytest.raises(UsageError, match=r"near chance.*class order.*preprocessing"):
        calibrate_digits(classes=list("1234567890"))


def test_two_classes_that_swapped_places_stop_the_job(calibrate_digits):
    with pytest.raises(UsageError, match="swapped places"):
        calibrate_digits(classes=list("1023456789"))


def test_accuracy_near_perfect_draws_a_warning(calibrate_digits, digits, bundle):
    assert "may have trained" in warnings_of(calibrate_digits(val=digits / "train", train=None))
    assert "may have trained" not in warnings_of(bundle)


def test_unreadable_images_are_listed_and_too_many_stop_it(
    calibrate_digits, digits, tmp_path, caplog
):
    val = shutil.copytree(digits / "val", tmp_path / "val")
    (val / "0/empty.JPG").touch()
    (val / "1/gone.png").symlink_to("nowhere")
    counts = read_manifest(calibrate_digits(val=val)).counts
    assert (counts.validation, counts.unreadable) == (600, 2)
    assert "empty.JPG" in caplog.text
    for path in val.glob("2/*"):
        path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UsageError, match="Too many images"):
        calibrate_digits(val=val)


def test_twelve_bit_images_need_their_range(calibrate_digits, digits, tmp_path):
    def twelve_bits(picture):
        return Image.fromarray(np.rint(np.asarray(picture) / 255 * 4095).astype(np.uint16))

    val = derived(digits / "val", tmp_path, twelve_bits)
    with pytest.raises(UsageError, match="--value-range 0 4095"):
        calibrate_digits(val=val, train=None)
    deep = calibrate_digits(val=val, train=None, value_range=(0, 4095))
    assert judge(deep, val)[1].mean() > 0.95


def test_coverage_needs_no_labels(calibrate_digits, digits, tmp_path):
    for index, path in enumerate((digits / "val").glob("*/*")):
        (tmp_path / f"day {index % 3}").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / f"day {index % 3}")
    bundle = calibrate_digits(val=tmp_path, train=None, coverage=0.8)
    assert judge(bundle, digits / "test")[0].mean() == pytest.approx(0.8, abs=0.07)
    assert read_manifest(bundle).operating_points["fp32"].expected.accuracy is None
    with pytest.raises(UsageError, match="needs labels"):
        retarget(bundle, out=tmp_path / "out", recall=0.9)


def test_the_guarantee_holds_on_new_images(calibrate_digits, small_onnx, digits):
    bundle = calibrate_digits(small_onnx, input_size=8, max_error=0.04)
    accepted, right, _ = judge(bundle, digits / "test")
    assert 1 - right[accepted].mean() <= 0.04 < 1 - right.mean()
    with pytest.raises(UsageError, match="best it supports"):
        calibrate_digits(small_onnx, input_size=8, max_error=0.001)


@pytest.mark.parametrize("train", ["train", None])
def test_hold_out_rows_shape_nothing(calibrate_digits, digits, tmp_path, train):
    """Mislabelling every other hold-out image must change neither statistics nor recipe."""
    options = {"train": train and digits / train, "classes": list("0123456789")}
    before = Bundle.open(calibrate_digits(**options))
    rows = before.tensors("rows.safetensors")
    spoiled = set(rows["validation"][rows["reserved"]][::2].tolist())
    for path in (digits / "val").glob("*/*"):
        digest = pixel_digest(np.asarray(Image.open(path)))
        if digest not in rows["validation"]:
            continue  # near-identical to another, whose new label it would dispute
        wrong = digest in spoiled
        folder = tmp_path / str((int(path.parent.name) + wrong) % 10)
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)
    after = read_manifest(calibrate_digits(val=tmp_path, **options))
    assert after.operating_points["fp32"].expected.accuracy.value < 0.8
    old, new = (m.stages[0].variants["fp32"] for m in (before.manifest, after))
    assert old.recipe == new.recipe
    assert all(before.manifest.files[name] == after.files[name] for name in old.statistics.values())


@pytest.mark.parametrize("target", [{"recall": 0.8}, {"coverage": 0.7}, {"max_error": 0.05}])
def test_retargeting_gives_what_calibration_would(calibrate_digits, bundle, tmp_path, target):
    moved = retarget(bundle, out=tmp_path / "out", **target).manifest
    assert moved.id == read_manifest(calibrate_digits(**target)).id != read_manifest(bundle).id


def test_a_cpu_serves_fp32_from_a_bundle_with_fp16(calibrate_digits):
    bundle = calibrate_digits(precision="fp16", device="cpu")
    assert list(read_manifest(bundle).operating_points) == ["fp32", "fp16"]
    assert SelectiveClassifier.load(bundle, device="cpu").precision == "fp32"


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_cascade_keeps_the_target(calibrate_digits, small_onnx, digits, tmp_path, precision):
    bundle = calibrate_digits(fast_model=small_onnx, precision=precision)
    accepted, right, answers = judge(bundle, digits / "test")
    assert LEAST_RECALL <= accepted[right].mean() <= 0.99
    assert (accepted & ~right).mean() <= 0.01
    early = [answer for answer in answers if answer.stage == 0]
    assert 0.1 < len(early) / len(answers) < 0.95
    assert all(answer.accepted and answer.confidence >= answer.threshold for answer in early)
    assert len({answer.threshold for answer in answers}) == 1

    retarget(bundle, out=tmp_path / "strict", recall=0.3)
    assert recall(tmp_path / "strict", digits) == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("cascade", [False, True])
def test_known_outliers_teach_it_to_refuse_their_kind(
    calibrate_digits, small_onnx, digits, bundle, tmp_path, caplog, cascade
):
    def blurred(picture):
        return picture.filter(ImageFilter.GaussianBlur(2))

    examples = derived(digits / "train", tmp_path / "examples", blurred, step=15)
    unseen = derived(digits / "test", tmp_path / "unseen", blurred)
    options = {"fast_model": small_onnx, "precision": "int8"} if cascade else {}
    with caplog.at_level("INFO", "sircplus"):
        shutil.copy(digits / "samples/clean/digit-5.png", examples / "ordinary.png")
        taught = calibrate_digits(outliers=examples, **options)
    assert (
        judge(taught, unseen)[0].mean() < 0.5 * judge(calibrate_digits(**options), unseen)[0].mean()
    )
    assert LEAST_RECALL <= recall(taught, digits) <= 0.99
    assert "ordinary.png" in caplog.text
