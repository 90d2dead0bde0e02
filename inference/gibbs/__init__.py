"""Gibbs sampling, which can visit the groups that are exactly zero.

Throughout, k indexes a rotated task, j a feature and i a group, in solver order, and n an axis of
the rotated rows. The manual's page on the sampler defines the terms.
"""
