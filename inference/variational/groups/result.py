"""From the best of the ascents to a posterior."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....models._arrays import cholesky
from ....models._layout import scaled_roots
from ....models._model import Model, with_likelihoods
from ....models._search_space import SearchSpace
from ...data.problem import Problem
from ...numerics.backend import NUMPY
from ...numerics.linalg import blocks_of
from ...numerics.solver import solve
from ...posterior.building import (
    Marginals,
    build_fit,
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
    inclusion_by_feature,
    normal_terms,
)
from ...posterior.factors import QLoadings
from ...posterior.fit import Estimates, Fit, InitialValues
from ...posterior.groups import Cavities, GroupFactors, QBackground, side_by_side
from ...posterior.weights import GaussianWeights, IndependentWeights, Weights
from ...status import Run
from ..conjugate import with_marginal_variances
from ..stopping import Outcome, Stopping, best_of, status_of
from .ascent import ascend, start
from .covariances import loadings_spread
from .state import Setup, Sweep
from .weights import components


def _marginals(setup: Setup, q: Sweep) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and lfsr of the shrunk columns' standardised weights.

    Given v a weight is normal. Its background, of prior variance u, has the variance u(1 − uC), and
    takes up a part uC of any move of the weight's own sparse part.
    """
    layout, backward, terms = setup.problem.layout, np.asarray(q.tasks.backward), []
    dense = setup.background_variances(q.point, q.tasks)
    mean = np.asarray(q.tasks.forward @ setup.mean(q))
    maps = blocks_of(setup.problem.within_groups, layout.shapes)
    for bucket, cavities, tilted, own_map in zip(
        setup.buckets, q.cavities, q.tilted, maps, strict=True
    ):
        size, to_user = own_map.shape[1], np.asarray(own_map[:, None])
        u = np.outer(setup.axes.weights[bucket.columns][::size], dense)[..., None, None]
        left = to_user @ (np.eye(size) - u * bucket.blocks(q.precisions))
        centre = Cavities(to_user, *cavities[1:]).weights(bucket.by_group(mean))
        of_dense, parts = (u * left * to_user).sum(-1), []
        mapped = cavities._replace(basis=left @ cavities.basis)
        for groups, own, _, p, s in components(mapped, tilted.probabilities, q.grid.points):
            means = centre[groups] + own.weights(own.linear * s - tilted.mean[groups])
            variances = of_dense[groups] + own._replace(basis=own.basis**2).weights(s)
            first = 0 if q.point.background else 1  # or else the weight is then exactly zero
            given = (
                _unrotated(backward**k, part[first:]) for k, part in [(1, means), (2, variances)]
            )
            parts.append(normal_terms(p[first:], *given).sum(1))
        terms.append(np.concatenate(parts, axis=1))
    first, second, negative = side_by_side(terms)
    zero = np.repeat(_probabilities(q)[0], layout.sizes[layout.group_order]) * (
        not q.point.background
    )
    return Marginals(first, second, negative, zero, 1 - zero).std_and_lfsr()


