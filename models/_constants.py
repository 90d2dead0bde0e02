"""The parts of the model that no declaration changes. They are on the standardised scale."""

from ._hyperparameters import Hyperprior

INTERCEPT_VARIANCE = 25.0
"""The prior variance of μ, and of a covariate's weight."""

TAU_PRIOR, NOISE_PRIOR = Hyperprior(-1.0, 1.0), Hyperprior(-1.0, 3.0)
"""Of ln τ and of ln σ²."""

NOISES = ("shared", "per_task", "correlated")
"""Ψ as σ²I, a diagonal or a full matrix, so with up to 0, 1 or 2 dimensions."""

NOISE_FLOOR = 1e-8
"""The smallest learnt noise variance, as a proportion of the target's variance."""

MOST_NOISE_FACTORS, FACTOR_SHAPE, FACTOR_RATE = 10, 1.0, 0.05
"""Correlated noise has the correlations of ΛΛᵀ + I. The precision of each column of Λ has this
gamma prior, so that a factor that is not needed shrinks away."""

DETECTABLE_Z_SQUARED, SLAB_STD = 10.0, 2.0
"""A learnt slab's median variance is at least the first over N. Its logarithm has the second as
its standard deviation, and as the distance of its centre above that bound."""

BACKGROUND_PRIOR = Hyperprior(-3.0, 2.0)
"""Of ln(D·v₀). Times the size of Σ, D·v₀ is the variance that the background explains."""

SLOPE_DOF, SLOPE_SCALE = 2.0, 0.15
"""The slope of a standardised annotation is Student-t, so that a useless one costs little."""

LINK_SCALE, TASK_STD_PRIOR = 0.01, Hyperprior(0.0, 0.5)
"""The graphical lasso's penalty on x is ln(1 + |x|/the first). Under it, the second is the prior
of ln of each task's standard deviation in Σ."""
