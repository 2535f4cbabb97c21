"""The conversions of wide-gamut and HDR files, against the colour-science library."""

import colour
import numpy as np
import pytest
from PIL import Image

from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from tests.support.heavy_images import saved

SAME = Preprocessing(size=(64, 64), resize=(64, 64), mean=(0,) * 3, std=(1,) * 3)
# By their numbers in ITU-T H.273.
SPACES = {1: "ITU-R BT.709", 9: "ITU-R BT.2020", 12: "Display P3"}
WHITE_NITS = 203  # ITU-R BT.2408


def hlg_nits(signal):
    """A display of 1,000 nits, whose gamma the decoder applies to each channel as to a grey."""
    return colour.models.eotf_BT2100_HLG(np.stack([signal] * 3, axis=-1), L_W=1000)[..., 0]


CURVES = {
    8: lambda signal: signal,
    13: colour.models.eotf_sRGB,
    16: lambda signal: colour.models.eotf_ST2084(signal) / WHITE_NITS,
    18: lambda signal: hlg_nits(signal) / WHITE_NITS,
}


@pytest.mark.parametrize("transfer", CURVES)
@pytest.mark.parametrize("primaries", SPACES)
def test_code_points_give_the_librarys_srgb(primaries, transfer):
    stored = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    stored[:4] = np.arange(256).reshape(4, 64, 1)
    data = saved(
        Image.fromarray(stored),
        "HEIF",
        quality=-1,
        chroma=444,
        matrix_coefficients=0,
        color_primaries=primaries,
        transfer_characteristics=transfer,
    )
    source, srgb = (colour.RGB_COLOURSPACES[name] for name in (SPACES[primaries], "ITU-R BT.709"))
    light = colour.RGB_to_RGB(CURVES[transfer](stored / 255), source, srgb)
    light /= np.maximum(light.max(axis=-1, keepdims=True), 1)  # highlights keep their hue
    expected = 255 * colour.models.eotf_inverse_sRGB(light.clip(0, 1))
    assert np.abs(decode(data, SAME) - expected).max() < 0.6
