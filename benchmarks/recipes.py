"""The tuned recipe and `--outliers` against the paper recipe and other detectors, in fp32.

Every bundle is made by `calibrate` from `train`, `val` and `outliers`, and judged by `evaluate` on
`test` and `ood`. A seed leaves out a tenth of `val`, which changes the half that tunes the recipe,
and with it the synthetic outliers.
"""

import random
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.fruit_model import train_fruit_model
from benchmarks.other_detectors import best_detector
from benchmarks.workspace import arguments, print_table
from sircplus import SelectiveClassifier
from sircplus_calibration import calibrate, evaluate

IMAGENET_MODELS = ("resnet50.tv_in1k", "resnet50.a1_in1k", "densenet121.tv_in1k")
PAPER, TUNED, TAUGHT = "Paper recipe", "Tuned", "Tuned, `--outliers`"
LEFT_OUT = "The same, kind left out"
SINGLE_SCORES = {"MSP": "msp", "GEN+Residual": "gen_residual", "ViM": "vim"}

# OOD FPR@95, Risk@95, the AUROC of mistakes, and recall at the threshold (NaN if not served).
Figures = tuple[float, float, float, float]


def runs(
    model: object, data: Path, seed: int, scratch: Path, **shared: object
) -> Iterator[tuple[str, Figures]]:
    """Each method's figures for one seed. The baselines do not depend on it, and run once."""
    images = sorted(data.glob("val/*/*"))
    val = _copied(random.Random(seed).sample(images, len(images) * 9 // 10), scratch / "val")
    bundle = scratch / "bundle"

    def judged(ood: Path = data / "ood", **options: object) -> dict[str, Figures]:
        calibrate(model, train=data / "train", val=val, out=bundle, **options, **shared)
        found = evaluate(bundle, id=data / "test", ood=ood, **shared)
        recall = {"served": found.at_threshold.recall.value}
        return {
            name: (
                score.ood_fpr_at_95.value,
                score.risk_at_95.value,
                score.wrong_auroc.value,
                recall.get(name, np.nan),
            )
            for name, score in found.scores.items()
        }

    on_paper = judged(recipe="paper")
    if seed == 0:
        yield from ((method, on_paper[name]) for method, name in SINGLE_SCORES.items())
        classifier = SelectiveClassifier.load(bundle, device=shared["device"])
        name, figures = best_detector(classifier, data)
        print(f"The best of pytorch-ood on `outliers` is {name}", flush=True)
        yield "Best of pytorch-ood", (*figures, np.nan)
    yield PAPER, on_paper["served"]
    yield TUNED, judged()["served"]
    yield TAUGHT, judged(outliers=data / "outliers")["served"]
    for kind in sorted(path for path in (data / "ood").iterdir() if path.is_dir()):
        if others := [p for p in data.glob("outliers/*/*") if p.parent.name != kind.name]:
            yield LEFT_OUT, judged(kind, outliers=_copied(others, scratch / kind.name))["served"]


def _copied(images: Iterable[Path], folder: Path) -> Path:
    for image in images:
        (folder / image.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / image.parent.name)
    return folder


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    shared = {"device": given.device, "precision": "fp32", "cache": given.work / "features"}
    models = {name: (f"timm:{name}", "imagenet") for name in IMAGENET_MODELS}
    models["fruit"] = (train_fruit_model(given.data / "fruit/train"), "fruit")
    found: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for task, (model, folder) in models.items():
        for seed in range(given.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                for method, run in runs(model, given.data / folder, seed, Path(scratch), **shared):
                    found[method][task].append(run)

    rows = []
    for method, tasks in found.items():
        means = {task: 100 * np.mean(figures, axis=0) for task, figures in tasks.items()}
        cells = {task: " / ".join(f"{x:.1f}" for x in mean[:3]) for task, mean in means.items()}
        ratios = [m[0] / (100 * np.mean(found[PAPER][t], axis=0)[0]) for t, m in means.items()]
        rows.append([method, *(cells.get(task, "") for task in models), f"{np.mean(ratios):.2f}"])
    title = "OOD FPR@95 / Risk@95 / AUROC of mistakes, in %"
    print_table(title, ["Method", *models, "FPR of the paper's"], rows)
    for method in (PAPER, TUNED, TAUGHT):
        recalls = [run[3] for figures in found[method].values() for run in figures]
        print(f"{method}: recall on test from {min(recalls):.1%} to {max(recalls):.1%}")
    worst = max(np.subtract(found[TUNED][t], found[PAPER][t])[:, 1].max() for t in models)
    print(f"Tuned less paper Risk@95, at worst over tasks and seeds: {100 * worst:+.1f}")


if __name__ == "__main__":
    main()
