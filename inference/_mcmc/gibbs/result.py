"""From the kept draws to a posterior."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ....models.priors import site_name
from ..._data.correlations import correlations_above
from ..._data.problem import Problem
from ..._posterior import Posterior
from ..._results.building import held_groups, inclusion_by_feature, sampled_fit_variance
from ..._results.fit import Chains, Estimates, Fit
from ..._results.scales import MOST_TASKS_FOR_PAIRS, Draws, SparseScales
from ..._results.signals import LEAST_PURITY
from ..draws import mean_noise, mean_task_covariance
from .noise import task_matrix
from .state import TaskCovariance
from .sweep import Sampler
from .trace import Trace

_LEAST_PIP, _MOST_FEATURES = 0.001, 2000
"""Of the features whose correlations are kept, and which can therefore share a credible set."""
_MANY_GROUPS = 20


def _sites(sampler: Sampler, trace: Trace) -> Draws:
    dense, hierarchy, sites = trace.dense, sampler.hierarchy, {}
    for name, values in hierarchy.likelihoods.named(dense.parameters).items():
        sites[name] = np.asarray(values)
    for h, (name, span) in enumerate(sampler.updates.prior.space.ranges.items()):
        drawn = span.from_free(dense.hyperparameters[..., h])
        sites[site_name(hierarchy.prior, name)] = np.asarray(drawn)
    if hierarchy.learns_tau:
        sites["tau"] = dense.tau
    if hierarchy.rank:
        sites["V"] = dense.loadings
    if hierarchy.rank and hierarchy.n_tasks <= MOST_TASKS_FOR_PAIRS:
        drawn = np.array(list(_task_covariances(sampler, trace)))
        sites["task_covariance"] = drawn.reshape(*dense.tau.shape, *drawn.shape[1:])
    if hierarchy.has_task_specific_effects:
        sites["one_task_scale"] = np.exp(dense.hyperparameters[..., -1] / 2)
    if hierarchy.learns_noise:
        squares = dense.noise_root**2
        sites["noise_variance"] = squares.sum(-1) if hierarchy.noise == "correlated" else squares
    return sites


def _task_covariances(sampler: Sampler, trace: Trace) -> Iterator[np.ndarray]:
    """Each draw's Σ."""
    dense, is_full = trace.dense, sampler.hierarchy.noise == "correlated"
    for at in np.ndindex(dense.tau.shape):
        root = dense.noise_root[at] if is_full else np.diag(dense.noise_root[at])
        drawn = TaskCovariance(dense.loadings[at], dense.tau[at])
        yield task_matrix(sampler.hierarchy, drawn, root @ root.T)


def _marginals(problem: Problem, trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and lfsr of each standardised weight."""
    draws = trace.weights.mapped(problem.preprocessing.weight_functionals())

    signs = (dataclasses.replace(draws, matrix=sign * draws.matrix > 0).mean for sign in (1, -1))
    return np.sqrt(draws.variances()), (1 - np.maximum(*signs)).clip(0)


def _correlations(problem: Problem, pip: np.ndarray) -> sparse.csr_array:
    is_shrunk = problem.preprocessing.group_of_feature >= 0
    likeliest = np.argsort(-pip * is_shrunk, kind="stable")[:_MOST_FEATURES]
    features = np.sort(likeliest[(is_shrunk & (pip >= _LEAST_PIP))[likeliest]])
    return correlations_above(problem.source, features, features, LEAST_PURITY)


def to_posterior(problem: Problem, sampler: Sampler, trace: Trace, faults: list[str]) -> Posterior:
    dense, hierarchy, weights = trace.dense, problem.hierarchy, trace.weights
    statistics = {"log_density": dense.log_likelihood}
    pip = correlations = None
    if hierarchy.has_point_mass:
        statistics["n_active"] = dense.n_active
        pip = inclusion_by_feature(problem, trace.inclusion_by_chain().mean(0))
        correlations = _correlations(problem, pip)
    chains = Chains(statistics, dense.noise_root, is_diagonal=hierarchy.noise != "correlated")
    task_variances = dense.tau + (dense.loadings**2).sum(-1).mean(-1)
    of_mean = sampler.data.fits(*np.hsplit(weights.mean, [len(problem.layout.order)])).squares()
    squares = np.maximum(dense.fit_squares.mean((0, 1)) - of_mean, 0)
    noise = mean_noise(chains)
    estimates = Estimates(
        *_marginals(problem, trace),
        task_covariance=mean_task_covariance(_task_covariances(sampler, trace)),
        noise=noise,
        fit_variance=sampled_fit_variance(problem.data, squares, np.diag(noise)),
        lfsr_counts_zero=True,
        pip=pip,
    )
    scales = SparseScales(
        variances=sampler.updates.prior.grid.points,
        cells=trace.cells[:, np.argsort(problem.layout.group_order)],
        task_variances=task_variances,
        sites=_sites(sampler, trace),
    )
    model, notices = held_groups(problem, "The Gibbs sampler")
    n_groups = len(problem.layout.sizes)
    if (
        hierarchy.has_point_mass
        and n_groups >= _MANY_GROUPS
        and dense.n_active.mean() > n_groups / 2
    ):
        notices.append(
            "Most groups seem to have some effect, so a high inclusion probability says little of "
            "any one. Read the sizes of the effects."
        )
    if faults:
        notices.append(
            f"The Gibbs sampler did not converge: {'; '.join(faults)}. Raise warmup and draws. "
            "If many nearly collinear features matter together, use fit_ep."
        )
    return Posterior(
        method="gibbs",
        model=model,
        converged=not faults,
        n_iter=weights.n_draws,
        notices=(*problem.notices, *notices),
        _fit=Fit(
            problem.preprocessing.with_parameters(dense.parameters.mean((0, 1))),
            weights,
            estimates,
            scales,
            chains,
            correlations=correlations,
        ),
    )
