"""`chance_right`: from a confidence to the probability that the prediction is right."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from sircplus.arrays import Array

# Beyond this quantile of the validation images' unfamiliarity, an image is unlike them all.
KNOWN_SHARE = 0.98


class Chance(BaseModel):
    """The log-odds of being right are a rising, piecewise linear curve plus the class's offset.

    The validation images say nothing of what is far less familiar than they are. So beyond
    `fades_from`, the chance falls by a factor of e for each `fades_over` of unfamiliarity.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    confidences: tuple[float, ...] = Field(min_length=2)
    log_odds: tuple[float, ...] = Field(min_length=2)
    class_offsets: dict[int, float] = {}
    fades_from: float = 0
    fades_over: float = Field(1, gt=0)

    @model_validator(mode="after")
    def _invertible(self) -> Self:
        knots = self.confidences, self.log_odds
        if len(knots[0]) != len(knots[1]) or (np.diff(knots) <= 0).any():
            raise ValueError("the curve does not rise")
        return self

    def of(self, confidence: Array, predicted: Array, unfamiliarity: Array) -> Array:
        """The probability for each answer."""
        beyond = np.maximum(unfamiliarity - self.fades_from, 0) / self.fades_over
        chance: Array = sigmoid(self.log_odds_of(confidence, predicted)) * np.exp(-beyond)
        return chance

    def log_odds_of(self, confidence: Array, predicted: Array) -> Array:
        """Before any fading."""
        curve = _extended(confidence, self.confidences, self.log_odds)
        total: Array = curve + by_class(self.class_offsets, predicted, 0)
        return total

    def confidence_for(self, log_odds: Array, predicted: Array) -> Array:
        """The inverse of `log_odds_of`."""
        curve = log_odds - by_class(self.class_offsets, predicted, 0)
        return _extended(curve, self.log_odds, self.confidences)


def by_class(values: dict[int, float], classes: Array, default: float) -> Array:
    """Each class's value, or the default where it has none."""
    return np.array([values.get(index, default) for index in classes.tolist()], float)


def sigmoid(log_odds: Array) -> Array:
    """Without overflow."""
    probability: Array = 1 / (1 + np.exp(np.minimum(-log_odds, 700)))
    return probability


def _extended(x: Array, xs: tuple[float, ...], ys: tuple[float, ...]) -> Array:
    """Linear interpolation that continues the outermost segments."""
    below = np.minimum(x - xs[0], 0) * ((ys[1] - ys[0]) / (xs[1] - xs[0]))
    above = np.maximum(x - xs[-1], 0) * ((ys[-1] - ys[-2]) / (xs[-1] - xs[-2]))
    values: Array = np.interp(x, xs, ys) + below + above
    return values
