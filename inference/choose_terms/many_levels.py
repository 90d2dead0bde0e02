"""This module eliminates the levels of random effects, but for what bears on the rest of the fit.

Let Z hold the levels' indicators, X all the other columns, Ω the information of the rows, and Λ the
prior precisions of the effects u. Given the other weights W, the mixed-model equations

    (ZᵀΩZ + Λ)u = ZᵀΩ(y − XWᵀ)

show that u depends on W only along the columns of (ZᵀΩZ + Λ)⁻¹ZᵀΩX. That matrix is sparse to solve.
So a fit needs only a basis of those columns, and some further directions from which to learn the
variance of the effects. The remainder of u is independent of W. It is held at a draw from its
posterior, since its mean would leave too little noise.

For Gaussian targets and given variances, W then has the posterior that it has with every indicator.
Under other likelihoods, or with missing targets, each task has an Ω of its own. The further
directions then span those tasks' solutions, under the information of a preliminary fit.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ...models._arrays import correlation_of, diagonal
from ..data.batches import Batch
from ..data.encoding import Encoding
from ..data.opening import Opened
from ..data.problem import Problem
from ..data.random_effects import RandomEffectTerm, level_membership
from ..data.rows import Chunk, expanded_chunk, local_rows, row_slices
from ..data.tables import dense_floats
from ..memory import require_memory
from ..posterior.fit import Fit
from ..posterior.terms import term_variance, with_term
from ..selection.working_data import RowScores, fitted_likelihoods, fitted_values, row_scores
from ..start import PreliminaryFits

# Levels are eliminated if that divides their columns by at least this. Otherwise it saves no time.
MIN_REDUCTION = 3
# The first preliminary fit uses the rows of this many levels, with an indicator for each.
_N_INITIAL_LEVELS = 120
# The basis has this many further directions, from which the fit learns the effects' covariance U.
_N_FURTHER_DIRECTIONS = 100
# The basis is made this many times: from that first fit, and then from a fit of all the rows.
_N_ROUNDS = 2

# The tasks differ in Λ. The basis covers them by solving with these multiples of a typical Λ⁻¹...
_VARIANCE_MULTIPLES = (0.2, 1.0, 5.0)
# ...and keeps the directions that make up at least this proportion of a solution's length.
_MIN_SINGULAR_VALUE = 0.05
# It also solves under single tasks' own Ω, up to this many columns in all, which bounds the work.
_MAX_TASK_SOLUTIONS = 400

# The effects of the levels take this many steps of Newton's method.
_N_NEWTON_STEPS = 12
# U is held for this many of those steps, while the effects leave zero.
_N_STEPS_BEFORE_EM = 6
# A step moves an effect by at most this, on the internal scale, so that it cannot overshoot.
_MAX_NEWTON_STEP = 1
# Without one observation, an effect keeps at least this proportion of its posterior precision.
_MIN_CAVITY_PROPORTION = 0.1
# This is added to the initial standard deviations of the effects, so that U can be inverted.
_MIN_EFFECT_STD = 1e-4
# This prevents division by zero, for a level without rows or a task without information.
_TINY = 1e-300


class _Levels(NamedTuple):
    """This gives each level of one term a normal posterior, on the internal scale."""

    design: sparse.csr_array  # Zᵀ, (levels, N)
    prior_covariance: np.ndarray  # U, P×P
    mean: np.ndarray  # given the draws of the other terms, (levels, P)
    variances: np.ndarray  # (levels, P)
    draw: np.ndarray  # (levels, P)
    total_of_means: np.ndarray  # over the steps since U began to move


def _initial_levels(fit: Fit, whole: Chunk, term: RandomEffectTerm) -> _Levels:
    """Start from effects of zero, and from the U of a fit that has any columns for this term."""
    preprocessing = fit.preprocessing
    features = next(
        features
        for candidate, features in preprocessing.encoding.terms_and_features
        if candidate.group == term.group
    )
    variances = term_variance(fit, features) / preprocessing.y_scale**2
    std = np.sqrt(variances)[preprocessing.fitted] + _MIN_EFFECT_STD
    covariance = np.asarray(correlation_of(fit.estimates.task_covariance)) * np.outer(std, std)

    membership = level_membership(term.codes(whole.features), len(term.counts))
    design = sparse.csr_array(membership * term.multipliers(whole.features)[:, 0])
    zeros = np.zeros((len(term.counts), len(std)))
    return _Levels(design, covariance, zeros, zeros + std**2, zeros, zeros)


def _newton_step(
    levels: _Levels,
    scores: RowScores,
    sample_weights: np.ndarray,
    rng: np.random.Generator,
    *,
    learns: bool,
) -> _Levels:
    """Move the effects by Newton's method, and draw them. With ``learns``, U moves by EM."""
    score, information, total_information = scores
    # Each level's P×P information is the total, rescaled by the level's part in each task.
    roots = np.sqrt(levels.design**2 * sample_weights @ information)
    task_totals = sample_weights @ information + _TINY
    pattern = total_information / np.sqrt(np.outer(task_totals, task_totals))
    level_information = pattern * roots[:, :, None] * roots[:, None]

    prior_precision = np.linalg.inv(levels.prior_covariance)
    covariance = np.linalg.inv(prior_precision + level_information)
    gradient = levels.design * sample_weights @ score - levels.mean @ prior_precision
    mean = levels.mean + np.matvec(covariance, gradient).clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
    draw = mean + np.matvec(np.linalg.cholesky(covariance), rng.normal(size=mean.shape))
    levels = levels._replace(mean=mean, variances=np.asarray(diagonal(covariance)), draw=draw)
    if not learns:
        return levels
    return levels._replace(
        prior_covariance=mean.T @ mean / len(mean) + covariance.mean(0),
        total_of_means=levels.total_of_means + mean,
    )


