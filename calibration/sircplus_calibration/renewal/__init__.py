"""The steps of `recalibrate`, which starts from a bundle and not from a model."""
