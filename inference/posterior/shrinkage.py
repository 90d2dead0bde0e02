"""This module gives each group's *shrinkage*, the proportion by which its weights are shrunk.

    κ = 1/(1 + c·scale)

So κ is 1 for a group that is switched off, and 0 for one that the data alone determine. The
*information* c is what the rows would say of one weight if the features were uncorrelated:

    c = (the mean variance of the group's features) · (the mean over the tasks of N_p/Ψ_pp)

N_p counts the observations of task p. A label has Ψ_pp = 1, the variance of its latent noise, and
a count has its mean in place of 1/Ψ_pp. Every method uses this c, so their κ can be compared.
"""

import dataclasses

import numpy as np

from ...models._layout import in_model_order, make_layout
from ...models._model import layout_of
from ...models._structure import known_roots
from .chosen_groups import group_sizes, solver_order
from .fit import Fit
from .groups import GroupFactors
from .scales import GridScales, SampledScales, SparseScales, VariationalScales

# Under the paper's guides, the mean shrinkage is estimated from this many draws of the scales.
_N_DRAWS_FOR_MEAN = 400
# Under the guide "groups", Σ and any learnt Ω_i are averaged over this many draws.
_N_DRAWS_OF_COVARIANCES = 100


def standardized_variances(fit: Fit) -> np.ndarray:
    """Give the variance of each standardised feature, or 1 if the fit has not kept them, (D,)."""
    preprocessing = fit.preprocessing
    std = preprocessing.feature_model.std
    return (std * preprocessing.x_factor) ** 2 if std.any() else np.ones_like(std)


def _n_observations(fit: Fit) -> np.ndarray | float:
    """Give N_p of each fitted task, or estimate it for a fit that has not recorded it."""
    if fit.estimates.n_observations is not None:
        return fit.estimates.n_observations
    n_rows = fit.preprocessing.n_rows
    if fit.model.standardize:
        return n_rows
    # Here ``n_rows`` is N times the features' mean variance, over that of the targets.
    explained = fit.selection.explained
    target_variances = np.diag(fit.estimates.noise) if explained is None else explained.sum(1)
    return n_rows * target_variances.mean() / standardized_variances(fit).mean()


def group_information(fit: Fit) -> np.ndarray:
    """Give the information c of each group, on the standardised scale, (Q,)."""
    preprocessing = fit.preprocessing
    fitted = preprocessing.fitted
    is_count = preprocessing.likelihoods.is_count[fitted]
    of_one_row = np.where(
        is_count, preprocessing.y_average[fitted], 1 / np.diag(fit.estimates.noise)
    )
    is_shrunk = preprocessing.group_of_feature >= 0
    variances = np.bincount(
        preprocessing.group_of_feature[is_shrunk], standardized_variances(fit)[is_shrunk]
    )
    return variances / group_sizes(preprocessing) * np.mean(_n_observations(fit) * of_one_row)


def shrinkage_of(fit: Fit, scale: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Turn draws of ``scale`` into draws of κ. The last axis has these groups, or else all."""
    information = group_information(fit)
    return 1 / (1 + (information if groups is None else information[groups]) * scale)


def known_group_variances(fit: Fit) -> np.ndarray:
    """Give tr Ω_i/D_i of each group if Ω_i is known, and else 1. The fit saw a known Ω_i as I."""
    if not isinstance(fit.model.group_covariance, dict):
        return np.ones(len(fit.preprocessing.group_names))
    layout = layout_of(fit.model, len(fit.preprocessing.x_mean))
    roots = known_roots(fit.model.group_covariance, layout)
    assert roots is not None
    means = np.concatenate([(root**2).sum(2).mean(1) for root in roots])
    return np.asarray(in_model_order(means, layout.group_order))


def for_users_groups(fit: Fit, scales: GridScales) -> GridScales:
    """Give each group its own column, where EP of an earlier release has merged some groups."""
    preprocessing = fit.preprocessing
    n_groups = len(preprocessing.group_names)
    if scales.groups is not None or scales.probabilities.shape[1] == n_groups:
        return scales
    layout = layout_of(fit.model, len(preprocessing.x_mean))
    is_shrunk = preprocessing.group_of_feature >= 0
    fitted_group = np.empty(n_groups, int)
    fitted_group[preprocessing.group_of_feature[is_shrunk]] = layout.group_of_column[is_shrunk]
    return dataclasses.replace(scales, probabilities=scales.probabilities[:, fitted_group])


def retained_moments(fit: Fit, groups: np.ndarray, powers: tuple[int, ...]) -> np.ndarray:
    """Give the posterior mean of these powers of 1 − κ for these groups, (powers, G).

    A variance below the grid is too small to detect, and counts as zero.
    """
    information = (group_information(fit) * known_group_variances(fit))[groups]
    scales = fit.scales
    rng = np.random.default_rng(0)
    group_variances = np.ones((1, len(groups)))
    if isinstance(scales, GroupFactors):
        group_order = solver_order(fit.preprocessing)
        drawn = scales.draw_scale_factors(rng, _N_DRAWS_OF_COVARIANCES)
        group_variances = np.asarray(in_model_order(drawn, group_order))[:, groups]
        scales = scales.marginal_scales(group_order)

    def retained(scale: np.ndarray, information: np.ndarray) -> np.ndarray:
        return information * scale / (1 + information * scale)

    match scales:
        case GridScales():
            probabilities = for_users_groups(fit, scales).probabilities_of(groups)[1:]
            moments = np.zeros((len(powers), len(groups)))
            for group_variance in group_variances:
                on_grid = retained(scales.variances[:, None], information * group_variance)
                moments += [(probabilities * on_grid**power).sum(0) for power in powers]
            return moments / len(group_variances)
        case SparseScales():
            active = scales.grid_indices[:, groups].tocoo()
            scale = scales.variances[active.data - 1] * scales.task_variances.ravel()[active.row]
            if_active = np.where(active.data > 0, retained(scale, information[active.col]), 0)
            totals = [np.bincount(active.col, if_active**power, len(groups)) for power in powers]
            return np.array(totals) / active.shape[0]
        case SampledScales():
            scale = scales.sites["scale"]
        case VariationalScales():
            labels = fit.preprocessing.group_of_feature
            layout = make_layout(labels.tolist(), np.flatnonzero(labels < 0).tolist())
            scale = scales.draw(rng, layout, (1, _N_DRAWS_FOR_MEAN))["scale"]
        case _:
            raise ValueError("This fit holds no posterior of γ, which the shrinkage needs.")
    draws = retained(scale[..., groups], information)
    return np.array([(draws**power).mean((0, 1)) for power in powers])


def mean_shrinkage(fit: Fit) -> np.ndarray:
    """Give the posterior mean of each group's κ, (Q,), without drawing any weights."""
    all_groups = np.arange(len(fit.preprocessing.group_names))
    return 1 - retained_moments(fit, all_groups, powers=(1,))[0]
