"""The quick resizer, against Pillow's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sircplus.images.preprocessing import Preprocessing, pixel_libraries

SIDES = st.integers(1, 300) | st.sampled_from([1, 2, 1499, 3001])


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@given(
    shape=st.tuples(SIDES, SIDES),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    margin=st.integers(0, 9),
    mode=st.sampled_from(["L", "RGB"]),
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
)
def test_it_differs_from_pillow_by_rounding_alone(fit, shape, size, margin, mode, interpolation):
    # Middle greys, since the two clip a filter's overshoot at different moments.
    tile = np.random.default_rng(0).integers(80, 176, (37, 41, 3), dtype=np.uint8)
    pixels = np.tile(tile, (shape[0] // 37 + 1, shape[1] // 41 + 1, 1))[: shape[0], : shape[1]]
    picture = Image.fromarray(pixels).convert(mode)
    pillow, simd = (
        Preprocessing(
            size=size,
            resize=(size[0] + margin, size[1] + margin),
            fit=fit,
            interpolation=interpolation,
            resizer=resizer,
            mean=(0.5,) * 3,
            std=(1,) * 3,
        ).apply(picture)
        for resizer in ("pillow", "simd")
    )
    assert np.abs(pillow.astype(int) - simd).max() <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("shape", [(333, 500), (500, 333), (50, 70)])
def test_without_its_library_the_pixels_are_nearly_the_same(interpolation, shape, monkeypatch):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 2, (*shape, 3), "u1") * 255)
    sides = {"size": (112, 112), "resize": (128, 128), "mean": (0,) * 3, "std": (1,) * 3}
    view = Preprocessing(interpolation=interpolation, resizer="simd", **sides)
    quick = view.apply(picture).astype(int)
    monkeypatch.setattr("sircplus.images.preprocessing.simd", None)
    apart = np.abs(view.apply(picture) - quick)
    assert apart.max() <= 2
    assert apart.mean() < 0.02
    assert "cykooz-resizer" not in pixel_libraries()
