"""Metrics, logs and the review folder."""
