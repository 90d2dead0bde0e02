"""This module draws W together with the scales, for all the groups or for a chosen few.

A sampler has joint draws already. Under the paper's guides, q makes γ and W independent. Under EP
and the guide ``"groups"`` there are two steps: each group's γ is drawn, and then W given γ.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._hierarchy import Groups
from ...models._hyperparameters import learnt_ranges
from ...models._structure import annotations_by_group, parts_by_group, weights_by_group
from ...models.priors import family_of, site_name
from ..conditionals.task_specific import Columns
from .below_grid import GammaPrior
from .cavities import draw_given_scales, linear_stage_std, shift_to_reported_mean
from .chosen_groups import ChosenGroups, group_sizes
from .factors import Draws
from .fit import Fit
from .groups import GroupFactors
from .scales import (
    GammaDraws,
    GridScales,
    SampledScales,
    SparseScales,
    VariationalScales,
    draw_bins,
    draw_gamma,
)
from .shrinkage import for_users_groups, group_information, known_group_variances, retained_moments
from .weights import GaussianWeights, IndependentWeights, draw_columns, shape_of_draws

# EP's draws are worked on in pieces of about this many weights, to bound their temporary copies.
_WEIGHTS_AT_ONCE = 1_000_000

# Variation in a weight's conditional mean makes up at most this proportion of its variance. With
# all of it, a weight whose scale is off would be drawn as a constant that is not zero.
_MAX_VARIANCE_FROM_MEANS = 0.9

# This keeps a mean or a variance of zero from being divided by.
_TINY = 1e-300


class JointDraws(NamedTuple):
    """These are draws of G chosen groups, in internal coordinates."""

    weights: np.ndarray  # of their columns and then the unshrunk ones, (chain, draw, P, columns)
    sites: Draws  # of the scales, and of anything else that a sampler drew
    # EP's internal weights split an effect equally between duplicate features. Multiplying by these
    # factors, (chain, draw, G), gives all of it to the one whose scale is on.
    duplicate_factors: np.ndarray | None = None
    # Under EP, these are the draws of its Gaussian from which ``weights`` were made. A copula keeps
    # too little of the correlations for Wx to be right, so predictions use these, as ``predict``
    # does.
    gaussian_weights: np.ndarray | None = None


def _gamma_prior(fit: Fit, groups: np.ndarray, sites: Draws) -> GammaPrior:
    """Give the declared prior of these groups, at a sampler's draws of its hyperparameters."""
    model = fit.model
    preprocessing = fit.preprocessing
    names = preprocessing.group_names
    all_groups = Groups(
        n_tasks=len(preprocessing.fitted),
        sizes=group_sizes(preprocessing),
        weights=weights_by_group(model.prior_weights, names),
        parts=parts_by_group(model.prior, names),
    )
    site_names = {name: site_name(model.prior, name) for name in learnt_ranges(model.prior)}
    hyperparameters = {
        name: sites[site].ravel() for name, site in site_names.items() if site in sites
    }
    prior = GammaPrior(model.prior, all_groups, hyperparameters)
    annotations = annotations_by_group(model.annotations, names)
    if annotations is not None and "annotation_effects" in sites:
        slopes = np.concatenate(sites["annotation_effects"]) * annotations.std
        prior = prior._replace(annotations=annotations, slopes=slopes)
    return prior.take(groups)


def _draw_from_statements(
    rng: np.random.Generator, fit: Fit, chosen: ChosenGroups, shape: tuple[int, ...]
) -> tuple[GammaDraws | None, Draws]:
    """Draw γ and the prior's own sites, if it is written as statements whose code is at hand.

    γ is None if it must come from the grid, as where it can stand for a task-specific effect.
    """
    if fit.estimates.statement_guide is None or family_of(fit.model.prior) != "coupled":
        return None, {}
    from .statement_draws import draw_statement_sites  # loads JAX

    sites = draw_statement_sites(rng, fit, shape)
    log_gamma = np.log(sites.pop("gamma")[..., chosen.groups])
    if fit.model.task_specific:
        return None, sites
    return GammaDraws(log_gamma, is_on=np.ones(log_gamma.shape, bool)), sites


