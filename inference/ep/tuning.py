"""This module holds the constants that tune EP. The priors themselves belong to the model.

The constants of the first part change the approximation. Those of the second part change only the
path to a fixed point, and where along that path a fit stops.
"""

# ===== The approximation =====

# --- The prior and its sites ---

# A group's variance is either zero or one of this many grid points.
N_GRID_POINTS = 40

# --- The task covariance ---

# An eigenvalue's excess over chance is discounted as if this many more weights had shown none.
EXCESS_PRIOR_COUNT = 2.0
# The usual shrinkage weighs as much, against the one that the data suggest, as this many entries of
# Σ.
USUAL_SHRINKAGE_ENTRIES = 30

# --- The noise ---

# A task with fewer observations than this has Student-t predictions, as its noise is uncertain.
MIN_ROWS_FOR_NORMAL_TAILS = 30
# Those predictions have at least this many degrees of freedom, so that their variance is finite.
MIN_NOISE_DOF = 3

# --- The test for a poor fixed point ---

# A fixed point is in doubt if a principal component of the features predicts a task's residuals at
# this significance level.
RESIDUAL_TEST_LEVEL = 0.005
# It is also in doubt if ridge regression leaves under this proportion of their squared error.
MAX_RIDGE_ERROR = 0.92
# A ridge fit counts only if its residual degrees of freedom are over this proportion of the rows.
MIN_RIDGE_ROWS_LEFT = 0.1

# --- After the last iteration ---

# Variances are corrected only along the eigenvectors that the data determine to this proportion.
MIN_DETERMINED_TO_CORRECT = 0.1
# A correction is stored only if it multiplies or divides a variance by more than this.
MIN_CORRECTION_FACTOR = 1.2
# No correction cuts a variance to less than this proportion.
MIN_CORRECTED_VARIANCE = 0.25
# A Poisson task gets a warning if its variance is over this many times its mean.
MAX_OVERDISPERSION = 2.0

# ===== The path to a fixed point =====

# --- Damping and stopping ---

# A damped quantity moves this proportion of the way to its new value in each iteration.
DAMPING = 0.75
# The proportion is at most this once the changes have begun to grow.
CAUTIOUS_DAMPING = 0.5
# It is halved whenever two means of oscillating iterates disagree, but not to below this. A change
# of ``tol`` then still means that an undamped step would be within the loose tolerance.
MIN_DAMPING = 0.05
# The change in an iteration is judged only from this iteration on, as the first few say little.
MIN_ITERATIONS = 5
# A change of this many standard deviations of the noise means that EP has diverged.
DIVERGENT_CHANGE = 10.0
# At convergence, the noise, a likelihood's parameters, v₀, each Ω_i and a mean of iterates may
# still move by this multiple of ``tol``.
LOOSE_TOLERANCE_FACTOR = 20
# A mean of iterates is not reported while the ELBO of a prior's statements rises by more than this.
MAX_RISE_OF_AVERAGED_GUIDE = 0.1
# Changes are measured against the noise, but against no less than this much of a target's variance.
MIN_CHANGE_UNIT = 1e-3
# A label whose score is over this is fitted so badly that its fitted value cannot have settled.
MAX_SETTLED_SCORE = 6.0
# A second run is abandoned unless it predicts better than the first after this many iterations.
TRIAL_ITERATIONS = 10

# In each iteration, the logarithm of the background's variance takes this many steps.
N_BACKGROUND_STEPS = 5
# It falls by at most this in a step, and rises by at most this in all of them together.
MAX_BACKGROUND_STEP = 1.0

# A task's correlated weights may together move this many times as far as one of them would alone.
MAX_OVERLAP = 1.5
# A label's weight moves the latent values of the rows that inform it by at most about this much...
MAX_LATENT_MOVE = 1.5
# ...unless that is under this proportion of the weight.
MAX_RELATIVE_WEIGHT_MOVE = 0.3

# --- Oscillation ---

# The iterates are averaged once this many of them in a row have not halved the change.
MAX_STALLED_ITERATIONS = 20
# Each mean is taken over a window of this many iterates, and of this many more after each failure.
WINDOW_LENGTH = 10
# The iterates count as swinging if a change is over this many times the smallest so far.
MIN_GROWTH_OF_A_SWING = 2.0
# A mean leaves out the iterates whose ⟨W²⟩ is over this many times that of the best iterate.
MAX_SWING = 2.0

# --- The graphical lasso on each Ω_i ---

# The first steps take these proportions of the penalty. At full strength no link could leave zero.
LASSO_RAMP = (0.01, 0.01, 0.1, 0.3)

# --- The Newton steps of the working response ---

# After the first, a step is at most this proportion of a full Newton step.
MAX_STEP_LENGTH = 0.8
# It is also at most this many times as long as the step before it.
MAX_STEP_GROWTH = 1.5
# The information met along a step counts for at most this multiple of what complete Gaussian
# observations would give. Any more comes from a change in Ψ.
MAX_SECANT_INFORMATION = 1.5

# --- The factors of the noise, and their loadings ---

# A row's factors take this many Newton steps when the row is first seen.
N_FIRST_FACTOR_STEPS = 2
# They take this many where they cannot be kept between iterations, and so start from zero.
N_FRESH_FACTOR_STEPS = 12
# The steps stop once none moves a factor by this much.
FACTOR_TOLERANCE = 0.01
# One such step moves the log rate of a count by at most this.
MAX_FACTOR_STEP = 2.0
# The steps of the tasks' loadings overlap, so each is shortened to this proportion.
LOADING_DAMPING = 0.8
# If noise variances are learnt, the loadings take their first steps under this proportion of their
# prior's precision.
FREE_PRIOR_STRENGTH = 0.01
# The number of those steps is this times D/N, up to a limit.
FREE_STEPS_PER_FEATURE_RATIO = 24
MAX_FREE_STEPS = 12

# --- The shortcuts of a large fit ---

# A shortcut is taken only for the eigendecomposition of a matrix with at least this many rows.
MIN_SIZE_FOR_SHORTCUTS = 256
# The features' matrix also needs this many rows for each task, and the tasks' matrix this many for
# each pool. Otherwise the decomposition is too small a part of the work to matter.
MIN_SIZE_RATIO_FOR_SHORTCUTS = 8
# The sites keep their scale while its logarithm would drift by under this many times the last
# change of the fitted values. The eigendecomposition then stays valid.
MAX_DRIFT_PER_CHANGE = 10.0
# However large that change is, the drift must also be under this.
MAX_DRIFT = 0.15
# A matrix with at least this many rows gets these two looser limits at first...
MIN_SIZE_FOR_LOOSE_DRIFT = 512
LOOSE_DRIFT_PER_CHANGE = 100.0
MAX_LOOSE_DRIFT = 0.4
# ...until a change is under this or under ``tol``. At least two more iterations then follow.
FINISHING_CHANGE = 1e-3
# Float32 is used while its rounding error is under this many times the last change.
MAX_ROUNDING_PER_CHANGE = 0.5
# For that rule, the last change counts as at least ``tol``, and as at most this many times ``tol``.
MAX_TOLERANCES_OF_CHANGE = 5.0
