"""This package holds the distributions that the program needs and NumPyro lacks, written in JAX.

``gig.py`` has the numerics of the generalised inverse Gaussian, ``precisions.py`` the other priors
of γ, and ``sites.py`` the distributions of the weights and the targets.
"""

import importlib

import numpyro

# The line below works around a fault in NumPyro (seen in 0.22, with ArviZ 1.3).
#
# ``numpyro.factor`` looks up ``numpyro.distributions.distribution.Unit`` by attribute, instead of
# importing it. That relies on Python having made the submodule ``distribution`` an attribute of its
# package, which Python does only when it first loads the submodule. These steps lose the attribute:
#
#     import arviz                  # registers NumPyro as a lazy module, without running it
#     import numpyro.distributions  # runs NumPyro, which loads this package; then loads it again
#     numpyro.factor("a", 0.0)      # AttributeError: ... has no attribute 'distribution'
#
# The second copy of the package replaces the first, and finds the submodule already loaded. NUTS
# needs ``numpyro.factor`` when the weights are integrated out, so the attribute is restored here.
# Where it was never lost, this changes nothing. Remove the line once those steps run without it.
numpyro.distributions.distribution = importlib.import_module("numpyro.distributions.distribution")
