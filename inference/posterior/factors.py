"""This module holds the factors of VI's approximation q (eq. 9) for everything above W.

Groups are in solver order. A matrix normal is written MN(mean, covariance between rows, covariance
between columns), and ⟨·⟩ is an expectation under q. K is the rank of V, and A is the block-diagonal
prior precision between features, whose block i is γ_i Ω_i⁻¹.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Blocks, inverse, log_root_determinant, special
from ...models.priors import GigParameters
from ..numerics.backend import map_arrays

# Draws by the name of their site, each of shape (chain, draw, ...).
type Draws = dict[str, np.ndarray]


class QLatent(NamedTuple):
    """This is q(Z | W) = MN(M_Z + H(W − M_W), S_Z, A_Z⁻¹). The paper's guide has H = 0."""

    mean: Array  # M_Z, K×D
    gain: Array  # H, K×P
    covariance: Array  # S_Z, K×K
    roots: Blocks  # of A_Z⁻¹, where A_Z is the A that this factor was built with


class QLoadings(NamedTuple):
    """This is q(V) = MN(M_V, C, S_V), where C is I unless the noise is correlated."""

    mean: Array  # M_V, P×K
    covariance: Array  # S_V, K×K


class QGamma(NamedTuple):
    """This is q(γ_i) = GIG(ω_i, χ_i, φ_i), a generalised inverse Gaussian for each group."""

    omega: Array  # (Q,)
    chi: Array | None  # (Q,), or None where the prior's χ is a plain zero
    phi: Array  # (Q,)

    def parameters(self) -> GigParameters:
        """Give ω, χ and φ."""
        chi = 0 if self.chi is None else self.chi
        return self.omega, chi, self.phi


class QGammaTable(NamedTuple):
    """This is q(γ_i) under a prior without closed forms: uniform in ln γ within each bin."""

    edges: Array  # of the bins, in ln γ, (1 + bins, Q)
    masses: Array  # (bins, Q)


class QGroupCovariance(NamedTuple):
    """This is q(Ω_i) = InverseWishart(ν, RRᵀ), for the groups of one size D_i."""

    dof: Array  # ν
    root: Array  # R, (groups, D_i, D_i)

    @property
    def size(self) -> int:
        """Give D_i, the number of features in each of these groups."""
        return self.root.shape[1]

    def mean_inverse(self) -> Array:
        """Give ⟨Ω⁻¹⟩ = ν (RRᵀ)⁻¹."""
        inverse_root = inverse(self.root)
        return self.dof * inverse_root.mT @ inverse_root

    def mean_log_determinant(self) -> Array:
        """Give ⟨ln|Ω|⟩ = ln|RRᵀ| − D_i ln 2 − Σ_j digamma((ν + 1 − j)/2), for j from 1 to D_i."""
        digammas = special(self.dof).digamma((self.dof - np.arange(self.size)) / 2)
        return 2 * log_root_determinant(self.root) - self.size * np.log(2) - digammas.sum()


# There is an entry for each batch of groups of one size. It is None where Ω_i is not learnt under
# the inverse Wishart prior.
type GroupCovariances = tuple[QGroupCovariance | None, ...]


def take_covariances(
    covariances: GroupCovariances, batches: dict[int, np.ndarray]
) -> GroupCovariances:
    """Give q(Ω) of only some groups, which are listed by their positions within each batch."""
    return tuple(
        None if q is None else q._replace(root=q.root[batches[batch]])
        for batch, q in enumerate(covariances)
        if batch in batches
    )


class Factors(NamedTuple):
    """These are all the factors above W of the paper's guide, or of the joint guide."""

    gamma: QGamma | QGammaTable
    group_covariances: GroupCovariances
    loadings: QLoadings
    latent: QLatent | None  # a default file has none
    noise_correlation: Array | None = None  # C, if it is not I

    def take(self, groups: np.ndarray, batches: dict[int, np.ndarray]) -> "Factors":
        """Leave out Z, and keep only these groups, which ``batches`` lists again by batch."""
        return self._replace(
            gamma=map_arrays(lambda values: values[..., groups], self.gamma),
            group_covariances=take_covariances(self.group_covariances, batches),
            latent=None,
        )

    @property
    def residual_shape(self) -> Array:
        """Give C, P×P, to which Σ − VVᵀ is proportional."""
        if self.noise_correlation is None:
            return np.eye(len(self.loadings.mean))
        return self.noise_correlation
