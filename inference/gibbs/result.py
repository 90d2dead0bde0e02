"""What is kept of each draw, and the posterior that the draws make."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models.priors import site_name
from ..data.problem import Problem, correlations_above
from ..numerics.backend import column_slices
from ..posterior.building import (
    build_fit,
    held_groups,
    inclusion_by_feature,
    mean_noise,
    mean_task_covariance,
    sampled_fit_variance,
)
from ..posterior.credible_sets import LEAST_PURITY
from ..posterior.factors import Draws
from ..posterior.fit import Chains, Estimates, Fit, SelectionSource
from ..posterior.scales import MOST_TASKS_FOR_PAIRS, SparseScales
from ..posterior.weights import Drawn, SampledWeights, SparseWeights
from ..status import Reason, Run, Status
from .background import draw_weights
from .covariances import task_matrix
from .state import TASK_SPECIFIC, TaskCovariance
from .sweep import Draw, Sampler

_LEAST_PIP, _MOST_FEATURES = 0.001, 2000
"""Of the features whose correlations are kept, and which can therefore share a credible set."""
_MANY_GROUPS = 20


class Dense(NamedTuple):
    """Of one draw; in a trace, each has the leading axes (chain, draw)."""

    log_likelihood: np.ndarray
    n_active: np.ndarray
    fit_squares: np.ndarray  # Σ_n f_np², (P,)
    hyperparameters: np.ndarray
    loadings: np.ndarray
    tau: np.ndarray
    parameters: np.ndarray
    background_variance: np.ndarray
    background: np.ndarray  # B, P×D; or P×0 if there is none
    noise_root: np.ndarray  # or its diagonal, unless the noise is correlated


class Kept(NamedTuple):
    dense: Dense
    weights: np.ndarray  # those that are not zero, task by task
    columns: np.ndarray  # of each
    per_task: np.ndarray  # their count
    groups: np.ndarray  # the active ones
    cells: np.ndarray  # 1 + the point of each


class Trace(NamedTuple):
    dense: Dense
    weights: SparseWeights
    cells: sparse.csr_array  # (chain · draw, Q), in solver order; zero is off

    def mean_of(self, chain: int, draws: slice) -> np.ndarray:
        """Of W, with its background."""
        mean, background = self.weights.mean_of(chain, draws), self.dense.background[chain, draws]
        mean[:, : background.shape[-1]] += background.mean(0)
        return mean

    def whole_weights(self) -> Drawn:
        if not (width := self.dense.background.shape[-1]):
            return self.weights
        draws = self.weights.matrix.toarray().reshape(*self.dense.background.shape[:-1], -1)
        draws[..., :width] += self.dense.background
        return SampledWeights(draws)

    def inclusion_by_chain(self) -> np.ndarray:
        chains = np.arange(self.cells.shape[0]).reshape(self.dense.n_active.shape)
        return np.array([(self.cells[rows] > 0).sum(0) / len(rows) for rows in chains])


def keep(rng: np.random.Generator, sampler: Sampler, draw: Draw) -> Kept:
    """A task-specific effect is kept as the point with the same mean variance over the tasks."""
    state, (kinds, point, columns, weights) = draw.state, draw.state.effects
    log_points, n_shrunk = sampler.updates.prior.log_points, len(sampler.updates.features.group)
    weights = np.hstack([weights, state.intercepts])
    columns = np.append(columns, n_shrunk + np.arange(state.intercepts.shape[1])).astype(np.int32)
    groups, is_kept = np.flatnonzero(kinds), weights != 0
    shift = round(np.log(len(weights)) / (log_points[1] - log_points[0]))
    points = point[groups] - shift * (kinds[groups] >= TASK_SPECIFIC)
    is_correlated = sampler.hierarchy.noise == "correlated"
    background = np.zeros((len(weights), 0))
    if state.background:
        covariance = task_matrix(sampler.hierarchy, state.task_covariance, state.noise.matrix)
        background = draw_weights(rng, state.dense_fits, state.background, covariance, sampler.axes)
    dense = Dense(
        background_variance=np.array(state.background),
        background=background,
        log_likelihood=np.array(draw.log_likelihood),
        n_active=np.array(len(groups)),
        fit_squares=draw.fit_squares,
        hyperparameters=state.hyperparameters,
        parameters=state.parameters,
        loadings=state.task_covariance.loadings,
        tau=np.array(state.task_covariance.tau),
        noise_root=draw.noise_root if is_correlated else np.diag(draw.noise_root).copy(),
    )
    return Kept(
        dense=dense,
        weights=weights[is_kept],
        columns=columns[is_kept.nonzero()[1]],
        per_task=is_kept.sum(1),
        groups=groups.astype(np.int32),
        cells=1 + points.clip(0).astype(np.int16),
    )


def stacked(sampler: Sampler, chains: list[list[Kept]]) -> Trace:
    draws = [kept for chain in chains for kept in chain]
    of_dense, *parts = zip(*draws, strict=True)
    weights, columns, per_task, groups, cells = map(np.concatenate, parts)
    dense = Dense._make(
        np.reshape(part, (len(chains), len(chains[0]), *part[0].shape))
        for part in zip(*of_dense, strict=True)
    )
    width, n_groups = sampler.guess.weights.shape[1], len(sampler.hierarchy.layout.sizes)

    def rows(
        values: np.ndarray, at: np.ndarray, counts: np.ndarray, width: int
    ) -> sparse.csr_array:
        starts = np.append(0, counts.cumsum()).astype(sparse.get_index_dtype(maxval=len(values)))
        return sparse.csr_array((values, at, starts), shape=(counts.size, width))

    return Trace(
        dense=dense,
        weights=SparseWeights(rows(weights, columns, per_task, width), *dense.n_active.shape),
        cells=rows(cells, groups, dense.n_active, n_groups),
    )


def _sites(sampler: Sampler, trace: Trace) -> Draws:
    dense, hierarchy, sites = trace.dense, sampler.hierarchy, {}
    for name, values in hierarchy.likelihoods.named(dense.parameters).items():
        sites[name] = np.asarray(values)
    for h, (name, span) in enumerate(sampler.updates.prior.space.ranges.items()):
        drawn = span.from_free(dense.hyperparameters[..., h])
        sites[site_name(hierarchy.prior, name)] = np.asarray(drawn)
    if hierarchy.annotations is not None:
        slopes = dense.hyperparameters[..., sampler.updates.prior.slopes]
        sites["annotation_effects"] = slopes / hierarchy.annotations.std
    if hierarchy.has_background and hierarchy.background_variance is None:
        sites["background_variance"] = dense.background_variance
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
        drawn = TaskCovariance(dense.loadings[at], float(dense.tau[at]))
        yield task_matrix(sampler.hierarchy, drawn, root @ root.T)


def _marginals(problem: Problem, trace: Trace, weights: Drawn) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and lfsr of each standardised weight.

    The background alone counts for a sign only as far as that is likelier than the other.
    """
    functionals, parts = problem.preprocessing.weight_functionals(), []
    for rows in column_slices(problem.preprocessing.x_mean, weights.n_components):
        draws = weights.draws_of(functionals[rows])
        is_off = trace.weights.draws_of(functionals[rows]) == 0
        of_background = (np.sign(draws) * is_off).mean(0)
        signs = [((s * draws > 0) & ~is_off).mean(0) + (s * of_background).clip(0) for s in (1, -1)]
        parts.append([draws.std(0), (1 - np.maximum(*signs)).clip(0)])
    std, lfsr = np.concatenate(parts, axis=-1)
    return std, lfsr


