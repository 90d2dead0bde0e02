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
SLAB_POINTS, SLAB_SMALLEST, SLAB_LARGEST = 8, 2.0, 8.0
"""A one-task weight's variance, over the noise, runs from the second over N to the third."""
SLAB_CENTRES, SLAB_LEAST_CENTRE = 6, 10.0
"""The slab's centres start at the second over N."""
SHARE_POINTS, FEWEST_ONE_TASK_GROUPS, LARGEST_SHARE = 16, 0.01, 0.5
"""η runs from the second over Q to the third, with a density ∝ 1/η²."""
RARE_SHARE = 0.1
"""A label whose rarer value has a smaller share of the rows has no one-task effects."""
NEGLIGIBLE_ONE_TASK = 0.01
"""While no group is likelier than this to act on one task, none does, which saves their cost."""
TASK_PRIOR_EXTRA_COUNT = 1
"""Σ is shrunk towards a diagonal that counts as P + this many features."""
TASK_PRIOR_VARIANCE_SHARE = 0.1
"""That diagonal is proportional to the noise plus this share of each target's variance."""
FEW_OBSERVATIONS, NOISE_PRIOR_COUNT = 10, 1 / 3
"""With labels or gaps, a task gets this count of pseudo-observations, of half its variance, for
each observation that it has fewer than these. They keep its noise from collapsing."""
SITE_CAP, STALLED_SITE_CAP = 4.0, 1.0
"""On a site's variance, as a multiple of the weight's second moment."""
WIDEST_RATIO = 2.0
"""The sites of one class are at most this many times wider or narrower than is typical."""
COPY_CORRELATION = 0.99999
"""Single features that correlate above this are fitted as one."""
TIE_BREAK = 1e-6
"""A fixed Σ has its diagonal raised by up to this share, so that rounding does not choose the
rotation among tasks of equal variance anew in each iteration."""
RESTARTS = ((0.0, 0.75), (0.0, 0.3), (0.1, 0.3), (1.0, 0.3), (20.0, 0.2))
"""The least shape of the prior, and the damping, in each attempt."""
AVERAGED_ITERATIONS, AVERAGE_TOLERANCE = (5, 20), 30
"""Iterates that circle are averaged if two runs of this many agree to this multiple of ``tol``."""
LARGEST_SWING = 2.0
"""The average leaves out an iterate whose ⟨W²⟩ is over this many times the steadiest one's."""
STUCK_LEVEL, STUCK_ERROR, LEAST_ROWS_LEFT = 0.005, 0.92, 0.1
"""A fit may be stuck if an axis of G predicts its residuals at this level, or if ridge cuts a
task's error to the second share and leaves the third share of the rows unused."""
STUCK_DEVIANCE = 10.0
"""The new fit must cut some task's error as far, and by this much in twice the log-likelihood."""
LEAST_DATA_SHARE, LEAST_CORRECTION, NARROWEST_CORRECTION = 0.1, 1.2, 0.25
"""With gaps, variances are corrected along the axes of which the data determine the first share,
where that changes them by the second factor. None is cut to less than the third share."""
FEW_ROWS, FEWEST_POOLED_TASKS, POOL_DOF, LEAST_NOISE_DOF = 30, 4, 4, 3
"""A task with fewer observations is pooled, if there are this many tasks, under a Student-t. Its
predictions have at least the last degrees of freedom."""
FEW_ROWS_LEFT = 5
"""If the fit of such a task leaves fewer rows, the rest are made up from the other tasks' noise."""
OVERDISPERSION = 2.0
"""A Poisson task gets a warning if its variance is this many times its mean."""
CLEAR_Z_SQUARED, NEAR_CORRELATION, NEAR_DEVIANCE = 10.0, 0.8, 20.0
"""A feature with an effect this clear has a near copy if one correlates and fits this well."""

CORRELATION_LEVEL = 0.005
"""Of each of the two tests for correlated residuals."""
SATURATED_SHARE = 0.45
"""A fit that spends this share of the rows on one rotated task may have absorbed noise."""
REASSIGNED_SHARE = 0.9
"""Rotated tasks that spend this share of what the greediest does are then tried as noise."""
FOLDS, SATURATED_MARGIN, SATURATED_DEVIANCE = 3, 0.1, 6.0
"""Of the held-out comparison between a saturated fit and its rival."""

# These change only the path to a fixed point, and where along it a fit stops.

FEWEST_ITERATIONS = 5
PATIENCE, PROGRESS = 20, 0.98
"""A fit circles if this many iterations bring no change below this share of the least before."""
JUMP, JUMPING_SHARE, JUMPING_PROGRESS = 1.1, 0.2, 0.5
"""If the change grows this much in this share of them, the third takes the place of that."""
TRAVEL, LEGS = 0.5, 8
"""A fit does not circle if a hyperparameter's logarithm has moved by the first since the steadiest
iterate. It is given the second number of such stretches."""
DIVERGED = 10.0
"""A change above this ends an attempt."""
BURST, BURST_GROWTH, BURST_EFFECTS = 0.3, 4.0, 10
"""So does one above the first and this many times the least, with this many one-task effects."""
PROBE_ITERATIONS = 30
"""The most that a fit gets before the noise is chosen, or within a fold."""
STALLED_ITERATIONS = 2
STALLED_DAMPING = 0.5
STARTING_CROSS_PRODUCT_SHARE = 0.1
"""Of CCᵀ in the first Σ, as Σ ∝ Ψ would leave the rotation of the tasks arbitrary."""
FOLD_TOLERANCE = 3
"""How many times looser the stopping rule is within a fold."""
NOISE_TOLERANCE = 20
"""How many times more a log noise variance may move than a fit, at convergence."""
CORRELATION_TOLERANCE, PARAMETER_TOLERANCE = 5, 10
"""Likewise, the noise correlations, and a likelihood's own parameters."""
INTERPOLATING_SHARE = 0.2
"""With less of the rows left over, the noise counts less and less in the stopping rule."""
SMALLEST_NOISE_UNIT = 1e-3
"""Fits are measured against twice the noise, but at least this share of the target's variance."""

MANY_AXES, AXES_PER_TASK = 256, 8
"""With at least this many axes, and this many for each task, the next two shortcuts are taken."""
SLACK, MOST_SLACK = 10.0, 0.15
"""The sites keep their scale, and so the eigendecomposition, while its logarithm would move by less
than the first times the last change, and less than the second."""
ROUNDING, LOOSEST = 0.5, 5.0
"""When D > N, the eigendecomposition is in float32 while ε·s/ρ, for the largest s and the least ρ,
is under the first times the last change, taken between 1 and the second times ``tol``. Rounding
then moves the fits by about half of that."""
MANY_TASKS, TASKS_PER_CLASS = 256, 8
"""With at least this many tasks, and this many for each class, only the leading ones are found."""
LARGEST_KEPT_BASIS = 2**26
"""One with more cells is dropped from an iterate, and made again for the last."""

SEARCH_INERTIA = 0.25
TRUST_RADIUS, TRUST_GROWTH = 1.0, 1.2
ONE_TASK_GROWTH, STALLED_GROWTH = 2.0, 1.05
"""The most that the number of one-task effects grows by in one iteration."""
LOG_SIZE_BOUND = 100.0
LONGEST_STEP, STEP_GROWTH = 0.8, 1.5
"""Of the Newton steps that move the pseudo-observations."""
STEEP_STEP = 0.5
"""The longest of those that are taken under a task's own curvature."""
SMALLEST_CAVITY_SHARE = 1e-3
"""Of a cell's posterior precision, that is left when its own site is taken out."""
