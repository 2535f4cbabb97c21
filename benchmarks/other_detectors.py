"""pytorch-ood's detectors that work from logits or last-layer features."""

import warnings
from collections.abc import Callable

import torch
from pytorch_ood import detector

from sircplus.arrays import Array, Tensors
from sircplus_calibration.execution.extraction import Features


@torch.no_grad()
def fit_detectors(
    head: Tensors, train: Features, labels: Array, neighbours: int, dimension: int
) -> dict[str, Callable[[Features], Array]]:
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

    def scorer(name: str) -> Callable[[Features], Array]:
        if name in on_logits:
            return lambda rows: -on_logits[name].predict_logits(torch.tensor(rows.logits)).numpy()
        return lambda rows: -on_features[name].predict_features(torch.tensor(rows.features)).numpy()

    return {name: scorer(name) for name in on_logits | on_features}
