"""These constants are the parts of the model that no declaration changes.

All are on the standardised scale, where the features and continuous targets have unit variance.
A ``Hyperprior(centre, std)`` is a normal distribution, here always of a logarithm.
"""

from ._hyperparameters import Hyperprior

# The prior variance of an intercept μ_p, and of a covariate's weight. It is wide enough that
# neither is noticeably shrunk.
INTERCEPT_VARIANCE = 25.0

# The prior of ln τ, where τ is the variance of the entries of V, and of W around VZ.
TAU_PRIOR = Hyperprior(-1.0, 1.0)

# The standard deviation of the hyperprior of ln ω or ln υ, which set how heavy the weights' tails
# are. With more, the tails would at times be so heavy that simulated targets had dozens of digits.
TAIL_HYPERPRIOR_STD = 0.5

# --- The noise ---

# The prior of ln σ². It is wide, since the features may explain little of a target or nearly all.
NOISE_PRIOR = Hyperprior(-1.0, 3.0)

# The structures of the noise covariance Ψ: σ²I, a diagonal matrix and a full matrix. The index of
# each is the number of dimensions of the array that fixes it: a number, a vector or a matrix.
NOISES = ("shared", "per_task", "correlated")

# The smallest noise variance that can be learnt, as a proportion of the target's variance. It
# keeps Ψ invertible when the features fit a target exactly.
NOISE_FLOOR = 1e-8

# Correlated noise has the correlations of ΛΛᵀ + I. Λ has at most this many columns, or factors.
MAX_NOISE_FACTORS = 10

# The precision of each column of Λ has a gamma prior with this shape and this rate, so that a
# factor that is not needed shrinks away.
FACTOR_SHAPE = 1.0
FACTOR_RATE = 0.05

# --- Effects that are either zero or drawn from a slab ---

# An effect can be detected if its squared z-score is about this large. So the median variance of
# a slab that is learnt is at least this number over N.
DETECTABLE_Z_SQUARED = 10.0

# The logarithm of that median variance has a normal prior with this standard deviation, whose
# centre is one standard deviation above the lower bound.
SLAB_LOG_VARIANCE_STD = 2.0

# The prior standard deviation of the log odds that a group has a task-specific effect.
TASK_SPECIFIC_LOG_ODDS_STD = 2.0

# Each task takes part in such an effect at one of these rates, or at the rate 1/P.
TASK_RATES = (0.1, 0.25, 0.5)

# The proportions of the rates have a symmetric Dirichlet prior with this concentration.
TASK_RATE_CONCENTRATION = 1.0

# --- The background ---

# The prior of ln(D·v₀). Times the mean diagonal of Σ, D·v₀ is the variance that the background
# explains. The prior is cut off at ``Hierarchy.max_background_variance``.
BACKGROUND_PRIOR = Hyperprior(-3.0, 2.0)

# --- Annotations ---

# The slope of a standardised annotation is Student-t, with these degrees of freedom and this
# scale. The narrow peak makes a useless annotation cost little, and the tails allow a strong one.
SLOPE_DOF = 2.0
SLOPE_SCALE = 0.15

# --- The graphical lasso ---

# The penalty on an off-diagonal entry x of an inverse correlation matrix is ln(1 + |x|/LINK_SCALE).
LINK_SCALE = 0.01

# The graphical lasso gives Σ only its correlations. This is the prior of the logarithm of each
# task's standard deviation.
TASK_STD_PRIOR = Hyperprior(0.0, 0.5)
