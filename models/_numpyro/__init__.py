"""The numerics of the GIG and the distributions of the program's sites, in JAX."""
