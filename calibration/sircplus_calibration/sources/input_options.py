"""The preprocessing options, merged with what the model declares."""

import math
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from sircplus.errors import UsageError, describe
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.option_groups import InputOptions, Levels, Size
from sircplus_calibration.sources.source import Declared

_IMAGENET_OPTIONS = " torchvision's usual one is --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
_HINTS = {
    "--input-size": "HEIGHTxWIDTH, or one number for a square",
    "--channels": "1 or 3",
    "--mean": "subtracted from values in 0..1; 0 for none",
    "--std": "what they are then divided by; 1 for none, 1/255 if the model takes 0..255",
    "--resize": "the shorter side before the centre crop; or `squash`; or `pad`",
}


@dataclass(frozen=True)
class Setup:
    """The preprocessing and the model's switches. A switch that the model lacks is None."""

    preprocessing: Preprocessing
    ema: bool | None = None
    transform_input: bool | None = None
    channels_last: bool | None = None

    @property
    def switches(self) -> tuple[bool | None, bool | None, bool | None]:
        """The arguments of `ModelSource.switched`."""
        return self.ema, self.transform_input, self.channels_last

    def as_options(self) -> dict[str, str]:
        """How the command line says each setting of `Declared.assumed`."""
        used = self.preprocessing
        mean, std = (",".join(f"{v:.4g}" for v in levels) for levels in (used.mean, used.std))
        fit = used.fit if used.resize == used.size else f"{used.fit}:{_spelled(used.resize)}"
        return {
            "size": f"--input-size {_spelled(used.size)}",
            "crop": f"--resize {_spelled(used.resize) if used.fit == 'crop' else fit}",
            "levels": f"--mean {mean} --std {std}",
            "bgr": "--bgr" if used.bgr else "--no-bgr",
            "ema": "--ema" if self.ema else "--no-ema",
            "transform_input": f"--{'' if self.transform_input else 'no-'}transform-input",
            "channels_last": f"--{'' if self.channels_last else 'no-'}channels-last",
        }


def settled_by(given: InputOptions) -> set[str]:
    """The settings of `Declared.assumed` that the user has stated."""
    stated = {
        "size": given.input_size,
        "crop": given.resize,
        "levels": None if given.mean is None else given.std,
        "bgr": given.bgr,
        "ema": given.ema,
        "transform_input": given.transform_input,
        "channels_last": given.channels_last,
    }
    return {setting for setting, value in stated.items() if value is not None}


def resolve_setup(name: str, declared: Declared, given: InputOptions) -> Setup:
    """What the user gave, and for the rest what the model declares."""
    if given.ema and declared.ema is None:
        raise UsageError(f"--ema needs a --checkpoint with a second, averaged copy of {name}.")
    if given.transform_input is not None and declared.transform_input is None:
        raise UsageError(
            "--transform-input is for torchvision:googlenet and torchvision:inception_v3 with a "
            "--checkpoint. Omit it."
        )
    if given.channels_last is not None and declared.channels_last is None:
        raise UsageError("--channels-last is for an .onnx file that takes flat rows. Omit it.")
    switches = (
        (declared.ema, given.ema),
        (declared.transform_input, given.transform_input),
        (declared.channels_last, given.channels_last),
    )
    chosen = (own if own is None or said is None else said for own, said in switches)
    return Setup(resolve_preprocessing(name, declared, given), *chosen)


def resolve_preprocessing(name: str, declared: Declared, given: InputOptions) -> Preprocessing:
    """Merge the two. If neither states a setting, stop and list the options to give."""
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
            + "Copy them from the validation transform, since other values change the answers."
            + ("" if mean else f"{_IMAGENET_OPTIONS} --resize 256")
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
        fit, _, before = given.resize.partition(":")
        sides = [int(side) for side in before.split("x")] if before else size
        resize = (sides[0], sides[-1])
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
                # Another rounding would change the answer at near ties.
                "resizer": "pillow" if declared.rounds_as_transformers else "simd",
                "floor_crop": declared.rounds_as_transformers,
                "channels": channels,
                "bgr": declared.bgr if given.bgr is None else given.bgr,
                "mean": mean,
                "std": std,
                "value_range": given.value_range,
            }
        )
    except ValidationError as error:
        raise UsageError(f"The preprocessing is not valid: {describe(error)}.") from error


def _in_unit_range(given: InputOptions) -> InputOptions:
    """Scale --mean and --std to pixels in 0..1, if they were given for 0..255."""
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


def _spelled(size: tuple[int, int]) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _levels(levels: Levels | None, channels: int | None) -> tuple[float, ...]:
    values = (levels,) if isinstance(levels, int | float) else tuple(levels or ())
    return values * (channels or 1) if len(values) == 1 else values
