"""Whether the promises hold when --val is made of groups of near-identical images.

Scenes are Fashion-MNIST images (Debian's dataset-fashion-mnist), shot one or more times with noise.
Each draw runs the product's grouping, split, statistics, paper recipe and thresholds, without
--train, and is judged on one shot each of new scenes.
"""

import argparse
import gzip
import time
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from sklearn.neural_network import MLPClassifier
from workspace import print_table

from sircplus.backends.cpu import CpuBackend
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.execution.extraction import Features, pixel_digest
from sircplus_calibration.execution.sketches import sketch
from sircplus_calibration.fitting.confidence.recipes import PAPER_RECIPE, fit_combination
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import cross_fit
from sircplus_calibration.fitting.members.training import TrainingSums
from sircplus_calibration.fitting.samples.independence import find_independent
from sircplus_calibration.fitting.samples.near_copies import find_groups
from sircplus_calibration.fitting.samples.screening import choose_hold_out
from sircplus_calibration.fitting.table import PROBE, VALIDATION, Table, block
from sircplus_calibration.fitting.thresholds.guarantee import (
    UnreachableTargetError,
    guaranteed_threshold,
    share_threshold,
)
from sircplus_calibration.options import CalibrateOptions

MAX_ERROR = 0.1


def fashion(folder):
    def read(kind, offset):
        files = (folder / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k"))
        contents = (gzip.decompress(file.read_bytes())[offset:] for file in files)
        return np.frombuffer(b"".join(contents), np.uint8)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8).astype(int)


def promises(images, labels, draws):
    with warnings.catch_warnings(action="ignore"):
        net = MLPClassifier((64,), max_iter=8, random_state=0)
        net.fit(images[:20_000].reshape(-1, 784) / np.float32(255), labels[:20_000])
    head, backend = {"weight": net.coefs_[1].T, "bias": net.intercepts_[1]}, CpuBackend()

    def shoot(scenes, random):
        noise = 8 * random.standard_normal(images[scenes].shape, np.float32)
        pixels = np.uint8((images[scenes] + noise).clip(0, 255))
        inputs = pixels.reshape(-1, 784) / np.float32(255)
        features = np.maximum(inputs @ net.coefs_[0] + net.intercepts_[0], 0)
        logits = features @ head["weight"].T + head["bias"]
        digests = np.array(list(map(pixel_digest, pixels)))
        return Features(np.arange(len(scenes)), digests, sketch(pixels), logits, features)

    new = shoot(np.arange(66_000, 70_000), np.random.default_rng(0))
    right = new.predicted == labels[66_000:]
    recalls, errors, options = [], [], CalibrateOptions(net, val=[], out=None, recipe="paper")
    for seed in range(draws):
        random = np.random.default_rng(seed)
        sizes = random.geometric(1 / random.uniform(2, 6), random.integers(100, 300))
        scenes = np.repeat(20_000 + random.choice(46_000, len(sizes), replace=False), sizes)
        rows = shoot(scenes, random)
        independence = find_independent(rows, labels[scenes])
        kept, held_out = independence.kept, choose_hold_out(rows, independence, np.arange(0))
        columns = {"digests": rows.digests[kept], "labels": labels[scenes][kept]}
        blocks = block(VALIDATION, kept, held_out=held_out, **columns), block(PROBE, new.positions)
        table = Table.of(blocks, np.arange(0), 0)
        context = Context(options, None, None, table, SimpleNamespace(backend=backend))
        outputs, no_training = Features.join([rows.rows(kept), new]), TrainingSums(10, 64)
        _, parameters, scores = cross_fit(context, head, outputs, no_training)
        recipe = fit_combination(PAPER_RECIPE, scores.rows(table.fitting), parameters)
        known, unseen = np.split(recipe.apply(scores)["confidence"], [len(kept)])
        correct = table.correct(scores["predicted"])[table.validation]
        recalls.append(np.mean(unseen[right] >= share_threshold(known[correct], 0.95)))
        with suppress(UnreachableTargetError):
            threshold = guaranteed_threshold(known, ~correct, held_out, MAX_ERROR)
            errors.append(np.mean(~right[unseen >= threshold]))
    exceeded = sum(error > MAX_ERROR for error in errors)
    print_table(
        f"{draws} draws, for a model that is {right.mean():.1%} right",
        ["Mean recall, for 95%", f"--max-error {MAX_ERROR} granted", "Exceeded"],
        [[f"{np.mean(recalls):.1%}", len(errors), exceeded]],
    )


def merged(name, val, train):
    start = time.perf_counter()
    random = np.random.default_rng(0)
    val, train = (random.permutation(sketch(pixels)) for pixels in (val, train))
    groups = find_groups(val, train, CpuBackend().threads)
    lost = 1 - len(np.unique(groups.numbers[~groups.shared])) / len(val)
    return name, len(val), len(train), f"{lost:.1%}", f"{time.perf_counter() - start:.1f}"


def plain_sets(images, data):
    yield merged("Fashion-MNIST", images[:50_000], images[-1:])
    yield merged("Fashion-MNIST", images[60_000:], images[:60_000])
    preprocessing = Preprocessing(size=(128, 128), resize=(146, 146), mean=(0,) * 3, std=(1,) * 3)
    for name in ("imagenet", "aerial", "steel", "fruit") if data else ():
        val, train = (
            [decode(path, preprocessing) for path in sorted((data / name / part).glob("*/*"))]
            for part in ("val", "train")
        )
        yield merged(name, val, train)
        yield merged(f"{name}, swapped", train, val)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["promises", "merged"])
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--data", type=Path, help="the folder with imagenet/, aerial/ and others")
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    images, labels = fashion(options.fashion)
    if options.what == "promises":
        promises(images, labels, options.draws)
    else:
        header = ["Set without copies", "--val", "--train", "Left out", "Seconds"]
        print_table("Images taken for copies", header, plain_sets(images, options.data))


if __name__ == "__main__":
    main()
