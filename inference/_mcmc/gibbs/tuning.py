"""Every constant of the sampler. Those in the first two parts are stated in the manual."""

# These are priors, and so change the answer.

GRID_POINTS, SMALLEST_SIGNAL, LARGEST_VARIANCE = 96, 0.01, 1e4
"""The grid runs from the second share of the least variance that the data could detect, below which
a group is off, to the third multiple of the variance at which one feature explains all of Y."""
LEAST_SLAB, SLAB_SPREAD = 10.0, 2.0
"""A learnt slab's median variance is at least the first over N. Its log is normal, with the second
as its deviation and as the distance of its centre above that bound."""
ODDS_SPREAD = 2.0
"""Of ln of the odds that a group acts on one task."""
PULL_POINTS, STRONGEST_PULL = 16, 4.0
"""The pull of Ψ towards a diagonal counts as 2 rows at least, and as this many times N at most."""
ROWS_PER_TASK, MOST_FACTORS = 2, 10
"""With fewer rows, or with labels, Ψ is a diagonal plus this many factors."""
FACTOR_PRIOR = 2.0, 0.05
"""The degrees of freedom and the scale of the inverse χ² prior of a factor's share of variance."""

# These decide whether the chains have converged.

LARGEST_R_HAT = 1.1
LARGEST_PIP_ERROR = 0.1
"""Of an inclusion probability: its standard error, by the spread between the chains."""
CHAINS, WARMUP, DRAWS = 4, 48, (150, 220, 320, 450, 700, 1000, 1500)
"""By default each chain goes on to the next number of draws until all agree."""
HOPELESS = 450, 1.5
"""They stop early if R-hat is still over the second after this many."""

# These change only how fast the chains mix.

WINDOW = 32
CANDIDATES = 2
"""Variances that a group chooses among for a shared effect, in each sweep."""
MOST_MOVES = 4
"""Effects that are relocated in a sweep."""
LARGEST_BLOCK = 256
NEAR_COPY = 0.9
"""The correlation at which one-task effects on several features can become one shared effect."""
PLAIN_SHARE = 0.25
"""Of the warm-up, that has a diagonal Ψ and no one-task effects."""
STARTING_Z_SQUARED = 1.0
"""A chain that starts from a fit has the groups on whose weights are this clear there."""
