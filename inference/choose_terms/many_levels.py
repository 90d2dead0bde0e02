"""This module fits a random effect that has thousands of levels, through the levels' means.

Let U be the variance of the effects. Given W, the effect u_g of a level with n_g rows has the mean

    k_g(ȳ_g − x̄_g Wᵀ)        k_g = n_g U/(σ² + n_g U)

So W and u depend on each other only along the columns of diag(k) X̄, where X̄ holds the levels'
means of the features. The fit gets an orthonormal basis of those columns, and of some random ones
from which to learn U. The remainder of u says nothing about W. It is held at a draw from its
posterior, since its mean would leave too little noise.

That is exact for complete Gaussian targets with one k, and nearly so otherwise.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import correlation_of, diagonal
from ..data.batches import Batch, internal_batch
from ..data.encoding import Encoding
from ..data.opening import Opened
from ..data.problem import Problem
from ..data.rows import Chunk, expanded_chunk, local_rows, row_slices
from ..data.tables import dense_floats
from ..data.terms import RandomEffect
from ..memory import require_memory
from ..posterior.fit import Fit
from ..posterior.terms import term_variance, with_term
from ..selection.working_data import fitted_likelihoods, row_scores
from ..start import PreliminaryFits

# Up to this many levels, a fit is quick enough with an indicator for each.
MAX_INDICATORS = 1000
# The first preliminary fit uses the rows of this many levels, with an indicator for each.
_N_INITIAL_LEVELS = 300
# The basis has this many random directions, from which the fit learns U.
_N_RANDOM_COLUMNS = 200
# The basis is made this many times: from that first fit, and then from a fit of all the rows.
_N_ROUNDS = 2

# The effects of the levels take this many steps of Newton's method.
_N_NEWTON_STEPS = 12
# U is held for this many of those steps, while the effects leave zero.
_N_STEPS_BEFORE_EM = 6
# A step moves an effect by at most this, on the internal scale, so that it cannot overshoot.
_MAX_NEWTON_STEP = 1
# This is added to the initial standard deviations of the effects, so that U can be inverted.
_MIN_EFFECT_STD = 1e-4
# This prevents division by zero, for a level without rows or a task without information.
_TINY = 1e-300


class _LevelPosteriors(NamedTuple):
    """This gives each level's effect a normal posterior, on the internal scale."""

    mean: np.ndarray  # (levels, P)
    covariance: np.ndarray  # (levels, P, P)
    prior_covariance: np.ndarray  # U, P×P


def _level_posteriors(
    problem: Problem,
    fit: Fit,
    batch: Batch,
    membership: sparse.csr_array,
    prior_covariance: np.ndarray,
) -> _LevelPosteriors:
    """Find the levels' effects by Newton's method, given the fit's other weights, and U by EM.

    The offsets of ``batch`` are the linear predictor without this random effect. ``membership`` is
    (levels, N), and ``prior_covariance`` is the initial U.
    """
    likelihoods = fitted_likelihoods(problem, fit)
    sum_by_level = membership * batch.sample_weights
    spread_to_rows = membership.T
    n_levels = membership.shape[0]
    mean = np.zeros((n_levels, len(prior_covariance)))
    variances = np.broadcast_to(np.diag(prior_covariance), mean.shape)

    for step in range(_N_NEWTON_STEPS):
        predictor = batch.offsets + spread_to_rows @ mean
        estimates = fit.estimates._replace(fit_variance=spread_to_rows @ variances)
        score, information, total_information = row_scores(batch, predictor, estimates, likelihoods)

        # Each level's P×P information is the total, rescaled by the level's part in each task.
        roots = np.sqrt(sum_by_level @ information)
        task_totals = (roots**2).sum(0) + _TINY
        pattern = total_information / np.sqrt(np.outer(task_totals, task_totals))
        level_information = pattern * roots[:, :, None] * roots[:, None]

        prior_precision = np.linalg.inv(prior_covariance)
        covariance = np.linalg.inv(prior_precision + level_information)
        gradient = sum_by_level @ score - mean @ prior_precision
        mean = mean + np.matvec(covariance, gradient).clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        variances = diagonal(covariance)
        if step >= _N_STEPS_BEFORE_EM:
            prior_covariance = mean.T @ mean / n_levels + covariance.mean(0)
    return _LevelPosteriors(mean, covariance, prior_covariance)


def _membership(term: RandomEffect, whole: Chunk) -> sparse.csr_array:
    """Give the matrix, (levels, N), that has a 1 where a row belongs to a level."""
    # A missing level has the code −1, which picks an extra indicator that is then dropped.
    indicators = sparse.eye_array(len(term.counts) + 1, format="csr")[term.codes(whole.features)]
    return indicators[:, :-1].T.tocsr()


