"""The step between two sweeps: of the hyperparameters, q(V), q(Ω) and any pseudo-observations."""

import numpy as np

from ....models._arrays import cholesky, correlation_of, diagonal
from ....models._constants import NOISE_FLOOR
from ....models._search_space import SearchSpace
from ...conditionals import background, graphical_lasso
from ...data.regression import noise_variances
from ...numerics.solver import TaskRotation
from ..conjugate import correlated_noise_step
from . import covariances, targets
from .state import Point, Setup, Sweep, evidence_of
from .sweep import noise_scatter


def next_point(setup: Setup, q: Sweep, step: float) -> Point:
    """Each hyperparameter goes this share of the way to where the ELBO would be highest, were
    the cavities to stay.
    """
    point = update_background(setup, q.point, q.tasks, q.residuals**2 + q.variances, step)
    point = _update_task_covariances(setup, q, point, step)
    point = update_group_covariances(setup, point, [own.group_scatter for own in q.moments])
    point = _rescale_group_covariances(setup, q, point, step)
    point = _update_observations(setup, q, point, step)
    search = point.search._replace(last_move=0 * point.search.last_move)
    return point._replace(
        search=setup.hyperparameter_search.update(search, evidence_of(q.tilted), q.grid, step)
    )


def update_background(
    setup: Setup, point: Point, tasks: TaskRotation, squares: np.ndarray, step: float
) -> Point:
    hierarchy = setup.hierarchy
    if hierarchy.background_variance is not None or not hierarchy.has_background:
        return point
    best = background.best_variance(setup.axes, np.asarray(tasks.variances), squares)
    return point._replace(background=point.background + step * (best - point.background))


def _scatter(
    q: Sweep, sums: np.ndarray, counts: np.ndarray, variances: np.ndarray, step: float
) -> tuple[np.ndarray, float]:
    """The expected scatter of n vectors, and n, for a covariance that is diag(variances) when
    rotated, and of which the ELBO has the slope that ``sums`` from ``counts`` vectors would.

    EM would take n to be all the rows or features. The most that inform any one rotated task is
    far fewer, and so moves faster.
    """
    n = (counts.max() + 1e-3) / step
    rotated = sums + np.diag((n - counts) * variances)
    return np.asarray(q.tasks.backward @ rotated @ q.tasks.backward.T), float(n)


def _update_noise(
    setup: Setup,
    q: Sweep,
    precisions: np.ndarray,
    of_weights: np.ndarray,
    count: float,
    step: float,
) -> np.ndarray:
    """Ψ. ``of_weights`` is the scatter of ``count`` vectors that have its correlations."""
    data, structure, old, joint = setup.data, setup.hierarchy.noise, q.point.noise, setup.joint
    if q.cells is None:
        left, ones = data.total - (1 - precisions).sum(1), np.ones(len(old))
        errors, n = _scatter(q, noise_scatter(setup, q, precisions), np.asarray(left), ones, step)
        noise = np.diag(noise_variances(data, np.diag(errors), n * ones, structure))
    else:
        wanted = targets.update_noise(np.diag(old), q.cells, data, structure)
        noise = np.diag(np.diag(old) + step * (wanted - np.diag(old)))
    if len(joint):
        if q.cells is not None:
            errors, n = targets.noise_scatter(old, q.cells, joint, step)
        block, floor = np.ix_(joint, joint), NOISE_FLOOR * data.target_variance[joint]
        variances, correlation = correlated_noise_step(
            np.diag(old)[joint],
            correlation_of(old[block]),
            errors,
            n,
            of_weights[block],
            count,
            floor,
        )
        noise[block] = correlation * np.sqrt(np.outer(variances, variances))
    return noise


