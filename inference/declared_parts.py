"""This module lets EP and VI fit the parts that a user declares in code: Σ, Ω, the noise and μ.

Those methods fit a model in *rounds*. Within a round, each declared covariance is held fixed, and
conjugate priors stand in for the declared priors of the noise and of μ. Between two rounds, all of
these move to suit the last fit. So the methods themselves know nothing of the declarations.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..models._arrays import inverse, times_blocks, transpose
from ..models._declared_covariances import LearntCovariance, is_distribution
from ..models._hyperparameters import with_values
from ..models._layout import Layout
from ..models._model import Model, has_learnt_covariance
from ..models._structure import known_roots
from .conditionals.declared_covariances import BatchEvidence, CovarianceSearch, Evidence
from .conditionals.stand_in_priors import match_intercept_prior, match_noise_prior
from .data.problem import Problem
from .data.regression import Data, Intercepts, NoisePrior
from .numerics.backend import JAX
from .numerics.linalg import blocks_of
from .numerics.solver import TaskRotation
from .posterior.building import MethodResult
from .posterior.fit import Fit
from .posterior.groups import GroupFactors, LikelihoodMessages
from .posterior.scales import GridScales, SampledScales
from .posterior.weights import GaussianWeights, SampledWeights
from .status import Reason, Run, Status

# The rounds have converged when the next would raise the objective by less than this, in nats.
_MIN_RISE = 0.005
# There are at most this many rounds.
_MAX_ROUNDS = 30
# Steps that keep to one direction are lengthened by at most this factor.
_MAX_STEP_LENGTH = 4.0
# Steps that turn back are shortened by at most this factor.
_MIN_STEP_LENGTH = 0.25


# The model with the declared covariances filled in.


def _filled(learnt: LearntCovariance, sites: Mapping[str, np.ndarray]) -> Any:
    """Fill the values of its sites into a ``Covariance``."""
    values = {name: float(sites[site]) for name, site in learnt.site_names.items()}
    return with_values(learnt.declaration, values)


def _symmetrized(matrix: Any) -> np.ndarray:
    return np.asarray(matrix + matrix.T) / 2


def _filled_group_covariance(problem: Problem, sites: Mapping[str, np.ndarray]) -> Any:
    """Give the model's ``group_covariance`` with its values, or matrices, taken from the sites.

    A distribution whose matrices are not among the sites stays as it is.
    """
    layout = problem.layout
    declared = problem.declared.group_covariance
    by_name = (
        {str(name): value for name, value in declared.items()} if isinstance(declared, dict) else {}
    )
    for learnt in problem.hierarchy.learnt_group_covariances:
        size = int(learnt.sizes[0])
        if not is_distribution(learnt.declaration):
            values = [_filled(learnt, sites)] * len(learnt.indices)
            if not isinstance(declared, dict):
                return values[0]
        elif f"Omega_{size}" in sites:
            places = np.searchsorted(np.flatnonzero(layout.sizes == size), learnt.indices)
            values = [_symmetrized(matrix) for matrix in sites[f"Omega_{size}"][places]]
        else:
            continue
        by_name |= dict(
            zip((str(layout.names[group]) for group in learnt.indices), values, strict=True)
        )
    return {name: by_name[str(name)] for name in layout.names if str(name) in by_name} or declared


def _filled_model(
    model: Model, problem: Problem, sites: Mapping[str, np.ndarray], between_tasks: Any = None
) -> Model:
    """Fix the learnt covariances. ``between_tasks`` is the matrix for a distribution of Σ."""
    changes: dict[str, Any] = {}
    learnt = problem.hierarchy.learnt_task_covariance
    if learnt is not None and not is_distribution(learnt.declaration):
        changes["task_covariance"] = _filled(learnt, sites)
    elif between_tasks is not None:
        changes = {"task_covariance": _symmetrized(between_tasks), "tau": None, "hold_scale": False}
    if problem.hierarchy.learnt_group_covariances:
        changes["group_covariance"] = _filled_group_covariance(problem, sites)
    return dataclasses.replace(model, **changes)


# What a round's fit says.


class _Factors(NamedTuple):
    """These are the fields of VI's ``GroupFactors`` that EP has too."""

    messages: list[LikelihoodMessages]
    probabilities: np.ndarray
    variances: np.ndarray
    tasks: TaskRotation


