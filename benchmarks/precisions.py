"""For which models a default calibration keeps INT8, over several splits of `val`, and its cost."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.recipes import OWN_MODELS, exported, sircplus, split_file
from benchmarks.workspace import Workspace, arguments, as_options, print_table
from sircplus import SelectiveClassifier
from sircplus.bundle.reading import read_manifest
from sircplus.process import claim_process
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.datasets import read_dataset

_LAST_BLOCK = "-resnet50"
MODELS = (
    *("resnet50.tv_in1k", "resnet50.a1_in1k", "resnet18.a1_in1k"),
    *("fruit", "aerial"),
    *(task + _LAST_BLOCK for task in OWN_MODELS),
    *("mobilenetv3_large_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"),
)


def accuracy(bundle: Path, precision: str, test: Path) -> float:
    classifier = SelectiveClassifier.load(bundle, device="cpu", precision=precision)
    images = read_dataset(test)
    answers = [answer.prediction.class_index for answer in classifier.predict_many(images.paths)]
    return 100 * np.mean(answers == Classes.of_bundle(classifier.manifest).indices(images))


def row(model: str, space: Workspace, splits: int, folder: Path) -> list[object]:
    """The splits share fp32's features alone, so that each makes an INT8 graph of its own."""
    task = model.removesuffix(_LAST_BLOCK)
    data, bundle = space.data / (task if task in OWN_MODELS else "imagenet"), folder / "bundle"
    if task == model:
        options = [*exported(task, space.data, space.work), f"--train={data / 'train'}"]
    else:
        options = as_options({k: v for k, v in space.inputs(task).items() if k != "val"})

    def calibrate(val: Path, cache: Path, *more: str) -> None:
        sircplus(
            "calibrate", *options, f"--val={val}", f"--cache={cache}", f"--out={bundle}", *more
        )

    calibrate(data / "val", folder / "fp32", "--precision=fp32")
    exact, changes, partly = accuracy(bundle, "fp32", data / "test"), [], 0
    for seed in range(splits):
        cache = shutil.copytree(folder / "fp32", folder / f"cache-{seed}")
        calibrate(split_file(data / "val", seed, folder / "val.csv"), cache)
        manifest = read_manifest(bundle)
        if "int8" in manifest.operating_points:
            changes.append(accuracy(bundle, "int8", data / "test") - exact)
            partly += any("too sensitive" in note for note in manifest.provenance.notes)
    span = f"{min(changes):+.1f} to {max(changes):+.1f}" if changes else ""
    return [f"`{model}`", len(changes) - partly, partly, splits - len(changes), span]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--splits", type=int, default=5)
    given, rows = parser.parse_args(), []
    claim_process()
    given.work.mkdir(parents=True, exist_ok=True)
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            space = Workspace(given.data, given.work, "cpu")
            rows.append(row(model, space, given.splits, Path(folder)))
        print(*rows[-1], file=sys.stderr)
    header = ["Model", "Whole", "In part", "Dropped", "Top-1 on `test`, points"]
    print_table("INT8, by the number of splits", header, rows)


if __name__ == "__main__":
    main()
