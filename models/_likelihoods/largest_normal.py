"""This module computes with the event that one of K independent normals is the largest.

The normals z_k ~ N(m_k, s_k) lie along the last axis. The *winner* y is the largest, and the other
normals are its *rivals*. Given the winner's value u, the rivals are independent. So the probability
of the event is an integral in one dimension, whatever K is:

    Z = ∫ N(u | m_y, s_y) Π_{k≠y} Φ((u − m_k)/√s_k) du

The quadrature's nodes always run along a new first axis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array, namespace, special
from .integrals import normal_rule
from .truncated_normal import LOG_ROOT_2PI, log_ndtr

# The integrand is nearly normal, so a Gauss–Hermite rule at its mode needs only this many nodes.
_N_NODES = 12
# The mode only places the nodes, so this many Newton steps find it well enough...
_MIN_NEWTON_STEPS = 3
# ...with one more whenever K is this many times larger, as the rivals then push the mode further.
_CLASS_RATIO_PER_NEWTON_STEP = 8
# An average over the uncertainty of one rival's term takes this many Gauss–Hermite nodes.
_N_AVERAGING_NODES = 9

# The probabilities of all K winners share one even grid of values of the maximum, of this size.
_N_GRID_POINTS = 40
# The grid reaches this many standard deviations to each side.
_GRID_REACH_IN_STDS = 6.0


class RivalTerms(NamedTuple):
    """These are each rival's ln Φ((u − m)/√s) and its derivatives in u. The winner's are zero."""

    log_probability: Array
    slope: Array
    curvature: Array  # minus the second derivative


def rival_terms(is_winner: Array, gap: Array, std: Array) -> RivalTerms:
    """Compute the terms at the gaps u − m, for rivals with these standard deviations."""
    xp = namespace(is_winner, gap, std)
    margin = gap / std
    log_probability = log_ndtr(margin)
    mills = xp.where(is_winner, 0.0, xp.exp(margin**2 / -2 - LOG_ROOT_2PI - log_probability))
    return RivalTerms(
        log_probability=xp.where(is_winner, 0.0, log_probability),
        slope=mills / std,
        curvature=xp.clip(mills * (mills + margin), 0, 1) / std**2,
    )


def _of_winner(is_winner: Array, values: Array) -> Array:
    """Pick the winner's value, and keep a last axis of length 1."""
    return namespace(is_winner, values).where(is_winner, values, 0.0).sum(-1, keepdims=True)


def _sum_rivals(values: Array) -> Array:
    return values @ np.ones(
        (values.shape[-1], 1), values.dtype
    )  # quicker than a sum, if K is small


def _winner_variance(is_winner: Array, variance: Array) -> Array:
    """Give s_y. A row whose class is missing has no winner, and gets 1 so that it stays finite."""
    return 1 + _of_winner(is_winner, variance - 1)


def _mode_of_residual(
    terms_at: Callable[[Array], RivalTerms], variance: Array, n_classes: int
) -> tuple[Array, Array]:
    """Find the mode of the winner's residual u − m_y, and the curvature there.

    The slope of the log density is convex, so Newton's method rises to the mode from zero.
    """
    residual = 0 * variance
    for _ in range(_MIN_NEWTON_STEPS + int(math.log(n_classes, _CLASS_RATIO_PER_NEWTON_STEP))):
        terms = terms_at(residual)
        curvature = 1 / variance + _sum_rivals(terms.curvature)
        residual = residual + (_sum_rivals(terms.slope) - residual / variance) / curvature
    return residual, curvature


