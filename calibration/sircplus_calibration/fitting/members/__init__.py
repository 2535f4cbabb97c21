"""Fitting each kind of member on the table, and storing it in a bundle."""
