"""This module lets EP fit a background: a tiny effect of every feature, beside the sparse part.

A rotated weight is then w = w′ + b, where w′ is its sparse part, and its background is
b ~ N(0, u₀), with u₀ = v₀·a_j·e_k. The sites stand in for the prior of the sum, so the linear stage
does not change. Integrating b out of the cavity exp(hw − cw²/2) leaves the cavity of w′:

    c′ = rc        h′ = rh        r = 1/(1 + u₀c)

The tilted distribution of w′ is found from that cavity. Given w′, the weight is N(rw′ + u₀h′, ru₀).
"""

from typing import NamedTuple

from ...models._arrays import Array, Scalar, namespace
from ...models._constants import BACKGROUND_PRIOR
from ..numerics.solver import TaskRotation
from . import tuning
from .linear import Cavity, LinearStage, typical_determination
from .state import Settings

# This keeps the degrees of freedom of constant features from being divided by.
_TINY = 1e-300


class Background(NamedTuple):
    """The background of each rotated weight, in (pools, D) arrays. Without one, u₀ is zero."""

    variance: Array  # u₀
    retained: Array  # r, the proportion of the sparse part that the background does not cancel


class BackgroundScores(NamedTuple):
    """The derivatives of the log marginal likelihood in each background weight, in units of √u₀."""

    score: Array  # P×D
    information: Array  # summed over the features, (pools,)


def integrate_background(
    cavity: Cavity, feature_variances: Array, tasks: TaskRotation, settings: Settings
) -> tuple[Cavity, Background]:
    """Give the cavity of the sparse part. ``feature_variances`` is v₀a, (D,)."""
    c, h = cavity
    variance = tasks.variances[: settings.n_pools, None] * feature_variances
    r = 1 / (1 + variance * c)
    return Cavity(r * c, r[settings.pool_of_task] * h), Background(variance, r)


def background_scores(
    sparse_cavity: Cavity, background: Background, mean: Array, variance: Array, settings: Settings
) -> BackgroundScores:
    """Give √u₀(h′ − c′m) and Σ_j u₀c′(1 − c′V), where the sparse part has the moments m and V."""
    c, h = sparse_cavity
    pool = settings.pool_of_task
    score = (background.variance**0.5)[pool] * (h - c[pool] * mean)
    information = (background.variance * c * (1 - c * variance)).sum(1)
    return BackgroundScores(score, information.clip(0))


def update_background_variance(
    variance: Scalar, scores: BackgroundScores, linear: LinearStage, settings: Settings
) -> Array:
    """Move v₀ towards its posterior mode, as a simple stand-in for the likelihood locates it.

    Twice the derivative in ln v₀ is S − n. Here S = Σ score², and n = Σ information is the number
    of weights that the background takes up. The stand-in has the same derivative. It is the
    likelihood of n/t equal weights, each of which the data determine to the proportion t. If v₀ is
    multiplied by ρ, twice its derivative and twice its Fisher information become

        (S/g − n)·ρ/g    and    n·t·(ρ/g)²,    where g = 1 − t + tρ.

    If the linear stage has d degrees of freedom, and determines the proportions t_j of its
    eigenvectors, then t is (n/d)·Σt_j²/Σt_j. Clear effects add to that, so the move errs on the
    short side.
    """
    xp = namespace(scores.score)
    S = (scores.score**2).sum()
    n = scores.information @ settings.pool_sizes
    d = linear.solution.covariance.degrees_of_freedom().sum()
    t = xp.minimum(n / (d + _TINY) * typical_determination(linear), 1)

    prior_precision = BACKGROUND_PRIOR.std**-2
    explained = variance * scores.score.shape[1] * linear.tasks.mean_variance
    log_ratio_at_centre = BACKGROUND_PRIOR.centre - xp.log(explained)
    log_ratio = 0.0
    for _ in range(tuning.N_BACKGROUND_STEPS):
        ratio = xp.exp(log_ratio)
        g = 1 - t + t * ratio
        likelihood_score = (S / g - n) * ratio / g / 2
        score = likelihood_score + prior_precision * (log_ratio_at_centre - log_ratio)
        # A negative derivative adds to the curvature in ln v₀.
        curvature = n * t * (ratio / g) ** 2 / 2 + prior_precision - xp.minimum(likelihood_score, 0)
        step = xp.maximum(score / curvature, -tuning.MAX_BACKGROUND_STEP)
        log_ratio = xp.minimum(log_ratio + step, tuning.MAX_BACKGROUND_STEP)
    return variance * xp.exp(log_ratio)
