"""Confidence scores. Every one is higher for "accept"."""

# Reports list the scores in the order in which they are registered.
from sircplus.scores import logit_scores, feature_scores, baselines  # isort: skip
from sircplus.scores.batch import SCORES, Batch, Parameters

__all__ = ["SCORES", "Batch", "Parameters", "baselines", "feature_scores", "logit_scores"]
