"""What VI carries between sweeps: the factors of q (eq. 9), and the hyperparameters."""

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
    """The part of a fit that no update changes."""

    prior: Prior
    wishart: InverseWishart | None  # None if no group has an Ω_i
    shapes: tuple[tuple[int, int], ...]  # (groups, size) of each bucket
    is_joint: bool
    noise: str  # one of NOISES
    learns_noise: bool
    learns_tau: bool
    groups: Groups

    @property
    def sizes(self) -> np.ndarray:
        """D_i for each group."""
        return np.asarray(self.groups.sizes)

    def by_bucket(self, per_group: Array) -> list[Array]:
        ends = np.cumsum([n_groups for n_groups, _ in self.shapes])
        return [per_group[end - n : end] for (n, _), end in zip(self.shapes, ends, strict=True)]


class QWeights(NamedTuple):
    mean: Array  # M_W, P×D
    covariance: Covariance


class QTiltedGamma(NamedTuple):
    """q(γ_i) ∝ p(γ_i) γ_i^a exp(−b γ_i), for a prior p without closed forms. Each is (Q,)."""

    power: Array  # a
    rate: Array  # b
    log_normalizer: Array
    mean: Array
    mean_log: Array


class QTargets(NamedTuple):
    """q(Y), through its sufficient statistics. Observed Gaussian cells are constants in it."""

    response: Response  # of ⟨Y⟩
    squares: Array  # Σ_n ⟨y²⟩, (P,)
    entropy: Array


class State(NamedTuple):
    weights: QWeights
    latent: QLatent
    loadings: QLoadings
    intercepts: Intercepts
    gamma: QGamma | QTiltedGamma
    group_covariances: tuple[QGroupCovariance | None, ...]  # by bucket; None where Ω_i = I
    targets: QTargets
    noise: Array  # σ_p²
    noise_correlation: Array | None  # None if the noise is independent
    tau: Array
    prior_point: Array  # the prior's learnt hyperparameters, as a point of their ``SearchSpace``
    wishart_point: Array  # likewise υ and λ
    residual_shape: Array  # W − VZ has the row covariance τ × this: C, or a fixed Σ
    residual_precision: Array  # its inverse
    parameters: Array  # the likelihoods' own

    @property
    def n_tasks(self) -> int:
        return self.loadings.mean.shape[0]

    @property
    def rank(self) -> int:
        return self.loadings.mean.shape[1]

    @property
    def noise_covariance(self) -> Array:
        """Ψ."""
        std, correlation = self.noise**0.5, self.noise_correlation
        return std[:, None] * (np.eye(self.n_tasks) if correlation is None else correlation) * std

    @property
    def weighted_loadings(self) -> Array:
        """C⁻¹M_V."""
        return self.residual_precision @ self.loadings.mean

    @property
    def loadings_gram(self) -> Array:
        """⟨VᵀC⁻¹V⟩ = M_VᵀC⁻¹M_V + P S_V."""
        mean, covariance = self.loadings
        return mean.T @ self.weighted_loadings + self.n_tasks * covariance


def gamma_prior(state: State, settings: Settings, point: Array | None = None) -> GigParameters:
    """ω, χ and φ as they now stand, or at another point of their search."""
    prior = SearchSpace(settings.prior).at(state.prior_point if point is None else point)
    return gig_parameters(prior, settings.groups)


def wishart_parameters(wishart: InverseWishart, point: Array) -> tuple[float, float]:
    """υ and λ at a point of their search."""
    filled = SearchSpace(wishart).at(point)
    assert filled.upsilon is not None and filled.lambda_ is not None  # noqa: PT018
    return filled.upsilon, filled.lambda_