# EP.


def _draw_tilted_weights(
    rng: np.random.Generator,
    fit: Fit,
    chosen: ChosenGroups,
    gaussian_draws: np.ndarray,
    gamma: GammaDraws,
    bins: np.ndarray | None,
) -> tuple[np.ndarray, GammaDraws]:
    """Turn the draws of EP's Gaussian into draws of W given γ, and give those with their γ.

    ``bins`` are those in which γ was drawn, independently for each group. If γ comes from any other
    source, pass None. Its draws then keep their order, and have no task-specific effects.
    """
    scales, gaussian = fit.scales, fit.weights
    assert isinstance(scales, GridScales)
    assert scales.cavities is not None
    assert isinstance(gaussian, GaussianWeights)
    group_order = chosen.layout.group_order
    all_sizes = chosen.layout.sizes[group_order]
    all_probabilities = scales.tilted_probabilities(chosen.groups)
    weights = gaussian_draws.reshape(-1, *gaussian_draws.shape[2:]).copy()
    n_draws = len(weights)
    scale = scales.task_variance * gamma.variance.reshape(n_draws, -1)

    order = np.empty(scale.shape, int)
    n_pieces = min(len(all_sizes), 1 + weights.size // _WEIGHTS_AT_ONCE)
    for piece in np.array_split(np.arange(len(all_sizes)), n_pieces):
        groups = group_order[piece]
        sizes = all_sizes[piece]
        places = Columns.of(piece, all_sizes).indices
        columns = chosen.columns[places]
        cavities = scales.cavities.take(chosen.positions[piece], columns)
        probabilities = all_probabilities[:, groups]
        effects = None
        if cavities.specific is not None and bins is not None:
            piece_bins = bins.reshape(n_draws, -1)[:, groups]
            effects = cavities.specific.draw(rng, piece_bins, probabilities, sizes)

        mean = gaussian.mean[:, columns]
        std = linear_stage_std(gaussian, columns)
        deviations = weights[..., places] - mean
        drawn, order[:, groups] = draw_given_scales(
            rng,
            cavities,
            sizes,
            scale[:, groups],
            effects,
            deviations,
            std,
            may_reorder=bins is not None,
        )
        tilted_mean = cavities.posterior_mean(scales.variances, probabilities, sizes)
        weights[..., places] = drawn + shift_to_reported_mean(cavities, mean, tilted_mean, std)
    return weights.reshape(gaussian_draws.shape), gamma.reordered(order)


def _give_effect_to_one_duplicate(
    rng: np.random.Generator,
    scales: GridScales,
    prior: GammaPrior,
    groups: np.ndarray,
    gamma: GammaDraws,
) -> tuple[GammaDraws, np.ndarray | None]:
    """Choose one of each set of duplicates to have its γ in each draw. The others are off the grid.

    Return γ, and the factors of the weights. ``groups`` must include the first of each such set.
    """
    assert scales.cavities is not None
    first_duplicates = scales.cavities.first_duplicates
    if first_duplicates is None:
        return gamma, None
    by_set = np.argsort(first_duplicates, kind="stable")
    ranks = (np.argsort(by_set) - first_duplicates[by_set].searchsorted(first_duplicates))[groups]
    counts = np.bincount(first_duplicates)[first_duplicates[groups]]
    first = groups.searchsorted(first_duplicates[groups])

    shape = gamma.log_gamma.shape
    has_effect = rng.integers(counts, size=shape)[..., first] == ranks
    grid = scales.variances / scales.task_variance
    without_effect = draw_gamma(rng, grid, np.where(has_effect, 1, 0), prior)
    fields = (
        np.where(has_effect, of_set[..., first], otherwise)
        for of_set, otherwise in zip(gamma, without_effect, strict=True)
    )
    return GammaDraws(*fields), np.where(has_effect, counts, 0)


def _draw_under_ep(
    rng: np.random.Generator,
    fit: Fit,
    scales: GridScales,
    chosen: ChosenGroups,
    gaussian_draws: np.ndarray,
) -> JointDraws:
    """Draw each group's γ from its tilted distribution, and then its weights."""
    shape = gaussian_draws.shape[:2]
    prior = _gamma_prior(fit, chosen.groups, sites={})
    gamma, own_sites = _draw_from_statements(rng, fit, chosen, shape)
    bins = None
    if gamma is None:
        bins = draw_bins(rng, scales.tilted_probabilities(chosen.groups), shape)
        gamma = draw_gamma(rng, scales.variances / scales.task_variance, bins, prior)

    weights, gamma = _draw_tilted_weights(rng, fit, chosen, gaussian_draws, gamma, bins)
    gamma, factors = _give_effect_to_one_duplicate(rng, scales, prior, chosen.groups, gamma)
    return JointDraws(
        weights, own_sites | gamma.sites(scales.task_variance), factors, gaussian_draws
    )


# The guide "groups".


def _draw_under_groups_guide(
    rng: np.random.Generator,
    fit: Fit,
    factors: GroupFactors,
    chosen: ChosenGroups,
    columns: np.ndarray,
    n_draws: int | None,
) -> JointDraws:
    """Draw each group's γ from q, and then the weights."""
    gaussian = fit.weights
    assert isinstance(gaussian, GaussianWeights)
    shape = shape_of_draws(gaussian.mean[:, columns], n_draws)[:2]
    chosen_factors = factors.take(chosen)
    gamma, own_sites = _draw_from_statements(rng, fit, chosen, shape)
    effects = None
    if gamma is None:
        prior = _gamma_prior(fit, chosen.groups, sites={})
        gamma, effects = chosen_factors.draw_gamma(rng, chosen.layout, shape, prior)

    sparse_part, sites = chosen_factors.draw_given_gamma(rng, chosen.layout, gamma, effects)
    mean, unshrunk_mean = np.hsplit(gaussian.mean[:, columns], [len(chosen.columns)])
    shrunk = factors.complete_weights(rng, chosen, sparse_part, chosen_factors.sparse_mean(), mean)
    unshrunk_std = np.sqrt(gaussian.intercept_variance)
    unshrunk = rng.normal(unshrunk_mean, unshrunk_std, (*shape, *unshrunk_mean.shape))
    return JointDraws(np.concatenate([shrunk, unshrunk], axis=-1), own_sites | sites)


# Fits that hold only each weight's mean and variance.


def _background_scale(fit: Fit, sites: Draws) -> float:
    """Give the prior variance of a typical weight's background."""
    variance = fit.model.background_variance or 0.0
    if "background_variance" in sites:
        variance = sites["background_variance"].mean()
    return float(variance * np.diag(fit.estimates.task_covariance).mean())


def _tied_to_scales(
    fit: Fit, chosen: ChosenGroups, independent_draws: np.ndarray, sites: Draws
) -> np.ndarray:
    """Make independent normal draws of the weights depend on the scales, keeping their moments.

    If the features are uncorrelated, a weight's conditional mean and variance are both proportional
    to 1 − κ. Let f be that over its posterior mean. A weight with the mean m and the variance V is
    then drawn from N(mf, (V − m²Var f)·f). The mean varies less than that if m²Var f comes near V.
    """
    weights = fit.weights
    assert isinstance(weights, IndependentWeights)
    information = group_information(fit)[chosen.groups]
    background = information * _background_scale(fit, sites)
    background /= 1 + background
    signal = information * known_group_variances(fit)[chosen.groups] * sites["scale"]
    first_moment, second_moment = retained_moments(fit, chosen.groups, powers=(1, 2))
    total = first_moment + background
    is_ever_on = total > np.sqrt(_TINY)
    total = np.where(is_ever_on, total, 1)
    f = np.where(is_ever_on, (signal / (1 + signal) + background) / total, 1)
    f = f[..., None, chosen.group_of_column]
    variance_of_f = ((second_moment - first_moment**2).clip(0) / total**2)[chosen.group_of_column]

    mean = weights.mean[:, chosen.columns]
    variance = weights.variance[:, chosen.columns]
    from_means = np.minimum(mean**2 * variance_of_f, _MAX_VARIANCE_FROM_MEANS * variance)
    slope = np.sign(mean) * np.sqrt(from_means / (variance_of_f + _TINY))
    shrunk = independent_draws[..., : len(chosen.columns)]
    shrunk -= mean
    shrunk *= np.sqrt(f * (1 - from_means / (variance + _TINY)))
    shrunk += mean + slope * (f - 1)
    return independent_draws


def _draw_scales(
    rng: np.random.Generator, fit: Fit, chosen: ChosenGroups, weights: np.ndarray
) -> Draws:
    """Give the draws of the scales, for a fit whose draws of W do not need them first."""
    scales = fit.scales
    shape = weights.shape[:2]
    match scales:
        case GridScales():
            probabilities = for_users_groups(fit, scales).probabilities_of(chosen.groups)
            bins = draw_bins(rng, probabilities, shape)
            prior = _gamma_prior(fit, chosen.groups, sites={})
            gamma = draw_gamma(rng, scales.variances / scales.task_variance, bins, prior)
            return gamma.sites(scales.task_variance)
        case SparseScales():
            sites = {name: values[:, : shape[1]] for name, values in scales.sites.items()}
            bins = scales.first_bins(shape[1], chosen.groups)
            gamma = draw_gamma(rng, scales.variances, bins, _gamma_prior(fit, chosen.groups, sites))
            return sites | gamma.sites(scales.task_variances[:, : shape[1], None])
        case SampledScales():
            sites = {name: values[:, : shape[1]] for name, values in scales.sites.items()}
            return sites | {name: sites[name][..., chosen.groups] for name in ("gamma", "scale")}
        case VariationalScales() if chosen.is_all:
            deviations = (weights - fit.weights.mean)[..., : len(chosen.columns)]
            return scales.draw(rng, chosen.layout, shape, deviations)
        case VariationalScales():
            factors = scales.factors.take(chosen.positions, chosen.batches)
            return dataclasses.replace(scales, factors=factors).draw(rng, chosen.layout, shape)
    return {}


def drawn_columns(fit: Fit, chosen: ChosenGroups) -> np.ndarray:
    """Give the internal columns that are drawn: those of the groups, and the unshrunk ones."""
    n_shrunk = np.count_nonzero(fit.preprocessing.group_of_feature >= 0)
    return np.append(chosen.columns, np.arange(n_shrunk, fit.weights.mean.shape[1]))


def draw_jointly(
    rng: np.random.Generator, fit: Fit, chosen: ChosenGroups, n_draws: int | None
) -> JointDraws:
    """Draw the weights of the chosen groups together with the sites above them."""
    scales = fit.scales
    columns = drawn_columns(fit, chosen)
    if isinstance(scales, GroupFactors):
        return _draw_under_groups_guide(rng, fit, scales, chosen, columns, n_draws)

    weights = draw_columns(rng, fit.weights, columns, n_draws)
    if isinstance(scales, GridScales) and scales.cavities is not None:
        return _draw_under_ep(rng, fit, scales, chosen, weights)

    sites = _draw_scales(rng, fit, chosen, weights)
    is_tied_to_weights = isinstance(scales, GridScales | SparseScales | SampledScales)
    # A transfer has no γ. Its scales only summarise the prior variances of its weights.
    is_tied_to_weights &= fit.method != "transfer"
    if is_tied_to_weights and isinstance(fit.weights, IndependentWeights):
        weights = _tied_to_scales(fit, chosen, weights, sites)
    return JointDraws(weights, sites)
