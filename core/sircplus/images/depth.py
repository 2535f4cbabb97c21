"""Grey images of more than eight bits: 16-bit files, 12-bit sensors and float TIFFs."""

from collections.abc import Callable

import numpy as np
from PIL import Image, TiffImagePlugin

from sircplus.errors import ImageError
from sircplus.images.strips import strips

ValueRange = tuple[float, float]


def is_deep(picture: Image.Image) -> bool:
    return picture.mode == "F" or picture.mode.startswith("I")


def nominal_range(picture: Image.Image) -> ValueRange:
    """The range that the file's own header implies."""
    if picture.mode == "F":
        return 0, 1
    bits = getattr(picture, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    return 0, 2 ** min(bits, 16) - 1


def extremes(picture: Image.Image) -> ValueRange:
    """The lowest and the highest sample; NaN if any sample is."""
    ends = [(part.min(), part.max()) for part in (np.asarray(s) for _, s in strips(picture))]
    return float(np.min(ends)), float(np.max(ends))


def conversion_to_eight_bits(
    picture: Image.Image, value_range: ValueRange | None
) -> Callable[[Image.Image], Image.Image]:
    """What scales any part of the picture to `L`, or to `LA` where one value is transparent."""
    lowest, highest = extremes(picture)
    if not np.isfinite([lowest, highest]).all():
        raise ImageError("The image has pixels that are NaN or infinite.")
    low, high = value_range or nominal_range(picture)
    overshoot = 0.01 * high  # resampling leaves float images slightly outside 0..1
    if value_range is None and (lowest < -overshoot or highest > high + overshoot):
        raise ImageError(
            f"The image's values run from {lowest:g} to {highest:g}, and nothing says "
            "which are black and white. Calibrate with --value-range LOW HIGH."
        )
    white_is_zero = (
        getattr(picture, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    )

    def convert(part: Image.Image) -> Image.Image:
        samples = np.asarray(part)
        levels = samples.astype(np.float32)
        levels -= low
        levels *= 255 / (high - low)
        grey = np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)
        result = Image.fromarray(255 - grey if white_is_zero else grey)
        if "transparency" in picture.info:
            result.putalpha(Image.fromarray(samples != picture.info["transparency"]))
        return result

    return convert
