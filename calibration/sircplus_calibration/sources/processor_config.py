"""The preprocessing that a transformers image processor's settings describe."""

from collections.abc import Mapping
from typing import Any

from sircplus_calibration.sources.source import Declared

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
# ConvNeXt's processor, which ResNet shares, stretches instead of cropping from this size up.
_STRETCHED_FROM = 384


def declared_by_processor(config: Mapping[str, Any]) -> Declared:
    """From the content of a `preprocessor_config.json`. What it does not state is left open."""
    size, fraction, fit = _geometry(config)
    mean, std = _levels(config)
    return Declared(
        size=size,
        crop_fraction=fraction,
        fit=fit,
        interpolation=_RESAMPLING.get(config.get("resample", 2), "bilinear"),
        rounds_as_transformers=True,
        mean=mean,
        std=std,
        bgr=bool(config.get("do_flip_channel_order")),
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
    """For pixels in 0..1, whatever the processor scales them to first."""
    normalizes = config.get("do_normalize", True)
    mean, std = (config.get("image_mean"), config.get("image_std")) if normalizes else (0, 1)
    if mean is None or std is None:
        return None, None
    mean, std = (list(v) if isinstance(v, list | tuple) else [v] for v in (mean, std))
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset = 1 if config.get("rescale_offset") else 0
    power = 2 if config.get("include_top") else 1  # EfficientNet's divides twice
    return [(value + offset) / white for value in mean], [value**power / white for value in std]
