"""The numerics of the GIG and the distributions of the program's sites, in JAX."""

# ArviZ registers NumPyro lazily. If a submodule is then imported before the package, Python loads
# that submodule twice and leaves ``numpyro.factor`` broken.
import numpyro as numpyro
