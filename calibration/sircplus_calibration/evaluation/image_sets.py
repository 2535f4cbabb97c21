"""The sets of images to evaluate on: files, or the built-in Noise set."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import numpy as np
from PIL import Image

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.images.decoding import decode_views
from sircplus.images.preprocessing import Preprocessing
from sircplus.parallel import batched
from sircplus_calibration.data.checks import check_not_a_parent
from sircplus_calibration.data.class_list import INDEX
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.datasets import (
    Dataset,
    Source,
    distinct_sources,
    read_datasets,
    read_named_sets,
)
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.execution.tasks import FILES_PER_TASK
from sircplus_calibration.inputs import labelled_images

NOISE = "noise"
_ROWS_PER_BLOCK = 4096
_NOISE_PER_BLOCK = 1000

_NOISE_SIDE = 256


@dataclass(frozen=True)
class ImageSet:
    """`labels` has an entry for each image. The Noise set has no `paths`.

    `numbered` says that some labels were given as numbers.
    """

    name: str
    labels: Array
    paths: list[Path] | None
    numbered: bool = False

    def pixels(self, position: int, *views: Preprocessing) -> Array:
        """The last of these views of one image."""
        source = self.paths[position] if self.paths else noise_image(position)
        return decode_views(source, views)[-1]

    def blocks(self, extraction: Extraction, graph: bytes, title: str) -> Iterator[Features]:
        """The network's outputs, a few thousand rows at a time, so that memory stays bounded."""
        if self.paths:
            parts = extraction.stream(graph, self.paths, title)
            yield from map(Features.join, batched(parts, _ROWS_PER_BLOCK // FILES_PER_TASK))
            return
        for positions in batched(range(len(self.labels)), _NOISE_PER_BLOCK):
            pixels = np.stack([self.pixels(index, *extraction.views) for index in positions])
            rows = extraction.of_pixels(graph, pixels, title)
            yield replace(rows, positions=np.array(positions))


def read_id_set(
    sources: Sequence[Source], manifest: Manifest, folders: Sequence[Path] = ()
) -> ImageSet:
    """All the sources as one set."""
    datasets = read_datasets(sources, "test", folders)
    if not datasets:
        raise UsageError("`id` is an empty list. Give at least one folder or CSV.")
    for dataset in datasets:
        check_not_a_parent(dataset)
        if dataset.labels is None:
            raise UsageError(
                f"{dataset.lacks_labels}, so right and wrong answers cannot be told apart. "
                "Give --id a folder with a subfolder for each class, or a CSV of path and label."
            )
    images = labelled_images(datasets, Classes.of_bundle(manifest))
    names = dict.fromkeys(as_text(dataset.source.resolve().name) for dataset in datasets)
    numbered = any(INDEX.fullmatch(name) for dataset in datasets for name in dataset.class_names)
    return ImageSet(" + ".join(names), images.labels, images.paths, numbered)


def read_ood_sets(
    sources: Sequence[Source], noise_images: int, folders: Sequence[Path] = ()
) -> list[ImageSet]:
    """Sets of the same name from different sources stay apart, as `name (2)`."""
    sets: dict[str, ImageSet] = {}
    for source in distinct_sources(sources):
        built_in = (
            not isinstance(source, Dataset)
            and str(source).lower() == NOISE
            and not Path(source).exists()
        )
        found: dict[str, list[Path] | None] = {NOISE: None} if built_in else {}
        for name, paths in (found or read_named_sets(source, folders)).items():
            candidates = map(as_text, chain([name], (f"{name} ({n})" for n in count(2))))
            unique = next(candidate for candidate in candidates if candidate not in sets)
            labels = np.full(len(paths) if paths else noise_images, UNLABELLED)
            sets[unique] = ImageSet(unique, labels, paths)
    return list(sets.values())


def as_text(name: str | Path) -> str:
    """A file's name need not be valid Unicode, but JSON and HTML must be."""
    return os.fspath(name).encode(errors="backslashreplace").decode()


def noise_image(index: int) -> Image.Image:
    """One image of the SIRC paper's Noise set: Gaussian pixels, at a random scale and contrast."""
    random = np.random.default_rng(index)
    width = random.integers(2, _NOISE_SIDE, endpoint=True)
    values = random.normal(0.5, random.normal() ** 2, (width, width, 3))
    pixels = np.rint(255 * values.clip(0, 1)).astype(np.uint8)
    return Image.fromarray(pixels).resize((_NOISE_SIDE, _NOISE_SIDE), Image.Resampling.LANCZOS)
