"""Near-identical images count once, and never set the threshold if training saw them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.errors import UsageError
from sircplus_calibration import recalibrate
from sircplus_calibration.execution.extraction import Features, pixel_digest
from sircplus_calibration.execution.sketches import sketch
from sircplus_calibration.fitting.members.training import Seen
from sircplus_calibration.fitting.samples.independence import find_independent
from sircplus_calibration.fitting.samples.near_copies import find_groups
from sircplus_calibration.fitting.samples.screening import choose_hold_out
from sircplus_calibration.run_log import RunLog
from tests.calibration.test_calibration import LEAST_RECALL, recall
from tests.support import shots


def scenes(digits, count, part="val"):
    paths = sorted((digits / part).glob("*/*"))
    return [paths[at] for at in np.random.default_rng(0).permutation(len(paths))[:count]]


def film(paths, copies, folder, seed=0):
    random = np.random.default_rng(seed)
    for path in paths:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            name = folder / path.parent.name / f"{path.stem}-{seed}-{copy}.png"
            shots.noisy(Image.open(path), random).save(name)
    return folder


def rows_of(pictures):
    pixels = [np.atleast_3d(picture) for picture in pictures]
    digests, outputs = np.array(list(map(pixel_digest, pixels))), np.zeros((len(pixels), 2))
    return Features(np.arange(len(pixels)), digests, sketch(pixels), outputs, outputs)


@pytest.mark.parametrize("shot", [shots.noisy, shots.resaved, shots.mirrored, shots.shaken])
def test_shots_of_a_scene_are_one_group_whatever_their_number(digits, shot):
    random = np.random.default_rng(0)
    originals = [Image.open(path).copy() for path in scenes(digits, 100)]
    scene = random.permutation(np.repeat(np.arange(100), [150, 60, *random.integers(1, 9, 98)]))
    sketches = rows_of([shot(originals[number], random) for number in scene]).sketches
    numbers = find_groups(sketches, sketches[:0]).numbers
    assert len(set(zip(scene, numbers, strict=True))) <= 103, "scenes in pieces"
    assert len(set(numbers)) >= 85


def test_different_images_stay_apart(digits):
    val, train = (
        rows_of(map(Image.open, scenes(digits, 900, part))).sketches for part in ("val", "train")
    )
    groups = find_groups(val, train)
    assert len(set(groups.numbers[~groups.shared])) > 0.98 * 600


@pytest.mark.parametrize("count", [1, 7, 8, 9, 33])
def test_few_and_blank_images(count):
    rows = rows_of([Image.new("L", (3, 50), level) for level in range(count)])
    assert 1 <= len(find_independent(rows, np.zeros(count, int)).kept) <= count


def test_a_group_that_chose_the_preprocessing_is_not_held_out(digits):
    random, paths = np.random.default_rng(0), scenes(digits, 150)
    rows = rows_of([shots.noisy(Image.open(path), random) for path in paths for _ in range(3)])
    labels = np.repeat([int(path.parent.name) for path in paths], 3)
    independence = find_independent(rows, labels)
    held_out = choose_hold_out(rows, independence, np.arange(0, 150, 3))
    assert held_out.sum() == len(held_out) // 2
    assert independence.kept[held_out].min() >= 150


def test_recall_holds_on_new_scenes(calibrate_digits, digits, tmp_path):
    val = film(scenes(digits, 200), 5, tmp_path)
    bundle = calibrate_digits(val=val, train=None, recipe="paper", neighbours=1)
    manifest = read_manifest(bundle)
    assert 180 <= manifest.counts.validation <= 200
    assert "near-identical shots" in " ".join(manifest.provenance.notes)
    assert recall(bundle, digits) >= LEAST_RECALL
    assert len(Bundle.open(bundle).tensors("rows.safetensors")["others"]) >= 800


def test_copies_buy_no_guarantee(calibrate_digits, digits, tmp_path):
    with pytest.raises(UsageError, match=r"Of 1,000 validation images, (4\d|50) count"):
        calibrate_digits(val=film(scenes(digits, 50), 20, tmp_path), train=None, max_error=0.02)


def test_too_few_scenes_stop_it(calibrate_digits, digits, tmp_path):
    val = film(scenes(digits, 22), 10, tmp_path)
    with pytest.raises(UsageError, match=r"near-identical shots.*different scenes"):
        calibrate_digits(val=val, train=None)


def test_images_said_to_be_independent_count_unless_exact_copies(
    calibrate_digits, digits, tmp_path
):
    paths = scenes(digits, 40)
    train, val = film(paths, 3, tmp_path / "train"), film(paths, 3, tmp_path / "val", seed=1)
    twice, trained = (min(folder.glob("*/*")) for folder in (val, train))
    shutil.copy(twice, twice.with_name("again.png"))
    shutil.copy(trained, val / trained.parent.name)
    with pytest.raises(UsageError, match="add --independent-images"):
        calibrate_digits(val=val, train=train)
    bundle = calibrate_digits(val=val, train=train, independent_images=True, recipe="paper")
    assert read_manifest(bundle).counts.validation == 120
    newer = film(paths, 2, tmp_path / "newer", seed=2)
    renewed = recalibrate(bundle, val=newer, out=tmp_path / "new")  # the bundle remembers
    assert renewed.manifest.counts.validation == 80


def test_scenes_that_training_saw_set_no_threshold(calibrate_digits, digits, tmp_path):
    seen = scenes(digits, 200)
    train = shutil.copytree(digits / "train", tmp_path / "train")
    film(seen[:160], 2, train)
    for path in seen[160:]:
        Image.open(path).save(train / path.parent.name / f"copy-{path.stem}.bmp")
    bundle = Bundle.open(calibrate_digits(train=train, recipe="paper"))
    counted = bundle.tensors("rows.safetensors")["validation"]
    assert not np.isin(rows_of(map(Image.open, seen)).digests, counted).any()
    assert len(counted) > 0.8 * 400
    assert bundle.manifest.counts.training == 900 + 320 + 40
    assert not any("--train" in warning for warning in bundle.manifest.provenance.warnings)


def test_frames_split_between_the_sets_stop_it(calibrate_digits, digits, tmp_path):
    paths = scenes(digits, 200)
    train, val = film(paths, 3, tmp_path / "train"), film(paths, 2, tmp_path / "val", seed=1)
    for sets in ({"train": train, "val": val}, {"train": digits / "val"}):
        with pytest.raises(UsageError, match=r"also in --train.*split by video"):
            calibrate_digits(**sets)


def test_an_image_under_two_classes_counts_under_neither(
    calibrate_digits, digits, tmp_path, caplog
):
    val = shutil.copytree(digits / "val", tmp_path / "val")
    exact, near, *more = sorted((val / "3").iterdir())
    shutil.copy(exact, val / "8")
    Image.open(near).save(val / "5/again.jpg", quality=90)
    bundle = Bundle.open(calibrate_digits(val=val, recipe="paper"))
    twice = rows_of(map(Image.open, [exact, near, val / "5/again.jpg"])).digests
    assert not np.isin(twice, bundle.tensors("rows.safetensors")["validation"]).any()
    assert "4 validation images are filed under two" in bundle.manifest.provenance.warnings[0]
    assert "again.jpg" in caplog.text
    for path in more:
        shutil.copy(path, val / "9")
    with pytest.raises(UsageError, match="filed under two classes"):
        calibrate_digits(val=val)


def test_classes_that_look_like_one_scene_are_not_three_images(digits):
    random = np.random.default_rng(0)
    parts = [Image.open(min((digits / "val" / name).iterdir())) for name in "012"]
    rows = rows_of([shots.noisy(part, random) for part in parts for _ in range(40)])
    independence = find_independent(rows, np.repeat(np.arange(3), 40))
    assert independence.uniform
    assert len(independence.kept) == 120


def inspected(digits, views, defects, seed):
    """Parts under a fixed camera, their labels, and a model that errs on every tenth."""
    random = np.random.default_rng(seed)
    parts = [np.array(Image.open(path).convert("L")) for path in scenes(digits, views)]
    labels, pictures = (random.random(200) < defects).astype(int), []
    for label in labels:
        pixels, (y, x) = parts[random.integers(views)].copy(), random.integers(0, 24, 2)
        pixels[y : y + label, x] = 128
        pictures.append(shots.noisy(pixels, random, 2))
    predicted = labels ^ (np.arange(200) % 10 == 0)
    return replace(rows_of(pictures), logits=np.eye(2)[predicted]), labels


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("views", "defects"), [(4, 0.4), (4, 0.06), (40, 0.2)])
def test_parts_under_a_fixed_camera_all_count(digits, views, defects, trained):
    (rows, labels), (seen, classes) = (inspected(digits, views, defects, s) for s in (0, 1))
    training = Seen(seen.digests, seen.sketches, classes) if trained else None
    assert len(find_independent(rows, labels, training).kept) >= 198


def test_look_alikes_that_the_model_tells_apart_are_not_filed_twice(digits):
    pictures = [Image.open(path) for path in scenes(digits, 100)]
    rows = rows_of([*pictures, shots.noisy(pictures[0], np.random.default_rng(0), 1)])
    labels = np.append(np.zeros(100, int), 1)
    assert find_independent(rows, labels).disputed.sum() == 2
    assert not find_independent(replace(rows, logits=np.eye(2)[labels]), labels).disputed.any()


def test_a_class_that_all_looks_like_training_is_not_dropped_in_silence(digits):
    """Good parts all look the same, and each defective one differs."""
    random, (good, *defective) = np.random.default_rng(0), map(Image.open, scenes(digits, 121))
    seen, goods = ([shots.noisy(good, random) for _ in range(80)] for _ in range(2))
    rows, labels = rows_of(goods + defective), np.repeat([0, 1], [80, 120])
    training = Seen(np.arange(80), rows_of(seen).sketches, np.zeros(80, int))
    with pytest.raises(UsageError, match=r"80 are also in --train.*--independent-images"):
        find_independent(rows, labels, training).report([], RunLog())
