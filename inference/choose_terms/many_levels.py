"""A random effect with thousands of levels, through the levels' means.

Given W, the effect u_g of a level with n_g rows has the mean k_g(ȳ_g − x̄_g Wᵀ), where
k_g = n_g U/(σ² + n_g U). So W and u depend on each other only along the columns of diag(k) X̄. The
fit gets an orthonormal basis B of those, and of some others from which to learn U. The rest of u
says nothing of W, and is held at a draw from its posterior: its mean would leave too little noise.
That is exact for complete Gaussian targets with one k, and nearly so otherwise.
"""

import dataclasses

import numpy as np
from scipy import sparse

from ...models._arrays import correlation_of, diagonal
from ..data.batches import Batch, internal_batch
from ..data.encoding import Encoding
from ..data.opening import Opened
from ..data.problem import Problem
from ..data.rows import expanded_chunk, local_rows, row_slices
from ..data.tables import dense_floats
from ..data.terms import RandomEffect
from ..memory import require_memory
from ..posterior.fit import Fit
from ..posterior.terms import term_variance, with_term
from ..selection.working_data import fitted_likelihoods, row_slopes
from ..start import PreliminaryFits

MOST_INDICATORS = 1000
_FIRST_LEVELS, _FREE_COLUMNS = 300, 200
_ROUNDS, _STEPS = 2, 12


def _level_posteriors(
    problem: Problem, fit: Fit, batch: Batch, members: sparse.csr_array, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean and covariance of each level's effect given the fit's other weights, by Newton's
    method, and U by EM. ``batch`` holds the rest of the linear predictor as its offsets.
    """
    likelihoods = fitted_likelihoods(problem, fit)
    mean, variance = np.zeros((members.shape[0], len(prior))), np.diag(prior)[None]
    weighted, by_row = members * batch.sample_weights, members.T
    for step in range(_STEPS):
        variance = by_row @ np.broadcast_to(variance, mean.shape)
        slope, curvature, total = row_slopes(
            batch,
            batch.offsets + by_row @ mean,
            fit.estimates._replace(fit_variance=variance),
            likelihoods,
        )
        roots, inverse = np.sqrt(weighted @ curvature), np.linalg.inv(prior)
        shape = total / np.sqrt(np.outer(*[(roots**2).sum(0) + 1e-300] * 2))
        covariance = np.linalg.inv(inverse + shape * roots[:, :, None] * roots[:, None])
        move = np.matvec(covariance, weighted @ slope - mean @ inverse)
        mean = mean + move.clip(-1, 1)
        variance = diagonal(covariance)
        if step >= _STEPS // 2:
            prior = mean.T @ mean / len(mean) + covariance.mean(0)
    return mean, covariance, prior


def _reduced(problem: Problem, fit: Fit, opened: Opened, term: RandomEffect) -> RandomEffect:
    """From a fit that has the same terms, with any columns for this one."""
    record, whole, n_levels = fit.preprocessing, opened.whole, len(term.counts)
    assert whole is not None
    ((fitted, own),) = (
        pair for pair in record.encoding.terms_of(RandomEffect) if pair[0].group == term.group
    )
    blank = dataclasses.replace(fitted, basis=np.zeros((n_levels, fitted.width)), effects=None)
    encoding, codes = with_term(record.encoding, blank), term.codes(whole.features)
    members = sparse.eye_array(n_levels + 1, format="csr")[codes][:, :-1].T.tocsr()
    is_other = np.ones(len(record.x_mean), bool)
    is_other[own] = False
    parts, sums = [], np.zeros((n_levels, is_other.sum()))
    for rows in row_slices(len(codes), len(is_other)):
        chunk = expanded_chunk(encoding, whole.take(rows))
        centred = np.nan_to_num(dense_floats(chunk.features) - record.x_mean)[:, is_other]
        sums += members[:, rows] * chunk.sample_weights @ (centred * record.x_factor[is_other])
        batch = internal_batch(record, chunk)
        rest = batch.predictor(*np.hsplit(fit.weights.mean, [batch.features.shape[1]]))
        parts.append((batch.targets, rest))
    targets, rest = map(np.vstack, zip(*parts, strict=True))
    batch = Batch(rest[:, :0], rest[:, :0], targets, whole.sample_weights, rest)

    std = np.sqrt(term_variance(fit, own) / record.y_scale**2)[record.fitted] + 1e-4
    prior = np.asarray(correlation_of(fit.estimates.task_covariance)) * np.outer(std, std)
    mean, covariance, prior = _level_posteriors(problem, fit, batch, members, prior)
    rng = np.random.default_rng(0)
    draw = mean + np.matvec(np.linalg.cholesky(covariance), rng.normal(size=mean.shape))
    shares = 1 - (diagonal(covariance) / np.diag(prior)).mean(1, keepdims=True)  # k
    means = np.column_stack([sums / term.counts[:, None].clip(1e-300), np.ones(n_levels)])
    basis = np.linalg.qr(np.hstack([shares * means, rng.normal(size=(n_levels, _FREE_COLUMNS))]))[0]
    held, expected = (
        record.all_tasks(part - basis @ (basis.T @ part)) * record.y_scale for part in (draw, mean)
    )
    return dataclasses.replace(
        term, width=basis.shape[1], basis=basis, effects=held, expected=expected
    )


def with_fewer_columns(
    opened: Opened, encoding: Encoding, preliminary: PreliminaryFits
) -> Encoding:
    """For the random effect with most levels, if that saves over half of them."""
    terms = [term for term, _ in encoding.terms_of(RandomEffect)]
    if not terms or (term := max(terms, key=lambda term: term.width)).width <= MOST_INDICATORS:
        return encoding
    if opened.whole is None:
        raise ValueError(
            f"The random effect {term.column!r} has {term.width:,} levels, and more than "
            f"{MOST_INDICATORS:,} need the rows in memory."
        )
    if term.width < 2 * (len(encoding.features) - term.width + _FREE_COLUMNS):
        return encoding
    require_memory(4 * term.width * len(encoding.tasks) ** 2, f"The random effect {term.column!r}")
    chosen = np.flatnonzero(term.counts)
    chosen = np.random.default_rng(0).choice(chosen, min(_FIRST_LEVELS, len(chosen)), replace=False)
    basis = (np.arange(term.width)[:, None] == chosen).astype(float)
    latest = dataclasses.replace(term, width=len(chosen), basis=basis)
    some = opened.whole.take(np.flatnonzero(np.isin(term.codes(opened.whole.features), chosen)))
    rows = opened._replace(rows=local_rows(some), whole=some)
    for _ in range(_ROUNDS):
        problem, fit = preliminary.fit(rows.expanded(with_term(encoding, latest)))
        if not problem.n_tasks:
            break
        latest, rows = _reduced(problem, fit, opened, term), opened
    return with_term(encoding, latest)
