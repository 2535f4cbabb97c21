"""Files that Pillow alone would misread: 16-bit colour, and TIFFs with other bands than colours.

Pillow keeps the high byte of a 16-bit colour sample. Told that the bytes are in the other order, it
keeps the low one. So two decodes give the whole value.
"""

import io
import re
import sys

from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from sircplus.errors import ImageError

_PLANE_AFTER_PLANE, _UNASSOCIATED_ALPHA = 2, 2
# How ImageJ, OME and tifffile say that the first pages are the channels of one picture.
_CHANNEL_PAGES = re.compile(r'\nchannels=(?!1\b)|SizeC="(?!1")|"shape": \[\d+, \d+, ')
# A mask is partly transparent only along its edges.
_MOST_EDGE = 0.25


def prepare(picture: Image.Image) -> None:
    """Before a TIFF is loaded, refuse bands that would be lost, and mend 16-bit planes."""
    if not (isinstance(picture, ImageFile.ImageFile) and picture.tile):
        return
    tags = getattr(picture, "tag_v2", {})
    described = _CHANNEL_PAGES.search(str(tags.get(Tag.ImageDescription, "")))
    paged = described and getattr(picture, "is_animated", False)
    if len(picture.getbands()) == 1 and (tags.get(Tag.SamplesPerPixel, 1) > 1 or paged):
        raise ImageError(
            "The TIFF holds several bands or channels that are not marked as colours. Save it as "
            "RGB, or save the one band that the model takes."
        )
    if _has_deep_planes(picture) and picture.tile[0].codec_name == "raw":
        order = ";16B" if getattr(tags, "prefix", None) == b"MM" else ";16L"
        _set_layouts(picture, [layout[0] + order for layout in _layouts(picture)])


def is_deep_colour(picture: Image.Image) -> bool:
    """Whether a picture that is not loaded yet has several bands of 16 bits."""
    deep = _has_deep_planes(picture) or any(";16" in layout for layout in _layouts(picture))
    return deep and picture.format in ("PNG", "TIFF") and len(picture.getbands()) > 1


def low_bytes(picture: Image.Image) -> Image.Image:
    """The low bytes of a prepared picture of deep colour."""
    assert isinstance(picture, ImageFile.ImageFile) and picture.fp  # noqa: PT018
    layouts = _layouts(picture)
    by_libtiff = _has_deep_planes(picture) and picture.tile[0].codec_name != "raw"
    if by_libtiff or not all(re.fullmatch("[RGBAX]+;16[BLN]", each) for each in layouts):
        raise ImageError(
            "Only the top 8 of this file's 16 bits can be read, so no value range applies. Save it "
            "as 16-bit grey or RGB, pixel after pixel; or scale it to 8 bits."
        )
    picture.fp.seek(0)
    low = Image.open(io.BytesIO(picture.fp.read()))
    low.seek(picture.tell())
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    _set_layouts(low, [layout[:-1] + other[layout[-1]] for layout in layouts])
    return low


def has_fourth_band(picture: Image.Image) -> bool:
    """Whether a TIFF's alpha is a band of measurements. GDAL marks near infrared so by default."""
    extra = getattr(picture, "tag_v2", {}).get(Tag.ExtraSamples, (_UNASSOCIATED_ALPHA,))
    if (picture.format, picture.mode, extra[:1]) != ("TIFF", "RGBA", (_UNASSOCIATED_ALPHA,)):
        return False
    *partly, opaque = picture.histogram()[-255:]
    return sum(partly) > _MOST_EDGE * (sum(partly) + opaque)


def _has_deep_planes(picture: Image.Image) -> bool:
    tags = getattr(picture, "tag_v2", {})
    planar = tags.get(Tag.PlanarConfiguration) == _PLANE_AFTER_PLANE and _layouts(picture)
    return bool(planar and len(picture.getbands()) > 1 and 16 in tags.get(Tag.BitsPerSample, ()))


def _layouts(picture: Image.Image) -> list[str]:
    """Pillow's raw mode for each tile that is yet to be loaded."""
    arguments = (tile.args for tile in getattr(picture, "tile", ()))
    return [str(each[0] if isinstance(each, tuple) else each) for each in arguments]


def _set_layouts(picture: ImageFile.ImageFile, layouts: list[str]) -> None:
    picture.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile, layout in zip(picture.tile, layouts, strict=True)
    ]
