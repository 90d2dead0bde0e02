"""Every constant of EP. Those in the first part are stated in the manual's page on EP."""

# These change the answer: they are priors, or choose between models.

GRID_POINTS = 40
NARROW_WIDTH, FINE_POINTS, FINE_MARGIN = 0.2, 160, 0.5
"""A prior narrower than the first, in ln γ, gets these further points across its mass. They reach
this far beyond it if it is to be learnt."""
SMALLEST_SIGNAL = 0.01
"""The grid starts at this share of the smallest variance that the data could detect."""
LARGEST_VARIANCE = 1e4
"""The grid ends at this multiple of the variance at which one feature would explain all of Y."""
FEWEST_ACTIVE_GROUPS = 0.1
"""A learnt shape stays above this over D; a smaller one would expect no active group at all."""
ON_GRID_COUNT = 1.0
"""The hyperparameters see this many extra groups, known only to lie below the top of the grid."""
TASK_PRIOR_EXTRA_COUNT = 1
"""Σ is shrunk towards a diagonal that counts as P + this many features."""
TASK_PRIOR_VARIANCE_SHARE = 0.1
"""That diagonal is proportional to the noise plus this share of each target's variance."""
FEW_OBSERVATIONS, NOISE_PRIOR_COUNT = 10, 1 / 3
"""With labels or gaps, a task gets this count of pseudo-observations, of half its variance, for
each observation that it has fewer than these. They keep its noise from collapsing."""
SITE_CAP, STALLED_SITE_CAP = 4.0, 1.0
"""On a site's variance, as a multiple of the weight's second moment."""
COPY_CORRELATION = 0.99999
"""Columns that correlate above this have their groups merged."""
TIE_BREAK = 1e-6
"""A fixed Σ has its diagonal raised by up to this share, so that rounding does not choose the
rotation among tasks of equal variance anew in each iteration."""
RESTARTS = ((0.0, 0.75), (0.1, 0.3), (1.0, 0.3), (20.0, 0.2))
"""The least shape of the prior, and the damping, in each attempt."""

FOLDS = 3
RESIDUAL_EXCESS, RESIDUAL_DEVIATIONS = 0.1, 3
"""Residuals correlate if their squared correlations exceed chance by both of these."""
SATURATED_SHARE = 0.45
"""A fit that spends this share of the rows on one rotated task may have absorbed noise."""
REASSIGNED_SHARE = 0.9
"""Rotated tasks that spend this share of what the greediest does are then tried as noise."""
SATURATED_SHARE_WITH_GAPS, SATURATED_OVER_MEDIAN = 0.55, 1.5
AMPLE_ROWS_PER_FEATURE = 10
"""With more, residual correlations are trusted without cross-validation."""
NEGLIGIBLE_DISAGREEMENT = 0.01
"""A mean squared difference between two fits, as a share of the noise variance."""
AFFORDABLE_WORK, PROBE_ITERATIONS = 2e9, 8
"""With gaps and min(N, D)²·D above the first, saturation is judged after this many iterations."""

# These change only the path to a fixed point, and where along it a fit stops.

FEWEST_ITERATIONS = 5
PATIENCE = 20
"""Iterations without a steadier iterate, before a restart."""
STALLED_ITERATIONS = 2
STALLED_DAMPING = 0.5
STARTING_CROSS_PRODUCT_SHARE = 0.1
"""Of CCᵀ in the first Σ, as Σ ∝ Ψ would leave the rotation of the tasks arbitrary."""
FOLD_TOLERANCE = 3
"""How many times looser the stopping rule is within a fold."""
NOISE_TOLERANCE = 20
"""How many times more a log noise variance may move than a fit, at convergence."""
INTERPOLATING_SHARE = 0.2
"""With less of the rows left over, the noise counts less and less in the stopping rule."""
SMALLEST_NOISE_UNIT = 1e-3
"""Fits are measured against twice the noise, but at least this share of the target's variance."""

SEARCH_INERTIA = 0.25
TRUST_RADIUS, TRUST_GROWTH = 1.0, 1.2
LOG_SIZE_BOUND = 100.0
LONGEST_STEP, STEP_GROWTH = 0.8, 1.5
"""Of the Newton steps that move the pseudo-observations."""
SMALLEST_CAVITY_SHARE = 1e-3
"""Of a cell's posterior precision, that is left when its own site is taken out."""
