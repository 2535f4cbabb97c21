"""A transformers image classifier, and the preprocessing that its image processor describes."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sircplus.errors import UsageError, first_line, needs_extra
from sircplus_calibration.foreign import LORA
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.sources.input_options import resolve_preprocessing
from sircplus_calibration.sources.source import Declared

_LEVELS_APART = 1.0  # of 255, on average: libraries round the resize and the crop differently
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
# ConvNeXt's processor, which ResNet shares, stretches instead of cropping from this size up.
_STRETCHED_FROM = 384
_FLIPS = ("do_flip_channel_order", "do_flip_channels")  # of MobileViT's, which never normalizes


def from_transformers(
    name: str, pretrained: bool, size: tuple[int, int] | None
) -> tuple[object, Declared]:
    """The module and its processor's preprocessing. No code that comes with it is run."""
    with needs_extra("hf", "A transformers model"):
        import transformers
    library: Any = transformers
    library.logging.disable_progress_bar()
    name, classifier = str(Path(name).expanduser()), library.AutoModelForImageClassification
    _check_folder(Path(name))
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper":
            place = "local-dir" if Path(name).is_dir() else "hf-hub"
            raise UsageError(f"{name} is a timm model. Use --model timm:{place}:{name}.")
        if pretrained:
            module, loading = _loaded(classifier, name, config)
        else:
            if size and hasattr(config, "image_size"):
                config.image_size = size[0] if size[0] == size[1] else size
            module, loading = classifier.from_config(config, trust_remote_code=False), {}
    except UsageError:
        raise
    except Exception as error:  # the hub's, the configuration's and the weights' share no base
        cause = first_line(error)
        raise UsageError(
            f"transformers cannot load {name} as an image classifier: {cause} Give a model's name "
            "on the hub, or a folder written by `save_pretrained`."
        ) from error
    if missing := sorted(loading.get("missing_keys", ())):
        raise UsageError(
            f"{name} has no weights for {missing[0]}, so it is not a trained classifier. Give "
            "the folder in which fine-tuning saved the model."
        )
    try:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):  # it was saved without one, so the user is asked
        return module, Declared()
    return module, _declared_by(processor, getattr(config, "num_channels", 3))


def as_transformers_loads(module: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights under the module's names, which `save_pretrained` may change."""
    with suppress(Exception):  # it is some other layout, which the caller then reports
        if weights.keys() - module.state_dict().keys():
            loaded, loading = _loaded(type(module), None, module.config, state_dict=dict(weights))
            if not (loading["missing_keys"] or loading["unexpected_keys"]):
                return dict(loaded.state_dict())
    return weights


def _loaded(kind: Any, name: str | None, config: Any, **given: Any) -> tuple[Any, dict[str, Any]]:
    """The model and what it lacks. A replaced head keeps its size, whatever the labels listed."""
    load = partial(kind.from_pretrained, name, trust_remote_code=False, output_loading_info=True)
    # Its report would say that weights are replaced by random ones, which the callers never keep.
    reports = logging.getLogger("transformers.modeling_utils")
    before, reports.disabled = reports.disabled, True
    try:
        module, loading = load(config=config, ignore_mismatched_sizes=True, **given)
    finally:
        reports.disabled = before
    if misfits := sorted(loading["mismatched_keys"]):
        config = copy.deepcopy(config)
        config.num_labels = misfits[-1][1][0]
        module, loading = load(config=config, **given)
    return module, loading


def _check_folder(folder: Path) -> None:
    if (folder / "config.json").is_file():
        return
    if (folder / "adapter_config.json").is_file():
        raise UsageError(f"{folder} is {LORA}")
    if inner := sorted(path.parent.name for path in folder.glob("checkpoint-*/*config.json")):
        raise UsageError(
            f"{folder} is a Trainer's output, and holds {', '.join(dict.fromkeys(inner))}. Give "
            f"one of those, as in --model hf:{folder / inner[-1]}."
        )


def _declared_by(processor: Any, channels: int) -> Declared:
    """The processor's settings if they reproduce its pixels; otherwise only its input size."""
    stated = {key: value for key, value in processor.to_dict().items() if value is not None}
    config = {"do_normalize": False, "do_center_crop": False} | stated
    declared = replace(declared_by_processor(config), channels=channels)
    if "patch_size" in stated and "max_num_patches" in stated:
        raise UsageError(
            "This model takes a varying number of patches, as SigLIP 2 NaFlex does, which is not "
            "supported. Fine-tune a variant with a fixed input size."
        )
    if not (declared.size and declared.fit and declared.mean):
        return declared
    ours = resolve_preprocessing("The model", declared, InputOptions())
    down = Image.linear_gradient("L")
    ramps = [down, down.transpose(Image.Transpose.ROTATE_90), Image.new("L", down.size, 40)]
    picture = (Image.merge("RGB", ramps) if channels == 3 else down).resize((600, 400))
    theirs = np.asarray(processor(images=picture, return_tensors="pt")["pixel_values"])
    if theirs.shape[1:] == (channels, *ours.size):
        levels = 255 * (theirs[0].transpose(1, 2, 0) * ours.std + ours.mean)
        apart = np.abs(levels - ours.apply(picture)[..., :: -1 if ours.bgr else 1]).mean((0, 1))
        # A crop may start one pixel further on.
        if apart.max() <= _LEVELS_APART + 255 / min(ours.resize):
            return declared
    return Declared(size=theirs.shape[-2:], channels=channels)


def declared_by_processor(config: Mapping[str, Any]) -> Declared:
    """The preprocessing in a `preprocessor_config.json`. What it does not state is left open."""
    size, fraction, fit = _geometry(config)
    mean, std = _levels(config)
    return Declared(
        size=size,
        crop_fraction=fraction,
        fit=fit,
        keeps_crop=True,
        interpolation=_RESAMPLING.get(config.get("resample", 2), "bilinear"),
        rounds_as_transformers=True,
        mean=mean,
        std=std,
        bgr=any(map(config.get, _FLIPS)),
    )


def _geometry(config: Mapping[str, Any]) -> tuple[tuple[int, int] | None, float, str | None]:
    given, share = config.get("size"), config.get("crop_pct")
    size = _sides(given)
    crop = _sides(config.get("crop_size")) if config.get("do_center_crop", True) else None
    if size is None or config.get("do_resize") is False:
        return crop or size, 1, None
    keeps_shape = isinstance(given, Mapping) and bool(given.get("shortest_edge"))
    if crop and crop <= size:
        return crop, crop[0] / size[0] * (share or 1), "crop" if keeps_shape else "squash"
    if share and size[0] < _STRETCHED_FROM:
        return size, share, "crop"
    return size, 1, None if crop or (keeps_shape and not share) else "squash"


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or [size.get("height"), size.get("width")]
    height, width = size if isinstance(size, list | tuple) else (size, size)
    return (int(height), int(width)) if height and width else None


def _levels(config: Mapping[str, Any]) -> tuple[list[float], list[float]] | tuple[None, None]:
    """The mean and deviation for pixels in 0..1, whatever the processor scales them to first."""
    normalizes = config.get("do_normalize", not any(key in config for key in _FLIPS))
    mean, std = (config.get("image_mean"), config.get("image_std")) if normalizes else (0, 1)
    if mean is None or std is None:
        return None, None
    mean, std = (list(v) if isinstance(v, list | tuple) else [v] for v in (mean, std))
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") else 0
    power = 2 if config.get("include_top") else 1  # EfficientNet's divides twice
    return [(value + offset) / white for value in mean], [value**power / white for value in std]
