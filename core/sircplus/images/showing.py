"""A decoded picture as a viewer shows it: upright, in sRGB, over white."""

from contextlib import suppress
from functools import partial

from PIL import ExifTags, Image

from sircplus.images import colour, depth
from sircplus.images.formats.opened import Opened, area
from sircplus.images.strips import STRIP_PIXELS, strips

_Turn = Image.Transpose
_UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
_ROWS_BECOME_COLUMNS = (_Turn.TRANSPOSE, _Turn.ROTATE_270, _Turn.TRANSVERSE, _Turn.ROTATE_90)
_FIRST_ROW_GOES_LAST = (_Turn.ROTATE_180, _Turn.FLIP_TOP_BOTTOM, _Turn.ROTATE_270, _Turn.TRANSVERSE)
_GREY_MODES = ("1", "L", "LA", "La")
# For each pixel of one strip: Pillow's copies, or NumPy's floats.
_STRIP_BYTES, _FLOAT_STRIP_BYTES = 28, 80
# For a colour profile: Little CMS's tables, and its copies of each byte.
_TRANSFORM_BYTES, _PROFILE_COPIES = 1 << 20, 8


def as_shown(opened: Opened, value_range: depth.ValueRange | None, *, ours: bool) -> Image.Image:
    """Load the picture and give it as `L` or `RGB`. One that is `ours` may be overwritten.

    Every step comes before the resize, since none commutes with its rounding. Done in strips, they
    need one more picture at most.
    """
    picture = opened.picture
    picture.load()
    steps, turn = _conversions(opened, value_range), _turn(picture)
    if not steps:
        return picture if turn is None else picture.transpose(turn)
    shown = None
    for top, strip in strips(picture):
        rows = strip.height
        for step in steps:
            strip = step(strip)
        if turn is not None:
            strip = strip.transpose(turn)
        if rows == picture.height:
            return strip
        sideways = turn in _ROWS_BECOME_COLUMNS
        if shown is None and ours and turn is None and strip.mode == picture.mode:
            shown = picture
        elif shown is None:
            shown = Image.new(strip.mode, picture.size[::-1] if sideways else picture.size, None)
        offset = picture.height - top - rows if turn in _FIRST_ROW_GOES_LAST else top
        shown.paste(strip, (offset, 0) if sideways else (0, offset))
    assert shown is not None
    return shown


def showing_bytes(opened: Opened, *, ours: bool) -> int:
    """The most memory that `as_shown` takes beside the loaded picture."""
    picture, late = opened.picture, opened.late_metadata
    profile = picture.info.get("icc_profile") or b""
    mixed = bool(opened.code_points and colour.needs_conversion(opened.code_points))
    grey = (picture.mode in _GREY_MODES or depth.is_deep(picture)) and not (
        profile or mixed or late
    )
    remade = late or picture.mode != ("L" if grey else "RGB")
    converted = remade or profile or mixed or {"gamma", "transparency"} & picture.info.keys()
    # Asking a PNG for its orientation would load it, and a TIFF is turned as it loads.
    turned = picture.format not in ("PNG", "TIFF") and _turn(picture) is not None
    total = 0
    if remade or turned or (converted and not ours):
        total += area(picture) * (1 if grey else 4)
    if converted:
        total += min(area(picture), STRIP_PIXELS) * (_FLOAT_STRIP_BYTES if mixed else _STRIP_BYTES)
    if profile or picture.mode == "LAB":
        total += _TRANSFORM_BYTES + _PROFILE_COPIES * len(profile)
    return total


def _turn(picture: Image.Image) -> Image.Transpose | None:
    if picture.format == "JPEG" and "exif" not in picture.info and "xmp" not in picture.info:
        return None
    with suppress(Exception):  # viewers show a picture whose EXIF block is damaged
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _conversions(opened: Opened, value_range: depth.ValueRange | None) -> list[colour.Conversion]:
    """The steps from the picture's own pixels to sRGB. Each treats every pixel on its own."""
    picture, deep = opened.picture, depth.is_deep(opened.picture)
    steps = [depth.conversion_to_eight_bits(picture, value_range)] if deep else []
    # A stated value range means measurements, to which no colour space applies.
    metadata = {} if value_range and deep else picture.info
    transparent = picture.has_transparency_data
    if deep or picture.mode in _GREY_MODES:
        mode = "L"
    else:
        mode = picture.mode if picture.mode in ("CMYK", "LAB") and not transparent else "RGB"
    to_srgb = colour.conversion_to_srgb(
        mode,
        profile=metadata.get("icc_profile"),
        code_points=opened.code_points,
        gamma=0 if "srgb" in metadata else metadata.get("gamma", 0),
    )
    if transparent:
        return [*steps, partial(_over_white, mode=mode, to_srgb=to_srgb)]
    if picture.mode != mode and not deep:
        steps.append(lambda strip: strip.convert(mode))
    return [*steps, to_srgb] if to_srgb else steps


def _over_white(strip: Image.Image, mode: str, to_srgb: colour.Conversion | None) -> Image.Image:
    if strip.mode != mode + "A":
        strip = strip.convert(mode + "A")
    colours = strip.convert(mode)
    if to_srgb:
        colours = to_srgb(colours)
    white = Image.new(colours.mode, colours.size, "white")
    white.paste(colours, mask=strip.getchannel("A"))
    return white
