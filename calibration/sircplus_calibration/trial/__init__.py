"""Trying the usual alternatives to what had to be assumed about a model."""
