"""Judging a bundle, and every other score, on images that calibration has not seen."""
