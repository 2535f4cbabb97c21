"""Data as a notebook has it: an `ImageFolder`, or images with or without labels.

What is not a file yet is written to one without loss, so the rest works on files alone.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from sircplus.errors import ImageError, UsageError
from sircplus.images.from_array import as_picture
from sircplus.names import composed
from sircplus_calibration.data.datasets import Dataset

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def as_sources(given: Any, folder: Path, *, keep_depth: bool = False) -> list[Any]:
    """Paths and `Dataset`s, for an option's value. `folder` is named as the option."""
    if isinstance(given, Iterator):
        first = list(islice(given, 1))
        given = chain(first, given)
        given = list(given) if all(map(is_path, first)) else given
    several = isinstance(given, list | tuple) and all(map(_is_source, given))
    return [
        Path(part) if is_path(part) else _dataset(part, folder / str(number), keep_depth)
        for number, part in enumerate(given if several else [given])
    ]


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_source(value: object) -> bool:
    return is_path(value) or _listed_files(value) is not None


def _listed_files(data: Any) -> Dataset | None:
    """The files of torchvision's `ImageFolder`, or of a `Subset` of one. Else None."""
    if hasattr(data, "indices") and (whole := _listed_files(getattr(data, "dataset", None))):
        labels, taken = whole.labels or [], list(map(int, data.indices))
        paths = [whole.paths[at] for at in taken]
        return Dataset(whole.source, paths, [labels[at] for at in taken], whole.class_folders)
    if not all(hasattr(data, name) for name in ("root", "samples", "class_to_idx")):
        return None
    names = {index: composed(str(name)) for name, index in data.class_to_idx.items()}
    return Dataset(
        Path(data.root),
        paths=[Path(path) for path, _ in data.samples],
        labels=[names[index] for _, index in data.samples],
        class_folders=[names[index] for index in sorted(names)],
    )


def _dataset(data: Any, folder: Path, keep_depth: bool) -> Dataset:
    option = folder.parent.name
    if (dataset := _listed_files(data)) is None:
        folder.mkdir(parents=True)
        paths, labels = [], []
        for number, (image, label) in enumerate(_pairs(data, option)):
            try:
                paths.append(_as_file(image, folder / f"item-{number:07}", keep_depth))
            except ImageError as error:
                raise UsageError(f"Item {number} of `{option}`: {error}") from error
            if label is not None:
                labels.append(_as_label(label, f"Item {number} of `{option}`"))
        integers = {type(label) for label in labels} == {int}
        dataset = Dataset(Path(option), paths, list(map(str, labels)) or None, integers=integers)
    if not (count := len(dataset.paths)):
        raise UsageError(f"There are no images in `{option}`.")
    if 0 < (labelled := len(dataset.labels or ())) < count:
        raise UsageError(f"Only {labelled} of the {count} images in `{option}` have labels.")
    return dataset


def _pairs(data: Any, option: str) -> Iterator[tuple[Any, Any]]:
    if hasattr(data, "batch_sampler"):
        raise UsageError(f"`{option}` is a DataLoader. Give its `.dataset`.")
    if isinstance(data, Mapping):
        data = data.items()
    elif not isinstance(data, Iterable) and hasattr(data, "__len__"):  # a PyTorch data set
        data = map(data.__getitem__, range(len(data)))
    elif not isinstance(data, Iterable):
        raise UsageError(
            f"`{option}` takes a path, an ImageFolder or (image, label) pairs, and not a "
            f"{type(data).__name__}."
        )
    for item in data:
        if isinstance(item, Mapping):  # a row of a Hugging Face data set
            image = item.get("image", item.get("img"))
            yield image, item.get("label", item.get("labels"))
        elif isinstance(item, tuple | list) and len(item) == 2:
            yield item[0], item[1]
        else:
            yield item, None


def _as_label(label: Any, where: str) -> str | int:
    label = label.tolist() if hasattr(label, "tolist") else label
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if isinstance(label, str):
        return composed(label)
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    raise UsageError(f"{where}: a label must be a class's name or number, not {label!r:.40}.")


def _as_file(image: Any, stem: Path, keep_depth: bool) -> Path:
    if is_path(image):
        return Path(image)
    if isinstance(image, bytes):
        stem.write_bytes(image)
        return stem
    if not isinstance(image, Image.Image):
        image = as_picture(image, keep_depth=keep_depth)
    elif getattr(image, "tile", None) and getattr(image, "filename", "") and not image.tell():
        return Path(vars(image)["filename"])  # not loaded, so nothing has changed it
    path = stem.with_suffix(".png" if image.mode in _PNG_MODES else ".tiff")
    try:
        profile = image.info.get("icc_profile")
        image.save(path, exif=image.getexif(), icc_profile=profile, compress_level=1)
    except (OSError, ValueError) as error:
        raise ImageError(f"It cannot be written to {path.parent}: {error}") from error
    return path
