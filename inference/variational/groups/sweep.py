"""One sweep over the groups, and the ELBO after it."""

import numpy as np
from scipy.special import gammaincc

from ....models.priors import family_of
from ...conditionals import background, graphical_lasso
from ...data.regression import residual_products
from ...posterior.groups import side_by_side
from ..conjugate import intercept_factor, intercepts_divergence
from . import covariances, targets
from .state import Point, Setup, Sweep
from .weights import find_cavities, moments, update_groups


def sweep(setup: Setup, point: Point, weights: np.ndarray, leverages: list[np.ndarray]) -> Sweep:
    """Every q(γ_i, W_i) once, from the sparse part's present means, and then the ELBO."""
    tasks = setup.rotation(point)
    e, rotated = np.asarray(tasks.variances), np.asarray(tasks.forward @ weights)
    precisions = setup.axes.precisions(setup.background_variances(point, tasks))
    residuals = setup.residuals(point, tasks, weights)
    grid = setup.hyperparameter_search.grid(
        point.search, setup.n_points, setup.task_variance, setup.gain
    )
    log_masses, updated = np.log(setup.hyperparameter_search.masses(point.search, grid)), []
    for bucket, roots, old in zip(setup.buckets, point.roots, leverages, strict=True):
        logs = log_masses[:, bucket.groups] if log_masses.shape[1] > 1 else log_masses
        before = find_cavities(bucket, np.asarray(roots), e, precisions, rotated, residuals)
        own, tilted, moved = update_groups(
            bucket, before, precisions, rotated, old, logs, grid.points
        )
        residuals = residuals - moved
        updated.append((own, tilted))
    cavities, all_tilted = zip(*updated, strict=True)
    found = tuple(
        moments(own, tilted, grid.points, np.asarray(roots), e)
        for (own, tilted), roots in zip(updated, point.roots, strict=True)
    )
    pairs = zip(setup.buckets, found, strict=True)
    q = Sweep(
        point,
        tasks,
        precisions,
        grid,
        cavities,
        all_tilted,
        found,
        weights=side_by_side([own.weights(tilted.mean) for own, tilted in updated]),
        residuals=residuals,
        variances=np.sum([b.fit_variances(own.covariances) for b, own in pairs], axis=0),
        intercepts=intercept_factor(setup.data, point.response, point.site_noise),
    )
    return _with_elbo(setup, q)


def noise_scatter(setup: Setup, q: Sweep, precisions: np.ndarray) -> np.ndarray:
    """⟨εεᵀ⟩ of the rotated noise of complete targets, less its variance given the sparse part:
    λ∘R and λ²V along the axes, and off them all that the intercepts leave.
    """
    along = setup.data.response.of_features @ setup.axes.of_response
    off = residual_products(setup.data, setup.data.null_fits(q.intercepts.mean)) - along @ along.T
    off += np.diag(q.intercepts.variance @ setup.data.intercept_norms)
    scores, forward = precisions * q.residuals, q.tasks.forward
    of_sparse = np.diag((precisions**2 * q.variances).sum(1))
    return np.asarray(forward @ off @ forward.T + scores @ scores.T + of_sparse)


def _cell_sums(setup: Setup, q: Sweep) -> targets.CellSums:
    """The background takes up part of any move of the sparse part, λ being what is left. Each
    rotated task's cells are all scaled by the mean of that.
    """
    assert setup.batches is not None
    left, whole = (q.precisions**2 * q.variances).sum(1), q.variances.sum(1)
    factors = (left / (whole + 1e-300))[:, None, None]
    fitted = targets.Fitted(
        dual=np.asarray(setup.fits(q).dual),
        intercepts=q.intercepts,
        to_tasks=np.asarray(q.tasks.backward),
        covariances=tuple(factors * own.covariances for own in q.moments),
        axes=setup.axes.of_response,
        axis_variances=(1 - q.precisions)[:, : None if q.point.background else 0],
        noise=q.point.noise,
        joint=setup.joint,
        parameters=q.point.parameters,
    )
    return setup.batches.sum(targets.sum_cells, fitted, likelihoods=setup.hierarchy.likelihoods)


def _with_elbo(setup: Setup, q: Sweep) -> Sweep:
    """⟨ln p(Y | W, μ)⟩ − KL(q ‖ p)."""
    point, hierarchy, cells = q.point, setup.hierarchy, None
    if setup.batches is None:
        misfit = np.trace(noise_scatter(setup, q, q.precisions)) + (1 - q.precisions).sum()
        elbo = -(setup.data.total * np.linalg.slogdet(2 * np.pi * point.noise)[1] + misfit) / 2
    else:
        elbo = (cells := _cell_sums(setup, q)).log_likelihood
    elbo -= sum(own.divergence.sum() for own in q.tilted) + intercepts_divergence(q.intercepts)
    if n_excluded := setup.problem.n_excluded:  # each is held at zero
        elbo += n_excluded * np.log(setup.hyperparameter_search.masses(point.search, q.grid)[0, 0])
    elbo -= background.divergence(q.precisions, q.residuals**2 + q.variances)
    elbo -= covariances.loadings_cost(point.loadings, point.shape, setup.n_columns)
    if hierarchy.sizes_with_covariance:
        elbo -= covariances.group_covariances_cost(
            point.group_covariances,
            sum(point.loadings.shape),
            hierarchy.wishart,
            point.wishart_point,
        )
    if hierarchy.group_penalty:  # Ω_i is a point mass in the guide
        matrices = (np.asarray(root @ root.mT) for root in point.roots)
        elbo += sum(graphical_lasso.log_prior(m, hierarchy.group_penalty).sum() for m in matrices)
    if family_of(hierarchy.prior) == "improper":  # it is cut off at the top of the grid
        omega, _, phi = hierarchy.prior.gig(1, 1)
        elbo += len(hierarchy.layout.sizes) * np.log(
            gammaincc(omega, phi / 2 / np.exp(q.grid.edges[-1]))
        )
    penalty = setup.hyperparameter_search.log_prior(point.search)
    if hierarchy.task_penalty:
        penalty += float(graphical_lasso.log_prior(point.shape, hierarchy.task_penalty))
    likelihoods = hierarchy.likelihoods.parameters
    penalty += likelihoods.log_density(point.parameters).sum()
    return q._replace(cells=cells, elbo=float(elbo), objective=float(elbo + penalty))
