"""This module learns the kernel of the interactions, and tests which features take part in it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, expit

from ....models._structure import INTERACTIONS
from ...data.curves import Curve
from ...data.kernels import Interactions, cosines_and_sines
from . import fourier, marginal_likelihood
from .marginal_likelihood import Kernel, MarginalLikelihood
from .transform import N_KNOTS, tabulated, transformed
from .working_sample import TINY, WorkingSample

# At most this many features can interact.
_MAX_FEATURES = 500
# The search starts from the best of these root mean square distances between rows.
_INITIAL_DISTANCES = np.array([0.7, 1.4, 2.8])
# It can also start from only the inputs whose products explain the residuals at this significance
# level, after Bonferroni's correction.
_PRODUCT_TEST_LEVEL = 0.05
# The other inputs then get inverse length scales that are smaller by this factor.
_RELATIVE_SCALE_OF_OTHERS = 0.05
# That test takes as many rows as this number of multiplications allows.
_MULTIPLICATIONS_FOR_PRODUCTS = 5e10

# A kernel's *gain* is the number of standard errors by which it lowers the leave-one-out error. It
# is fitted if it gains this much, since a missed kernel harms predictions more than a needless one.
_MIN_GAIN_TO_FIT = 1.5
# Its length scales were learnt from the same rows, so it gains up to about 2 where nothing
# interacts. The features are therefore said to interact only if it gains this much.
_MIN_GAIN_TO_REPORT = 2.5
# This much is subtracted from the gain of a kernel that is like white noise. Such a kernel gains
# about one standard error by chance. The second is a safety margin: a kernel of this kind can
# hardly improve predictions, and if it is fitted needlessly, the noise is underestimated.
_CHARGE_FOR_WHITE_NOISE = 2.0
# A kernel that gains more than this has surely found the interactions.
_CLEAR_GAIN = 5.0
# The error is taken over up to this many rows, on which the length scales are then refined.
_MORE_ROWS = 1500

# The features with the longest length scales are left out, as long as together they account for
# less than this proportion of the squared distances.
_NEGLIGIBLE_PROPORTION = 1e-3
# Up to this many columns of X, with the shortest length scales, are tested.
_MAX_TESTED_COLUMNS = 30
# Having learnt a column's length scale flatters it by about this much log-likelihood.
_OPTIMISM = 2.0
# The partial dependences average over about this many values, from a number of rows in this range.
_VALUES_FOR_MAIN_EFFECTS = 30_000
_MIN_ROWS_FOR_MAIN_EFFECTS = 100
# The size of the columns is measured on this many rows.
_ROWS_FOR_SIZE = 300


class Candidates(NamedTuple):
    """These features may interact."""

    places: np.ndarray
    columns: np.ndarray  # the column of X that each comes from
    curves: tuple[Curve, ...]
    curve_variances: np.ndarray

    def leading(self, sample: WorkingSample) -> "Candidates":
        """Keep at most ``_MAX_FEATURES``: any with a clear effect or a curve, and others at random.

        A kernel on the features with the largest faint weights would fit the noise that chose them.
        """
        matters = sample.is_clear[self.places] | np.isin(
            self.places, [c.place for c in self.curves]
        )
        chance = np.random.default_rng(0).random(len(self.places))
        kept = np.sort(np.lexsort([chance, ~matters])[:_MAX_FEATURES])
        return self._replace(places=self.places[kept], columns=self.columns[kept])


class _Search(NamedTuple):
    """This is the result of one search for the kernel."""

    sample: WorkingSample
    # How the evidence of each of the sample's responses is split among the tasks, (responses, P).
    task_proportions: np.ndarray
    likelihood: MarginalLikelihood
    learnt: Kernel  # beside the clear linear effects alone
    kernel: Kernel  # with the same length scales, beside all the linear effects
    gain: float  # in standard errors


def _likelihood_of(
    sample: WorkingSample, z: np.ndarray, candidates: Candidates, n_rows: int
) -> MarginalLikelihood:
    """Set up the marginal likelihood of the first rows, with kernels for the lines and curves.

    Sample weights above 1 are lowered to 1. A row of greater weight is seldom less noisy, so a
    kernel with short length scales would otherwise fit the noise of those rows.
    """
    rows = sample.take(np.arange(min(n_rows, len(z))))
    rows = rows._replace(sample_weights=rows.sample_weights.clip(max=1))
    curves = [
        curve.columns(rows.inputs) * variance**0.5
        for curve, variance in zip(candidates.curves, candidates.curve_variances, strict=True)
    ]
    of_curves = [np.hstack(curves)] if curves else []
    return MarginalLikelihood(rows, z[:n_rows], rows.linear_columns, *of_curves)


def _with_clear_effects_only(sample: WorkingSample) -> WorkingSample:
    """Leave the faint linear effects for the kernel to explain, while its scales are learnt.

    The linear fit has seen these rows, so its faint effects would leave only noise to learn from.
    And features that matter a little by themselves are the likeliest to interact.
    """
    return sample._replace(linear_columns=sample.linear_columns * sample.is_clear)


def _is_in_clear_product(sample: WorkingSample, z: np.ndarray) -> np.ndarray:
    """Mark the inputs whose product with some other input explains the residuals, (inputs,).

    This is a score test over all the tasks, with a variance that is robust to unequal noise.
    """
    n_inputs, n_tasks = z.shape[1], sample.residuals.shape[1]
    rows = slice(int(_MULTIPLICATIONS_FOR_PRODUCTS / (n_inputs**2 * n_tasks)))
    z = np.nan_to_num(z[rows])
    residuals = sample.sample_weights[rows, None] * sample.residuals[rows]
    squared_scores = sum((z.T * of_task @ z) ** 2 for of_task in residuals.T)
    variances = z.T**2 * (residuals**2).mean(1) @ z**2
    p_values = chdtrc(n_tasks, squared_scores / (variances + TINY))
    np.fill_diagonal(p_values, 1)
    n_pairs = n_inputs * (n_inputs - 1) / 2
    return (p_values < _PRODUCT_TEST_LEVEL / n_pairs).any(1)


def _initial_scales(is_in_product: np.ndarray) -> np.ndarray:
    """List the inverse length scales from which the search may start, (starts, inputs).

    From equal scales, it can miss an interaction of two inputs among dozens.
    """
    directions = [np.ones(len(is_in_product))]
    if is_in_product.any():
        directions.append(np.where(is_in_product, 1.0, _RELATIVE_SCALE_OF_OTHERS))
    unit_distances = [direction / np.sqrt(2 * direction @ direction) for direction in directions]
    return np.vstack([np.outer(_INITIAL_DISTANCES, scales) for scales in unit_distances])


def _gain_in_standard_errors(likelihood: MarginalLikelihood, new: Kernel, old: Kernel) -> float:
    """Compare two kernels' squared errors on left-out rows, less Akaike's charge for the scales.

    An outlier looks like a bump to the marginal likelihood, but does not help to predict others.

    Short length scales can also be chosen to link just those pairs of rows that agree by chance.
    So a further charge is made in proportion to n/‖M‖², where M holds the kernel's correlations
    between the n rows. That is 1 if no two rows are correlated, and near 0 for a smooth kernel.
    """
    old_squares = likelihood.left_out_errors(old) ** 2
    new_squares = likelihood.left_out_errors(new) ** 2
    gains = (old_squares - new_squares) @ (1 / (old_squares.mean(0) + TINY))
    charge = 2 * marginal_likelihood.effective_parameters(new.inverse_scales)
    standard_error = gains.std() * len(gains) ** 0.5 + TINY
    likeness_to_noise = len(gains) / (likelihood.correlations(new) ** 2).sum()
    return (gains.sum() - charge) / standard_error - _CHARGE_FOR_WHITE_NOISE * likeness_to_noise


def _relevant_inputs(kernel: Kernel) -> np.ndarray:
    """List the inputs that have more than a negligible part in the distances between rows."""
    relevance = kernel.inverse_scales**2
    by_relevance = np.argsort(relevance)
    is_negligible = relevance[by_relevance].cumsum() < _NEGLIGIBLE_PROPORTION * relevance.sum()
    return np.sort(by_relevance[~is_negligible])


def _null_probabilities(search: _Search, columns: np.ndarray, design_effect: float) -> np.ndarray:
    """Give the probability that each input does not interact, (P, inputs).

    The kernel is compared with the best of three in which a column does not interact: it is left
    out, or it has a kernel to itself, or its values are shuffled. Each column has the prior
    odds 1/columns of interacting.

    No column can be surer to interact than the kernel is to be needed at all. Those odds come from
    its gain in standard errors, and are even at the smallest gain for which it is reported.
    """
    likelihood, kernel = search.likelihood, search.kernel
    max_log_odds = (search.gain**2 - _MIN_GAIN_TO_REPORT**2) / 2
    with_all = likelihood.by_task(kernel, likelihood.correlations(kernel))
    n_tasks = search.task_proportions.shape[1]
    probabilities = np.ones((n_tasks, len(columns)))
    relevance = np.bincount(columns, kernel.inverse_scales**2)
    n_columns = np.count_nonzero(relevance)
    most_relevant = np.argsort(-relevance)[:_MAX_TESTED_COLUMNS]
    for column in np.intersect1d(most_relevant, columns[_relevant_inputs(kernel)]):
        is_own = columns == column
        of_others = likelihood.correlations(kernel, ~is_own)
        alternatives = (
            of_others,
            of_others + likelihood.correlations(kernel, is_own),
            likelihood.with_shuffled_inputs(kernel, is_own),
        )
        without = max((likelihood.by_task(kernel, each) for each in alternatives), key=np.sum)
        by_task = (with_all - without) @ search.task_proportions / design_effect
        in_any_task = max(by_task.sum(), by_task.max() - np.log(n_tasks))
        log_odds = min(in_any_task - _OPTIMISM - np.log(n_columns), max_log_odds)
        by_task[by_task.argmax()] = log_odds
        probabilities[:, is_own] = expit(-by_task.clip(max=log_odds))[:, None]
    return probabilities


def _main_effects(term: Interactions, sample: WorkingSample, z: np.ndarray) -> np.ndarray:
    """Regress the columns' partial dependence on each feature on that feature's line and curve.

    The partial dependence of exp(iωᵀz) on z_j is exp(iω_j z_j) times the rows' mean of
    exp(iωᵀz − iω_j z_j). It is constant if the feature has no part in the kernel. A regression of
    the columns themselves would instead give chance coefficients to such a feature, which its
    weight would then have to undo.
    """
    n_rows = max(_VALUES_FOR_MAIN_EFFECTS // len(term.places), _MIN_ROWS_FOR_MAIN_EFFECTS)
    frequencies = term.fourier.frequencies.astype(np.float32)
    first_rows = np.nan_to_num(z[:n_rows]).astype(np.float32)
    phases = first_rows @ frequencies
    row_weights = sample.sample_weights[:n_rows].astype(np.float32)
    curve_at = {curve.place: curve for curve in term.curves}

    slopes, curve_coefficients = [], []
    for j, place in enumerate(term.places):
        others = row_weights @ cosines_and_sines(phases - first_rows[:, [j]] * frequencies[j])
        of_others = np.dot([1, 1j], others.reshape(2, -1)) / row_weights.sum()
        waves = np.exp(1j * np.outer(term.knot_values[j], frequencies[j])) * of_others

        mean, std, _, _ = term.scaling[:, j]
        knots = term.knots[j]
        x = sample.inputs[:, place]
        nearest_knots = np.searchsorted((knots[1:] + knots[:-1]) / 2, x[np.isfinite(x)])
        counts = np.bincount(nearest_knots, minlength=N_KNOTS)
        predictors = [np.ones(N_KNOTS), (knots - mean) / std]
        if place in curve_at:
            predictors.append(curve_at[place].at(knots))
        regression = _ridge_map(np.column_stack(predictors), counts)
        coefficients = regression[1:] @ np.hstack([waves.real, waves.imag])
        slopes.append(coefficients[:1])
        curve_coefficients.append(coefficients[1:])
    no_constant = np.zeros_like(slopes[0])
    return np.vstack([no_constant, *slopes, *curve_coefficients]) @ term.fourier.basis


def _ridge_map(predictors: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give the matrix that maps a response to its coefficients, under a penalty worth one row."""
    weighted = predictors.T * counts
    penalties = np.where(np.arange(predictors.shape[1]) < 2, TINY, 1.0)
    return np.linalg.solve(weighted @ predictors + np.diag(penalties), weighted)


