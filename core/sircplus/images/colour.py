"""Colour management: whatever space a file declares, the model sees sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from sircplus.arrays import Array

# Code points and chromaticities (red, green, blue; all with a D65 white) of ITU-T H.273.
_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_OTHER_CURVES = _LINEAR, _PQ, _HLG = 8, 16, 18
_REFERENCE_WHITE_NITS = 203

CodePoints = tuple[int, int]
Conversion = Callable[[Image.Image], Image.Image]


def conversion_to_srgb(
    mode: str, *, profile: bytes | None, code_points: CodePoints | None, gamma: float
) -> Conversion | None:
    """The conversion of an `L`, `RGB`, `CMYK` or `LAB` picture to sRGB, or None if it is that.

    `code_points` are the primaries and the transfer curve. `gamma` is 0 if unstated.
    """
    if profile and mode != "LAB":
        if (transform := _profile_transform(profile, mode)) is not None:
            return transform.apply
    elif code_points and (code_points[0] in _WIDE_PRIMARIES or code_points[1] in _OTHER_CURVES):
        return lambda picture: _from_code_points(picture.convert("RGB"), *code_points)
    elif gamma > 0 and abs(gamma * 2.2 - 1) > 0.05:
        levels = _encode_srgb(np.linspace(0, 1, 256) ** (1 / gamma)).tolist()
        return lambda picture: picture.point(levels * len(picture.getbands()))
    return None if mode in ("L", "RGB") else lambda picture: picture.convert("RGB")


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB in effect, or that viewers would ignore as broken."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # its one-pixel cache is not safe across threads
        )
    except (OSError, ImageCms.PyCMSError):
        bytes(8 * len(profile) + (1 << 20))  # raises if what Little CMS lacked was memory
        return None
    if mode == "CMYK":
        return transform
    steps = np.arange(0, 256, 17, dtype=np.uint8)
    chart = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), -1).reshape(64, 64, 3))
    chart = chart.convert(mode)
    change = np.asarray(transform.apply(chart), dtype=int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).mean() > 0.5 else None


def _from_code_points(picture: Image.Image, primaries: int, transfer: int) -> Image.Image:
    light = _linear_light(np.linspace(0, 1, 256), transfer).astype(np.float32)
    source = _rgb_to_xyz(_WIDE_PRIMARIES.get(primaries, _BT709))
    mixing = np.linalg.solve(_rgb_to_xyz(_BT709), source).T.astype(np.float32)
    linear = light[np.asarray(picture).reshape(-1, 3)] @ mixing
    # Dim highlights as a whole, so that they keep their hue.
    pixels = _encode_srgb(linear / np.maximum(linear.max(axis=1, keepdims=True), 1))
    return Image.fromarray(pixels.reshape(picture.height, picture.width, 3))


def _linear_light(signal: Array, transfer: int) -> Array:
    """Decode a transfer curve, so that diffuse white is 1."""
    light: Array
    if transfer == _LINEAR:
        light = signal
    elif transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _REFERENCE_WHITE_NITS
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        light = scene**1.2 * 1000 / _REFERENCE_WHITE_NITS
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light


def _encode_srgb(light: Array) -> Array:
    light = np.clip(light, 0, 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    levels: Array = np.rint(signal * 255).astype(np.uint8)
    return levels


def _rgb_to_xyz(primaries: tuple[tuple[float, float], ...]) -> Array:
    xyz = np.array([[x / y, 1, (1 - x - y) / y] for x, y in (*primaries, _D65)]).T
    matrix: Array = xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
    return matrix
