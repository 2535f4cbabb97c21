"""Building a PyTorch model: from a library, the user's own code or an object in hand."""

import contextlib
import copy
import difflib
import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch
import torchvision
from torch import nn

from sircplus.errors import UsageError
from sircplus_calibration.sources.hugging_face import from_transformers
from sircplus_calibration.sources.source import Declared

Model = TypeVar("Model")

_TIMM_FITS = {"center": "crop", "squash": "squash", "border": "pad"}
_NO_DOWNLOAD = "If you have the weights as a file, pass it with --checkpoint FILE."


def build(
    model: object, pretrained: bool, size: tuple[int, int] | None
) -> tuple[str, nn.Module, Declared]:
    """Its name, the module, and the preprocessing with which its architecture was published."""
    declared = None
    if not isinstance(model, str):
        name, module = type(model).__name__, copied(model)
    elif model.startswith("timm:"):
        name, module = model, _from_timm(model.removeprefix("timm:"), pretrained, size)
    elif model.startswith("torchvision:"):
        name = model
        module, declared = _from_torchvision(model.removeprefix("torchvision:"), pretrained, size)
    elif model.startswith("hf:"):
        spec = model.removeprefix("hf:")
        name = f"hf:{Path(spec).resolve().name}" if Path(spec).is_dir() else model
        module, declared = from_transformers(spec, pretrained, size)
    else:
        name, module = Path(model).name, _from_callable(model)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module.")
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    config = dict(getattr(module, "pretrained_cfg", None) or {})
    return name, module, declared or _declared_by_timm(config)


def copied(model: Model) -> Model:
    """A deep copy, also of a model with weight_norm, whose non-leaf tensors deepcopy refuses."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    kept = (v for layer in layers for v in vars(layer).values() if isinstance(v, torch.Tensor))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in kept})


def _from_timm(name: str, pretrained: bool, size: tuple[int, int] | None) -> object:
    if ":" not in name and not timm.is_model(name):
        raise UsageError(_unknown("timm", name, timm.list_models()))
    try:
        config = timm.get_pretrained_cfg(name) if ":" not in name else None
        sized = {"img_size": size} if size and config and config.fixed_input_size else {}
        return timm.create_model(name, pretrained=pretrained, **sized)
    except Exception as error:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        mistagged = "." in name and tagged and name not in tagged
        advice = f"It has: {', '.join(tagged)}." if mistagged else _NO_DOWNLOAD
        raise UsageError(f"timm cannot load {name}: {error} {advice}") from error


def _from_torchvision(
    spec: str, pretrained: bool, size: tuple[int, int] | None
) -> tuple[object, Declared]:
    name, _, tag = spec.partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UsageError(_unknown("torchvision", name, known))
    choices = torchvision.models.get_model_weights(name).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise UsageError(f"torchvision's {name} has these weights: {', '.join(choices)}.")
    # Their published weights, from which fine-tuning starts, rescale the input inside the model.
    inception = {"transform_input": True, "aux_logits": False, "init_weights": False}
    arguments = inception if name in ("googlenet", "inception_v3") and not pretrained else {}
    transform = weights.transforms()
    side = transform.crop_size[0]
    size = size or (side, side)
    # These learn an embedding of each position, so they are built for one size.
    sized: dict[str, Any] = {"vit": {"image_size": size[0]}, "maxvit": {"input_size": size}}
    shape = {} if pretrained else sized.get(name.partition("_")[0], {})
    try:
        with contextlib.redirect_stdout(sys.stderr):
            module = torchvision.models.get_model(
                name, weights=weights if pretrained else None, **arguments, **shape
            )
    except (AssertionError, ValueError) as error:
        raise UsageError(f"{name} cannot be built for that --input-size: {error}") from error
    except (OSError, RuntimeError) as error:
        raise UsageError(f"torchvision cannot download {name}: {error}. {_NO_DOWNLOAD}") from error
    return module, Declared(
        size=(side, side),
        channels=3,
        crop_fraction=side / transform.resize_size[0],
        fit="crop",
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
        transform_input=True if arguments else None,
    )


def _from_callable(spec: str) -> object:
    location, _, attribute = spec.rpartition(":")
    folder = Path(location).parent if location.endswith(".py") else Path()
    sys.path.insert(0, str(folder.resolve()))  # as `python -m` would, unlike an installed command
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if location.endswith(".py"):
                found = runpy.run_path(location)[attribute]
            else:
                found = pkgutil.resolve_name(spec)
            return found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise UsageError(
            f"Cannot build the model from {spec}: {type(error).__name__}: {error}. It must name a "
            "function or class that takes no arguments and returns a torch.nn.Module. If yours "
            "takes some, add one that passes them: def build(): return Net(num_classes=5)"
        ) from error


def _declared_by_timm(config: dict[str, Any]) -> Declared:
    if "input_size" not in config:
        return Declared()
    channels, height, width = config["input_size"]
    return Declared(
        size=(height, width),
        channels=channels,
        crop_fraction=config.get("crop_pct", 0.875),
        fit=_TIMM_FITS.get(config.get("crop_mode", "center")),
        interpolation=config.get("interpolation", "bicubic"),
        mean=config.get("mean"),
        std=config.get("std"),
    )


def _unknown(library: str, name: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(name.partition(".")[0], known, n=3, cutoff=0.3)
    return f"{library} has no model {name!r}. The nearest are: {', '.join(nearest) or 'none'}."
