"""Arrays and tensors as pictures, where their layout and their scale leave no doubt."""

from typing import Any

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.errors import ImageError

_CHANNELS = (1, 2, 3, 4)
_OVERSHOOT = 0.01  # resampling leaves float images slightly outside their range
# No usual normalization gives values this high, so they are levels of 255.
_SURELY_LEVELS = 16


def as_picture(source: Any, *, keep_depth: bool = False) -> Image.Image:
    """Any channels come first or last. `keep_depth` leaves the values of a grey image unscaled."""
    if not hasattr(source, "__array__"):
        raise ImageError(
            f"A {type(source).__name__} is not an image. Give a path, a file's bytes, a Pillow "
            "image, an array or a tensor."
        )
    if is_tensor := hasattr(source, "detach"):  # PyTorch's, which serving does not import
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    values = _channels_last(np.asarray(source), first_if_both=is_tensor)
    if values.dtype.kind not in "biuf":
        raise ImageError(f"The array holds {values.dtype}, not pixels.")
    if values.dtype.kind == "i" and not keep_depth and 0 <= values.min() <= values.max() <= 255:
        values = values.astype(np.uint8)  # a signed type says nothing of the depth
    if values.ndim == 2 and values.dtype in (np.bool_, np.uint16, np.int16, np.int32):
        return Image.fromarray(values)
    if values.dtype == np.uint8:
        return Image.fromarray(values)
    if values.ndim == 2 and keep_depth:
        return Image.fromarray(values.astype(np.float32))
    return Image.fromarray(_levels(values))


def _channels_last(values: Array, *, first_if_both: bool) -> Array:
    shape = values.shape
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 3:
        first, last = values.shape[0] in (1, 3, 4), values.shape[2] in _CHANNELS
        if first and (first_if_both or not last):
            values = values.transpose(1, 2, 0)
        values = values[..., 0] if values.shape[2] == 1 else values
    if values.size and (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)):
        return values
    raise ImageError(
        f"An array of shape {shape} is not one image. Give height × width, with any channels "
        "first or last; for a batch, use predict_many."
    )


def _levels(values: Array) -> Array:
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind in "bf" and -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        values = 255 * values.astype(np.float32)
    elif values.dtype.itemsize == 2 and values.dtype.kind != "f":
        raise ImageError("A 16-bit colour array does not say which value is white. Give uint8.")
    elif not (0 <= low <= high <= 255 and (high > _SURELY_LEVELS or not (values % 1).any())):
        raise ImageError(
            f"The array's values run from {low:.3g} to {high:.3g}. Give pixels in 0..1 or 0..255, "
            "before any normalization: sircplus resizes and normalizes them itself."
        )
    levels: Array = np.rint(values.clip(0, 255)).astype(np.uint8)
    return levels
