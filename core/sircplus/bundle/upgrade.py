"""Upgrades what earlier releases stored, as it is read. No other module knows the older formats.

A field that an older bundle lacks, and that is not filled in here, meant its default.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from sircplus.arrays import Array, Tensors
from sircplus.bundle.chance_fit import fit_chances
from sircplus.bundle.manifest import Manifest, OperatingPoint
from sircplus.bundle.stored_scores import CalibrationRows, ScoredVariant
from sircplus.errors import BundleError
from sircplus.scores.batch import Batch, score


def upgraded_document(stored: Any) -> Any:
    """A copy of a manifest's JSON in today's schema."""
    document = deepcopy(stored)
    with suppress(LookupError, TypeError, AttributeError):  # validation then names the damage
        # Format 1 called a rejection unfamiliar above one fixed penalty, which these values repeat.
        for point in document["operating_points"].values():
            if not point.get("usual"):
                variant = document["stages"][-1]["variants"][point["precisions"][-1]]
                limit = variant["unfamiliar_penalty"] or 0
                point["usual"] = {"primary": 0, "disagreement": 0}
                point["usual"] |= {"unfamiliarity": limit, "unfamiliarity_limit": limit}
        for stage in document["stages"]:
            for variant in stage["variants"].values():
                variant.pop("unfamiliar_penalty", None)
    return document


def upgraded_manifest(
    manifest: Manifest,
    stages: Callable[[OperatingPoint], list[ScoredVariant]],
    rows: Callable[[], CalibrationRows],
) -> Manifest:
    """Add the curves of `chance_right`, which format 1 lacks, by fitting its stored scores."""
    if manifest.format_version > 1:
        return manifest
    points = {
        name: point.model_copy(
            update={"chances": fit_chances(stages(point), rows(), point.exit_confidence)}
        )
        for name, point in manifest.operating_points.items()
    }
    return manifest.model_copy(update={"operating_points": points})


def missing_statistics(group: str, load: Callable[[str], Tensors]) -> Tensors:
    """Recover the `examples` group from the embeddings that older bundles store in its place.

    `embed` forgets a length, but only one length leads from the centre to a unit row.
    """
    if group != "examples":
        raise BundleError(f"The bundle has no `{group}` statistics.")
    embedded, embedding = load("known")["embeddings"], load("embedding")
    centre, axes, damping = (embedding[n].astype(float) for n in ("centre", "axes", "damping"))
    ray = embedded + (embedded @ axes.T * (damping / (1 - damping))) @ axes
    along, squared = ray @ centre, np.maximum(np.square(ray).sum(axis=1), 1e-12)
    length = (np.sqrt(along**2 + squared * max(1 - centre @ centre, 0)) - along) / squared
    return {"directions": centre + length[:, None] * ray}


@score("features", offered=False)
def synthetic_outliers(batch: Batch) -> Array:
    """Minus the mean cosine to outliers made from ID images, which format 1's recipes read"""
    means = batch.statistics["synthetic"]["kind_means"]
    similarity: Array = (batch.embedding @ means.T).mean(axis=1)
    return -similarity
