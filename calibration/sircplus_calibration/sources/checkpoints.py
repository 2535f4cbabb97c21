"""Reading a checkpoint as people save it, without running pickled code."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sircplus.errors import UsageError
from sircplus_calibration.sources.pickles import load_safely, plain
from sircplus_calibration.sources.records import Records
from sircplus_calibration.sources.weights import SHADOW, Weights

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), path)."
_DEEPEST = 4


@dataclass(frozen=True)
class Checkpoint:
    """`tensors` has all of the file's, under dotted names: an EMA copy may be among them."""

    weights: Weights
    tensors: Weights
    records: Records


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the weights and the records, or stop with advice."""
    if path.is_dir():
        raise UsageError(
            f"The checkpoint {path} is a folder. Give the weights' file inside it; or, if "
            f"transformers wrote it, --model hf:{path}."
        )
    if not path.is_file():
        raise UsageError(f"The checkpoint {path} does not exist.")
    try:
        is_pickle = path.suffix.lower() != ".safetensors"
        content = load_safely(path) if is_pickle else _load_safetensors(path)
    except Exception as error:  # unpickling raises many types
        raise UsageError(f"{path} {_why_unreadable(path, str(error))}") from error
    weights = _unwrap(content)
    if not weights:
        raise UsageError(
            f"{path} holds no state dict. A whole pickled model cannot be loaded without running "
            f"its code. {_SAVE_WEIGHTS}"
        )
    return Checkpoint(weights, dict(_tensors(content)), Records(content))


def _load_safetensors(path: Path) -> dict[str, Any]:
    """The weights beside the metadata, which is text, so numbers and lists are written as JSON."""
    with safetensors.safe_open(path, "pt") as file:
        metadata: dict[str, Any] = dict(file.metadata() or {})
    for key, text in metadata.items():
        with suppress(ValueError):
            metadata[key] = json.loads(text)
    return metadata | {"state_dict": safetensors.torch.load_file(path)}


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
    keys = sorted(content, key=lambda key: bool(SHADOW.search(str(key))))  # the first wins a tie
    nested = [_unwrap(content[key]) for key in keys if "optim" not in str(key)]
    return max([own, *nested], key=len)


def _tensors(content: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    content = plain(content)
    if isinstance(content, torch.Tensor):
        yield name.removeprefix(".").replace("_orig_mod.", ""), content
    elif isinstance(content, Mapping | list | tuple) and depth < _DEEPEST:
        for key, part in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _tensors(part, f"{name}.{key}", depth + 1)
