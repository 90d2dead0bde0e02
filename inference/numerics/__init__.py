"""The array backends, the Kronecker solver and the grid of variances."""
