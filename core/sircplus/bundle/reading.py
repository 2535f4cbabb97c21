"""Opening a bundle, and refusing one that is damaged, incomplete or too new."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from sircplus.arrays import Array, Statistics, Tensors
from sircplus.bundle.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    PROBES_FILE,
    ROWS_FILE,
    Manifest,
    OperatingPoint,
    Variant,
    content_id,
)
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant, StoredScores
from sircplus.bundle.upgrade import (
    missing_statistics,
    upgraded_document,
    upgraded_manifest,
)
from sircplus.errors import BundleError, check_local, describe
from sircplus.images.decoding import decode_views

_RESTORE = "Copy the bundle again, or calibrate anew."
_ROUNDING_LEVELS = 0.02  # one value in fifty off by one, which shifts no score in one direction


@dataclass(frozen=True)
class Bundle:
    """A manifest, and for each of its files the content or where to read it."""

    manifest: Manifest
    sources: Mapping[str, Path | bytes]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Check the manifest and every file's hash."""
        folder = Path(path)
        manifest = read_manifest(folder)
        sources = {name: folder.resolve() / name for name in manifest.files}
        for name, source in sources.items():
            try:
                with source.open("rb") as file:
                    _verify(manifest, name, hashlib.file_digest(file, "sha256").hexdigest())
            except OSError as error:
                raise _unreadable(name, error) from error
        stored = cls(manifest, sources)
        return cls(upgraded_manifest(manifest, stored.scored_variants, stored.rows), sources)

    def read(self, name: str) -> bytes:
        """A file's content, checked again: the folder may have been replaced meanwhile."""
        if name not in self.sources:
            raise BundleError(f"The bundle is incomplete: it does not list {name}. {_RESTORE}")
        source = self.sources[name]
        if isinstance(source, bytes):
            return source
        try:
            content = source.read_bytes()
        except OSError as error:
            raise _unreadable(name, error) from error
        _verify(self.manifest, name, hashlib.sha256(content).hexdigest())
        return content

    def tensors(self, name: str) -> Tensors:
        return safetensors.numpy.load(self.read(name))

    def rows(self) -> CalibrationRows:
        """The images that it was calibrated on."""
        return CalibrationRows.unpack(self.tensors(ROWS_FILE))

    def probes(self) -> list[Array]:
        """The probes' pixels for each of the manifest's `views`.

        Where this machine decodes their files otherwise than by rounding, they are its own.
        """
        stored, views = self.tensors(PROBES_FILE), self.manifest.views
        pixels = [stored.pop(name) for name in ("pixels", "second_view")[: len(views)]]
        files = (decode_views(stored[name].tobytes(), views) for name in sorted(stored))
        for view, own in enumerate(map(np.stack, zip(*files, strict=True))):
            if np.abs(own - pixels[view].astype(int)).mean() > _ROUNDING_LEVELS:
                pixels[view] = own
        return pixels

    def scores(self, variant: Variant) -> StoredScores:
        """What calibration computed with this variant."""
        return StoredScores.unpack(self.tensors(variant.scores))

    def scored_variants(self, point: OperatingPoint) -> list[ScoredVariant]:
        """Each stage of an operating point, in order."""
        pairs = zip(point.precisions, self.manifest.variants(point), strict=True)
        return [ScoredVariant(name, each.recipe, self.scores(each)) for name, each in pairs]

    def statistics(self, variant: Variant) -> Statistics:
        """The variant's fitted arrays, read group by group when a score needs them."""

        def load(group: str) -> Tensors:
            if group not in variant.statistics:
                return missing_statistics(group, load)
            return self.tensors(variant.statistics[group])

        return Statistics(load)


def read_manifest(folder: Path) -> Manifest:
    """The manifest, checked against its own id but not against the bundle's files."""
    check_local(folder)
    path = folder / MANIFEST_FILE
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}. `sircplus calibrate --out` makes one.")
    if not path.is_file():
        nearby = [*folder.glob(f"[!.]*/{MANIFEST_FILE}"), *folder.parent.glob(MANIFEST_FILE)]
        raise BundleError(
            f"{folder} is not a bundle: it is not a folder with a {MANIFEST_FILE}."
            + (f" Did you mean {min(nearby).parent}?" if nearby else "")
        )
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(MANIFEST_FILE, error) from error
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}. {_RESTORE}") from error

    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(
            f"{folder} has bundle format {version}, which is newer than this sircplus can read "
            f"(format {FORMAT_VERSION}). Upgrade sircplus."
        )
    try:
        manifest = Manifest.model_validate(upgraded_document(document))
    except ValidationError as error:
        raise BundleError(f"{path} is damaged: {describe(error)}. {_RESTORE}") from error
    if not manifest.files or manifest.id != content_id(document):
        raise BundleError(
            f"{path} was changed after it was written. To move the threshold, use "
            "`sircplus retarget`."
        )
    return manifest


def _verify(manifest: Manifest, name: str, sha256: str) -> None:
    if sha256 != manifest.files[name]:
        raise BundleError(f"The bundle is damaged: {name} fails its SHA-256 checksum. {_RESTORE}")


def _unreadable(name: str, error: OSError) -> BundleError:
    if isinstance(error, FileNotFoundError):
        return BundleError(f"The bundle is incomplete: {name} is missing. {_RESTORE}")
    return BundleError(f"The bundle's {name} cannot be read: {error.strerror}.")
