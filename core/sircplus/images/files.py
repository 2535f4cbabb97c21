"""Finding the images in a folder as people keep them."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from sircplus.errors import UsageError
from sircplus.images.decoding import SIGNATURE_BYTES, ImageSource, format_of

# Includes formats that cannot be decoded, so that they are reported instead of passed over.
_IMAGE_SUFFIX = re.compile(
    r"(?i)\.(jpe?g|jpe|jfif|mpo|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|hif"
    r"|jp2|jxl|p[bgp]m|tga|psd|dcm|dng|cr2|nef|arw)$"
)
_SYSTEM_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def has_image_suffix(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def visible_entries(folder: Path) -> list[Path]:
    """A folder's entries in sorted order, without what operating systems and tools leave there."""
    names = sorted(os.listdir(folder))  # noqa: PTH208 (strings sort far faster than paths)
    return [folder / name for name in names if name[0] != "." and name not in _SYSTEM_NAMES]


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image: by its suffix, or else by its first bytes."""
    if has_image_suffix(path.name):
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    # BMP's signature is two letters, so text may start with it; text has no zero bytes.
    return (found := format_of(signature)) is not None and (found != "BMP" or 0 in signature)


def each_image(images: Any, channels: int) -> Iterable[ImageSource]:
    """The images of a folder or an iterable, for a model that takes so many `channels`.

    One image is not taken apart into letters, rows or colours.
    """
    if isinstance(images, str | os.PathLike):
        return walk_images(Path(images)) if Path(images).is_dir() else [images]
    match shape := tuple(getattr(images, "shape", ())):
        case (_, _) | (_, _, 1 | 2 | 3 | 4):
            return [images]
        case (3, _, _) if channels == 3:
            return [images]
        case (3 | 4, _, _):
            raise UsageError(
                f"An array of shape {shape} may be one image with its channels first, or "
                f"{shape[0]} grey ones. Give a list of images."
            )
    is_one = isinstance(images, bytes | bytearray | Image.Image)
    return [images] if is_one else images


def walk_images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image below a folder, in sorted order. Links are followed, but not in circles."""
    resolved = folder.resolve()
    if resolved in ancestors:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk_images(entry, ancestors | {resolved})
        elif is_image(entry):
            yield entry
