"""A recalibration is checked against the calibration that had the same images from the start."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy.stats import kstest

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus.review.folder import Label, StoredImage
from sircplus.review.layout import Missed
from sircplus_calibration import recalibrate
from sircplus_calibration.execution.extraction import pixel_digest
from sircplus_calibration.fitting.members.statistics import with_more_outliers
from sircplus_calibration.fitting.samples.reviewed import fair_sample
from tests.calibration.test_calibration import judge
from tests.calibration.test_groups import film, scenes
from tests.calibration.test_second_opinion import random_encoder
from tests.support.processes import sircplus
from tests.support.reviews import id_at, write_label, write_note, write_record

RELEASED = Path(__file__).parents[1] / "core/released/format-1/bundle"


def changed(paths, folder, change):
    for path in paths:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        change(Image.open(path)).save(folder / path.parent.name / path.name)
    return folder


@pytest.fixture(scope="module")
def turned(digits, tmp_path_factory):
    """Three lots of digits that lie on their side."""
    paths, root = sorted((digits / "train").glob("[2457]/*")), tmp_path_factory.mktemp("turned")
    return [changed(paths[n:300:10], root / str(n), lambda i: i.rotate(90)) for n in range(3)]


@pytest.fixture(scope="module")
def blurred(digits, tmp_path_factory):
    """`val` and `test` from another camera."""
    root, blur = tmp_path_factory.mktemp("blurred"), ImageFilter.GaussianBlur(2.2)
    for name in ("val", "test"):
        changed((digits / name).glob("*/*"), root / name, lambda image: image.filter(blur))
    return root


def assert_serves_what_it_stores(path, images):
    for precision in Bundle.open(path).manifest.operating_points:
        classifier = SelectiveClassifier.load(path, precision=precision)
        stored = classifier.percentiles.decisions.confidence
        fitted = dict(zip(classifier.rows.validation.tolist(), stored, strict=True))
        pairs = [
            (classifier.predict(image).confidence, fitted[digest])
            for image in sorted(images.glob("*/*"))[::10]
            if (digest := pixel_digest(classifier.decode(image)[0])) in fitted
        ]
        assert len(pairs) > 10
        np.testing.assert_allclose(*zip(*pairs, strict=True), atol=0.03)


@pytest.mark.parametrize("kind", ["plain", "cascade and second opinion"])
def test_outliers_in_two_steps_give_the_bundle_that_had_them_all(
    kind, bundle, calibrate_digits, small_onnx, digits, turned, tmp_path
):
    options, out = {}, tmp_path / "bundle"
    if kind != "plain":
        encoder = random_encoder(256, tmp_path / "encoder.onnx")
        options = {"model": small_onnx, "input_size": 8, "precision": "int8"}
        options |= {"fast_model": small_onnx, "second_opinion": encoder}
        bundle = calibrate_digits(**options, outliers=turned[0])
    expected = Bundle.open(calibrate_digits(**options, outliers=turned[:2]))
    assert bool(expected.manifest.second_opinion) == (kind != "plain")
    if kind == "plain":
        bundle = recalibrate(bundle, outliers=turned[0], out=out) and out
    found = recalibrate(bundle, outliers=turned[:2], out=out)

    assert found.manifest.counts == expected.manifest.counts
    assert found.manifest.files.keys() == expected.manifest.files.keys()
    for name, digest in expected.manifest.files.items():
        assert found.manifest.files[name] == digest or not name.endswith(
            (".onnx", "bank.safetensors")
        )
    for name, point in expected.manifest.operating_points.items():
        assert found.manifest.operating_points[name].threshold == pytest.approx(
            point.threshold, abs=0.02
        )
        for ours, theirs in zip(
            *(b.scored_variants(point) for b in (found, expected)), strict=True
        ):
            for part, columns in vars(theirs.scores).items():
                both = (getattr(ours.scores, part)["confidence"], columns["confidence"])
                np.testing.assert_allclose(*map(np.sort, both), atol=0.03, rtol=0.005)
    assert_serves_what_it_stores(out, digits / "val")

    again = recalibrate(out, val=digits / "test", out=out)
    assert again.manifest.counts.outliers == expected.manifest.counts.outliers
    assert_serves_what_it_stores(out, digits / "test")


def test_a_new_camera_and_a_new_target_without_torch(bundle, blurred, tmp_path):
    accepted, right, _ = judge(bundle, blurred / "test")
    assert accepted[right].mean() < 0.7
    words = ["--val", blurred / "val", "--recall=0.9", "--name=soft", "--out", tmp_path / "new"]
    ran = sircplus("recalibrate", bundle, *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "soft" in ran.stdout
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert "torch" not in imported
    accepted, right, _ = judge(tmp_path / "new", blurred / "test")
    assert accepted[right].mean() == pytest.approx(0.9, abs=0.05)


def test_rows_of_the_bank_do_not_set_the_threshold(calibrate_digits, digits, turned, tmp_path):
    alone, out = calibrate_digits(train=None, always_review="3"), tmp_path / "new"
    old = Bundle.open(alone)
    for given in ({"outliers": turned[0]}, {"val": digits / "val"}):
        new = recalibrate(alone, out=out, **given)
        assert set(new.rows().validation) <= set(old.rows().validation[old.rows().held_out])
        assert new.manifest.target == old.manifest.target
        assert_serves_what_it_stores(out, digits / "val")


@pytest.mark.parametrize(("copies", "changes"), [(3, {}), (1, {"train": None})])
def test_the_original_validation_images_will_do(
    calibrate_digits, digits, tmp_path, copies, changes
):
    """Neither a scene's other shots nor the bank's half make them a set that training saw."""
    val = film(scenes(digits, 81), copies, tmp_path / "val")
    old = calibrate_digits(val=val, recipe="paper", **changes)
    rows = Bundle.open(old).rows()
    expected = rows.validation[rows.held_out] if changes else rows.validation
    found = recalibrate(old, val=val, out=tmp_path / "new").rows().validation
    assert np.array_equal(found, expected)


def test_a_handful_of_validation_images_is_refused(digits, tmp_path):
    """Costs need no least number of images, but from one, no score has a σ."""
    paths, out = scenes(digits, 5, "test"), tmp_path / "new"
    bundle = RELEASED.parents[1] / "format-2/bundle"
    with pytest.raises(UsageError, match="Only 4 validation"):
        recalibrate(bundle, val=changed(paths[:4], tmp_path / "4", Image.Image.copy), out=out)
    val = changed(paths, tmp_path / "5", Image.Image.copy)
    moved = min(val.glob("*/*"))
    (wrong := val / str((int(moved.parent.name) + 1) % 10)).mkdir(exist_ok=True)
    moved.rename(wrong / moved.name)
    with pytest.raises(UsageError, match="second opinion"):
        recalibrate(bundle, val=val, out=out)
    assert not out.exists()


def test_format_1_needs_its_validation_images_once(digits, turned, tmp_path):
    out = tmp_path / "new"
    with pytest.raises(UsageError, match=r"format 1.*Give --val"):
        recalibrate(RELEASED, outliers=turned[0], out=out)
    recalibrate(RELEASED, outliers=turned[0], val=digits / "val", out=out)
    assert recalibrate(out, outliers=turned[1], out=out).manifest.counts.outliers == 6 + 30 + 30
    assert_serves_what_it_stores(out, digits / "val")
    assert judge(out, turned[2])[0].mean() < judge(RELEASED, turned[2])[0].mean() / 2


def test_format_1_yields_the_statistics_that_its_outliers_were_fitted_with():
    released = Bundle.open(RELEASED)
    statistics = released.statistics(released.manifest.stages[-1].variants["fp32"])
    found = with_more_outliers(statistics, True, np.empty((0, 24)))["known"]
    for name, stored in statistics["known"].items():
        np.testing.assert_allclose(found[name], stored, atol=1e-3 * np.abs(stored).max())


def reviewed(bundle, folder, images, shares, label=lambda path: path.parent.name, place="labels"):
    """The folder of a service that keeps these shares of accepted and of rejected images."""
    classifier, random = SelectiveClassifier.load(bundle), np.random.default_rng(0)
    write_note(folder, classifier.manifest.classes)
    for path in sorted(images.glob("*/*")):
        answer, key = classifier.predict(path), id_at(0, hash_of(path))
        if random.random() < (share := shares[not answer.accepted]):
            write_record(folder, key, answer.prediction.label, share, answer.decision)
            shutil.copy(path, folder / f"{answer.decision}ed/{key}.png")
            write_label(folder, key, label(path), place)
    return folder


def hash_of(path):
    return pixel_digest(np.asarray(Image.open(path))) % 2**63


def test_a_biased_review_of_a_new_camera_restores_the_recall(bundle, blurred, tmp_path):
    folder = reviewed(bundle, tmp_path / "review", blurred / "val", (0.3, 1))
    new = recalibrate(bundle, review=folder, coverage=0.5, out=tmp_path / "new")
    assert "replace them" in " ".join(new.manifest.provenance.notes)
    # Unweighted, the sample's median would accept about two thirds.
    assert judge(tmp_path / "new", blurred / "test")[0].mean() == pytest.approx(0.5, abs=0.09)


def test_volunteered_labels_teach_outliers_and_nothing_else(bundle, digits, turned, tmp_path):
    folder = reviewed(bundle, tmp_path / "review", digits / "test", (0.1, 1), place="feedback")
    with pytest.raises(UsageError, match="Nothing here is new"):
        recalibrate(bundle, review=folder, out=tmp_path / "new")
    reviewed(bundle, folder, turned[0], (1, 1), lambda path: None, "feedback")
    new = recalibrate(bundle, review=folder, out=tmp_path / "new")
    assert new.manifest.counts.outliers == 30
    assert np.array_equal(new.rows().validation, Bundle.open(bundle).rows().validation)
    assert not new.scores(new.manifest.stages[0].variants["fp32"]).unknown


def test_a_released_review_folder_with_a_csv(bundle, tmp_path):
    folder, labels = RELEASED.parents[1] / "review-0.1", tmp_path / "labels.csv"
    keys = sorted(path.stem for path in folder.glob("rejected/*.json"))
    labels.write_text("prediction_id,label\n" + "".join(f"{key},(none)\n" for key in keys))
    options = {"review": folder, "labels": labels, "out": tmp_path / "new"}
    with pytest.raises(UsageError, match="--review-accepted"):
        recalibrate(bundle, **options)
    options |= {"review_accepted": 1, "review_rejected": 1}
    with pytest.raises(UsageError, match="No image was stored since"):
        recalibrate(bundle, **options, since="2100-01-01")
    distinct = {hash_of(path) for path in folder.glob("rejected/*.png")}
    assert recalibrate(bundle, **options).manifest.counts.outliers == len(distinct)


def test_a_class_gained_since_the_labelling_is_not_taught_as_outliers(
    bundle, digits, turned, tmp_path
):
    """Under a bundle without the 7, reviewers rightly gave the sevens none of its classes."""
    shutil.copytree(digits / "test/7", tmp_path / "sevens/7")
    folder = reviewed(bundle, tmp_path / "review", tmp_path / "sevens", (1, 1), lambda path: None)
    write_note(folder, list("012345689"))
    new = recalibrate(bundle, review=folder, outliers=turned[0], out=tmp_path / "new")
    assert new.manifest.counts.outliers == 30
    assert "lacked the class '7'" in " ".join(new.manifest.provenance.warnings)


def stream(shares, labelled, answers=40_000):
    """Each answer's rank in confidence is its `chance_right`. The lowest fifth is rejected."""
    random, images = np.random.default_rng(1), []
    for number, rank in enumerate(random.random(answers)):
        side = int(rank < 0.2)
        if random.random() < shares[side]:
            label = Label("a") if random.random() < labelled[side] else None
            decision = ("accept", "reject")[side]
            key = id_at(number / 100, number)
            images.append(
                StoredImage(key, Path(), "", shares[side], "one", decision, "a", rank, label)
            )
    return images


