"""A decoded picture as a viewer shows it: upright, in eight bits of sRGB, over white."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import ExifTags, Image

from sircplus.arrays import Array
from sircplus.errors import ImageError
from sircplus.images import bands, colour

ValueRange = tuple[float, float]

STRIP_PIXELS = 1 << 18

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GREY_MODES = ("1", "L", "LA", "La")


def as_shown(picture: Image.Image, value_range: ValueRange | None) -> Image.Image:
    """Load the picture, and give it as `L` or `RGB`.

    Every step comes before the resize, since none commutes with its rounding.
    """
    bands.prepare(picture)
    low = bands.low_bytes(picture) if value_range and bands.is_deep_colour(picture) else None
    picture.load()
    turn = _turn(picture)
    if value_range and low:
        picture = _scaled_colour(picture, low, value_range)
    shown = picture
    if steps := _conversions(picture, value_range):
        for top, strip in _strips(picture):
            for step in steps:
                strip = step(strip)
            if top == 0:
                shown = Image.new(strip.mode, picture.size, None)
            shown.paste(strip, (0, top))
    return shown if turn is None else shown.transpose(turn)


def deep_ranges(picture: Image.Image) -> tuple[ValueRange, ValueRange] | None:
    """The actual and the nominal range of a picture of more than eight bits; else None."""
    bands.prepare(picture)
    if bands.is_deep_colour(picture):  # by the high bytes alone
        tops = np.array(picture.getextrema()[:3])
        return (256 * float(tops.min()), 256 * float(tops.max()) + 255), (0, 65535)
    return _grey_ranges(picture)


def _grey_ranges(picture: Image.Image) -> tuple[ValueRange, ValueRange] | None:
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return None
    ends = [(part.min(), part.max()) for part in (np.asarray(s) for _, s in _strips(picture))]
    bits = getattr(picture, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    white = 1 if picture.mode == "F" else 2 ** min(bits, 16) - 1
    return (float(np.min(ends)), float(np.max(ends))), (0, white)


def _scaled_colour(high: Image.Image, low: Image.Image, stated: ValueRange) -> Image.Image:
    """Eight bits from both bytes, written over `low`. Measurements have no colour space."""
    low.load()
    for (top, upper), (_, lower) in zip(_strips(high), _strips(low), strict=True):
        values = 256 * np.asarray(upper, np.int32) + np.asarray(lower)
        low.paste(Image.fromarray(_levels(values, stated)), (0, top))
    low.info = {}
    return low


def _levels(samples: Array, ends: ValueRange) -> Array:
    levels = (samples.astype(np.float32) - ends[0]) * (255 / (ends[1] - ends[0]))
    rounded: Array = np.rint(levels.clip(0, 255)).astype(np.uint8)
    return rounded


def _strips(picture: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """A few rows at a time, with the number of the first, so that no step copies the whole."""
    rows = max(1, STRIP_PIXELS // picture.width)
    for top in range(0, picture.height, rows):
        yield top, picture.crop((0, top, picture.width, min(top + rows, picture.height)))


def _turn(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # viewers show a picture whose EXIF block is damaged
        return None


def _conversions(picture: Image.Image, value_range: ValueRange | None) -> list[colour.Conversion]:
    """The steps from the picture's own pixels to sRGB. Each treats every pixel on its own."""
    deep = _grey_ranges(picture)
    steps = [_to_eight_bits(picture, *deep, value_range)] if deep else []
    # A stated value range means measurements, to which no colour space applies.
    metadata = {} if value_range and deep else picture.info
    transparent = picture.has_transparency_data and not bands.has_fourth_band(picture)
    if deep or picture.mode in _GREY_MODES:
        mode = "L"
    else:
        mode = picture.mode if picture.mode in ("CMYK", "LAB") and not transparent else "RGB"
    to_srgb = colour.conversion_to_srgb(
        mode,
        profile=metadata.get("icc_profile"),
        code_points=picture.info.get("code_points"),
        gamma=0 if "srgb" in metadata else metadata.get("gamma", 0),
    )
    if transparent:
        return [*steps, partial(_over_white, mode=mode, to_srgb=to_srgb)]
    if picture.mode != mode and not deep:
        steps.append(lambda strip: strip.convert(mode))
    return [*steps, to_srgb] if to_srgb else steps


def _to_eight_bits(
    picture: Image.Image, actual: ValueRange, nominal: ValueRange, stated: ValueRange | None
) -> colour.Conversion:
    """The scaling of a deep picture to `L`, or to `LA` where one value is transparent."""
    if not np.isfinite(actual).all():
        raise ImageError("The image has pixels that are NaN or infinite.")
    low, high = stated or nominal
    overshoot = 0.01 * high  # resampling leaves float images slightly outside 0..1
    if stated is None and (actual[0] < -overshoot or actual[1] > high + overshoot):
        raise ImageError(
            f"The image's values run from {actual[0]:g} to {actual[1]:g}, and nothing says "
            "which are black and white. Calibrate with --value-range LOW HIGH."
        )
    white_is_zero = getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0

    def convert(strip: Image.Image) -> Image.Image:
        samples = np.asarray(strip)
        grey = _levels(samples, (low, high))
        result = Image.fromarray(255 - grey if white_is_zero else grey)
        if "transparency" in picture.info:
            result.putalpha(Image.fromarray(samples != picture.info["transparency"]))
        return result

    return convert


def _over_white(strip: Image.Image, mode: str, to_srgb: colour.Conversion | None) -> Image.Image:
    if strip.mode != mode + "A":
        strip = strip.convert(mode + "A")
    colours = strip.convert(mode)
    if to_srgb:
        colours = to_srgb(colours)
    white = Image.new(colours.mode, colours.size, "white")
    white.paste(colours, mask=strip.getchannel("A"))
    return white
