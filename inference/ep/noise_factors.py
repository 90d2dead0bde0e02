"""Noise that the tasks share: a cell's likelihood sees η = f + L_p·z, with z ~ N(0, I) in each row.

Given a row's sites τ, its factors have the covariance Q = (I + LᵀTL)⁻¹, and at a fixed point the
mean Lᵀg, for the cells' slopes g. With z integrated out, the row's fits have the precision
Λ = T − TLQLᵀT. Ψ = LLᵀ + diag(d), where d is each task's *own* noise variance.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace, outer
from ...models._constants import FACTOR_RATE, FACTOR_SHAPE, MOST_NOISE_FACTORS
from ...models._likelihoods.tasks import TaskLikelihoods
from . import tuning


class RowFactors(NamedTuple):
    """What a batch of rows keeps from one iteration to the next."""

    mean: Array  # of z, n×r
    cavity_variance: Array  # of L_p·z without the cell's own site, n×P


class FactorSums(NamedTuple):
    """Over the rows."""

    slope: Array  # of ln Z in L, at the weights' means: P×r
    information: Array  # Σ Λ_pp z̄z̄ᵀ, (P, r, r)
    own_slope: Array  # of ln Z in d, (P,)
    precision: Array | None  # Σ Λ, P×P, if all tasks are Gaussian


def sharing_tasks(likelihoods: TaskLikelihoods) -> np.ndarray:
    """The tasks that load on the factors, (P,). Classes, which exclude each other, do not."""
    return ~likelihoods.is_class & ((~likelihoods.is_class).sum() > 1)


def _outer(rows: Array) -> Array:
    return outer(rows).reshape(len(rows), -1)


def update_factors(
    old: RowFactors, loadings: Array, gradient: Array, precision: Array, is_unbounded: np.ndarray
) -> tuple[RowFactors, Array]:
    """A Newton step for each row's z, and its Q, (n, r, r).

    It is shortened where it would move a count's rate far.
    """
    xp, (n_rows, rank), pairs = namespace(gradient), old.mean.shape, _outer(loadings)
    covariance = xp.linalg.inv(xp.eye(rank) + (precision @ pairs).reshape(n_rows, rank, rank))
    move = (covariance @ (gradient @ loadings - old.mean)[..., None])[..., 0]
    if is_unbounded.any():
        farthest = xp.abs(move @ loadings[is_unbounded].T).max(1, keepdims=True)
        move = move / xp.maximum(farthest / tuning.LONGEST_FACTOR_STEP, 1)
    variance = covariance.reshape(n_rows, -1) @ pairs.T
    cavity_variance = variance / (1 - precision * variance).clip(1e-14)
    return RowFactors(old.mean + move, cavity_variance), covariance


def factor_sums(
    factors: RowFactors,
    covariance: Array,
    loadings: Array,
    gradient: Array,
    precision: Array,
    cavity_variance: Array,
    sample_weights: Array,
    is_gaussian: bool,
) -> FactorSums:
    """The slopes are Σ (g z̄ᵀ − TLQ) in L, and Σ (g² − τ/(1 + τv))/2 in d."""
    xp, (n_tasks, rank), z = namespace(gradient), loadings.shape, factors.mean
    counted = precision * sample_weights[:, None]
    marginal = counted / (1 + precision * factors.cavity_variance)
    of_covariance = (counted.T @ covariance.reshape(len(z), -1)).reshape(n_tasks, rank, rank)
    summed = None
    if is_gaussian:
        half = xp.linalg.cholesky(covariance).mT @ loadings.T
        half = (half * (precision * sample_weights[:, None] ** 0.5)[:, None]).reshape(-1, n_tasks)
        summed = xp.diag(counted.sum(0) + 1e-12) - half.T @ half
    return FactorSums(
        slope=gradient.T @ (z * sample_weights[:, None])
        - (of_covariance @ loadings[..., None])[..., 0],
        information=(marginal.T @ _outer(z)).reshape(n_tasks, rank, rank),
        own_slope=sample_weights
        @ (gradient**2 - precision / (1 + precision * cavity_variance))
        / 2,
        precision=summed,
    )


def update_loadings(
    old: Array,
    last_move: Array,
    own: Array,
    sums: FactorSums,
    forward: Array,
    leverages: Array,
    total: Scalar,
    step: Array,
    likelihoods: TaskLikelihoods,
) -> Array:
    """A step of Fisher's scoring for each task's row of L, and one for the factors' sizes.

    The fit has taken the part ``leverages`` of each rotated task's residuals, which is put back.
    Principal axis k of L/√d has the prior precision a_k, at its mean. Where the data determine even
    the rarest task's loading, a_k is lowered, or the mode would lie far under the posterior's mass.
    They never do a count's, whose dispersion can stand in for it. A label's d is 1 − |L_p|². A
    factor that has vanished is held at a tiny size, from which it can grow again.
    """
    xp, (n_tasks, rank) = namespace(old), old.shape
    is_held, own = likelihoods.has_unit_noise[:, None], own[:, None]
    squares, axes = xp.linalg.eigh(old.T @ (old / own))
    old, a = old @ axes, (FACTOR_SHAPE + n_tasks / 2) / (FACTOR_RATE + squares / 2)
    information = axes.T @ sums.information @ axes
    of_data = xp.einsum(
        "pkk,pa->pk", information, own * ~likelihoods.has_varying_curvature[:, None]
    ).min(0)
    a = a * (1 - (of_data / (of_data + a)) ** 2 * n_tasks / (n_tasks + 2 * FACTOR_SHAPE))
    rotated, of_prior = forward @ old, (a * old**2).sum(1, keepdims=True) / own**2
    slope = sums.slope @ axes + total * forward.T @ (leverages[:, None] * rotated) - a * old / own
    slope = slope - is_held * old * (2 * sums.own_slope[:, None] + of_prior)
    pulls = forward.T @ rotated
    information = information + total * _outer(pulls).reshape(n_tasks, rank, rank)
    information = information + (a / own + is_held * of_prior)[..., None] * np.eye(rank)
    move = xp.linalg.solve(information, slope[..., None])[..., 0]

    def as_d_changes(change: Array) -> Array:
        return change - is_held * old * (old * change).sum(1, keepdims=True)

    sizes, stiffness = old.T @ as_d_changes(slope), 2 * total + xp.outer(squares, a)
    move = as_d_changes(move + old @ ((sizes + sizes.T) / (stiffness + stiffness.T)))
    longest = tuning.LONGEST_LOADING_STEP**2 * (own + (old**2).sum(1, keepdims=True))
    move = step[:, None] * move / xp.maximum((move**2).sum(1, keepdims=True) / longest, 1) ** 0.5
    momentum = xp.minimum(
        1 - (own / (own + (old**2).sum(1, keepdims=True))).mean(), tuning.MOST_MOMENTUM
    )
    new = old + (1 - momentum) * move + momentum * last_move @ axes
    most = 1 - xp.maximum(own / 2, tuning.LEAST_OWN_NOISE)
    new = new / xp.maximum(is_held * (new**2).sum(1, keepdims=True) / most, 1) ** 0.5
    new = new * sharing_tasks(likelihoods)[:, None]
    return (
        new * xp.maximum(tuning.LEAST_FACTOR / ((new**2 / own).sum(0) + 1e-300) ** 0.5, 1) @ axes.T
    )


def first_loadings(products: np.ndarray, n_rows: Scalar, site_noise: Array, noise: Array) -> Array:
    """From the products of residuals: the principal components of their correlations that chance
    would not give, and a few tiny ones.

    A rare task's residuals correlate more than in proportion to its loadings, so its wide sites are
    not taken at their word.
    """
    values, vectors = np.linalg.eigh(correlation_of(products + 1e-9 * np.eye(len(products))))
    is_clear = values[::-1] > (1 + np.sqrt(len(values) / n_rows)) ** 2
    rank = min(is_clear.sum() + tuning.SPARE_FACTORS, len(values) - 1, MOST_NOISE_FACTORS)
    sizes = np.where(is_clear, values[::-1] - 1, tuning.LEAST_FACTOR**2)[:rank]
    loadings = vectors[:, ::-1][:, :rank] * np.sqrt(
        np.outer(np.minimum(site_noise, 2 * noise), sizes)
    )
    excess = (loadings**2).sum(1) / noise / tuning.MOST_FIRST_SHARE
    return loadings / np.maximum(excess, 1)[:, None] ** 0.5
