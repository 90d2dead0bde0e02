"""Prior variants: the mixing density of each group's precision γ, and the prior of Ω.

A hyperparameter given as a number is fixed. One that is left out is learnt by VI and EP, and
gets a weak prior under the samplers. Numbers apply to the standardised data.
"""

from .models.priors import *  # noqa: F403
from .models.priors import __all__ as __all__
