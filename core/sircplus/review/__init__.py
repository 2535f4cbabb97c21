"""The review folder: its format, its labels, and what they say of the error in production."""