def _update_task_covariances(setup: Setup, q: Sweep, point: Point, step: float) -> Point:
    """Ψ and then Σ. Of each cell, a part λ informs Ψ, and the rest the background's Σ."""
    hierarchy, e = setup.hierarchy, np.asarray(q.tasks.variances)
    precisions = setup.axes.precisions(setup.background_variances(point, q.tasks))
    scores, gains = precisions * q.residuals, point.background * setup.axes.spectrum
    dense = scores * gains @ scores.T + np.diag(precisions**2 * q.variances @ gains)
    sums = sum(own.task_scatter for own in q.moments) + np.outer(e, e) * dense
    counts = sum(own.counts for own in q.moments) + (1 - precisions).sum(1)
    scatter, count = _scatter(q, sums, counts, e, step)
    scatter, shape, loadings = scatter / setup.tau, point.shape, point.loadings
    x = covariances.loadings_spread(loadings, shape, setup.n_columns)

    if hierarchy.learns_noise:
        of_weights = covariances.residual_scatter(scatter, count, shape, loadings, x)
        follows = hierarchy.follows_noise
        noise = _update_noise(setup, q, precisions, follows * of_weights, follows * count, step)
        shape = np.asarray(correlation_of(noise)) if follows else shape
        point = point._replace(noise=noise)
    if hierarchy.task_penalty:
        shape = graphical_lasso.update_covariance(
            shape, scatter / count, count, point.lasso_strength * hierarchy.task_penalty
        )
    elif hierarchy.rank:
        loadings = covariances.update_loadings(scatter, count, shape, hierarchy.rank, x)
    return point._replace(shape=shape, loadings=loadings)


def update_group_covariances(setup: Setup, point: Point, scatters: list[np.ndarray]) -> Point:
    """From the scatter of each W_i. That of Z_i is what its prior expects."""
    hierarchy, (n_tasks, rank) = setup.hierarchy, point.loadings.shape
    old = [np.asarray(root @ root.mT) for root in point.roots]
    if penalty := hierarchy.group_penalty:
        new = (
            graphical_lasso.update_correlations(
                matrix, own / n_tasks, n_tasks, point.lasso_strength * penalty
            )
            for matrix, own in zip(old, scatters, strict=True)
        )
        return point._replace(roots=tuple(map(cholesky, new)))
    if not hierarchy.sizes_with_covariance:
        return point
    with_latent = [
        own + rank * matrix if own.shape[1] in hierarchy.sizes_with_covariance else None
        for matrix, own in zip(old, scatters, strict=True)
    ]
    factors, wishart_point = covariances.update_group_covariances(
        with_latent, n_tasks + rank, hierarchy.wishart, point.wishart_point
    )
    pairs = zip(factors, point.roots, strict=True)
    roots = tuple(root if own is None else own.root / np.sqrt(own.dof) for own, root in pairs)
    return point._replace(roots=roots, group_covariances=factors, wishart_point=wishart_point)


def _rescale_group_covariances(setup: Setup, q: Sweep, point: Point, step: float) -> Point:
    """λ and every q(Ω_i) together, by Fisher's scoring. Beside groups that have no Ω_i, that
    sets how much larger the others' weights are, which the last update moves only slowly.
    """
    space, factors = SearchSpace(setup.hierarchy.wishart), point.group_covariances
    if "lambda_" not in space.ranges or all(factors) or not any(factors):
        return point
    excesses = [
        diagonal(np.linalg.solve(root @ root.mT, own.group_scatter)) - len(point.noise)
        for factor, root, own in zip(factors, q.point.roots, q.moments, strict=True)
        if factor
    ]
    scores = np.concatenate([own.sum(1) / 2 for own in excesses])
    shift = step * np.clip(scores.sum() / (scores @ scores + 0.5), -1, 1)
    ratio, pairs = np.exp(shift / 2), zip(factors, point.roots, strict=True)
    return point._replace(
        roots=tuple(root * ratio if own else root for own, root in pairs),
        group_covariances=tuple(own and own._replace(root=own.root * ratio) for own in factors),
        wishart_point=point.wishart_point + shift * (np.array([*space.ranges]) == "lambda_"),
    )


def _update_observations(setup: Setup, q: Sweep, point: Point, step: float) -> Point:
    """The pseudo-observations, whose noise follows Ψ's step, and the likelihoods' parameters."""
    if q.cells is None:
        return point._replace(site_noise=point.noise)
    fits, parameters = setup.fits(q), point.parameters
    response, site_noise = targets.update_pseudo_observations(
        point.response, np.linalg.inv(point.site_noise), fits, q.cells, step
    )
    if len(parameters):
        likelihoods = setup.hierarchy.likelihoods
        parameters = np.asarray(likelihoods.parameter_step(parameters, q.cells.scores, step))
    change = np.linalg.cholesky(point.noise) @ np.linalg.inv(np.linalg.cholesky(q.point.noise))
    site_noise = change @ site_noise @ change.T
    return point._replace(response=response, site_noise=site_noise, parameters=parameters)
