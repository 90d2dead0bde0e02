"""Distributions, prior variants and the NumPyro program."""
