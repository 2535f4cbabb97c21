"""Working through a large picture a few rows at a time, so that no step copies all of it."""

from collections.abc import Iterator

from PIL import Image

STRIP_PIXELS = 1 << 18


def strips(picture: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each strip's first row, and its pixels."""
    rows = max(1, STRIP_PIXELS // picture.width)
    if picture.height <= rows:
        yield 0, picture
        return
    for top in range(0, picture.height, rows):
        yield top, picture.crop((0, top, picture.width, min(top + rows, picture.height)))
