"""SIRC+: how scores combine into the one confidence that is served (Xia and Bouganis)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from sircplus.arrays import Array, Tensors
from sircplus.scores import SCORES, Batch, Parameters

VOTE, NEARNESS = OPINION_SCORES = ("second_vote", "second_nearness")


def _known(name: str) -> str:
    if name not in SCORES:
        raise ValueError(f"unknown score {name!r}")
    return name


ScoreName = Annotated[str, AfterValidator(_known)]


class Secondary(BaseModel):
    """One penalty, softplus(−b(S − a)). S is the score `name`, or Σ weight × score over `blend`.

    A rejection that is owed to low `familiarity` is `unfamiliar`. One owed to low `agreement`,
    which is another model's doubt about the predicted class, is `uncertain`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    blend: dict[ScoreName, float] | None = None
    mean: float
    deviation: float = Field(gt=0)
    a: float
    b: float = Field(gt=0)
    measures: Literal["familiarity", "agreement"] = "familiarity"

    @model_validator(mode="after")
    def _computable(self) -> Self:
        if not self.blend and self.name not in OPINION_SCORES:
            _known(self.name)
        return self

    def values(self, scores: Batch | Mapping[str, Array]) -> Array:
        if not self.blend:
            return scores[self.name]
        total: Array = np.sum([w * scores[name] for name, w in self.blend.items()], axis=0)
        return total

    def penalty(self, values: Array) -> Array:
        penalty: Array = np.logaddexp(0, -self.b * (values - self.a))
        return penalty


class Recipe(BaseModel):
    """C = −log(S₁max − S₁) − Σ penalties. With `secondaries` None, the primary score itself."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    primary: ScoreName
    secondaries: tuple[Secondary, ...] | None = None
    parameters: Parameters = Parameters()

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.secondaries is not None and SCORES[self.primary].upper_bound is None:
            raise ValueError(f"{self.primary} has no upper bound, so it cannot be SIRC's primary")
        return self

    @property
    def score_names(self) -> list[str]:
        return [self.primary, *(secondary.name for secondary in self.secondaries or ())]

    def apply(self, scores: "Batch | ScoreTable") -> Tensors:
        """Columns `confidence`, `penalty`, and one for each of `score_names`."""
        columns = {self.primary: scores[self.primary]}
        penalty = np.zeros(len(columns[self.primary]))
        for secondary in self.secondaries or ():
            columns[secondary.name] = secondary.values(scores)
            penalty += secondary.penalty(columns[secondary.name])
        if self.secondaries is None:
            confidence = columns[self.primary]
        else:
            confidence = -scores.log_gap(self.primary) - penalty
        return columns | {"confidence": confidence, "penalty": penalty}

    def disagreement(self, columns: Tensors) -> Array:
        """The part of the penalty that is another model's doubt about the predicted class."""
        total = np.zeros(len(columns["penalty"]))
        for secondary in self.secondaries or ():
            if secondary.measures == "agreement":
                total += secondary.penalty(columns[secondary.name])
        return total

    def unfamiliarity(self, columns: Tensors) -> Array:
        """The part of the penalty that is for being unlike the known images."""
        return columns["penalty"] - self.disagreement(columns)

    def adding(self, secondaries: Sequence[Secondary]) -> Self:
        """With those secondaries after its own."""
        return self.model_copy(update={"secondaries": (*(self.secondaries or ()), *secondaries)})

    def without(self, names: Collection[str]) -> Self:
        """Less those of its secondaries."""
        if not self.secondaries:
            return self
        kept = tuple(secondary for secondary in self.secondaries if secondary.name not in names)
        return self.model_copy(update={"secondaries": kept})

    def reapply(self, columns: Tensors) -> "ScoreTable":
        """Columns from a recipe with the same primary, under this one's secondaries instead."""
        penalty = np.zeros(len(columns["penalty"]))
        for secondary in self.secondaries or ():
            penalty += secondary.penalty(columns[secondary.name])
        confidence = columns["confidence"] + columns["penalty"] - penalty
        return ScoreTable(columns | {"confidence": confidence, "penalty": penalty})

    def __str__(self) -> str:
        if not self.secondaries:
            return self.primary
        family = "SIRC" if len(self.secondaries) == 1 else "SIRC+"
        return f"{family} ({', '.join(self.score_names)})"


class ScoreTable(dict[str, Array]):
    """Scores that were computed earlier, to be read like a `Batch`."""

    @classmethod
    def join(cls, parts: Sequence[Tensors]) -> Self:
        """The rows of each part, one after another, with the columns of the first."""
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def log_gap(self, name: str) -> Array:
        return self[f"log_gap.{name}"]

    def rows(self, selection: Array | slice) -> "ScoreTable":
        return ScoreTable({name: column[selection] for name, column in self.items()})
