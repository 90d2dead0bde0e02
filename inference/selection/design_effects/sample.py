"""This module takes the rows and the columns from which design effects are estimated."""

import functools
from typing import NamedTuple

import numpy as np

from ...data.copies import count_rows
from ...data.problem import Problem
from ...data.random_effects import RandomEffectTerm
from ...data.rows import Chunk, Rows, joined
from ...posterior.fit import Fit
from ..working_data import fitted_values

# Beside the candidates, this many evenly spaced features stand for all the others.
_N_TYPICAL_FEATURES = 32
# The sample holds about this many values...
_N_SAMPLED_VALUES = 250_000
# ...where a target counts as this many features, because its score takes more work.
_COST_OF_TARGET = 4
# But it has at least the first of these numbers of rows, and at most the second.
_ROW_LIMITS = (2_000, 10_000)
# Its rows are this many unbroken runs, so that it shows any dependence in their order.
_N_RUNS = 4
# Of rows that are not in memory, it reads at most this many.
_MAX_ROWS_READ = 50_000

# Standardised values are clipped at this size, so that outliers decide no distance and no curve.
MAX_STANDARDIZED_VALUE = 3.0

# Sample weights are frequencies if their mean exceeds 1 by more than this.
_ROUNDING = 1e-6


class Sample(NamedTuple):
    """This holds n rows, in their given order, and K of the features."""

    features: np.ndarray  # their positions, (K,)
    is_typical: np.ndarray  # whether each was taken to stand for all features, (K,)
    is_covariate: np.ndarray  # (K,)
    columns: np.ndarray  # standardised, n×K
    targets: np.ndarray  # internal, n×P
    fitted_values: np.ndarray  # n×P
    sample_weights: np.ndarray  # (n,)
    # The factor by which a row's weight multiplies its score. A frequency does not, as it stands
    # for separate observations, each with a score of its own.
    score_weights: np.ndarray
    levels: dict[str, np.ndarray]  # each row's code in each random effect; −1 if it is missing
    proportion: float  # of all the rows


def _choose_features(fit: Fit, is_candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark the features to sample, and those of them that are typical, (D,) each."""
    preprocessing = fit.preprocessing
    group_of_feature = preprocessing.group_of_feature
    is_dense_term = preprocessing.encoding.is_dense_term
    is_eligible = (preprocessing.x_factor > 0) & ~is_dense_term
    is_covariate = group_of_feature < 0

    shrunk = np.flatnonzero(is_eligible & ~is_covariate)
    spaced = np.linspace(0, len(shrunk) - 1, min(len(shrunk), _N_TYPICAL_FEATURES))
    is_typical = np.zeros(len(is_eligible), bool)
    is_typical[shrunk[spaced.round().astype(int)]] = True
    has_candidate = np.isin(group_of_feature, group_of_feature[is_candidate])
    return is_eligible & (is_typical | is_covariate | has_candidate), is_typical


def _join_up_to_limit(first: Chunk, second: Chunk) -> Chunk:
    if len(first.targets) >= _MAX_ROWS_READ:
        return first
    return joined([first, second]).take(slice(_MAX_ROWS_READ))


def _level_codes(terms: dict[str, RandomEffectTerm], inputs: Chunk) -> np.ndarray:
    """Give the code of each row's level in each of these terms, (terms, n)."""
    return np.array([term.codes(inputs.features) for term in terms.values()])


def _rows_and_levels(problem: Problem) -> tuple[Chunk, dict[str, np.ndarray]]:
    """Give the rows that can be read cheaply, and their levels."""
    source = problem.source
    assert source.rows is not None

    def to_read(all_rows: Rows[Chunk]) -> Rows[Chunk]:
        return all_rows if source.summary.n_rows <= _MAX_ROWS_READ else all_rows.cheap_subset()

    rows = source.whole
    if rows is None:
        rows = to_read(source.rows).reduce(Chunk.dense, _join_up_to_limit)
    terms = {term.column: term for term, _ in source.encoding.terms_of(RandomEffectTerm)}
    if not terms:
        return rows, {}
    assert source.inputs is not None
    codes = to_read(source.inputs).reduce(
        functools.partial(_level_codes, terms), lambda *parts: np.hstack(parts)
    )
    return rows, dict(zip(terms, codes[:, : len(rows.targets)], strict=True))


def _runs_of_rows(n_rows: int, n_wanted: int) -> np.ndarray:
    """List the rows of a few evenly spaced runs."""
    run_length = n_wanted // _N_RUNS
    starts = np.linspace(0, n_rows - run_length, _N_RUNS).astype(int)
    return (starts[:, None] + np.arange(run_length)).ravel()


def take_sample(problem: Problem, fit: Fit, is_candidate: np.ndarray) -> Sample:
    """Sample the covariates, the groups with a feature that ``is_candidate`` marks, and a few more.

    A model with random effects keeps all its rows, so that no level is cut in two.
    """
    preprocessing = fit.preprocessing
    is_chosen, is_typical = _choose_features(fit, is_candidate)
    features = np.flatnonzero(is_chosen)

    rows, levels = _rows_and_levels(problem)
    if problem.source.whole is None and problem.source.weight_factor != 1:
        # Rows that are not in memory still have copies to merge.
        distinct = count_rows(rows.features, rows.targets, rows.sample_weights)
        rows = rows.take(distinct.rows)._replace(sample_weights=distinct.weights)
        levels = {name: codes[distinct.rows] for name, codes in levels.items()}
    cost_per_row = len(features) + _COST_OF_TARGET * problem.n_tasks
    n_wanted = int(np.clip(_N_SAMPLED_VALUES // cost_per_row, *_ROW_LIMITS))
    if not levels and len(rows.targets) > n_wanted:
        rows = rows.take(_runs_of_rows(len(rows.targets), n_wanted))

    summary = problem.source.summary
    are_frequencies = summary.total > (1 + _ROUNDING) * summary.n_rows
    sample_weights = np.asarray(rows.sample_weights)
    chunks = rows._replace(features=rows.features[:, features]).split()
    centred = np.vstack([chunk.features for chunk in chunks]) - preprocessing.x_mean[features]
    return Sample(
        features=features,
        is_typical=is_typical[features],
        is_covariate=preprocessing.group_of_feature[features] < 0,
        columns=centred * preprocessing.x_factor[features],
        targets=preprocessing.internal_targets(rows.targets),
        fitted_values=fitted_values(fit, rows),
        sample_weights=sample_weights,
        score_weights=np.ones(len(sample_weights)) if are_frequencies else sample_weights,
        levels=levels,
        proportion=min(sample_weights.sum() / summary.total, 1.0),
    )
