"""These constants tune the sampler. Its priors are the model's, and are not set here."""

# A group's variance lies on a grid of this many points. A group whose variance is lower is off.
N_GRID_POINTS = 96

# --- When the chains stop ---

# The chains agree if no R-hat is above this.
MAX_R_HAT = 1.1
# Nor may an inclusion probability have a larger standard error, from its spread between the chains.
MAX_PIP_ERROR = 0.1
# By default, the chains go on to each of these numbers of draws in turn, until they agree.
CHAIN_LENGTHS = (150, 220, 320, 450, 700, 1000, 1500)
# Chains with an R-hat above this would not come to agree in a few times as many draws.
HOPELESS_R_HAT = 1.5
# So they are given up, once they have made this many draws.
MIN_DRAWS_TO_GIVE_UP = 450

# --- How many draws are stored ---

# Draws with a background are dense, so they are thinned to at most this many weights in all.
MAX_STORED_WEIGHTS = 2e7
# However large the draws are, a chain is thinned further only while it has more than this many.
MIN_DRAWS_TO_THIN = 100

# --- How fast the chains mix. These do not change the distribution that they converge to. ---

# The scan evaluates at least this many groups at once, since most groups stay as they are.
MIN_WINDOW = 64
# It evaluates at most this many at once. An exchange also ranges over this many groups.
MAX_WINDOW = 512
# In each sweep, a group chooses among this many candidate variances for a shared effect.
N_SHARED_CANDIDATES = 2
# At most this many effects are relocated in a sweep, since each costs a pass over all the groups.
MAX_RELOCATIONS = 4
# The weights of at most this many features are drawn jointly.
MAX_BLOCK_SIZE = 256
# A block is smaller if its information matrices would take more multiplications than this.
MAX_BLOCK_WORK = 1e8
# A regrouping chooses among this many splits of an effect.
N_SPLIT_CANDIDATES = 3
# A group with a clear effect gets a trial of its type in at least this proportion of the sweeps.
MIN_TRIAL_PROBABILITY = 0.25
# A mean field can be sure and wrong. So a proposed task set goes against it in each task with at
# least this probability over P.
PROPOSAL_DOUBT = 0.05
# That mean field only proposes, so its last move can have this squared length.
PROPOSAL_TOLERANCE = 0.3

# The Metropolis steps of ln v₀ have these standard deviations. The long steps serve when the data
# say little, and the short steps when they say much.
BACKGROUND_STEP_SIZES = (3.0, 1.0, 0.5, 0.2)
# Σ is drawn given the background only in the rotated rows where the background's variance is more
# than this proportion of the noise's. Elsewhere, the background would only hold Σ where it is.
MIN_BACKGROUND_TO_NOISE = 0.25

# A chain that starts from a fit switches on the groups whose squared z-scores sum to over this.
MIN_INITIAL_Z_SQUARED = 1.0
