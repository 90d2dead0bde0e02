"""This module defines what VI carries between sweeps: q (eq. 9) and the hyperparameters."""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Array
from ....models._hierarchy import Groups, gig_parameters
from ....models._search_space import SearchSpace
from ....models.priors import GigParameters, InverseWishart, Prior
from ...data.regression import Intercepts, Response
from ...numerics.solver import Covariance
from ...posterior.factors import QGamma, QGroupCovariance, QLatent, QLoadings


class Settings(NamedTuple):
    """This holds everything about a fit that no update changes."""

    prior: Prior
    wishart: InverseWishart | None  # the prior of the Ω_i; None if no group has one to learn
    shapes: tuple[tuple[int, int], ...]  # (groups, size) of each batch of groups of one size
    is_joint: bool  # whether W and Z share one factor of q
    noise: str  # one of NOISES
    learns_noise: bool
    learns_tau: bool
    groups: Groups

    @property
    def sizes(self) -> np.ndarray:
        """Return D_i for each group, (Q,)."""
        return np.asarray(self.groups.sizes)

    def split_by_size(self, per_group: Array) -> list[Array]:
        """Cut an array with a value for each group into one array for each batch of groups."""
        batches = []
        start = 0
        for n_groups, _ in self.shapes:
            batches.append(per_group[start : start + n_groups])
            start += n_groups
        return batches


class QWeights(NamedTuple):
    """This is the Gaussian q(W)."""

    mean: Array  # M_W, P×D
    covariance: Covariance


class QTiltedGamma(NamedTuple):
    """This is q(γ_i) = p(γ_i) γ_i^a exp(−bγ_i)/c_i, for a prior p without closed forms.

    Each field is (Q,). The last three come from quadrature.
    """

    power: Array  # a
    rate: Array  # b
    log_normalizer: Array  # ln c_i
    mean: Array  # ⟨γ_i⟩
    mean_log: Array  # ⟨ln γ_i⟩


class QTargets(NamedTuple):
    """This holds the sufficient statistics of q(Y). An observed Gaussian target is a constant."""

    response: Response  # of ⟨Y⟩
    squares: Array  # Σ_n ⟨y_np²⟩, (P,)
    entropy: Array  # a scalar


class State(NamedTuple):
    """This holds every factor of q, and every hyperparameter. Each update returns a new state."""

    weights: QWeights
    latent: QLatent
    loadings: QLoadings
    intercepts: Intercepts
    gamma: QGamma | QTiltedGamma
    group_covariances: tuple[QGroupCovariance | None, ...]  # for each batch; None where Ω_i = I
    targets: QTargets
    noise: Array  # σ_p², (P,)
    noise_correlation: Array | None  # P×P; None if the noise is independent
    tau: Array
    prior_point: Array  # the prior's learnt hyperparameters, as a point of their ``SearchSpace``
    wishart_point: Array  # likewise υ and λ
    residual_shape: Array  # C, P×P: W − VZ has the covariance τC between rows
    residual_precision: Array  # C⁻¹
    parameters: Array  # those of the likelihoods

    @property
    def n_tasks(self) -> int:
        return self.loadings.mean.shape[0]

    @property
    def rank(self) -> int:
        return self.loadings.mean.shape[1]

    @property
    def noise_covariance(self) -> Array:
        """Return Ψ, P×P."""
        std = self.noise**0.5
        correlation = self.noise_correlation
        if correlation is None:
            correlation = np.eye(self.n_tasks)
        return std[:, None] * correlation * std

    @property
    def weighted_loadings(self) -> Array:
        """Return C⁻¹M_V, P×K."""
        return self.residual_precision @ self.loadings.mean

    @property
    def loadings_gram(self) -> Array:
        """Return ⟨VᵀC⁻¹V⟩ = M_VᵀC⁻¹M_V + P S_V, K×K."""
        m_v, s_v = self.loadings
        return m_v.T @ self.weighted_loadings + self.n_tasks * s_v


def gamma_prior(state: State, settings: Settings, point: Array | None = None) -> GigParameters:
    """Return the prior's ω, χ and φ at the state's hyperparameters, or at ``point`` if given."""
    if point is None:
        point = state.prior_point
    return gig_parameters(SearchSpace(settings.prior).at(point), settings.groups)


def wishart_parameters(wishart: InverseWishart, point: Array) -> tuple[float, float]:
    """Return υ and λ at a point of their ``SearchSpace``."""
    at_point = SearchSpace(wishart).at(point)
    assert at_point.upsilon is not None
    assert at_point.lambda_ is not None
    return at_point.upsilon, at_point.lambda_
