"""From a label file's cell to the image that it means: by path, by name, or by id."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote
from urllib.request import url2pathname

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix, visible_entries, walk_images
from sircplus.names import composed

# Label Studio lists where it serves an image, and puts eight hex digits before an upload's name.
_ADDRESS = re.compile(r"/data/(upload|local-files)/|\w+://")
_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")
_UPLOADED = "\0"  # marks a name as an upload has it: with `_` for spaces, and no brackets


class ImageFinder:
    """Looks in the label file's own folder, and anywhere below the folders of `--images`."""

    def __init__(self, home: Path, folders: Sequence[Path] = ()) -> None:
        if missing := [folder for folder in folders if not folder.is_dir()]:
            raise UsageError(f"--images takes a folder, and {missing[0]} is none.")
        self.home, self.folders = home, folders

    @property
    def advice(self) -> str:
        """What to tell a user whose file names no image."""
        if folders := " or ".join(map(str, self.folders)):
            return f"Each row needs the path, name or id of an image below {folders}."
        return (
            f"A path is absolute or starts from {self.home.resolve()}. If the images are in "
            "another folder, give it with --images FOLDER; a name or an id is then enough."
        )

    def as_written(self, cell: str) -> Path:
        """Where a cell points, whether or not there is a file."""
        return _locate(self.folders[0] if self.folders else self.home, cell)

    def find(self, cell: str, *, ids: bool = False) -> list[Path]:
        """Every file that fits. With `ids`, a cell may leave out the extension."""
        written = (_locate(folder, cell) for folder in (*self.folders, self.home))
        # Path.is_file raises on a name that is too long.
        found = list(filter(os.path.isfile, written)) if cell else []
        if not found and _ADDRESS.match(cell):
            address = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
            found = self._by_name(address) or self._by_name(_UPLOAD_PREFIX.sub("", address))
            if address.startswith("/data/upload/"):  # "a 1.png" and "a_1.png" are then alike
                found += self._by_name(_UPLOADED + _UPLOAD_PREFIX.sub("", address).split("/")[-1])
        elif not found and (self.folders if has_image_suffix(cell) else ids):
            found = self._by_name(cell)
        return list({path.resolve(): path for path in found}.values()) if found[1:] else found

    def _by_name(self, cell: str) -> list[Path]:
        """The files whose folders agree with the cell's, as far back as both go."""
        *above, name = composed(cell).replace("\\", "/").split("/")
        fitting = [
            (min(len(above), len(folders)), path)
            for folders, path in self._index.get(name, ())
            if all(a == b for a, b in zip(reversed(above), reversed(folders), strict=False))
        ]
        deepest = max((depth for depth, _ in fitting), default=0)
        return [path for depth, path in fitting if depth == deepest]

    @cached_property
    def _index(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        """The images by name and by stem, each with the folders that lead to it."""
        beside = (path for path in visible_entries(self.home) if has_image_suffix(path.name))
        images = [(self.home, path) for path in beside]
        images += [(folder, path) for folder in self.folders for path in walk_images(folder)]
        index = defaultdict(list)
        for folder, path in images:
            above = tuple(map(composed, path.relative_to(folder).parts[:-1]))
            for name in {path.name, path.stem}:
                index[composed(name)].append((above, path))
            uploaded = re.sub(r"[^-\w.]", "", composed(path.name).replace(" ", "_"))
            index[_UPLOADED + uploaded].append(((), path))
        return index


def _locate(folder: Path, cell: str) -> Path:
    name = cell.replace("\\", "/")
    if address := re.match(r"(?i)file:(//(localhost)?)?(?=/)", name):
        name = url2pathname(name[address.end() :])
    if name.isascii():
        return folder / name
    spellings = [folder / unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    return next(filter(os.path.isfile, spellings), folder / name)
