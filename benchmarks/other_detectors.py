"""pytorch-ood's detectors that work from logits or last-layer features."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pytorch_ood import detector

from sircplus import SelectiveClassifier
from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Outputs
from sircplus.images.decoding import decode
from sircplus.images.files import walk_images
from sircplus_calibration.evaluation.metrics import Sweep


def best_detector(classifier: SelectiveClassifier, data: Path) -> tuple[str, list[float]]:
    """The one that accepts fewest `outliers`, and its FPR@95 for `ood` and for mistakes."""
    manifest, stage = classifier.manifest, classifier.stages[-1]
    indices = {name: index for index, name in enumerate(manifest.classes)}
    indices |= {name: index for index, names in manifest.class_aliases.items() for name in names}

    def run(paths: list[Path]) -> tuple[Outputs, Array]:
        rows = [stage.engine.run(decode(path, manifest.preprocessing)[None]) for path in paths]
        labels = np.array([indices.get(path.parent.name, -1) for path in paths])
        return Outputs(*map(np.concatenate, zip(*rows, strict=True))), labels

    files = {folder.name: list(walk_images(folder)) for folder in data.iterdir() if folder.is_dir()}
    (train, train_labels), (val, val_labels), (known, _) = (
        run(files[name]) for name in ("train", "val", "outliers")
    )
    neighbours, statistics = stage.variant.recipe.parameters.neighbours, stage.statistics
    dimension = len(statistics["subspace"]["axes"])
    detectors = fit_detectors(statistics["head"], train, train_labels, neighbours, dimension)

    def known_accepted(name: str) -> float:
        usual = detectors[name](val)[val.logits.argmax(axis=1) == val_labels]
        return float((detectors[name](known) >= np.quantile(usual, 0.05)).mean())

    best = min(detectors, key=known_accepted)
    judged, labels = run(files["test"] + files["ood"])
    kinds = np.unique([path.parent.name for path in files["ood"]], return_inverse=True)[1]
    sets = np.append(np.zeros(len(files["test"]), int), 1 + kinds)
    correct = (judged.logits.argmax(axis=1) == labels) & (sets == 0)
    curve = Sweep(detectors[best](judged), correct, sets).curve()
    return best, [float(curve.fpr_at_95(group)) for group in (curve.ood, curve.wrong)]


@torch.no_grad()
def fit_detectors(
    head: Tensors, train: Outputs, labels: Array, neighbours: int, dimension: int
) -> dict[str, Callable[[Outputs], Array]]:
    """By name, a function that gives confidences. k and D are those that sircplus uses."""
    weight, bias = torch.tensor(head["weight"]), torch.tensor(head["bias"])
    layer = torch.nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": bias})
    on_logits = {
        "MaxLogit": detector.MaxLogit(None),
        "Energy": detector.EnergyBased(None),
        "Entropy": detector.Entropy(None),
        "GEN": detector.GEN(None, M=min(100, len(bias))),
    }
    on_features = {
        "DICE": detector.DICE(None, weight, bias, p=0.7),
        "fDBD": detector.fDBD(None, layer),
        "KNN": detector.KNN(None, k=neighbours),
        "LTS": detector.LTS(None, layer),
        "Mahalanobis": detector.Mahalanobis(None),
        "NCI": detector.NCI(None, layer),
        "NNGuide": detector.NNGuide(None, layer, k=neighbours),
        "ViM": detector.ViM(None, dimension, weight, bias),
    }
    with warnings.catch_warnings(action="ignore"):
        for found in on_features.values():
            found.fit_features(torch.tensor(train.features), torch.tensor(labels))

    def scorer(name: str) -> Callable[[Outputs], Array]:
        if name in on_logits:
            return lambda rows: -on_logits[name].predict_logits(torch.tensor(rows.logits)).numpy()
        return lambda rows: -on_features[name].predict_features(torch.tensor(rows.features)).numpy()

    return {name: scorer(name) for name in on_logits | on_features}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="with train, val, outliers, test and ood")
    parser.add_argument("bundle", type=Path, help="a bundle of that task's model")
    given = parser.parse_args()
    classifier = SelectiveClassifier.load(given.bundle, precision="fp32")
    name, (unknown, mistakes) = best_detector(classifier, given.task)
    print(f"{name} accepts {unknown:.1%} of unknown images and {mistakes:.1%} of mistakes")


if __name__ == "__main__":
    main()
