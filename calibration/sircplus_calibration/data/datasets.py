"""A set of images: a folder with a subfolder per class, a label file, or any folder of images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sircplus.errors import UsageError
from sircplus.images.files import is_image, visible_entries, walk_images
from sircplus.names import composed
from sircplus_calibration.data.label_file import Split, read_label_file
from sircplus_calibration.foreign import LABEL_FILES, naming_formats

PathLike = str | os.PathLike[str]

_USUAL_LABEL_FILES = ("_classes.csv", "metadata.jsonl", "metadata.csv", "labels.csv")


@dataclass(frozen=True)
class Dataset:
    """Image files with any labels. `class_folders` includes empty ones; `unsorted` lie in none.

    `integers` says that the labels were given as Python's, and so count the model's outputs.
    """

    source: Path
    paths: list[Path]
    labels: list[str] | None = None
    class_folders: list[str] = field(default_factory=list)
    unsorted: list[Path] = field(default_factory=list)
    integers: bool = False

    @property
    def class_names(self) -> list[str]:
        return self.class_folders or sorted(set(self.labels or ()))

    @property
    def lacks_labels(self) -> str:
        """The start of a refusal, which points to a label file that lies among the images."""
        files = filter(Path.is_file, (self.source / name for name in _USUAL_LABEL_FILES))
        file = next(files, None)
        return f"{self.source} has no labels" + (f" (to use {file}, give that)" if file else "")

    def without_labels(self) -> "Dataset":
        return Dataset(self.source, sorted(self.paths + self.unsorted))


def pooled(datasets: Sequence[Dataset]) -> Dataset:
    """Several sets as one, under the first one's name. It has labels only if all of them do."""
    paths = [path for dataset in datasets for path in dataset.paths]
    unsorted = [path for dataset in datasets for path in dataset.unsorted]
    if not all(dataset.labels for dataset in datasets):
        return Dataset(datasets[0].source, sorted({*paths, *unsorted}))
    labels = [label for dataset in datasets for label in dataset.labels or ()]
    images = sorted(set(zip(paths, labels, strict=True)))
    names = sorted({name for dataset in datasets for name in dataset.class_names})
    names = next((d.class_folders for d in datasets if len(d.class_folders) == len(names)), names)
    return Dataset(
        datasets[0].source,
        paths=[path for path, _ in images],
        labels=[label for _, label in images],
        class_folders=names if any(d.class_folders for d in datasets) else [],
        unsorted=unsorted,
    )


Source = PathLike | Dataset


def distinct_sources(sources: Iterable[Source]) -> list[Source]:
    """An option's values, each once."""
    return list({id(s) if isinstance(s, Dataset) else s: s for s in sources}.values())


def read_datasets(
    sources: Iterable[Source], wanted: Split | None = None, images: Sequence[Path] = ()
) -> list[Dataset]:
    """The sets of an option that may repeat."""
    return [read_dataset(source, wanted, images) for source in distinct_sources(sources)]


def read_dataset(
    source: Source, wanted: Split | None = None, images: Sequence[Path] = ()
) -> Dataset:
    """List a folder or a label file, of which `wanted` picks the rows. `images` is --images."""
    if isinstance(source, Dataset):
        return source
    path = Path(source)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Relative paths start from {Path.cwd()}.")
    try:
        dataset = _read_folder(path) if path.is_dir() else _read_file(path, wanted, images)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not dataset.paths:
        raise UsageError(f"There are no images in {path}.")
    return dataset


def read_named_sets(source: Source, images: Sequence[Path] = ()) -> dict[str, list[Path]]:
    """Unlabelled sets: one for each subfolder, and one for the images that lie beside them."""
    dataset = read_dataset(source, images=images)
    own_name = composed(dataset.source.resolve().stem)
    sets = {own_name: list(dataset.unsorted)} if dataset.unsorted else {}
    for path, name in zip(
        dataset.paths, dataset.labels or [own_name] * len(dataset.paths), strict=True
    ):
        sets.setdefault(name, []).append(path)
    return sets


def _read_file(path: Path, wanted: Split | None, images: Sequence[Path]) -> Dataset:
    if is_image(path):
        raise UsageError(f"{path} is one image. Give a folder of images, or a CSV that lists them.")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz"):
        raise UsageError(f"{path} is an archive. Unpack it, and give the folder.")
    with naming_formats(path, LABEL_FILES):
        listed, classes = read_label_file(path, wanted, images)
    paths = sorted(listed)
    labels = [label for image in paths if (label := listed[image]) is not None]
    return Dataset(path, paths, labels or None, classes)


def _read_folder(folder: Path) -> Dataset:
    subfolders, loose = _children(folder)
    if len(subfolders) == 1 and not loose:
        inner_folders, inner_images = _children(subfolders[0])
        if len(inner_folders) > 1 and not inner_images:  # an archive unpacked into its own folder
            subfolders = inner_folders
    # As UTF-8 whatever the locale, which may be ASCII.
    names = {each: composed(os.fsencode(each.name).decode(errors="replace")) for each in subfolders}
    images = [
        (image, name)
        for subfolder, name in names.items()
        for image in walk_images(subfolder, frozenset({folder.resolve()}))
    ]
    if not images:
        return Dataset(folder, loose)
    images.sort()
    return Dataset(
        folder,
        paths=[image for image, _ in images],
        labels=[label for _, label in images],
        class_folders=sorted(set(names.values())),
        unsorted=loose,
    )


def _children(folder: Path) -> tuple[list[Path], list[Path]]:
    entries = visible_entries(folder)
    return (
        [entry for entry in entries if entry.is_dir()],
        [entry for entry in entries if not entry.is_dir() and is_image(entry)],
    )