def _pass_without_term(
    fit: Fit, whole: Chunk, membership: sparse.csr_array, term: RandomEffect, features: slice
) -> tuple[Batch, np.ndarray]:
    """Apply a fit to all the rows, without one of its random effects, which has these ``features``.

    Return a batch whose offsets are the linear predictor, and each level's sums of the fit's other
    standardised features.
    """
    preprocessing = fit.preprocessing
    n_levels = len(term.counts)
    zeroed_term = dataclasses.replace(term, basis=np.zeros((n_levels, term.width)), effects=None)
    encoding = with_term(preprocessing.encoding, zeroed_term)
    is_other_feature = np.ones(len(preprocessing.x_mean), bool)
    is_other_feature[features] = False

    feature_sums = np.zeros((n_levels, is_other_feature.sum()))
    targets = []
    predictors = []
    for rows in row_slices(len(whole.targets), len(is_other_feature)):
        chunk = expanded_chunk(encoding, whole.take(rows))
        centered = np.nan_to_num(dense_floats(chunk.features) - preprocessing.x_mean)
        standardized = centered[:, is_other_feature] * preprocessing.x_factor[is_other_feature]
        feature_sums += (membership[:, rows] * chunk.sample_weights) @ standardized

        batch = internal_batch(preprocessing, chunk)
        weights, intercepts = np.hsplit(fit.weights.mean, [batch.features.shape[1]])
        targets.append(batch.targets)
        predictors.append(batch.predictor(weights, intercepts))

    no_columns = np.zeros((len(whole.targets), 0))
    all_rows = Batch(
        features=no_columns,
        intercepts=no_columns,
        targets=np.vstack(targets),
        sample_weights=whole.sample_weights,
        offsets=np.vstack(predictors),
    )
    return all_rows, feature_sums


def _initial_effect_covariance(fit: Fit, features: slice) -> np.ndarray:
    """Estimate U on the internal scale, from a fit in which the effects have these ``features``."""
    preprocessing = fit.preprocessing
    variances = term_variance(fit, features) / preprocessing.y_scale**2
    std = np.sqrt(variances)[preprocessing.fitted] + _MIN_EFFECT_STD
    return np.asarray(correlation_of(fit.estimates.task_covariance)) * np.outer(std, std)


def _with_basis(problem: Problem, fit: Fit, whole: Chunk, term: RandomEffect) -> RandomEffect:
    """Give a random effect its basis and its held effects.

    The fit must have the same terms, but it may have any columns for this one.
    """
    preprocessing = fit.preprocessing
    fitted_term, features = next(
        (candidate, features)
        for candidate, features in preprocessing.encoding.terms_of(RandomEffect)
        if candidate.group == term.group
    )
    membership = _membership(term, whole)
    batch, feature_sums = _pass_without_term(fit, whole, membership, fitted_term, features)
    mean, covariance, prior_covariance = _level_posteriors(
        problem, fit, batch, membership, _initial_effect_covariance(fit, features)
    )
    rng = np.random.default_rng(0)
    draw = mean + np.matvec(np.linalg.cholesky(covariance), rng.normal(size=mean.shape))

    n_levels = len(term.counts)
    k = 1 - (diagonal(covariance) / np.diag(prior_covariance)).mean(1, keepdims=True)
    feature_means = feature_sums / term.counts[:, None].clip(_TINY)
    level_means = np.column_stack([feature_means, np.ones(n_levels)])  # The last is the intercept.
    random_columns = rng.normal(size=(n_levels, _N_RANDOM_COLUMNS))
    basis, _ = np.linalg.qr(np.hstack([k * level_means, random_columns]))

    def remainder_in_user_units(effects: np.ndarray) -> np.ndarray:
        remainder = effects - basis @ (basis.T @ effects)
        return preprocessing.all_tasks(remainder) * preprocessing.y_scale

    return dataclasses.replace(
        term,
        width=basis.shape[1],
        basis=basis,
        effects=remainder_in_user_units(draw),
        expected=remainder_in_user_units(mean),
    )


def _sample_levels(term: RandomEffect, whole: Chunk) -> tuple[RandomEffect, Chunk]:
    """Choose some levels at random. Give a term with just their indicators, and give their rows."""
    observed_levels = np.flatnonzero(term.counts)
    n_chosen = min(_N_INITIAL_LEVELS, len(observed_levels))
    chosen = np.random.default_rng(0).choice(observed_levels, n_chosen, replace=False)
    basis = (np.arange(term.width)[:, None] == chosen).astype(float)
    is_chosen_row = np.isin(term.codes(whole.features), chosen)
    sampled_term = dataclasses.replace(term, width=n_chosen, basis=basis)
    return sampled_term, whole.take(np.flatnonzero(is_chosen_row))


def with_fewer_columns(
    opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> Encoding:
    """Give the largest random effect a basis, if that has under half as many columns."""
    random_effects = [term for term, _ in encoding.terms_of(RandomEffect)]
    if not random_effects:
        return encoding
    largest = max(random_effects, key=lambda term: term.width)
    n_levels = largest.width
    if n_levels <= MAX_INDICATORS:
        return encoding
    if opened.whole is None:
        raise ValueError(
            f"The random effect {largest.column!r} has {n_levels:,} levels, and more than "
            f"{MAX_INDICATORS:,} need the rows in memory."
        )
    n_other_features = len(encoding.features) - n_levels
    if n_levels < 2 * (n_other_features + _N_RANDOM_COLUMNS):
        return encoding
    n_tasks = len(encoding.tasks)
    require_memory(4 * n_levels * n_tasks**2, f"The random effect {largest.column!r}")

    term, sample = _sample_levels(largest, opened.whole)
    rows_to_fit = opened._replace(rows=local_rows(sample), whole=sample)
    for _ in range(_N_ROUNDS):
        problem, fit = preliminary.fit(rows_to_fit.with_terms(with_term(encoding, term)))
        if not problem.n_tasks:
            break
        term = _with_basis(problem, fit, opened.whole, largest)
        rows_to_fit = opened
    return with_term(encoding, term)