class WinnerPosterior(NamedTuple):
    """This is the distribution of the winner's value u, given that it wins, on some nodes."""

    is_winner: Array  # (..., K)
    log_normalizer: Array  # ln Z, (..., 1)
    weights: Array  # (nodes, ..., 1)
    terms: RivalTerms  # (nodes, ..., K)

    def _average(self, values: Array) -> Array:
        return (self.weights * values).sum(0)

    def _node_scores(self) -> Array:
        """Give the derivatives in m of the rivals' terms, if u moves together with m_y."""
        slope = self.terms.slope
        return namespace(slope).where(self.is_winner, _sum_rivals(slope), -slope)

    def rival_curvatures(self) -> Array:
        """Give the mean curvature of each rival's term, (..., K)."""
        return self._average(self.terms.curvature)

    def score_and_information(self) -> tuple[Array, Array]:
        """Give ∂ ln Z/∂m_k and −∂² ln Z/∂m_k², (..., K) each.

        They are the mean of the score given u, and the mean curvature less that score's variance.
        """
        xp = namespace(self.weights)
        node_scores = self._node_scores()
        score = self._average(node_scores)
        curvatures = self.rival_curvatures()
        curvatures = xp.where(self.is_winner, _sum_rivals(curvatures), curvatures)
        information = curvatures - self._average((node_scores - score) ** 2)
        return score, xp.maximum(information, 0)

    def total_information(self, sample_weights: np.ndarray) -> np.ndarray:
        """Sum −∂² ln Z/∂m∂mᵀ over N rows, K×K. It is singular along a common shift of m."""
        links = (self.is_winner.T * sample_weights) @ self.rival_curvatures()
        links = links + links.T
        node_scores = self._node_scores()
        deviations = node_scores - self._average(node_scores)
        deviations = deviations * np.sqrt(self.weights * sample_weights[:, None])
        deviations = deviations.reshape(-1, len(links))
        return np.asarray(np.diag(links.sum(1)) - links - deviations.T @ deviations)


def _integrate(
    is_winner: Array, terms_at: Callable[[Array], RivalTerms], variance: Array, n_nodes: int
) -> WinnerPosterior:
    """Integrate the rivals' terms over the winner's residual, which has this variance, (..., 1)."""
    mode, curvature = _mode_of_residual(terms_at, variance, is_winner.shape[-1])
    xp = namespace(mode)
    if xp is not np:
        import jax

        # The integral does not depend on where its nodes lie, so a gradient can skip their search.
        mode, curvature = jax.lax.stop_gradient((mode, curvature))
    shape = (n_nodes,) + (1,) * mode.ndim
    nodes, node_weights = (values.reshape(shape) for values in normal_rule(n_nodes))
    residuals = mode + nodes / xp.sqrt(curvature)
    terms = terms_at(residuals)

    # Each node has the ratio of the integrand to the normal density for which the rule is made.
    log_density_ratios = (nodes**2 - residuals**2 / variance - xp.log(variance * curvature)) / 2
    log_masses = np.log(node_weights) + log_density_ratios + _sum_rivals(terms.log_probability)
    largest = log_masses.max(0)
    masses = xp.exp(log_masses - largest)
    total = masses.sum(0)
    return WinnerPosterior(is_winner, largest + xp.log(total), masses / total, terms)


def winner_posterior(
    is_winner: Array, mean: Array, variance: Array, n_nodes: int = _N_NODES
) -> WinnerPosterior:
    """Condition normals with these means and variances on their winner."""
    gaps = _of_winner(is_winner, mean) - mean
    std = variance**0.5

    def terms_at(residual: Array) -> RivalTerms:
        return rival_terms(is_winner, gaps + residual, std)

    winner_variance = _winner_variance(is_winner, variance + 0 * mean)
    return _integrate(is_winner, terms_at, winner_variance, n_nodes)


