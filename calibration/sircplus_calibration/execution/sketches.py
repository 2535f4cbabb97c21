"""A few numbers for each image that noise, compression, exposure and mirroring hardly change."""

from collections.abc import Sequence

import numpy as np
import scipy.fft
from PIL import Image

from sircplus.arrays import Array, unit_rows

_SIDE = 16
# The lowest frequencies of brightness and of two colour differences: 96 + 16 + 16 numbers.
_BANDS = ((12, 4), (4, 2), (4, 2))
_OPPONENTS = np.array([[1, 1, 1], [1, 0, -1], [0.5, -1, 0.5]], np.float32) / 3
LENGTH = sum(2 * rows * columns for rows, columns in _BANDS)
# Mean brightness says little about a scene, but is all that tells two flat pictures apart.
_BRIGHTNESS_WEIGHT = 0.05


def sketch(pixels: Sequence[Array] | Array) -> Array:
    """A unit row for each image of height × width × channels."""
    planes = np.moveaxis(np.stack(list(map(_thumbnail, pixels))) @ _OPPONENTS.T, -1, 0)
    left, right = planes[..., : _SIDE // 2], planes[..., : _SIDE // 2 - 1 : -1]
    # A mirror image has the same sum and the same absolute difference of its halves.
    spectra = scipy.fft.dctn(np.stack([left + right, abs(left - right)], 2), axes=(-2, -1))
    spectra[0, :, 0, 0, 0] *= _BRIGHTNESS_WEIGHT
    # Pictures are mostly coarse shapes, which unrelated ones share too.
    rows, columns = np.indices(spectra.shape[-2:])
    spectra *= np.sqrt(1 + np.hypot(rows, 2 * columns))
    bands = (
        plane[..., :height, :width].reshape(len(pixels), -1)
        for plane, (height, width) in zip(spectra, _BANDS, strict=True)
    )
    return unit_rows(np.hstack(list(bands))).astype(np.float16)


def _thumbnail(pixels: Array) -> Array:
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    small = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    return np.asarray(small.convert("RGB"), np.float32)
