"""The features that a bundle keeps, so that its rows can be scored against outliers to come."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from sircplus.arrays import Array, Tensors, unit_rows
from sircplus.bundle.stored_scores import StoredScores

DIRECTIONS, DIGESTS = "directions", "digests"

# 64 MB. With more validation images than that holds, `recalibrate` asks for them again.
_MOST_NUMBERS = 32_000_000


def kept(features: Array, digests: Array) -> Tensors:
    """The columns for some rows. Only a direction is ever compared with an outlier's."""
    return {DIRECTIONS: unit_rows(features).astype(np.float16), DIGESTS: digests}


def features_file(graph: str, parts: Mapping[str, Tensors]) -> dict[str, bytes]:
    """Beside that graph, by the parts of `StoredScores`; no file if it would be too large."""
    if parts["validation"][DIRECTIONS].size > _MOST_NUMBERS:
        return {}
    stored = StoredScores(**{"outliers": {}, **parts, "probes": {}})
    name = f"{graph.removesuffix('.onnx')}.features.safetensors"
    return {name: safetensors.numpy.save(stored.pack())}
