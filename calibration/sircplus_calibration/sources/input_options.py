"""The user's word on preprocessing, merged with the model's own."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from sircplus.errors import UsageError, describe
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.options import InputOptions, Levels, Size
from sircplus_calibration.run_log import RunLog
from sircplus_calibration.sources.source import Declared

_IMAGENET_OPTIONS = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --resize 256"
_HINTS = {
    "--input-size": "HEIGHTxWIDTH, or one number for a square",
    "--channels": "1 or 3",
    "--mean": "subtracted from values in 0..1; 0 for none",
    "--std": "what they are then divided by; 1 for none, 1/255 if the model takes 0..255",
    "--resize": "the shorter side before the centre crop; or `squash`; or `pad`",
}


def resolve_preprocessing(name: str, declared: Declared, given: InputOptions) -> Preprocessing:
    size = given.size or declared.size
    if declared.size_is_fixed and size != declared.size:
        raise UsageError(f"{name} takes only the input size {declared.size}. Omit --input-size.")
    channels = given.channels or declared.channels
    given = _in_unit_range(given)
    mean = _levels(given.mean if given.mean is not None else declared.mean, channels)
    std = _levels(given.std if given.std is not None else declared.std, channels)
    answers = (size, channels, mean, std, given.resize or declared.fit)
    if size is None or not all(answers):
        missing = [option for option, answer in zip(_HINTS, answers, strict=True) if not answer]
        raise UsageError(
            f"{name} does not say how its images were prepared, and a guess would spoil the "
            "threshold. Give what was used in training:\n"
            + "".join(f"  {option:<13} {_HINTS[option]}\n" for option in missing)
            + f"Most ImageNet models at 224 pixels take: {_IMAGENET_OPTIONS}"
        )
    if {len(mean), len(std)} != {channels}:
        raise UsageError(
            f"{name} takes {channels} channel(s). Give --mean and --std one value, or one for "
            "each channel."
        )
    if min(std) <= 0:
        raise UsageError("--std divides the pixels, so it must be above 0. For none, write 1.")

    if given.resize is None:
        fraction = min(1.0, declared.crop_fraction or 1.0)
        fit = declared.fit
        resize = (math.floor(size[0] / fraction + 1e-9), math.floor(size[1] / fraction + 1e-9))
    elif isinstance(given.resize, str):
        fit, resize = given.resize, size
    elif isinstance(given.resize, int) and given.resize < max(size):
        # The shorter side of a non-square input: the longer one grows in proportion.
        fit = "crop"
        resize = (size[0] * given.resize // min(size), size[1] * given.resize // min(size))
    else:
        fit, resize = "crop", _pair(given.resize)
    if resize[0] < size[0] or resize[1] < size[1]:
        raise UsageError(
            f"--resize is the size before the centre crop, so it must be at least {min(size)}. To "
            "change the size that the model gets, use --input-size."
        )
    try:
        return Preprocessing.model_validate(
            {
                "size": size,
                "resize": resize,
                "fit": fit,
                "interpolation": given.interpolation or declared.interpolation,
                "channels": channels,
                "bgr": given.bgr,
                "mean": mean,
                "std": std,
                "value_range": given.value_range,
            }
        )
    except ValidationError as error:
        raise UsageError(f"The preprocessing is not valid: {describe(error)}.") from error


def warn_of_other_levels(name: str, declared: Declared, used: Preprocessing, log: RunLog) -> None:
    """A wrong mean or deviation costs accuracy, but often too little to be noticed."""
    if not (declared.mean and declared.std) or len(declared.mean) != used.channels:
        return
    if not np.allclose([declared.mean, declared.std], [used.mean, used.std], atol=0.005):
        mean, std = (",".join(f"{v:.4g}" for v in own) for own in (declared.mean, declared.std))
        log.warn(
            f"{name} was published with --mean {mean} --std {std}. Unless your training used the "
            "values that you gave instead, omit both options."
        )


def _in_unit_range(given: InputOptions) -> InputOptions:
    """Only what the user gave is rescaled: a model's own values are for 0..1 already."""
    levels = {"mean": _levels(given.mean, 1), "std": _levels(given.std, 1)}
    values = [*levels["mean"], *levels["std"]]
    if max(values, default=0) <= 1:
        return given
    if any(0 < value < 1 for value in values):
        raise UsageError(
            "--mean and --std mix values for pixels in 0..1 with values for 0..255. Give both on "
            "one scale, as in --mean 0.5 --std 0.25 or --mean 127.5 --std 63.75."
        )
    scaled: dict[str, Any] = {
        name: [value / 255 for value in part] for name, part in levels.items() if part
    }
    return replace(given, **scaled)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _levels(levels: Levels | None, channels: int | None) -> tuple[float, ...]:
    values = (levels,) if isinstance(levels, int | float) else tuple(levels or ())
    return values * (channels or 1) if len(values) == 1 else values
