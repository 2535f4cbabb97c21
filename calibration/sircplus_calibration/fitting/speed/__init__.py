"""Faster ways to serve the same answers: a lower precision, and a cascade."""
