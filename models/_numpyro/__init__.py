"""The numerics of the GIG and the distributions of the program's sites, in JAX."""

import importlib

import numpyro

# ArviZ registers NumPyro lazily. If ``numpyro.distributions`` is imported next, Python loads it
# twice, and the second lacks the submodule that ``numpyro.factor`` reads from it.
numpyro.distributions.distribution = importlib.import_module("numpyro.distributions.distribution")
