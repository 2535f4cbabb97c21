"""Building the table: which images count, and in which role."""
