"""Confidence scores. Every one is higher for "accept"."""

from sircplus.scores import baselines, feature_scores, logit_scores
from sircplus.scores.batch import SCORES, Batch, Parameters

__all__ = ["SCORES", "Batch", "Parameters", "baselines", "feature_scores", "logit_scores"]
