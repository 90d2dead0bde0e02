"""The model as a NumPyro program. Only this package and the distributions load JAX."""
