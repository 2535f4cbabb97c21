"""The default recipe, `--outliers` and `--second-opinion` against the paper recipe and `msp`.

Every bundle is made by `sircplus calibrate` from `train`, `val` and `outliers`, and judged by
`sircplus evaluate` on `test` and `ood`, in the precision that is served. A split leaves out a tenth
of `val`, which also changes the half that shapes the recipe. Finished runs are kept in --work.
"""

import csv
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workspace import SIRCPLUS, arguments, print_table

OWN_MODELS = {"fruit": "resnet18", "aerial": "resnet18", "steel": "mobilenetv2_100"}
IMAGENET_MODELS = ("resnet50.tv_in1k", "resnet50.a1_in1k", "densenet121.tv_in1k")
METHODS = {
    "default": (),
    "outliers": ("--outliers",),
    "opinion": ("--second-opinion",),
    "both": ("--second-opinion", "--outliers"),
}
# `evaluate` computes these beside the served score, from the default bundle's own statistics.
BASELINES = {"msp": "msp", "paper": "sirc_plus_entropy"}
_FEWEST_MISTAKES = 20


class Figures(NamedTuple):
    """Shares accepted at 95% recall on `test`; and the recall at the threshold from `val`."""

    unknown: float
    mistakes: float
    recall: float


def exported(task: str, data: Path, work: Path) -> list[object]:
    """The options that give this task's model, which is exported to ONNX once."""
    model, notes = work / f"{task}.onnx", work / f"{task}.json"
    if not notes.exists():
        import timm
        import torch
        from safetensors.torch import load_file

        if task in OWN_MODELS:
            classes = len(list((data / task / "train").iterdir()))
            module = timm.create_model(OWN_MODELS[task], num_classes=classes)
            module.load_state_dict(load_file(data / task / "model.safetensors"))
            side, resize = 128, 146
        else:
            module = timm.create_model(task, pretrained=True)
            side, resize = 224, int(224 / module.pretrained_cfg["crop_pct"])
        example, batch = (torch.zeros(2, 3, side, side),), ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(module.eval(), example, model, dynamic_shapes=batch, verbose=False)
        published = module.pretrained_cfg
        options = [f"--{name}={','.join(map(str, published[name]))}" for name in ("mean", "std")]
        options += [f"--resize={resize}", f"--interpolation={published['interpolation']}"]
        notes.write_text(json.dumps([*options, "--no-bgr"]))
    return ["--model", model, *json.loads(notes.read_text())]


def split_file(folder: Path, seed: int, out: Path) -> Path:
    """Nine tenths of the images, as a CSV."""
    images = sorted(folder.resolve().glob("*/*"))
    chosen = sorted(random.Random(seed).sample(images, len(images) * 9 // 10))
    with out.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((p, p.parent.name) for p in chosen)])
    return out


def run(task: str, method: str, seed: int, given) -> dict:
    """What `evaluate` finds for one bundle."""
    data = given.data / (task if task in OWN_MODELS else "imagenet")
    stem = f"{task}-{method}-{seed}-{given.precision}"
    result = given.work / f"{stem}{'-rehearsal' * given.rehearse}.json"
    if not result.exists():
        bundle = given.work / stem
        shared = [f"--{name}={getattr(given, name)}" for name in ("device", "precision")]
        shared.append(f"--cache={given.work / 'features'}")
        if not bundle.exists():
            values = {"--outliers": data / "outliers", "--second-opinion": "auto"}
            val = split_file(data / "val", seed, given.work / f"{stem}.csv")
            options = [f"{option}={values[option]}" for option in METHODS[method]]
            options += [f"--train={data / 'train'}", f"--val={val}", f"--out={bundle}"]
            sircplus("calibrate", *exported(task, given.data, given.work), *options, *shared)
        known, unknown = ("val", "outliers") if given.rehearse else ("test", "ood")
        sets = [f"--id={data / known}", f"--ood={data / unknown}"]
        sircplus("evaluate", bundle, *sets, f"--json={result}", *shared)
    return json.loads(result.read_text())


def sircplus(*words: object) -> None:
    subprocess.run([*SIRCPLUS, *map(str, words)], check=True, stdout=sys.stderr)


def figures(found: dict, score: str = "served") -> Figures:
    """Mistakes are NaN where there are too few to count."""
    own, at_threshold = found["scores"][score], found["at_threshold"]
    wrong = at_threshold["error_without_rejection"]["value"] * found["id_set"]["images"]
    return Figures(
        own["ood_fpr_at_95"]["value"],
        own["wrong_fpr_at_95"]["value"] if wrong >= _FEWEST_MISTAKES else np.nan,
        at_threshold["recall"]["value"] if score == "served" else np.nan,
    )


def report(found: dict[str, dict[str, list[Figures]]], tasks: list[str]) -> None:
    """The ratios are of the sums over the own tasks."""
    rows = []
    for method, runs in found.items():
        means = {task: 100 * np.mean(runs[task], axis=0) for task in runs}
        cells = [f"{means[t][0]:.1f} / {means[t][1]:.1f}".replace("nan", "–") for t in tasks]
        own = [task for task in tasks if task in OWN_MODELS]
        ours, paper = (
            np.nansum([(0, 0), *(np.mean(found[name][t], axis=0)[:2] for t in own)], axis=0)
            for name in (method, "paper")
        )
        ratios = " / ".join(f"{a / b:.2f}" for a, b in zip(ours, paper, strict=True) if b)
        recalls = 100 * np.array([each.recall for task in tasks for each in runs[task]])
        span = "" if method in BASELINES else f"{recalls.min():.1f}–{recalls.max():.1f}"
        rows.append([method, *cells, ratios, span])
    header = ["Method", *tasks, "Of the paper's", "Recall"]
    print_table("Unknown images / mistakes accepted at 95% recall, in %", header, rows)


def main() -> None:
    parser = arguments(__doc__)
    tasks = [*OWN_MODELS, *IMAGENET_MODELS]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--precision", default="auto")
    parser.add_argument(
        "--rehearse", action="store_true", help="judge on val and outliers, while designing"
    )
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    found: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for task in given.tasks:
        for seed in range(given.splits):
            default = run(task, "default", seed, given)
            for method, score in BASELINES.items():
                found[method][task].append(figures(default, score))
            for method in given.methods:
                found[method][task].append(figures(run(task, method, seed, given)))
    report(found, given.tasks)


if __name__ == "__main__":
    main()
