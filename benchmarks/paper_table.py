"""Table 5 of the SIRC paper (Xia and Bouganis) for DenseNet-121, beside what sircplus measures.

    python -m benchmarks.paper_table DATA

DATA holds imagenet/{train,val,test} and imagenet/ood/textures. Exits with 1 unless the five
checked AUROCs are within three points of the paper's.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from sircplus_calibration import calibrate, evaluate
from sircplus_calibration.evaluation.results import Evaluation, interval, points

MODEL = "timm:densenet121.tv_in1k"
CHECKED = ("msp", "entropy", "energy", "l1_norm", "sirc_plus_entropy")
TOLERANCE = 3.0

# AUROC and FPR@95 for wrongly classified images, then for Noise, then for Textures.
PAPER = {
    "sirc_msp_l1_norm": (85.99, 63.14, 99.74, 1.10, 89.65, 37.34),
    "sirc_msp_residual": (85.97, 63.33, 99.67, 0.60, 93.38, 22.93),
    "sirc_msp_knn": (86.13, 62.82, 99.90, 0.49, 92.33, 25.78),
    "sirc_doctor_l1_norm": (85.77, 64.51, 99.79, 0.83, 90.32, 33.12),
    "sirc_doctor_residual": (85.72, 65.09, 99.62, 0.54, 93.85, 19.42),
    "sirc_doctor_knn": (85.90, 64.09, 99.92, 0.34, 93.04, 21.72),
    "sirc_entropy_l1_norm": (84.90, 67.31, 99.83, 0.68, 91.05, 32.85),
    "sirc_entropy_residual": (84.85, 67.87, 99.79, 0.39, 94.42, 19.07),
    "sirc_entropy_knn": (84.97, 66.96, 99.95, 0.24, 93.42, 22.91),
    "sirc_plus_msp": (85.81, 64.69, 99.91, 0.20, 95.03, 15.70),
    "sirc_plus_doctor": (85.47, 66.75, 99.91, 0.12, 95.44, 13.29),
    "sirc_plus_entropy": (84.68, 68.91, 99.94, 0.09, 95.82, 14.11),
    "msp": (86.11, 62.67, 99.55, 1.69, 88.31, 43.72),
    "doctor": (85.93, 63.43, 99.64, 1.37, 88.85, 41.01),
    "entropy": (84.97, 66.76, 99.76, 1.15, 90.08, 37.56),
    "l1_norm": (47.53, 94.93, 99.88, 0.49, 84.61, 49.73),
    "residual": (51.52, 94.26, 97.32, 14.40, 90.21, 33.64),
    "knn": (52.73, 95.71, 99.80, 0.11, 94.40, 26.05),
    "max_logit": (77.97, 71.35, 99.89, 0.49, 91.59, 34.32),
    "energy": (76.13, 75.77, 99.91, 0.39, 91.39, 35.43),
    "gradnorm": (55.44, 92.10, 99.96, 0.09, 89.62, 37.81),
    "vim": (70.16, 88.53, 99.57, 0.01, 96.64, 17.69),
    "mahalanobis": (57.26, 94.15, 75.23, 68.31, 82.82, 55.47),
}


def measure(imagenet: Path) -> Evaluation:
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "bundle"
        data = {"train": imagenet / "train", "val": imagenet / "val"}
        calibrate(MODEL, **data, out=bundle, recipe="paper", precision="fp32", progress=True)
        ood = ["noise", imagenet / "ood/textures"]
        return evaluate(bundle, id=imagenet / "test", ood=ood, progress=True)


def print_table(evaluation: Evaluation) -> None:
    sets = ", ".join(f"{s.images:,} {s.name}" for s in (evaluation.id_set, *evaluation.ood_sets))
    print(f"{MODEL}, fp32, k = {evaluation.parameters.neighbours}; images: {sets}.")
    print("Each cell is ours / the paper's.\n")
    columns = [f"{s} {m}" for s in ("Wrong", "Noise", "Textures") for m in ("AUROC", "FPR@95")]
    print(f"| Score | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, theirs in PAPER.items():
        figures = evaluation.scores[name]
        ours = [points(figures.wrong_auroc), points(figures.wrong_fpr_at_95)]
        for found in figures.ood_sets.values():
            ours += [points(found.auroc), points(found.fpr_at_95)]
        cells = (f"{mine} / {other:.2f}" for mine, other in zip(ours, theirs, strict=True))
        print(f"| `{name}` | {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    evaluation = measure(parser.parse_args().data / "imagenet")
    print_table(evaluation)
    print(f"\nAUROC of wrong answers; the tolerance is {TOLERANCE:g} points:")
    gaps = []
    for name in CHECKED:
        auroc = evaluation.scores[name].wrong_auroc
        assert auroc is not None
        gaps.append(100 * auroc.value - PAPER[name][0])
        print(f"  {name:<18} {points(auroc)} {interval(auroc)}, {gaps[-1]:+.1f} from the paper")
    return int(max(map(abs, gaps)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
