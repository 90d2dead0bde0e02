"""The parts of the model that no declaration changes."""

OFFSET_VARIANCE = 25.0
"""The prior variance of μ, and of a covariate's weight."""

TAU_PRIOR, NOISE_PRIOR = (-1.0, 1.0), (-1.0, 3.0)
"""The mean and deviation of ln τ and of ln σ², for the samplers."""

NOISES = ("shared", "per_task", "correlated")
"""Ψ as σ²I, a diagonal or a full matrix, so with up to 0, 1 or 2 dimensions."""

NOISE_FLOOR = 1e-8
"""The smallest learnt noise variance, as a share of the target's variance."""
