"""The sampler's constants. Its priors are the model's."""

GRID_POINTS = 96
"""Of a group's variance. Below the grid, a group is off."""

# These decide whether the chains have converged.

LARGEST_R_HAT = 1.1
LARGEST_PIP_ERROR = 0.1
"""Of an inclusion probability: its standard error, by the spread between the chains."""
DRAWS = (150, 220, 320, 450, 700, 1000, 1500)
"""By default each chain goes on to the next number of draws until all agree."""
KEPT_FLOATS, FEWEST_KEPT = 2e7, 100
"""Draws with a background are dense, so they are thinned to the first, or to the second a chain."""

HOPELESS = 450, 1.5
"""They stop early if R-hat is still over the second after this many."""

# These change only how fast the chains mix.

NARROWEST_WINDOW, WIDEST_WINDOW = 16, 512
"""Groups that the pass scores at once. An exchange ranges over as many as the second."""
CANDIDATES = 2
"""Variances that a group chooses among for a shared effect, in each sweep."""
MOST_MOVES = 4
"""Effects that are relocated in a sweep."""
LARGEST_BLOCK, BLOCK_WORK = 256, 1e8
"""Features whose weights are drawn at once, and the most multiplications that this may take."""

BACKGROUND_STEPS = 3.0, 1.0, 0.5, 0.2

INFORMATIVE_GAIN = 0.25
"""Σ is drawn given the background along the axes where that is this many times the noise."""
PLAIN_PROPORTION = 0.25
"""Of the warm-up, that has no task-specific effects."""
STARTING_Z_SQUARED = 1.0
"""A chain that starts from a fit has the groups on whose weights are this clear there."""