def _unrotated(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """matrix·values, for (..., P, size)."""
    return np.tensordot(values, matrix, (-2, 1)).swapaxes(-1, -2)


def _probabilities(q: Sweep) -> np.ndarray:
    return np.hstack([own.probabilities for own in q.tilted])


def _gaussian_weights(setup: Setup, q: Sweep) -> GaussianWeights:
    """For prediction: q's means, and the covariance under normal priors that would leave each
    group as uncertain as q does. Unlike q, it knows that correlated features can trade an effect.
    """
    problem, point, roots = setup.problem, q.point, []
    dense = scaled_roots(problem.layout, point.background * setup.axes.weights)
    for cavities, tilted, root, of_dense in zip(
        q.cavities, q.tilted, point.roots, dense, strict=True
    ):
        sums = []
        for groups, own, _, p, s in components(cavities, tilted.probabilities, q.grid.points):
            variance = (p * (s + (own.linear * s - tilted.mean[groups]) ** 2)).sum(0)
            sums.append(np.stack([variance, variance * own.precision, tilted.mean[groups] ** 2]))
        variance, leverage, square = np.concatenate(sums, axis=1).mean((2, 3))
        v = np.minimum(
            variance / (1 - leverage).clip(1e-12),
            np.maximum(variance + square, variance / (1 - leverage).clip(0.5)),
        )
        roots.append(cholesky((v[:, None, None] + 1e-200) * root @ root.mT + of_dense**2))
    response, mean = point.response.of_features, setup.mean(q)
    covariance = solve(problem.data.design, response, tuple(roots), q.tasks, mean).covariance
    intercepts = with_marginal_variances(q.intercepts, point.site_noise)
    return GaussianWeights.of(mean, covariance, intercepts, problem.source.summary.n_rows)


def _factors(setup: Setup, q: Sweep) -> GroupFactors:
    point, size = q.point, setup.hyperparameter_search.scale(q.point.search)
    (n_tasks, rank), tau = point.loadings.shape, size * setup.tau
    x = loadings_spread(point.loadings, point.shape, setup.n_columns)
    response = q.residuals + q.weights @ setup.axes.features
    return GroupFactors(
        cavities=q.cavities,
        variances=q.grid.points,
        probabilities=_probabilities(q),
        size=size,
        tasks=q.tasks,
        roots=point.roots,
        group_covariances=point.group_covariances,
        loadings=QLoadings(
            np.sqrt(tau * (1 + x)) * point.loadings, tau * x / n_tasks * np.eye(rank)
        ),
        residual=tau * point.shape,
        tau=tau,
        background=QBackground(setup.axes, point.background, response)
        if point.background
        else None,
    )


def _fitted_model(setup: Setup, q: Sweep, factors: GroupFactors) -> Model:
    problem, hierarchy, point = setup.problem, setup.hierarchy, q.point
    declared, learnt = problem.declared, dict[str, Any]()
    if hierarchy.sizes_with_covariance:
        learnt["group_covariance"] = SearchSpace(hierarchy.wishart).at(point.wishart_point)
    if hierarchy.task_penalty:
        covariance = problem.preprocessing.task_matrix(factors.residual + factors.residual.T) / 2
        learnt |= {"task_covariance": covariance, "tau": None, "hold_scale": False}
    elif hierarchy.task_covariance is None and not hierarchy.holds_scale:
        learnt["tau"] = factors.tau
    if hierarchy.has_background:
        learnt["background_variance"] = point.background / factors.size
    noise = filled_noise(problem, point.noise, declared.noise)
    model = dataclasses.replace(declared, noise_variance=noise, **learnt)
    return setup.hyperparameter_search.fitted_model(point.search, model)


def _independent_weights(
    setup: Setup, q: Sweep, std: np.ndarray
) -> tuple[IndependentWeights, np.ndarray]:
    """For a problem with features outside it. Also the variance of a new row's fit: with d degrees
    of freedom, a rotated task's is d/(N − d).
    """
    left, total = q.precisions, setup.data.total
    dof = (1 - left + left**2 * q.variances).sum(1) + np.count_nonzero(setup.data.intercept_norms)
    intercepts = with_marginal_variances(q.intercepts, q.point.site_noise)
    mean = np.hstack([setup.mean(q), intercepts.mean])
    variance = np.hstack([std**2, intercepts.variance])
    weights = IndependentWeights(mean, variance, np.ones(len(std)), None)
    return weights, np.asarray(q.tasks.backward**2 @ (dof / np.maximum(total - dof, 1)))


def to_fit(setup: Setup, outcome: Outcome[Sweep], runs: tuple[Run, ...]) -> Fit:
    """Make a fit from the ascent that was kept, of these runs."""
    q = outcome.state
    factors = _factors(setup, q)
    problem, layout = setup.problem, setup.problem.layout
    marginals = np.empty((2, problem.n_tasks, len(layout.group_of_column)))
    marginals[..., layout.order] = _marginals(setup, q)
    weights: Weights
    if problem.excluded is None:
        weights = _gaussian_weights(setup, q)
        fit_variance = gaussian_fit_variance(problem, weights)
        if len(layout.covariates):
            marginals[..., layout.covariates] = gaussian_marginals(
                problem, weights, layout.covariates
            )
    else:  # the covariates' marginals wait for the features outside
        weights, fit_variance = _independent_weights(setup, q, marginals[0][:, layout.order])
        marginals[..., layout.covariates] = 1
    (mean, covariance), included = factors.loadings, 1 - factors.probabilities[0]
    estimates = Estimates(
        std=marginals[0],
        lfsr=marginals[1],
        task_covariance=mean @ mean.T + factors.residual * (1 + np.trace(covariance) / factors.tau),
        noise=q.point.noise,
        fit_variance=fit_variance,
        pip=inclusion_by_feature(problem, included) if problem.hierarchy.has_point_mass else None,
        annotation_effects=setup.hyperparameter_search.annotation_effects(q.point.search),
    )
    record = problem.preprocessing.with_parameters(q.point.parameters)
    return build_fit(
        "vi",
        with_likelihoods(_fitted_model(setup, q, factors), record.encoding.kinds),
        status_of(outcome, runs),
        record,
        weights,
        estimates,
        scales=factors,
        elbo=np.array(outcome.history) + (q.elbo - q.objective),
    )


def fit_guide(
    problem: Problem, guess: InitialValues, starts: Sequence[str], stopping: Stopping
) -> Fit:
    """The ``"uniform"`` start has no effects, and the other has the initial values."""
    with NUMPY.running(max(problem.n_axes, problem.n_tasks)):
        setup = Setup(problem, guess)
        outcomes: list[Outcome[Sweep]] = []
        runs = []
        for name in sorted(starts):
            rival = max((outcome.elbo for outcome in outcomes), default=-np.inf)
            first = start(setup, name == "uniform")
            outcomes.append(ascend(setup, first, stopping._replace(rival=rival)))
            runs.append(outcomes[-1].as_run("groups", name))
        return to_fit(setup, best_of(outcomes), tuple(runs))
