"""Loading fine-tuned weights as people save them, without running pickled code."""

import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from sircplus.errors import UsageError

Weights = dict[str, torch.Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_SHADOW = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|teacher)(?![a-z])")
_SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), path)."


class _Ignored:
    """Stands in for whatever else was pickled beside the weights, such as a scheduler."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_checkpoint(path: Path) -> Weights:
    if path.is_dir():
        raise UsageError(f"The checkpoint {path} is a folder. Give the weights' file inside it.")
    if not path.is_file():
        raise UsageError(f"The checkpoint {path} does not exist.")
    try:
        content = _load(path)
    except Exception as error:  # unpickling raises many types
        raise UsageError(f"{path} {_why_unreadable(path, str(error))}") from error
    weights = _unwrap(content)
    if not weights:
        raise UsageError(
            f"{path} holds no state dict. A whole pickled model cannot be loaded without running "
            f"its code. {_SAVE_WEIGHTS}"
        )
    return weights


def load_weights(model: nn.Module, weights: Weights, name: str) -> None:
    """Load every weight. The first and last layers take the checkpoint's channels and classes."""
    expected = model.state_dict()
    if not any("_orig_mod." in key for key in expected):  # torch.compile may wrap any part
        weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    weights = _without_prefix(weights, expected)
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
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
        raise UsageError(f"The checkpoint does not fit {name}. Weights: {found}. {advice}")
    model.load_state_dict({k: v for k, v in weights.items() if k in expected}, strict=False)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    others = []
    if zipfile.is_zipfile(path):
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in others]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _stand_in(name: str) -> type:
    """A new class each time, since torch keeps them in a set. It fills only plain containers."""
    if re.search(r"(?i)(dict|CfgNode)$", name):
        return type("Ignored", (), {"__new__": lambda *_: OrderedDict()})
    if name == "collections.deque":
        return type("Ignored", (), {"__new__": lambda *_: []})
    return type("Ignored", (_Ignored,), {})


def _why_unreadable(path: Path, error: str) -> str:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer. Fetch the weights with `git lfs pull`."
    if path.suffix.lower() == ".onnx":
        return "is a whole model. Pass it as --model, and omit --checkpoint."
    if "torchscript" in error:
        return (
            "is TorchScript, which holds code. Save its weights alone: "
            "torch.save(torch.jit.load(path).state_dict(), new_path)."
        )
    if "central directory" in error:
        return "is cut short. Copy or download it again."
    reason = re.search(r"(?m)(Unsupported|Trying to load).*?(?= was not|$)", error)
    detail = f" ({reason[0]})" if reason else ""
    return f"cannot be loaded without running code, or is damaged{detail}. {_SAVE_WEIGHTS}"


def _unwrap(content: Any) -> Weights:
    if isinstance(content, tuple | list):
        return max(map(_unwrap, content), key=len, default={})
    if not isinstance(content, Mapping):
        return {}
    for wrapper in _WRAPPERS:
        if weights := _unwrap(content.get(wrapper)):
            return weights
    own = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, torch.Tensor)}
    keys = sorted(content, key=lambda key: bool(_SHADOW.search(str(key))))  # the first wins a tie
    nested = [_unwrap(content[key]) for key in keys if "optim" not in str(key)]
    return max([own, *nested], key=len)


def _without_prefix(weights: Weights, expected: Mapping[str, Any]) -> Weights:
    """Strip the prefix (`module.`, `model._orig_mod.`, …) under which most names are found."""
    prefixes = Counter(
        key[:start]
        for key in weights
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )
    prefix = max(prefixes, key=lambda p: (prefixes[p], not _SHADOW.search(p)), default="")
    # Layers outside the prefix are kept, so that a separate head is noticed instead of dropped.
    copies = tuple(
        other for other, count in prefixes.items() if other != prefix and count > len(expected) / 2
    )
    return {
        key.removeprefix(prefix) if key.startswith(prefix) else f"({key})": value
        for key, value in weights.items()
        if key.startswith(prefix) or (value.ndim == 2 and not key.startswith(copies))
    }


def _adopt_renamed_head(weights: Weights, expected: Mapping[str, Any], head: str) -> None:
    """`fc = Sequential(Dropout(), Linear(…))` saves the one layer as `fc.1`, and the reverse."""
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