def _factors_of_ep(scales: GridScales, layout: Layout) -> _Factors:
    """Write EP's cavities as messages to coordinates that have the prior N(0, vI)."""
    assert scales.cavities is not None
    cavities = scales.cavities.take(np.arange(len(layout.sizes)), np.arange(len(layout.order)))
    probabilities = scales.probabilities[:, layout.group_order]
    if cavities.specific is not None:
        probabilities = (probabilities - cavities.specific.by_bin(probabilities.shape)).clip(0)

    stds = np.sqrt(np.asarray(cavities.tasks.variances))[:, None]
    messages = []
    for columns, (n_groups, size) in zip(layout.column_slices, layout.shapes, strict=True):
        precision, linear = (
            values[:, columns].reshape(-1, n_groups, size).swapaxes(0, 1)
            for values in (stds**2 * cavities.precision, stds * cavities.weighted_mean)
        )
        messages.append(LikelihoodMessages(stds[..., None] * np.eye(size), precision, linear))
    variances = scales.variances / float(cavities.tasks.mean_variance)
    return _Factors(messages, probabilities, variances, cavities.tasks)


def _evidence(result: MethodResult) -> Evidence:
    """Take the groups' likelihood messages from a fit, in terms of the standardised weights."""
    layout = result.problem.layout
    scales = result.fit.scales
    factors = _factors_of_ep(scales, layout) if isinstance(scales, GridScales) else scales
    assert isinstance(factors, _Factors | GroupFactors)
    stds = np.sqrt(np.asarray(factors.tasks.variances))[:, None, None]
    batch_ends = np.cumsum([n_groups for n_groups, _ in layout.shapes])[:-1]
    by_batch = zip(
        factors.messages,
        blocks_of(result.problem.within_groups, layout.shapes),
        np.split(factors.probabilities[1:], batch_ends, axis=1),
        strict=True,
    )
    batches = []
    for messages, to_standardized, probabilities in by_batch:
        basis = np.asarray(to_standardized)[:, None] @ messages.basis / stds
        batches.append(BatchEvidence(basis, messages.precision, messages.linear, probabilities))
    return Evidence(batches, factors.variances, factors.tasks)


def _next_intercept_prior(prior: Any, data: Data, fit: Fit) -> tuple[Intercepts, float]:
    """Move the stand-in for the prior of μ, the last intercept. The covariates keep theirs."""
    assert isinstance(fit.weights, GaussianWeights)
    mean, variance = (np.array(values) for values in data.intercept_prior)
    posterior = Intercepts(fit.weights.mean[:, -1], fit.weights.intercept_variance[:, -1])
    matched, change = match_intercept_prior(
        prior, Intercepts(mean[:, -1], variance[:, -1]), posterior
    )
    mean[:, -1], variance[:, -1] = matched
    return Intercepts(mean, variance), change


def _next_noise_prior(prior: Any, problem: Problem, fit: Fit) -> tuple[NoisePrior, float]:
    """Move the stand-in for the prior of the noise. Tasks with one σ² divide it equally."""
    has_noise = np.asarray(problem.data.has_noise)
    assert problem.data.noise_prior is not None
    stand_in = NoisePrior(*(values[has_noise] for values in problem.data.noise_prior))
    variances = np.diag(fit.estimates.noise)[has_noise]
    tasks = len(problem.preprocessing.x_mean) + problem.preprocessing.fitted[has_noise]
    n_observed = problem.source.summary.columns.take(tasks).total
    counts = n_observed / (1 + fit.estimates.fit_variance[has_noise] / variances)

    n_sharing = has_noise.sum() if problem.hierarchy.noise == "shared" else 1
    pooled = NoisePrior(*(n_sharing * values[::n_sharing] for values in stand_in))
    pooled_counts = counts.reshape(-1, n_sharing).sum(1)
    matched, change = match_noise_prior(prior, pooled, variances[::n_sharing], pooled_counts)
    of_all_tasks = np.zeros((2, len(has_noise)))
    of_all_tasks[:, has_noise] = np.array(matched) / n_sharing
    return NoisePrior(*of_all_tasks), change


def _next_data(model: Model, result: MethodResult) -> tuple[Data, float]:
    """Give the data with the next stand-ins, and about how far they will move the fit, in nats."""
    data = result.problem.data
    total_change = 0.0
    if model.intercept_prior is not None:
        intercept_prior, change = _next_intercept_prior(model.intercept_prior, data, result.fit)
        data = data._replace(intercept_prior=intercept_prior)
        total_change += change
    if model.noise_prior is not None and data.has_noise.any():
        noise_prior, change = _next_noise_prior(model.noise_prior, result.problem, result.fit)
        data = data._replace(noise_prior=noise_prior)
        total_change += change
    return data, total_change


