"""Fitting a checkpoint's weights to an architecture."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from sircplus.errors import UsageError

Weights = dict[str, torch.Tensor]

SHADOW = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher)(?![a-z])")
_LEVEL_BUFFER = re.compile(r"(?i)(?:^|\.)_?(?:(?!running_)[a-z]+_)?(mean|mu|std|sigma)$")


def level_buffers(weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The keys of a normalizing layer's `mean` and `std`, if it has both."""
    found: dict[str, str] = {}
    for key in sorted(weights, key=lambda key: bool(SHADOW.search(key))):
        if weights[key].numel() in (1, 3) and (match := _LEVEL_BUFFER.search(key)):
            found.setdefault("mean" if match[1].lower() in ("mean", "mu") else "std", key)
    return found if len(found) == 2 else {}


def averaged_copy(model: nn.Module, tensors: Weights) -> Weights | None:
    """An EMA, SWA or teacher copy that differs from the model's weights. It may lack buffers."""
    own, parameters = model.state_dict(), [name for name, _ in model.named_parameters()]
    tensors = {key: value for key, value in tensors.items() if "optim" not in key}
    copies = [
        {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}
        for prefix, count in _prefixes(tensors, own).items()
        if SHADOW.search(prefix) and 2 * count > len(parameters)
    ]
    listed = [value for key, value in tensors.items() if re.search(r"shadow_params\.\d+$", key)]
    if len(listed) == len(parameters):  # torch-ema keeps them in order, without names
        copies.append(dict(zip(parameters, listed, strict=True)))
    for saved in copies:
        for head, _ in _layers(model)[-1:]:
            _adopt_renamed_head(saved, own, head)
        copy = {k: v for k, v in saved.items() if k in own and v.shape == own[k].shape}
        if not all(torch.equal(value.to(own[key]), own[key]) for key, value in copy.items()):
            return copy
    return None


def load_weights(model: nn.Module, weights: Weights, name: str) -> None:
    """Load every weight. The first and last layers take the checkpoint's channels and classes."""
    expected = model.state_dict()
    if not any("_orig_mod." in key for key in expected):  # torch.compile may wrap any part
        weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    layers = _layers(model)
    weights = _without_prefix(weights, expected, layers[-1][0] if layers else "")
    if layers:
        _adopt_renamed_head(weights, expected, layers[-1][0])
    for position, (layer_name, layer) in enumerate(layers):
        saved = weights.get(f"{layer_name}.weight")
        if saved is None or saved.ndim != layer.weight.ndim:
            continue
        differs = [
            axis for axis in range(saved.ndim) if saved.shape[axis] != layer.weight.shape[axis]
        ]
        is_head = layer.weight.shape[0] == layers[-1][1].weight.shape[0]
        if (differs == [0] and is_head) or (differs == [1] and position == 0):
            _resize(layer, saved)
        if position == len(layers) - 1 and f"{layer_name}.bias" not in weights:
            layer.bias = None

    expected = model.state_dict()
    problems = {
        "missing": [k for k in expected if k not in weights and "num_batches_tracked" not in k],
        "unexpected": [k for k in weights if k not in expected and not _is_training_state(k)],
        "of another shape": [
            k for k in expected if k in weights and weights[k].shape != expected[k].shape
        ],
    }
    if any(problems.values()):
        found = "; ".join(
            f"{len(keys)} {what} (such as {keys[0]})" for what, keys in problems.items() if keys
        )
        head = layers[-1][0].partition(".")[0] if layers else ""
        in_head = all(key.startswith(f"{head}.") for keys in problems.values() for key in keys)
        advice = (
            f"Only `{head}` differs, and a checkpoint does not record activations. Write a "
            "function that builds the model with that head, and pass --model file.py:function."
            if in_head and problems["unexpected"]
            else "Check the architecture's name; for a changed architecture, use --model "
            "module:callable."
        )
        if any(re.search("pos(ition)?_embed", key) for key in problems["of another shape"]):
            advice = "It was trained at another size. Give that with --input-size."
        raise UsageError(f"The checkpoint does not fit {name}. Weights: {found}. {advice}")
    model.load_state_dict({k: v for k, v in weights.items() if k in expected}, strict=False)


def _layers(model: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    return [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def _prefixes(keys: Collection[str], expected: Mapping[str, Any]) -> Counter[str]:
    """How many of the expected names are found under each prefix."""
    return Counter(
        key[:start]
        for key in keys
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )


def _without_prefix(weights: Weights, expected: Mapping[str, Any], head: str) -> Weights:
    """Strip the prefix (`module.`, `model._orig_mod.`, …) under which most names are found."""
    prefixes = _prefixes(weights, expected)
    prefix = max(prefixes, key=lambda p: (prefixes[p], not SHADOW.search(p)), default="")
    # Layers outside the prefix are kept, so that a separate head is noticed instead of dropped.
    copies = tuple(
        other for other, count in prefixes.items() if other != prefix and count > len(expected) / 2
    )
    inside = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    outside = {k: v for k, v in weights.items() if not k.startswith((prefix, *copies))}
    layers = {key.rpartition(".")[0] for key in outside if not _is_training_state(key)}
    if f"{head}.weight" not in inside and len(layers) == 1:  # `backbone.*` and `head.fc.*`
        own = f"{layers.pop()}."
        return inside | {
            f"{head}.{k.removeprefix(own)}": v for k, v in outside.items() if k.startswith(own)
        }
    return inside | {f"({key})": value for key, value in outside.items() if value.ndim == 2}


def _adopt_renamed_head(weights: Weights, expected: Mapping[str, Any], head: str) -> None:
    """Rename the saved head: `fc = Sequential(Dropout(), Linear(…))` saves it as `fc.1`."""
    part = head.partition(".")[0] + "."
    strays = [key for key in weights if key.startswith(part) and key not in expected]
    if f"{head}.weight" not in weights and len({key.rpartition(".")[0] for key in strays}) == 1:
        for key in strays:
            weights[f"{head}.{key.rpartition('.')[2]}"] = weights.pop(key)


def _resize(layer: nn.Linear | nn.Conv2d, saved: torch.Tensor) -> None:
    layer.weight = nn.Parameter(torch.empty(saved.shape))
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.empty(saved.shape[0]))
    if isinstance(layer, nn.Conv2d):
        layer.out_channels, layer.in_channels = saved.shape[0], saved.shape[1] * layer.groups
    else:
        layer.out_features, layer.in_features = saved.shape


def _is_training_state(key: str) -> bool:
    profiled = key.endswith(("total_ops", "total_params"))  # left by counting operations
    return profiled or key.startswith(("criterion.", "loss", "n_averaged", "aux", "AuxLogits."))