@pytest.mark.parametrize(("shares", "labelled"), [((0.02, 0.25), (1, 1)), ((0.2, 0.2), (0.1, 0.9))])
def test_the_fair_sample_is_distributed_like_the_traffic(shares, labelled):
    images = stream(shares, labelled)
    ranks = {image.prediction_id: image.chance_right for image in images if image.label}
    drawn = [ranks[key] for key in fair_sample(images, [])]
    assert len(drawn) > 300
    assert kstest(drawn, "uniform").pvalue > 0.01 > kstest(list(ranks.values()), "uniform").pvalue


def test_one_side_of_the_threshold_is_no_sample():
    assert not fair_sample(stream((0.5, 0.5), (0, 1), 500), [])
    never_kept = Missed(bundle_id="one", decision="accept", until="", answers=400)
    assert not fair_sample(stream((0, 0.5), (1, 1), 500), [never_kept])
    assert not fair_sample(stream((0, 0.5), (1, 1), 500), [])  # none was kept, by chance


def test_mistaken_commands_say_what_to_do(bundle, digits, tmp_path):
    for options, message in [
        ({"recall": 0.9}, "sircplus retarget"),
        ({"labels": tmp_path / "labels.csv"}, "Give --review"),
        ({"val": digits / "train"}, "trained on"),
        ({"val": digits / "samples/clean"}, "has no labels"),
        ({"outliers": digits / "val/3"}, "Nothing here is new"),
    ]:
        with pytest.raises(UsageError, match=message):
            recalibrate(bundle, out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()