def _level_posteriors(
    problem: Problem, fit: Fit, batch: Batch, initial: list[_Levels]
) -> tuple[list[_Levels], np.ndarray]:
    """Update each term in turn, given the others' draws. Also give the rows' information, N×P.

    The offsets of ``batch`` are the linear predictor without these terms.
    """
    likelihoods = fitted_likelihoods(problem, fit)
    rng = np.random.default_rng(0)
    terms = list(initial)
    offsets = np.asarray(batch.offsets)
    sample_weights = np.asarray(batch.sample_weights)
    information = np.zeros_like(offsets)
    for step in range(_N_NEWTON_STEPS):
        for k, levels in enumerate(terms):
            from_others = sum(other.design.T @ other.draw for other in terms if other is not levels)
            predictor = offsets + from_others + levels.design.T @ levels.mean
            variance = levels.design.T**2 @ levels.variances
            cavity_variance = variance / (1 - variance * information).clip(_MIN_CAVITY_PROPORTION)
            estimates = fit.estimates._replace(fit_variance=cavity_variance)
            scores = row_scores(batch, predictor, estimates, likelihoods)
            information = scores.information
            learns = step >= _N_STEPS_BEFORE_EM
            terms[k] = _newton_step(levels, scores, sample_weights, rng, learns=learns)
    return terms, information


def _encoding_without(encoding: Encoding, terms: list[RandomEffectTerm]) -> Encoding:
    """Make the columns of these terms zero, and take away their held effects."""
    groups = {term.group for term in terms}
    for term, _ in encoding.terms_of(RandomEffectTerm):
        if term.group in groups:
            zeros = np.zeros((len(term.counts), term.width))
            encoding = with_term(encoding, dataclasses.replace(term, basis=zeros, effects=None))
    return encoding


def _other_columns(
    fit: Fit, whole: Chunk, terms: list[RandomEffectTerm]
) -> tuple[Batch, np.ndarray]:
    """Apply a fit to all the rows, without these terms.

    Return a batch whose offsets are the linear predictor, and the fit's other standardised columns
    with a constant. Their missing values are at the mean.
    """
    preprocessing = fit.preprocessing
    encoding = _encoding_without(preprocessing.encoding, terms)
    is_other = np.ones(len(preprocessing.x_mean), bool)
    for term, features in encoding.terms_and_features:
        is_other[features] = all(term.group != left_out.group for left_out in terms)

    columns, targets, predictors = [], [], []
    for rows in row_slices(len(whole.targets), len(is_other)):
        chunk = expanded_chunk(encoding, whole.take(rows))
        filled = dense_floats(chunk.features)
        filled = np.where(np.isfinite(filled), filled, preprocessing.x_mean)
        columns.append(((filled - preprocessing.x_mean) * preprocessing.x_factor)[:, is_other])
        targets.append(preprocessing.internal_targets(chunk.targets))
        predictors.append(fitted_values(fit, chunk._replace(features=filled)))

    no_columns = np.zeros((len(whole.targets), 0))
    batch = Batch(
        no_columns, no_columns, np.vstack(targets), whole.sample_weights, np.vstack(predictors)
    )
    return batch, np.column_stack([np.vstack(columns), np.ones(len(whole.targets))])


