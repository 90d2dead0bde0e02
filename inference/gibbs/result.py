"""This module turns the stored draws into a ``Fit``."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ...models.priors import site_name
from ..data.correlations import correlations_above
from ..data.problem import Problem
from ..numerics.backend import column_slices
from ..posterior.building import (
    build_fit,
    count_observations,
    inclusion_by_feature,
    mean_noise,
    mean_task_covariance,
    model_fitted_on_grid,
    sampled_fit_variance,
)
from ..posterior.credible_sets import MIN_PURITY
from ..posterior.factors import Draws
from ..posterior.fit import Chains, Estimates, Fit, SelectionSource
from ..posterior.scales import MAX_TASKS_FOR_PAIRS, SparseScales
from ..posterior.weights import DrawnWeights
from ..status import Reason, Run, Status
from .hyperparameters import TASK_SPECIFIC_LOG_VARIANCE
from .sampler import Sampler
from .state import TaskCovariance
from .task_covariance import task_covariance_matrix
from .trace import Trace

# A feature can be in a credible set only if the fit keeps its correlations. It keeps those of the
# features whose inclusion probability is at least this.
_MIN_PIP_FOR_SETS = 0.001
# It keeps those of at most this many features, since the pairs grow as the square.
_MAX_FEATURES_FOR_SETS = 2000
# With fewer groups than this, it is no surprise if most of them are active.
_MIN_GROUPS_FOR_DENSITY_NOTICE = 20

_DENSITY_NOTICE = (
    "Most groups seem to have some effect, so a high inclusion probability says little of "
    "any one. Read the sizes of the effects."
)


def _task_covariances(sampler: Sampler, trace: Trace) -> Iterator[np.ndarray]:
    """Yield the Σ of each draw."""
    dense = trace.dense
    is_correlated = sampler.hierarchy.noise == "correlated"
    for draw in np.ndindex(dense.tau.shape):
        noise_root = dense.noise_root[draw] if is_correlated else np.diag(dense.noise_root[draw])
        parts = TaskCovariance(dense.loadings[draw], float(dense.tau[draw]))
        yield task_covariance_matrix(sampler.hierarchy, parts, noise_root @ noise_root.T)


def _sites(sampler: Sampler, trace: Trace, chains: Chains) -> Draws:
    """Give the draws of all that is learnt but W and γ, under the NumPyro program's names."""
    hierarchy = sampler.hierarchy
    dense = trace.dense
    sites = {}
    for name, values in hierarchy.likelihoods.as_sites(dense.likelihood_parameters).items():
        sites[name] = np.asarray(values)
    for index, (name, value_range) in enumerate(sampler.prior.variance_prior.space.ranges.items()):
        constrained = value_range.from_free(dense.hyperparameters[..., index])
        sites[site_name(hierarchy.prior, name)] = np.asarray(constrained)
    if hierarchy.annotations is not None:
        slopes = dense.hyperparameters[..., sampler.prior.slopes_slice]
        sites["annotation_effects"] = slopes / hierarchy.annotations.std
    if hierarchy.has_background and hierarchy.background_variance is None:
        sites["background_variance"] = dense.background_variance
    if hierarchy.learns_tau:
        sites["tau"] = dense.tau
    if hierarchy.rank:
        sites["V"] = dense.loadings
    if hierarchy.rank and hierarchy.n_tasks <= MAX_TASKS_FOR_PAIRS:
        covariances = np.array(list(_task_covariances(sampler, trace)))
        sites["task_covariance"] = covariances.reshape(*dense.tau.shape, *covariances.shape[1:])
    if hierarchy.has_task_specific_effects:
        log_median = dense.hyperparameters[..., TASK_SPECIFIC_LOG_VARIANCE]
        sites["task_specific_scale"] = np.exp(log_median / 2)
        sites["task_rate_proportions"] = dense.rate_proportions
    if hierarchy.learns_noise:
        sites["noise_variance"] = chains.noise_variances()
    return sites


def _lfsr(total_draws: np.ndarray, sparse_draws: np.ndarray) -> np.ndarray:
    """Give the lfsr of some weights, from the draws of their totals and of their sparse parts.

    In the draws where a weight is background alone, it supports a sign only by the margin by which
    that sign is more frequent than the opposite sign.
    """
    is_active = sparse_draws != 0
    background_margin = np.where(is_active, 0, np.sign(total_draws)).mean(0)
    positive = (is_active & (total_draws > 0)).mean(0) + background_margin.clip(0)
    negative = (is_active & (total_draws < 0)).mean(0) + (-background_margin).clip(0)
    return (1 - np.maximum(positive, negative)).clip(0)


