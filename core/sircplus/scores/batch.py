"""What a score is given, and the registry that knows every score by name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from sircplus.arrays import Array, Statistics, embed, unit_rows
from sircplus.backends.base import Algebra
from sircplus.scores.softmax import Softmax


class Parameters(BaseModel):
    """The scores' settings. The defaults are the papers'."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    neighbours: int = Field(10, ge=1)
    top_m: int = Field(100, ge=1)
    gamma: float = Field(0.1, gt=0)
    temperature: float = Field(1.0, gt=0)


@dataclass
class Batch:
    """The network's outputs for some images. `batch[name]` computes a score, once."""

    logits: Array
    features: Array
    statistics: Statistics
    algebra: Algebra
    parameters: Parameters
    _formulas: dict[str, Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        score = SCORES[name]
        if score.returns_log_gap:
            assert score.upper_bound is not None
            values: Array = score.upper_bound - np.exp(self._formula(name))
            return values
        return self._formula(name)

    def log_gap(self, name: str) -> Array:
        """log(S_max − S) of a bounded score: what SIRC needs of its primary."""
        score = SCORES[name]
        if score.returns_log_gap:
            return self._formula(name)
        assert score.upper_bound is not None
        gaps: Array = np.log(np.maximum(score.upper_bound - self[name], 1e-12))
        return gaps

    @cached_property
    def softmax(self) -> Softmax:
        return Softmax(self.logits, self.parameters.temperature)

    @cached_property
    def plain_softmax(self) -> Softmax:
        """The model's own probabilities, whatever the temperature."""
        return self.softmax if self.parameters.temperature == 1 else Softmax(self.logits)

    @cached_property
    def directions(self) -> Array:
        return unit_rows(self.features)

    @cached_property
    def embedding(self) -> Array:
        return embed(self.directions, self.statistics["embedding"])

    @cached_property
    def centred(self) -> tuple[Array, Array]:
        """z − z̄, where z̄ is the training mean, and its length, which is never zero."""
        offsets = self.features - self.statistics["centres"]["features"]
        return offsets, np.maximum(np.linalg.norm(offsets, axis=1), 1e-12)

    def through_head(self, features: Array) -> Array:
        head = self.statistics["head"]
        logits: Array = features @ head["weight"].T + head["bias"]
        return logits

    def _formula(self, name: str) -> Array:
        if name not in self._formulas:
            self._formulas[name] = SCORES[name].formula(self).astype(np.float64, copy=False)
        return self._formulas[name]


Formula = Callable[[Batch], Array]
Reads = Literal["logits", "features"]


@dataclass(frozen=True)
class Score:
    """A registered score. Only one that is `offered` can be asked for by name.

    With `returns_log_gap`, the formula gives log(upper_bound − score), which cannot saturate.
    """

    formula: Formula
    reads: Reads
    upper_bound: float | None
    returns_log_gap: bool
    offered: bool


SCORES: dict[str, Score] = {}


def score(
    reads: Reads,
    *,
    upper_bound: float | None = None,
    returns_log_gap: bool = False,
    offered: bool = True,
) -> Callable[[Formula], Formula]:
    """Register a function as the score of its name."""

    def register(formula: Formula) -> Formula:
        SCORES[formula.__name__] = Score(formula, reads, upper_bound, returns_log_gap, offered)
        return formula

    return register
