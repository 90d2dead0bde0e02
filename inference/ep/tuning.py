"""EP's constants. Its priors are the model's; the manual states how it approximates them."""

# These change the approximation.

GRID_POINTS = 40
"""Of a group's variance."""
SLAB_POINTS, TABLE_POINTS = 6, 16
"""Of a task-specific weight's variance, and of the odds of such effects."""
RARE_RATE = 0.1
"""A label whose rarer value has a lower rate has no task-specific effects."""
NEGLIGIBLE_PROBABILITY = 0.01
"""While no group is likelier than this to act on one task, none does, which saves their cost."""
WIDEST_RATIO = 2.0
"""The sites of one class are at most this many times wider or narrower than is typical."""
RESIDUAL_TEST_LEVEL, RIDGE_ERROR, LEAST_ROWS_LEFT = 0.005, 0.92, 0.1
"""A fixed point may be poor if a principal axis of the features predicts a task's residuals at this
level, or if ridge regression cuts them to the second proportion and leaves the third of the rows.
"""
FEW_ROWS, LEAST_NOISE_DOF = 30, 3
"""A task with fewer observations has Student-t predictions, of this many degrees of freedom or
more."""
LEAST_DETERMINED, LEAST_CORRECTION, NARROWEST_CORRECTION = 0.1, 1.2, 0.25
"""Variances are corrected along the axes of which the data determine the first proportion, where
that changes them by the second factor. None is cut to less than the third."""
OVERDISPERSION = 2.0
"""A Poisson task gets a warning if its variance is this many times its mean."""
SPARE_FACTORS, LEAST_FACTOR = 2, 0.01
"""The noise has this many factors beyond those that are clear at the start, and none is smaller."""
LEAST_OWN_NOISE = 0.1
"""Of a label's. Labels that always go together would leave none, and their sites no variance."""

# These change only the path to a fixed point, and where along it a fit stops.

SELECTION_LEVEL, MOST_SELECTED, UNEXPECTED = 0.5, 100, 4.0
"""Forward selection expects the first number of false features, and takes at most the second. It
widens a site for a squared effect of the third times what is expected."""
DAMPING, STALLED_DAMPING = 0.75, 0.5
FEWEST_ITERATIONS, PATIENCE = 5, 10
"""Iterates are averaged once twice the second number of them have not halved the change."""
LARGEST_SWING = 2.0
"""A mean leaves out the iterates whose ⟨W²⟩ is over this many times that of the best."""
LASSO_RAMP = 0.01, 0.01, 0.1, 0.3
"""Of the penalty on Ω_i, in its first steps. At full strength no link could leave zero."""

DIVERGED, GROSS_SLOPE = 10.0, 6.0
"""A label whose slope is over the second is fitted so badly that its fit has not settled."""
LOOSER = 20
"""How many times more than the fits the noise, a likelihood's parameters and a mean of iterates may
move, at convergence."""
SMALLEST_NOISE_UNIT = 1e-3
"""Fits are measured against twice the noise, but at least this much of the target's variance."""
LONGEST_STEP, STEP_GROWTH, MOST_CURVATURE = 0.8, 1.5, 1.5
"""Of the Newton steps that move the pseudo-observations."""

LONGEST_FACTOR_STEP, LONGEST_LOADING_STEP, MOST_FIRST_SHARE = 2.0, 0.3, 0.7
"""A row's factors move a log rate by at most the first, and a task's loadings by the second of its
noise. They start with at most the third of its variance."""

LOADING_DAMPING, MOST_MOMENTUM = 0.8, 0.5
"""The steps of the tasks' loadings overlap, so each is shortened by the first. It is then averaged
with the last one, whose part is the proportion of noise that is shared, up to the second."""

FIRST_FACTOR_STEPS, FRESH_FACTOR_STEPS = 2, 12
"""Newton steps for a row's factors when it is first seen, and if nothing can be kept with it."""

MANY_AXES, AXES_PER_TASK = 256, 8
"""With at least this many axes, and this many for each task, the next two shortcuts are taken. With
as many tasks, and as many for each class, only the leading rotated tasks are found."""
SLACK, MOST_SLACK = 10.0, 0.15
"""The sites keep their scale, and so the eigendecomposition, while its logarithm would move by less
than the first times the last change, and less than the second."""
ROUNDING, LOOSEST = 0.5, 5.0
"""When D > N, the eigendecomposition is in float32 while ε·s/ρ, for the largest s and the least ρ,
is under the first times the last change, taken between 1 and the second times ``tol``."""
