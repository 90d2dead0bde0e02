"""The factors of VI's q (eq. 9) above W, as plain records. Groups are in solver order.

Matrix normals are written MN(mean, covariance of rows, covariance of columns).
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Blocks, inverse, log_root_determinant, special
from ...models.priors import GigParameters

type Draws = dict[str, np.ndarray]
"""By the name of the site, each (chain, draw, ...)."""


class QLatent(NamedTuple):
    """q(Z | W) = MN(M_Z + H(W − M_W), S_Z, A_Z⁻¹). The paper's guide has H = 0."""

    mean: Array  # M_Z, K×D
    gain: Array  # H, K×P
    covariance: Array  # S_Z, K×K
    roots: Blocks  # of A_Z⁻¹, where A_Z is the A that this factor was built with


class QLoadings(NamedTuple):
    """q(V) = MN(M_V, C, S_V), where C is I unless the noise is correlated."""

    mean: Array  # P×K
    covariance: Array  # K×K


class QGamma(NamedTuple):
    """q(γ_i) = GIG(ω_i, χ_i, φ_i), each (Q,). ``chi`` is None where the prior's is a plain zero."""

    omega: Array
    chi: Array | None
    phi: Array

    def parameters(self) -> GigParameters:
        return self.omega, 0 if self.chi is None else self.chi, self.phi


class QGammaTable(NamedTuple):
    """q(γ_i) under a prior without closed forms: uniform in ln γ within each of many cells."""

    edges: Array  # in ln γ, (1 + cells, Q)
    masses: Array  # (cells, Q)


class QGroupCovariance(NamedTuple):
    """q(Ω_i) = InverseWishart(ν, RRᵀ) for the groups of one size."""

    dof: Array  # ν
    root: Array  # R, (groups, D_i, D_i)

    @property
    def size(self) -> int:
        return self.root.shape[1]

    def mean_inverse(self) -> Array:
        """⟨Ω⁻¹⟩ = ν (RRᵀ)⁻¹."""
        whiten = inverse(self.root)
        return self.dof * whiten.mT @ whiten

    def mean_log_determinant(self) -> Array:
        """⟨ln|Ω|⟩ = ln|RRᵀ| − D_i ln 2 − Σ_j digamma((ν + 1 − j)/2)."""
        digammas = special(self.dof).digamma((self.dof - np.arange(self.size)) / 2).sum()
        return 2 * log_root_determinant(self.root) - self.size * np.log(2) - digammas


type GroupCovariances = tuple[QGroupCovariance | None, ...]
"""By bucket; None where Ω_i is not learnt under the inverse Wishart."""


class Factors(NamedTuple):
    gamma: QGamma | QGammaTable
    group_covariances: GroupCovariances
    loadings: QLoadings
    latent: QLatent | None  # a default file has none
    noise_correlation: Array | None = None  # C, if it is not I

    @property
    def residual_shape(self) -> Array:
        correlation = self.noise_correlation
        return np.eye(len(self.loadings.mean)) if correlation is None else correlation