def _std_and_lfsr(
    problem: Problem, trace: Trace, weights: DrawnWeights
) -> tuple[np.ndarray, np.ndarray]:
    """Give the standard deviation and the lfsr of each standardised weight, P×D each."""
    functionals = problem.preprocessing.weight_functionals()
    std_pieces = []
    lfsr_pieces = []
    for features in column_slices(problem.preprocessing.x_mean, weights.n_components):
        total_draws = weights.draws_of(functionals[features])
        sparse_draws = trace.sparse_weights.draws_of(functionals[features])
        std_pieces.append(total_draws.std(0))
        lfsr_pieces.append(_lfsr(total_draws, sparse_draws))
    return np.hstack(std_pieces), np.hstack(lfsr_pieces)


def _estimates(
    problem: Problem, sampler: Sampler, trace: Trace, weights: DrawnWeights, chains: Chains
) -> Estimates:
    """Summarise the draws."""
    hierarchy = problem.hierarchy
    dense = trace.dense
    std, lfsr = _std_and_lfsr(problem, trace, weights)
    noise = mean_noise(chains)

    # This is the posterior variance of each task's fitted values, summed over the rows.
    squares_of_mean = sampler.data.fits(*problem.split(weights.mean)).squares()
    summed_variance = np.maximum(dense.fit_squares.mean((0, 1)) - squares_of_mean, 0)

    pip = None
    if hierarchy.has_point_mass:
        pip = inclusion_by_feature(problem, trace.inclusion_by_chain().mean(0))
    annotation_effects = None
    if hierarchy.annotations is not None:
        slopes = dense.hyperparameters[..., sampler.prior.slopes_slice].mean((0, 1))
        annotation_effects = hierarchy.annotations.effects(slopes)

    return Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=mean_task_covariance(_task_covariances(sampler, trace)),
        noise=noise,
        fit_variance=sampled_fit_variance(problem.data, summed_variance, np.diag(noise)),
        lfsr_counts_zero=True,
        pip=pip,
        annotation_effects=annotation_effects,
        n_observations=count_observations(problem),
    )


def _correlations_for_sets(problem: Problem, pip: np.ndarray) -> sparse.csr_array:
    """Give the correlations among the likeliest features that allow them to share a set, D×D."""
    is_shrunk = problem.preprocessing.group_of_feature >= 0
    shrunk_pip = np.where(is_shrunk, pip, 0)
    likeliest = np.argsort(-shrunk_pip, kind="stable")[:_MAX_FEATURES_FOR_SETS]
    features = np.sort(likeliest[shrunk_pip[likeliest] >= _MIN_PIP_FOR_SETS])
    return correlations_above(problem.source, features, features, MIN_PURITY)


def _status(faults: list[str], n_draws: int) -> Status:
    """Say why the sampler stopped, and what to do if its chains disagree."""
    reason = Reason.CONVERGED
    message = None
    if faults:
        reason = Reason.CHAINS_DISAGREE
        message = (
            f"The Gibbs sampler did not converge: {'; '.join(faults)}. Raise warmup and draws. "
            "If many nearly collinear features matter together, use the default method."
        )
    return Status.of_runs(reason, (Run("Gibbs sampling", n_draws, reason),), message)


def _are_most_groups_active(problem: Problem, trace: Trace) -> bool:
    """Tell whether a prior that can switch groups off has left most of many groups on."""
    n_groups = len(problem.layout.sizes)
    if not problem.hierarchy.has_point_mass or n_groups < _MIN_GROUPS_FOR_DENSITY_NOTICE:
        return False
    return trace.dense.n_active.mean() > n_groups / 2


def to_fit(
    problem: Problem,
    sampler: Sampler,
    trace: Trace,
    faults: list[str],
    n_draws: int,
    *,
    chose_length: bool,
) -> Fit:
    """Build the fit. ``chose_length`` says whether the sampler decided how many draws to make."""
    hierarchy = problem.hierarchy
    dense = trace.dense
    statistics = {"log_density": dense.log_likelihood}
    if hierarchy.has_point_mass:
        statistics["n_active"] = dense.n_active
    chains = Chains(
        statistics=statistics,
        noise_roots=dense.noise_root,
        is_diagonal=hierarchy.noise != "correlated",
        chose_length=chose_length,
    )
    scales = SparseScales(
        variances=sampler.prior.grid.points,
        grid_indices=trace.variance_bins[:, np.argsort(problem.layout.group_order)],
        task_variances=dense.tau + (dense.loadings**2).sum(-1).mean(-1),
        sites=_sites(sampler, trace, chains),
    )
    weights = trace.total_weights()
    estimates = _estimates(problem, sampler, trace, weights, chains)

    model, notices = model_fitted_on_grid(problem, "The Gibbs sampler")
    if _are_most_groups_active(problem, trace):
        notices.append(_DENSITY_NOTICE)
    preprocessing = problem.preprocessing.with_parameters(dense.likelihood_parameters.mean((0, 1)))
    fit = build_fit(
        "gibbs",
        model,
        _status(faults, n_draws),
        preprocessing,
        weights,
        estimates,
        scales=scales,
        chains=chains,
        notices=notices,
    )
    if estimates.pip is None:
        return fit
    correlations = _correlations_for_sets(problem, estimates.pip)
    return fit.with_selection(source=SelectionSource.DRAWS, correlations=correlations)
