"""The kinds of target: how each arises from its linear predictor, f = wᵀx + μ.

Give ``Model(likelihood=...)`` one of these, or its name, or one per task. A parameter that is left
out is learnt for each task.
"""

from .models.likelihoods import *  # noqa: F403
from .models.likelihoods import __all__ as __all__
