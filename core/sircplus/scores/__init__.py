"""Confidence scores. Every one is higher for "accept"."""

from sircplus.scores import feature_scores, logit_scores, outlier_scores
from sircplus.scores.batch import SCORES, Batch, Parameters

__all__ = ["SCORES", "Batch", "Parameters", "feature_scores", "logit_scores", "outlier_scores"]