def _tables_of_transforms(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Give each feature's knots and the transform at them, (2, features, knots)."""
    tables = (np.array(table) for table in map(tabulated, x.T, z.T))
    padded = [np.pad(table, [(0, 0), (0, N_KNOTS - table.shape[1])], "edge") for table in tables]
    return np.stack(padded, axis=1)


def _make_term(
    sample: WorkingSample,
    z: np.ndarray,
    candidates: Candidates,
    kernel: Kernel,
    n_rows: float,
) -> Interactions:
    """Make the term, whose columns have a total variance of 1."""
    kept = _relevant_inputs(kernel)
    places = candidates.places[kept]
    x, z = sample.inputs[:, places], z[:, kept]
    x = np.where(np.isfinite(x), x, np.nan)

    rows = slice(fourier.MAX_ROWS)
    columns, _ = fourier.fourier_columns(
        z[rows], kernel.inverse_scales[kept], kernel.variance * n_rows
    )
    scaling = np.array([np.nanmean(x, 0), np.nanstd(x, 0), np.nanmin(x, 0), np.nanmax(x, 0)])
    knots, knot_values = _tables_of_transforms(x, z)
    curves = tuple(curve for curve in candidates.curves if curve.place in places)
    term = Interactions(
        group="all" + INTERACTIONS,
        places=places,
        scaling=scaling,
        knots=knots,
        knot_values=knot_values,
        fourier=columns,
        curves=curves,
        main_effects=np.zeros(0),
    )
    term = dataclasses.replace(term, main_effects=_main_effects(term, sample, z))
    size = term.columns(sample.inputs[:_ROWS_FOR_SIZE]).var(0).sum() ** 0.5
    return dataclasses.replace(
        term, fourier=fourier.divided(columns, size), main_effects=term.main_effects / size
    )


def _search(
    sample: WorkingSample,
    z: np.ndarray,
    candidates: Candidates,
    is_in_product: np.ndarray,
    task_proportions: np.ndarray,
) -> _Search:
    """Learn a kernel from the first rows, and measure its gain over lines and curves alone."""
    few_rows = marginal_likelihood.MAX_ROWS
    for_scales = _likelihood_of(_with_clear_effects_only(sample), z, candidates, few_rows)
    learnt = for_scales.best(_initial_scales(is_in_product))

    likelihood = _likelihood_of(sample, z, candidates, few_rows)
    kernel = likelihood.best_variances(learnt.inverse_scales)
    additive = likelihood.best_variances(np.zeros(z.shape[1]))
    of_more_rows = _likelihood_of(sample, z, candidates, _MORE_ROWS)
    gain = _gain_in_standard_errors(of_more_rows, kernel, additive)
    return _Search(sample, task_proportions, likelihood, learnt, kernel, gain)


def _best_search(sample: WorkingSample, z: np.ndarray, candidates: Candidates) -> _Search:
    """Search in all the tasks, and if that leaves a doubt, in the part that they share.

    After whitening, an interaction that all the tasks share lies in only one direction. A search in
    all directions can then miss it, because the others hold only noise.
    """
    n_tasks = len(sample.shared_direction)
    search = _search(sample, z, candidates, _is_in_clear_product(sample, z), np.eye(n_tasks))
    if n_tasks == 1 or search.gain > _CLEAR_GAIN:
        return search

    shared = sample.shared_part()
    is_in_product = _is_in_clear_product(shared, z)
    if not is_in_product.any():
        return search
    of_shared = _search(shared, z, candidates, is_in_product, sample.shared_direction[None] ** 2)
    return of_shared if of_shared.gain > search.gain else search


def find_interactions(
    sample: WorkingSample, candidates: Candidates, n_rows: float, design_effect: float
) -> Interactions | None:
    """Make the term of the interactions, unless it would not predict left-out rows better.

    The sample's rows are in random order. The data have ``n_rows`` rows in all.
    """
    if len(np.unique(candidates.columns)) < 2:
        return None
    candidates = candidates.leading(sample)
    z = transformed(sample.inputs[:, candidates.places])
    search = _best_search(sample, z, candidates)
    if search.gain < _MIN_GAIN_TO_FIT:
        return None

    if len(z) > marginal_likelihood.MAX_ROWS:
        for_scales = _with_clear_effects_only(search.sample)
        learnt = _likelihood_of(for_scales, z, candidates, _MORE_ROWS).refined(search.learnt)
        search = search._replace(kernel=search.likelihood.best_variances(learnt.inverse_scales))
    term = _make_term(sample, z, candidates, search.kernel, n_rows)
    if search.gain < _MIN_GAIN_TO_REPORT:
        return term
    probabilities = _null_probabilities(search, candidates.columns, design_effect)
    of_kept_inputs = probabilities[:, _relevant_inputs(search.kernel)]
    return dataclasses.replace(term, null_probabilities=of_kept_inputs)
