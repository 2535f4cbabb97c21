"""The demo: a small CNN for handwritten digits, made without downloading anything."""