def _solutions(
    terms: list[_Levels], columns: np.ndarray, row_weights: np.ndarray, variances: np.ndarray
) -> list[np.ndarray]:
    """Give each term its part of (ZᵀΩZ + Λ)⁻¹ZᵀΩX, with the columns scaled to length 1.

    Ω is the diagonal matrix of ``row_weights``, and Λ⁻¹ holds each term's entry of ``variances``.
    """
    design = sparse.vstack([levels.design for levels in terms], format="csr")
    weighted = design * row_weights
    sizes = [len(levels.mean) for levels in terms]
    precision = weighted @ design.T + sparse.diags_array(1 / np.repeat(variances, sizes))
    solutions = splu(sparse.csc_array(precision)).solve(weighted @ columns)
    by_term = np.split(solutions, np.cumsum(sizes)[:-1])
    return [part / (np.linalg.norm(part, axis=0) + _TINY) for part in by_term]


def _leading_directions(columns: np.ndarray) -> np.ndarray:
    """Give an orthonormal basis that nearly spans these columns, longest direction first."""
    squared_lengths, vectors = np.linalg.eigh(columns.T @ columns)
    kept = np.flatnonzero(squared_lengths > _MIN_SINGULAR_VALUE**2)[::-1]
    return columns @ (vectors[:, kept] / np.sqrt(squared_lengths[kept]))


