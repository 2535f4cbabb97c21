"""Reading a review folder, also while a service writes to it."""

import bisect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from pydantic import AliasPath, BaseModel, Field, ValidationError

from sircplus.errors import UsageError
from sircplus.images.files import has_image_suffix
from sircplus.names import ClassName
from sircplus.review import layout
from sircplus.review.layout import BundleNote, Decision, LabelFile, Missed, Record

T = TypeVar("T")


class Label(NamedTuple):
    """An image's true class, or None for none of the classes. A caller's label is `volunteered`:
    callers mostly report mistakes, so it may be learned from, but is in no estimate."""

    name: str | None
    volunteered: bool = False


class StoredImage(NamedTuple):
    """An image in the folder, with its answer and label. `file` is None once it has been moved
    away. `probability` is that with which it was sampled, or None if the folder does not say."""

    prediction_id: str
    folder: Path
    file: str | None
    probability: float | None
    bundle_id: str
    decision: Decision
    predicted: str
    chance_right: float | None
    label: Label | None = None

    @property
    def path(self) -> Path | None:
        return None if self.file is None else Path(self.file)

    @property
    def reviewed(self) -> bool:
        """Whether it has a label that counts in estimates."""
        return self.label is not None and not self.label.volunteered

    @property
    def weight(self) -> float:
        """How many answers it stands for."""
        assert self.probability is not None
        return 1 / self.probability

    def answer(self) -> Record:
        """The whole answer, which is too large to keep in memory for every image."""
        return Record.model_validate_json((self.folder / f"{self.prediction_id}.json").read_bytes())


@dataclass(frozen=True)
class Review:
    """A folder at one moment, with its images from the oldest on."""

    images: list[StoredImage]
    bundles: dict[str, BundleNote]
    missed: list[Missed]
    labels_without_image: int
    damaged: list[Path]

    def find(self, prediction_id: str) -> StoredImage | None:
        """The image with this id, if it is stored."""
        place = bisect.bisect_left(self.images, prediction_id, key=lambda i: i.prediction_id)
        nearest = self.images[place : place + 1]
        return nearest[0] if nearest and nearest[0].prediction_id == prediction_id else None

    def with_labels(self, names: Mapping[str, str | None]) -> Self:
        """A copy in which these labels, by prediction id, override the folder's."""
        images = [
            image._replace(label=Label(names[image.prediction_id]))
            if image.prediction_id in names
            else image
            for image in self.images
        ]
        strays = len(names.keys() - {image.prediction_id for image in images})
        return replace(self, images=images, labels_without_image=self.labels_without_image + strays)

    def with_shares(self, accepted: float | None, rejected: float | None) -> Self:
        """A copy with these sampling probabilities wherever the folder recorded none."""
        shares = {"accept": accepted, "reject": rejected}
        if any(not (image.probability or shares[image.decision]) for image in self.images):
            raise UsageError(
                "Some of these images were stored by sircplus 0.1, which did not record how they "
                "were sampled. Give the shares that the service ran with. Its defaults were: "
                "--review-accepted 0.02 --review-rejected 0.25"
            )
        images = [
            image if image.probability else image._replace(probability=shares[image.decision])
            for image in self.images
        ]
        return replace(self, images=images)


class _Summary(BaseModel):
    """The part of a record that estimates read."""

    kept_probability: float | None = Field(None, gt=0, le=1)
    bundle_id: str
    decision: Decision
    predicted: ClassName = Field(validation_alias=AliasPath("prediction", "label"))
    chance_right: float | None = None


class ReviewReader:
    """Reads a review folder, and after the first time parses only the files that have changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._images: dict[str, StoredImage] = {}
        self._labels: dict[str, tuple[object, Label]] = {}
        self._damaged: list[Path] = []

    def read(self) -> Review:
        """The folder as it is now. Raises OSError if unreadable; a damaged file is only listed."""
        self._damaged = []
        labels = self._read_labels()
        self._images = self._read_images(labels)
        images = sorted(self._images.values())
        bundles, missed = {}, []
        for entry in _entries(self._folder):
            if entry.name.startswith(layout.BUNDLE_PREFIX):
                if note := self._parse(entry.path, BundleNote.model_validate_json):
                    bundles[entry.name.removeprefix(layout.BUNDLE_PREFIX)] = note
            elif entry.name.startswith(layout.MISSED_PREFIX):
                missed += self._parse(entry.path, layout.MissedFile.validate_json) or []
        if images:  # what was missed before them belongs to images that have been cleared away
            start = images[0].prediction_id.partition("-")[0]
            missed = [gap for gap in missed if gap.until >= start]
        strays = sum(label.volunteered for key, label in labels.items() if key not in self._images)
        with suppress(FileNotFoundError, ValueError):
            strays += int((self._folder / layout.VOLUNTEERED / layout.ONLY_COUNTED).read_text())
        return Review(images, bundles, missed, strays, self._damaged)

    def _read_images(self, labels: dict[str, Label]) -> dict[str, StoredImage]:
        records, files = {}, {}
        folders = [self._folder / name for name in layout.IMAGE_FOLDERS.values()]
        for folder in folders:
            for entry in _entries(folder):
                key, _, suffix = entry.name.partition(".")
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry.path))  # images may have been sorted into it
                elif suffix == "json" and layout.is_prediction_id(key):
                    records[key] = folder
                elif suffix == "image" or has_image_suffix(entry.name):  # and not a tool's sidecar
                    files[key] = entry.path
        images = {}
        for key, folder in records.items():
            file, label = files.get(key), labels.get(key)
            if image := self._images.get(key):
                same = (image.folder, image.file, image.label) == (folder, file, label)
                images[key] = (
                    image if same else image._replace(folder=folder, file=file, label=label)
                )
            elif found := self._parse(f"{folder}/{key}.json", _Summary.model_validate_json):
                answer = found.bundle_id, found.decision, found.predicted, found.chance_right
                images[key] = StoredImage(key, folder, file, found.kept_probability, *answer, label)
        return images

    def _read_labels(self) -> dict[str, Label]:
        """Labels by prediction id. A reviewer's is read last, so it overrides a caller's."""
        labels, before, self._labels = {}, self._labels, {}
        for name in (layout.VOLUNTEERED, layout.REVIEWED):
            # Most files repeat another's bytes, and can share its label.
            parse = cache(partial(_label, name == layout.VOLUNTEERED))
            for entry in _entries(self._folder / name):
                if not layout.is_prediction_id(key := entry.name.removesuffix(".json")):
                    continue
                try:
                    version = entry.inode(), entry.stat().st_mtime_ns
                except FileNotFoundError:
                    continue
                known, label = before.get(entry.path, (None, None))
                if known != version:
                    label = self._parse(entry.path, parse)
                if label:
                    labels[key], self._labels[entry.path] = label, (version, label)
        return labels

    def _parse(self, path: str, parse: Callable[[bytes], T]) -> T | None:
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path doubles the time)
                return parse(file.read())
        except FileNotFoundError:  # undone or moved since it was listed
            return None
        except (ValidationError, IsADirectoryError):
            self._damaged.append(Path(path))
            return None


def _label(volunteered: bool, content: bytes) -> Label:
    return Label(LabelFile.model_validate_json(content).label, volunteered)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
