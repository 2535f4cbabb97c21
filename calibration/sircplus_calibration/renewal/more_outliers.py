"""The `known` statistics for further outliers, from what a bundle of any format stores."""

import numpy as np

from sircplus.arrays import Array, Tensors, embed
from sircplus.backends.base import Backend, Outputs
from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus.statistics import Statistics
from sircplus_calibration.fitting.known_outliers import KNOWN_SCORES, left_out
from sircplus_calibration.fitting.scoring import Scorer
from sircplus_calibration.fitting.statistics import fit_known


def with_more_outliers(statistics: Statistics, had: Tensors | None, features: Array) -> Tensors:
    """The group that calibration would have fitted, had it been given these as well."""
    embedding = {name: array.astype(float) for name, array in statistics["embedding"].items()}
    examples = [_directions(had["embeddings"], embedding)] if had else []
    moments = _moments(statistics["pnml"]["whitening"].astype(float), embedding["centre"])
    known = fit_known(np.vstack([*examples, features]), moments, embedding)
    return {name: np.ascontiguousarray(array, np.float32) for name, array in known.items()}


def known_columns(
    embedding: Tensors, known: Tensors, directions: Array, backend: Backend, *, examples: bool
) -> Tensors:
    """The scores against the outliers. Rows that are `examples` are each left out."""
    features = directions.astype(np.float32)
    if examples:
        own = (embed(features, embedding) @ known["embeddings"].T).argmax(axis=1)
        return left_out(ScoreTable(), known).rows(own)
    statistics = Statistics({"embedding": embedding, "known": known}.__getitem__)
    no_logits = np.zeros((len(features), 1), np.float32)
    table = Scorer(statistics, Parameters(), backend).table(
        Outputs(no_logits, features), KNOWN_SCORES
    )
    return {name: table[name] for name in KNOWN_SCORES}


def _directions(embedded: Array, embedding: Tensors) -> Array:
    """Undoes `embed`. That forgets a length, but only one leads from the centre to a unit row."""
    centre, axes, damping = (embedding[name] for name in ("centre", "axes", "damping"))
    ray = embedded + (embedded @ axes.T * (damping / (1 - damping))) @ axes
    along, squared = ray @ centre, np.maximum(np.square(ray).sum(axis=1), 1e-12)
    length = (np.sqrt(along**2 + squared * max(1 - centre @ centre, 0)) - along) / squared
    directions: Array = centre + length[:, None] * ray
    return directions


def _moments(whitening: Array, centre: Array) -> tuple[Array, Array, Array]:
    """The training rows' centre, variances and axes. pNML's rows are the axes of Σẑẑᵀ, each over
    the root of its eigenvalue; and as the rows are unit, those values add up to their count."""
    values = 1 / np.square(whitening).sum(axis=1)
    axes = whitening * np.sqrt(values)[:, None]
    mean = axes @ centre
    variances, turned = np.linalg.eigh(np.diag(values / values.sum()) - np.outer(mean, mean))
    return centre, np.maximum(variances, 0), turned.T @ axes