def _basis(common: np.ndarray, by_task: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Span the ``common`` solutions, and further directions in which the effects are typical.

    The further directions span as much as they can of the tasks' own solutions, and are otherwise
    random. They are orthogonal to the mean effects, but for a tilt that gives them exactly their
    share of the effects' sum of squares. The tasks' own solutions would hold far more than that
    share, as a count's information depends on its effect.
    """
    coupled = _leading_directions(common)
    n_levels, n_coupled = coupled.shape
    n_free = n_levels - n_coupled
    n_directions = min(_N_FURTHER_DIRECTIONS, n_free // 2)
    remainder = mean - coupled @ (coupled.T @ mean)
    along_mean = np.linalg.svd(remainder, full_matrices=False)[0][:, :n_directions]
    n_tilted = along_mean.shape[1]

    taken = np.hstack([coupled, along_mean])
    of_tasks = _leading_directions(by_task - taken @ (taken.T @ by_task))
    random = np.random.default_rng(0).normal(size=(n_levels, n_directions))
    # The tilted directions come first, and are random so that the tilt spoils no solution.
    candidates = np.hstack([random[:, :n_tilted], of_tasks, random[:, n_tilted:]])
    orthonormal, _ = np.linalg.qr(np.hstack([taken, candidates[:, :n_directions]]))
    along_mean, directions = np.hsplit(orthonormal[:, n_coupled:], [n_tilted])
    share = n_directions / max(n_free, 1)
    tilted = np.sqrt(share) * along_mean + np.sqrt(1 - share) * directions[:, :n_tilted]
    return np.hstack([coupled, tilted, directions[:, n_tilted:]])


def _bases(
    terms: list[_Levels], columns: np.ndarray, information: np.ndarray, sample_weights: np.ndarray
) -> list[np.ndarray]:
    """Make each term's basis. ``information`` is that of each observation, N×P."""
    task_information = sample_weights @ information / sample_weights.sum() + _TINY
    row_weights = sample_weights[:, None] * information / task_information
    ratios = np.array([np.diag(levels.prior_covariance) * task_information for levels in terms])

    common = [
        _solutions(terms, columns, sample_weights, multiple * ratios.mean(1))
        for multiple in _VARIANCE_MULTIPLES
    ]
    by_task = [_solutions(terms, columns, row_weights.mean(1), ratios.mean(1))]
    for task in range(min(len(task_information), _MAX_TASK_SOLUTIONS // columns.shape[1])):
        by_task.append(_solutions(terms, columns, row_weights[:, task], ratios[:, task]))
    return [
        _basis(
            np.hstack([solutions[k] for solutions in common]),
            np.hstack([solutions[k] for solutions in by_task]),
            levels.mean,
        )
        for k, levels in enumerate(terms)
    ]


def _with_bases(
    problem: Problem, fit: Fit, whole: Chunk, terms: list[RandomEffectTerm]
) -> list[RandomEffectTerm]:
    """Give these terms their bases and their held effects.

    The fit must have the same terms, but it may have any columns for these.
    """
    preprocessing = fit.preprocessing
    batch, columns = _other_columns(fit, whole, terms)
    initial = [_initial_levels(fit, whole, term) for term in terms]
    posteriors, information = _level_posteriors(problem, fit, batch, initial)
    bases = _bases(posteriors, columns, information, np.asarray(batch.sample_weights))

    def remainder_in_user_units(effects: np.ndarray, basis: np.ndarray) -> np.ndarray:
        remainder = effects - basis @ (basis.T @ effects)
        return preprocessing.all_tasks(remainder) * preprocessing.y_scale

    eliminated = []
    for term, levels, basis in zip(terms, posteriors, bases, strict=True):
        expected = levels.total_of_means / (_N_NEWTON_STEPS - _N_STEPS_BEFORE_EM)
        eliminated.append(
            dataclasses.replace(
                term,
                width=basis.shape[1],
                basis=basis,
                effects=remainder_in_user_units(levels.draw, basis),
                expected=remainder_in_user_units(expected, basis),
            )
        )
    return eliminated


def _sample_of_levels(
    terms: list[RandomEffectTerm], whole: Chunk
) -> tuple[list[RandomEffectTerm], Chunk]:
    """Take the rows of some levels of the largest term, and the indicators that they need."""
    largest = max(terms, key=lambda term: term.width)
    observed_levels = np.flatnonzero(largest.counts)
    chosen = np.random.default_rng(0).permutation(observed_levels)[:_N_INITIAL_LEVELS]
    sample = whole.take(np.flatnonzero(np.isin(largest.codes(whole.features), chosen)))

    sampled_terms = []
    for term in terms:
        present = np.unique(term.codes(sample.features).clip(0))
        basis = (np.arange(term.width)[:, None] == present).astype(float)
        sampled_terms.append(dataclasses.replace(term, width=len(present), basis=basis))
    return sampled_terms, sample


def _terms_to_eliminate(encoding: Encoding) -> list[RandomEffectTerm]:
    """List the largest terms, as far as each has many more levels than its basis would have.

    Levels with a known covariance are not independent, and so are never eliminated.
    """
    terms = [term for term, _ in encoding.terms_of(RandomEffectTerm) if term.basis is None]
    terms.sort(key=lambda term: term.width, reverse=True)
    while terms:
        n_other_columns = len(encoding.features) - sum(term.width for term in terms)
        if terms[-1].width >= MIN_REDUCTION * (n_other_columns + _N_FURTHER_DIRECTIONS):
            break
        terms.pop()
    return terms


def _with_terms(encoding: Encoding, terms: list[RandomEffectTerm]) -> Encoding:
    for term in terms:
        encoding = with_term(encoding, term)
    return encoding


def with_fewer_columns(
    opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> Encoding:
    """Eliminate levels wherever that saves time, if the rows are in memory."""
    terms = _terms_to_eliminate(encoding)
    if not terms or opened.whole is None:
        return encoding
    n_levels = sum(term.width for term in terms)
    require_memory(
        4 * n_levels * len(encoding.tasks) ** 2, f"The random effect {terms[0].column!r}"
    )

    fitted_terms, sample = _sample_of_levels(terms, opened.whole)
    rows_to_fit = opened._replace(rows=local_rows(sample), whole=sample)
    for _ in range(_N_ROUNDS):
        problem, fit = preliminary.fit(rows_to_fit.with_terms(_with_terms(encoding, fitted_terms)))
        if not problem.n_tasks:
            break
        fitted_terms = _with_bases(problem, fit, opened.whole, terms)
        rows_to_fit = opened
    return _with_terms(encoding, fitted_terms)
