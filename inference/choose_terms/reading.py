"""This module reads the user's data, and adds the columns of the terms that a model declares."""

import dataclasses
import functools

import numpy as np

from ...models._model import Model, has_terms
from ...models._random_effects import groupings_of
from ...models.likelihoods import Binomial
from ..data.encoding import Encoding
from ..data.opening import Opened, open_rows
from ..data.outliers import with_limited_leverage
from ..data.rows import Chunk
from ..data.source import Source, source_of, source_of_statistics
from ..data.statistics import Statistics
from ..data.tables import Table, column_at
from ..data.terms import Exposure
from ..numerics.backend import add
from ..start import PreliminaryFits
from .many_levels import with_fewer_columns
from .named_products import product_terms
from .random_effects import random_effect_terms

# In trimming the sample weights, a kernel counts as this many features, as it can fit noise too.
_TYPICAL_KERNEL_COLUMNS = 400

# Sample weights with a mean above this are frequencies. Any others have been scaled to a mean of 1.
_MIN_MEAN_FREQUENCY = 1.5


def _sum_exposures(place: int, chunk: Chunk) -> np.ndarray:
    """Give the weighted sum of a chunk's exposures, and its total sample weight."""
    weights = chunk.sample_weights
    return np.array([weights @ column_at(chunk.features, place), weights.sum()])


def _exposure(model: Model, opened: Opened) -> Exposure | None:
    """Describe any exposure, which is the last of the columns that are set aside."""
    if model.exposure is None:
        return None
    encoding = opened.encoding
    if not (encoding.likelihoods.is_count | encoding.likelihoods.has_row_trials).any():
        raise ValueError(
            "exposure needs a target with the likelihood poisson, negative_binomial, zero_inflated "
            "or binomial."
        )
    place = encoding.n_user_features + len(encoding.aside) - 1
    total_exposure, total_weight = opened.rows.reduce(functools.partial(_sum_exposures, place), add)
    return Exposure(place, mean=float(total_exposure / total_weight))


def _with_random_effects_and_exposure(model: Model, opened: Opened) -> Encoding:
    """Make the terms of the columns that are set aside."""
    groupings = groupings_of(model.random_effects, opened.encoding.columns)
    terms = tuple(term for grouping in groupings for term in random_effect_terms(opened, grouping))
    exposure = _exposure(model, opened)
    likelihoods = tuple(
        Binomial(mean_trials=exposure.mean)
        if exposure and isinstance(likelihood, Binomial) and likelihood.trials is None
        else likelihood
        for likelihood in opened.encoding.declared_likelihoods
    )
    return dataclasses.replace(
        opened.encoding, terms=terms, exposure=exposure, declared_likelihoods=likelihoods
    )


def _sum_by_level(encoding: Encoding, column: int, chunk: Chunk, amounts: np.ndarray) -> np.ndarray:
    """Add up ``amounts``, (k, n), within each level of a column, to give (k, levels)."""
    category = encoding.categories[column]
    if column in encoding.aside:
        codes = column_at(chunk.features, encoding.place_of(column))
        is_known = np.isfinite(codes)
        known_codes = codes[is_known].astype(int)
        n_levels = len(category.levels)
        return np.array(
            [np.bincount(known_codes, amount[is_known], minlength=n_levels) for amount in amounts]
        )

    indicators = chunk.features[:, np.flatnonzero(encoding.column_of_feature == column)]
    known_amounts = np.where(np.isfinite(indicators[:, 0]), amounts, 0.0)
    indicator_sums = known_amounts @ np.nan_to_num(indicators)
    totals = known_amounts.sum(1)
    return np.array(
        [category.by_level(sums, total) for sums, total in zip(indicator_sums, totals, strict=True)]
    )


def _count_levels(encoding: Encoding, chunk: Chunk) -> tuple[np.ndarray, ...]:
    """Give the number of rows and their total weight, (2, levels), for each column with levels."""
    amounts = np.array([np.ones(len(chunk.targets)), chunk.sample_weights])
    return tuple(_sum_by_level(encoding, column, chunk, amounts) for column in encoding.categories)


def _with_level_rows(opened: Opened) -> Opened:
    """Count each level's rows, which decides whether it is saved. Frequencies count as rows."""
    encoding = opened.encoding
    if not encoding.categories:
        return opened
    counts = opened.rows.reduce(functools.partial(_count_levels, encoding), add)
    level_rows: list[tuple[float, ...]] = [()] * len(encoding.columns)
    for column, (n_rows, weights) in zip(encoding.categories, counts, strict=True):
        are_frequencies = weights.sum() > _MIN_MEAN_FREQUENCY * n_rows.sum()
        level_rows[column] = tuple((weights if are_frequencies else n_rows).tolist())
    return opened._replace(encoding=dataclasses.replace(encoding, level_rows=tuple(level_rows)))


def _choose_terms(
    model: Model, opened: Opened, preliminary: PreliminaryFits, takes_offsets: bool
) -> Encoding:
    """Give the encoding with all the model's terms."""
    encoding = _with_random_effects_and_exposure(model, opened)
    products = product_terms(model, opened)
    others = encoding.terms
    if model.dependence or model.smooth:
        from .kernel.terms import dependence_terms, smooth_terms  # loads much of SciPy

        for make_terms in (dependence_terms, smooth_terms):
            so_far = dataclasses.replace(encoding, terms=(*products, *others))
            others = (*make_terms(model, opened, so_far, preliminary), *others)
    encoding = dataclasses.replace(encoding, terms=(*products, *others))
    # A random effect with fewer columns needs offsets, which Gaussian targets can absorb.
    if takes_offsets or encoding.likelihoods.is_conjugate.all():
        encoding = with_fewer_columns(opened, encoding, preliminary)
    return encoding


def read_source(
    model: Model,
    X: Table,
    Y: Table = None,
    sample_weight: Table = None,
    impute: bool = False,
    may_use_gpu: bool = False,
    hints: bool = True,
    takes_offsets: bool = True,
) -> Source:
    """Check, encode and summarise the data.

    A method that ``takes_offsets`` can add them to its linear predictor. Any other method can have
    offsets only for Gaussian targets, from which they are subtracted.
    """
    if isinstance(X, Statistics):
        if Y is not None or sample_weight is not None:
            raise ValueError("Statistics already hold the targets and weights; pass them alone.")
        return source_of_statistics(model, X)

    opened = open_rows(model, X, Y, sample_weight, impute).with_copies_merged()
    opened = _with_level_rows(opened)
    weight_notices: list[str] = []
    if model.background:
        n_kernels = bool(model.smooth) + bool(model.dependence)
        opened, weight_notices = opened.with_trimmed_weights(n_kernels * _TYPICAL_KERNEL_COLUMNS)
    opened, notices = with_limited_leverage(opened)
    preliminary = PreliminaryFits(model)
    if has_terms(model):
        opened = opened.with_terms(_choose_terms(model, opened, preliminary, takes_offsets))
    source = source_of(model, opened, may_use_gpu=may_use_gpu, hints=hints)
    return source._replace(
        notices=(*source.notices, *weight_notices, *notices),
        preliminary_runs=tuple(preliminary.runs),
    )