def expected_log_probability(
    is_winner: Array, mean: Array, mean_variance: Array, variance: Array
) -> Array:
    """Bound ⟨ln Z⟩ from below, (..., 1), if each m_k is normal with the variance ``mean_variance``.

    By Jensen's inequality, the average can be taken inside the integral, in each rival's term.
    """
    gaps = _of_winner(is_winner, mean) - mean
    gap_std = (_of_winner(is_winner, mean_variance) + mean_variance) ** 0.5
    nodes, weights = normal_rule(_N_AVERAGING_NODES)

    def terms_at(residual: Array) -> RivalTerms:
        totals: list[Array | float] = [0.0, 0.0, 0.0]
        for node, weight in zip(nodes, weights, strict=True):
            terms = rival_terms(is_winner, gaps + residual + node * gap_std, variance**0.5)
            totals = [total + weight * term for total, term in zip(totals, terms, strict=True)]
        return RivalTerms(*map(np.asarray, totals))

    winner_variance = _winner_variance(is_winner, variance + 0 * mean)
    return _integrate(is_winner, terms_at, winner_variance, _N_NODES).log_normalizer


def draw_winner(rng: np.random.Generator, is_winner: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Draw the winner's value in each of N rows, (N, 1), if all the variances are 1.

    The sum of the rivals' terms is concave, so it lies under its tangent at the mode. With that
    tangent in its place the density is normal, and serves for rejection sampling.
    """
    winner_mean = _of_winner(is_winner, mean)
    gaps = winner_mean - mean
    std = np.ones(())
    mode, _ = _mode_of_residual(
        lambda residual: rival_terms(is_winner, gaps + residual, std),
        variance=np.ones_like(winner_mean),
        n_classes=mean.shape[1],
    )
    at_mode = rival_terms(is_winner, gaps + mode, std)
    slope = np.asarray(_sum_rivals(at_mode.slope))
    intercept = _sum_rivals(at_mode.log_probability) - slope * mode

    residuals = np.empty_like(slope)
    rows = np.arange(len(mean))
    while len(rows):
        proposal = rng.normal(slope[rows])
        terms = rival_terms(is_winner[rows], gaps[rows] + proposal, std)
        tangent = intercept[rows] + slope[rows] * proposal
        shortfall = (tangent - _sum_rivals(terms.log_probability))[:, 0]
        residuals[rows] = proposal
        rows = rows[shortfall > rng.exponential(size=len(rows))]
    return np.asarray(winner_mean + residuals)


class Maximum(NamedTuple):
    """This is the distribution of the maximum u of the normals, on an even grid."""

    masses: np.ndarray  # Π_k Φ_k(u), scaled so that the probabilities sum to 1, (points, ..., 1)
    slopes: np.ndarray  # r_k, the derivative of ln Φ_k(u), (points, ..., K)

    @classmethod
    def of(cls, mean: Array, variance: Array) -> "Maximum":
        """Lay the grid over the values that the maximum can have."""
        std = np.sqrt(variance)
        low = np.max(mean - _GRID_REACH_IN_STDS * std, axis=-1, keepdims=True)
        high = np.max(mean + _GRID_REACH_IN_STDS * std, axis=-1, keepdims=True)
        margins = (np.linspace(low, high, _N_GRID_POINTS) - mean) / std
        below = special(margins).ndtr(margins)
        slopes = np.exp(margins**2 / -2 - LOG_ROOT_2PI) / (std * below)
        masses = below.prod(-1, keepdims=True)
        return cls(masses / (masses * _sum_rivals(slopes)).sum(0), slopes)

    def probabilities(self) -> np.ndarray:
        """Give the probability that each normal wins, ∫ r_k Π_l Φ_l du, (..., K)."""
        return (self.masses * self.slopes).sum(0)

    def jacobian(self) -> np.ndarray:
        """Give the derivative of each probability in each mean, (..., K, K), which is symmetric.

        Off the diagonal it is −∫ r_k r_l Π Φ du. A common shift changes nothing, so rows sum to 0.
        """
        roots = np.moveaxis(np.sqrt(self.masses) * self.slopes, 0, -1)
        is_diagonal = np.eye(roots.shape[-2], dtype=bool)
        links = np.where(is_diagonal, 0.0, roots @ roots.mT)
        return np.where(is_diagonal, links.sum(-1, keepdims=True), -links)