def _correlations(problem: Problem, pip: np.ndarray) -> sparse.csr_array:
    is_shrunk = problem.preprocessing.group_of_feature >= 0
    likeliest = np.argsort(-pip * is_shrunk, kind="stable")[:_MOST_FEATURES]
    features = np.sort(likeliest[(is_shrunk & (pip >= _LEAST_PIP))[likeliest]])
    return correlations_above(problem.source, features, features, LEAST_PURITY)


def _status(faults: list[str], n_draws: int) -> Status:
    reason = Reason.CHAINS_DISAGREE if faults else Reason.CONVERGED
    message = (
        f"The Gibbs sampler did not converge: {'; '.join(faults)}. Raise warmup and draws. "
        "If many nearly collinear features matter together, use the default method."
    )
    runs = (Run("Gibbs sampling", n_draws, reason),)
    return Status.of_runs(reason, runs, message if faults else None)


def to_fit(
    problem: Problem,
    sampler: Sampler,
    trace: Trace,
    faults: list[str],
    n_iter: int,
    chose_length: bool,
) -> Fit:
    dense, hierarchy, weights = trace.dense, problem.hierarchy, trace.whole_weights()
    statistics = {"log_density": dense.log_likelihood}
    pip = correlations = None
    if hierarchy.has_point_mass:
        statistics["n_active"] = dense.n_active
        pip = inclusion_by_feature(problem, trace.inclusion_by_chain().mean(0))
        correlations = _correlations(problem, pip)
    chains = Chains(statistics, dense.noise_root, hierarchy.noise != "correlated", chose_length)
    task_variances = dense.tau + (dense.loadings**2).sum(-1).mean(-1)
    of_mean = sampler.data.fits(*problem.split(weights.mean)).squares()
    squares = np.maximum(dense.fit_squares.mean((0, 1)) - of_mean, 0)
    noise = mean_noise(chains)
    slopes = dense.hyperparameters[..., sampler.updates.prior.slopes].mean((0, 1))
    estimates = Estimates(
        *_marginals(problem, trace, weights),
        task_covariance=mean_task_covariance(_task_covariances(sampler, trace)),
        noise=noise,
        fit_variance=sampled_fit_variance(problem.data, squares, np.diag(noise)),
        lfsr_counts_zero=True,
        pip=pip,
        annotation_effects=hierarchy.annotations and hierarchy.annotations.effects(slopes),
    )
    scales = SparseScales(
        variances=sampler.updates.prior.grid.points,
        cells=trace.cells[:, np.argsort(problem.layout.group_order)],
        task_variances=task_variances,
        sites=_sites(sampler, trace),
    )
    model, notices = held_groups(problem, "The Gibbs sampler")
    if (
        hierarchy.has_point_mass
        and _MANY_GROUPS <= len(problem.layout.sizes) < 2 * dense.n_active.mean()
    ):
        notices.append(
            "Most groups seem to have some effect, so a high inclusion probability says little of "
            "any one. Read the sizes of the effects."
        )
    fit = build_fit(
        "gibbs",
        model,
        _status(faults, n_iter),
        problem.preprocessing.with_parameters(dense.parameters.mean((0, 1))),
        weights,
        estimates,
        scales=scales,
        chains=chains,
        notices=notices,
    )
    if hierarchy.has_point_mass:
        return fit.with_selection(source=SelectionSource.DRAWS, correlations=correlations)
    return fit