class _Position(NamedTuple):
    """This is where the search for the covariances stands."""

    vector: np.ndarray
    last_move: np.ndarray  # which the last round proposed
    length: float = 1.0  # the multiple of that move which was taken

    def after(self, move: np.ndarray) -> "_Position":
        """Take a move, at the length that the secant rule gives along the last move."""
        length = 1.0
        if self.last_move.any():
            fall = 1 - move @ self.last_move / (self.last_move @ self.last_move)
            length = max(self.length / max(fall, self.length / _MAX_STEP_LENGTH), _MIN_STEP_LENGTH)
        return _Position(self.vector + length * move, move, length)


def _status_of_rounds(last: Status, runs: list[Run], has_settled: bool) -> Status:
    if has_settled or not last.converged:
        return last._replace(runs=tuple(runs))
    message = (
        f"The declared covariances and priors did not settle in {_MAX_ROUNDS} rounds of fitting. "
        "Check this fit with fit_nuts, or fix some of their values."
    )
    return last._replace(reason=Reason.OUT_OF_ITERATIONS, runs=tuple(runs), message=message)


def fit_in_rounds(
    model: Model,
    declared: Problem,
    make_problem: Callable[[Model], Problem],
    run: Callable[[Problem], MethodResult],
) -> MethodResult:
    """Fit a model with declared parts, by a method that can only hold those parts fixed.

    ``declared`` is the problem of the model as it is, and ``make_problem`` gives that of any other.
    """
    search = CovarianceSearch(declared.hierarchy) if has_learnt_covariance(model) else None
    # A fit's model has a fixed noise, and so no prior of it.
    fixed_model = dataclasses.replace(model, noise_prior=None)
    problem = make_problem(fixed_model) if search is None else declared
    data = declared.data
    runs: list[Run] = []

    with JAX.float64():
        vector = np.zeros(0) if search is None else search.start()
        position = _Position(vector, np.zeros_like(vector))
        for _ in range(_MAX_ROUNDS):
            if search is not None:
                covariances, sites = search.at(position.vector)
                problem = make_problem(
                    _filled_model(fixed_model, declared, sites, covariances.between_tasks)
                )
            result = run(problem.with_priors_of(data))
            runs += result.fit.status.runs[len(problem.source.preliminary_runs) if runs else 0 :]

            data, rise = _next_data(model, result)
            if search is not None and result.fit.status.converged:
                best = search.step(position.vector, _evidence(result))
                position = position.after(best.point - position.vector)
                rise += best.rise
            if rise < _MIN_RISE or not result.fit.status.converged:
                break

    status = _status_of_rounds(result.fit.status, runs, has_settled=rise < _MIN_RISE)
    return result._replace(fit=dataclasses.replace(result.fit, status=status))


def with_posterior_means(
    model: Model, result: MethodResult, make_problem: Callable[[Model], Problem]
) -> MethodResult:
    """Fill the means of a sampler's draws into each ``Covariance`` of its fit's model.

    A known Ω_i is part of the internal features, so the draws change their coordinates to match.
    """
    fit = result.fit
    if not (has_learnt_covariance(model) and isinstance(fit.scales, SampledScales)):
        return result
    assert isinstance(fit.weights, SampledWeights)
    sites = fit.scales.sites
    means = {name: values.mean((0, 1)) for name, values in sites.items() if values.ndim == 2}
    problem = make_problem(_filled_model(model, result.problem, means))

    layout = problem.layout
    weights = fit.weights.draws.copy()
    scale = sites["scale"]
    for declared, sign in (result.problem.declared, 1), (problem.declared, -1):
        if roots := known_roots(declared.group_covariance, layout):
            maps = transpose(roots if sign > 0 else tuple(map(inverse, roots)))
            weights[..., : len(layout.order)] = times_blocks(
                weights[..., : len(layout.order)], maps
            )
            variances = np.concatenate([(root**2).sum(2).mean(1) for root in roots])
            scale = scale * variances[np.argsort(layout.group_order)] ** sign
    fit = dataclasses.replace(
        fit,
        model=problem.declared,
        preprocessing=dataclasses.replace(
            fit.preprocessing, feature_map=problem.preprocessing.feature_map
        ),
        weights=SampledWeights(weights),
        scales=SampledScales(sites | {"scale": scale}),
    )
    return MethodResult(problem, fit)
