"""Gibbs sampling, which can visit the groups that are exactly zero.

Throughout, k indexes a rotated task, j a feature and i a group, in solver order. The pass over the
groups is compiled by JAX. What follows it concerns the active groups alone, whose number varies,
and runs on the host. The manual's page on the sampler defines the terms.
"""
