"""A prior applied to particular groups. This is how every method reads one.

A prior weight multiplies the odds of inclusion under the spike and slab. For the variance-gamma
and the horseshoes it multiplies the shape and the scale, to which the chance of a large weight is
proportional. Any other prior has no such parameter, and has its variance multiplied.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arrays import Array, Scalar
from ._hyperparameters import is_zero, with_values
from .priors import (
    GigParameters,
    Horseshoe,
    Prior,
    SpikeAndSlab,
    VarianceGamma,
    has_closed_forms,
)

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


class Groups(NamedTuple):
    """All that a prior may know of each group."""

    n_tasks: int
    sizes: Array
    weights: Array | None = None  # ``Model.prior_weights``

    def take(self, groups: np.ndarray) -> "Groups":
        weights = None if self.weights is None else self.weights[groups]
        return Groups(self.n_tasks, self.sizes[groups], weights)

    def distinct(self) -> tuple["Groups", np.ndarray]:
        """One of each kind, and the kind of each group."""
        keys = self.sizes if self.weights is None else np.column_stack([self.sizes, self.weights])
        _, firsts, kinds = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return self.take(firsts), kinds


def gig_parameters(prior: Prior, groups: Groups) -> GigParameters:
    """ω, χ and φ of a prior that has closed forms."""
    (omega, chi, phi), weights = prior.gig(groups.n_tasks, groups.sizes), groups.weights
    if weights is None:
        return omega, chi, phi
    if isinstance(prior, VarianceGamma):
        return omega * weights, chi, phi
    return omega, chi if is_zero(chi) else chi / weights, phi if is_zero(phi) else phi * weights


def precision(prior: Prior, groups: Groups) -> "Distribution":
    """The distribution of γ, given that the group is not zero. Its shape is () or (groups,)."""
    from ._numpyro.precisions import check_precision, divided
    from .distributions import GIG

    if has_closed_forms(prior):
        return GIG(*gig_parameters(prior, groups))
    weights: Any = None if isinstance(prior, SpikeAndSlab) else groups.weights
    if weights is not None and isinstance(prior, Horseshoe):
        prior, weights = with_values(prior, {"scale": prior.scale * weights}), None
    distribution = prior.precision(groups.n_tasks, groups.sizes)
    check_precision(f"{type(prior).__name__}.precision", distribution, groups.sizes.shape)
    return distribution if weights is None else divided(distribution, weights)


def inclusion(prior: Prior, groups: Groups) -> Scalar:
    """The probability that a group is not zero."""
    if not isinstance(prior, SpikeAndSlab):
        return 1.0
    share: Any = prior.inclusion
    if groups.weights is None:
        return share
    return groups.weights * share / (groups.weights * share + 1 - share)
