"""Sweeps over the groups, with a step of the hyperparameters between them."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc

from ....models._arrays import Blocks, cholesky, correlation_of
from ....models._search_space import SearchSpace
from ....models.priors import family_of
from ..._data.batches import open_batches
from ..._data.problem import Problem
from ..._data.regression import Intercepts, Response, noise_variances, residual_products
from ..._numerics.backend import NUMPY
from ..._numerics.grid import Grid
from ..._numerics.loop import Outcome
from ..._numerics.solver import TaskRotation, rotate_tasks
from ..._results.factors import GroupCovariances
from ..._results.fit import Guess
from ..._results.groups import Cavities, side_by_side
from ..._shared import background, graphical_lasso
from ..._shared.scale_prior import ScalePrior, Search
from ..conjugate import correlated_noise_step, intercept_factor, intercepts_divergence
from ..stopping import Stopping
from . import covariances, targets
from .weights import Bucket, Moments, Tilted, find_cavities, moments, slices_of, tilt, update_groups

_COARSEST, _FINEST = 0.4, 0.1
"""The grid's spacing in ln v lies between these, and resolves what a group's weights say of v."""
_STARTING_STEPS, _STEP_GROWTH = 6, 1.3


class Point(NamedTuple):
    """All that a sweep holds fixed."""

    search: Search
    noise: np.ndarray  # Ψ
    shape: np.ndarray  # C, or all of Σ if it has no V; S = τ(shape + UUᵀ)
    loadings: np.ndarray  # U
    background: float  # v₀
    roots: Blocks  # of ⟨Ω_i⁻¹⟩⁻¹
    group_covariances: GroupCovariances
    wishart_point: np.ndarray
    parameters: np.ndarray  # the likelihoods' own
    response: Response  # of Y, or of its pseudo-observations
    site_noise: np.ndarray  # their covariance


class Sweep(NamedTuple):
    """q after a sweep. Tuples are by bucket, and P×D and P×r arrays are rotated."""

    point: Point
    tasks: TaskRotation
    grid: Grid
    cavities: tuple[Cavities, ...]
    tilted: tuple[Tilted, ...]
    moments: tuple[Moments, ...]
    weights: np.ndarray  # the mean of the sparse part
    residuals: np.ndarray  # R
    variances: np.ndarray  # V, of the sparse part's fit
    intercepts: Intercepts
    cells: targets.CellSums | None = None
    elbo: float = -np.inf
    objective: float = -np.inf  # with the penalties of the hyperparameters


def _evidence(tilted: list[Tilted] | tuple[Tilted, ...]) -> np.ndarray:
    logs = np.hstack([own.log_evidence for own in tilted])
    return np.exp(logs - logs.max(0))


class GroupAscent:
    def __init__(self, problem: Problem, guess: Guess):
        hierarchy, layout = problem.hierarchy, problem.layout
        self.problem, self.hierarchy, self.data, self.guess = (
            problem,
            hierarchy,
            problem.data,
            guess,
        )
        self.prior = ScalePrior(problem)
        self.axes = background.Axes.of(
            problem.data.design, np.asarray(hierarchy.background_weights)
        )
        self.batches = None if problem.is_complete else open_batches(problem, NUMPY)
        ends = np.cumsum([0, *(count for count, _ in layout.shapes)]).tolist()
        self.buckets = [
            Bucket(
                self.axes.features[columns].reshape(*shape, len(self.axes.spectrum)),
                groups,
                columns,
            )
            for shape, groups, columns in zip(
                layout.shapes, map(slice, ends, ends[1:]), layout.column_slices, strict=True
            )
        ]
        self.tau = hierarchy.fixed_tau or 1.0
        self.n_columns = len(layout.order) * (1 + hierarchy.has_background)
        self.gain = 10 * float(np.max(self.data.target_variance / np.diag(guess.noise)))
        fixed = hierarchy.task_covariance
        self.task_variance = self.tau if fixed is None else float(np.diag(fixed).mean())
        spacing = np.clip(2 / np.sqrt(problem.n_tasks * layout.sizes.max()), _FINEST, _COARSEST)
        self.n_points = int(np.ptp(problem.log_variances(2, 1.0, 1 / self.gain, None)) / spacing)

    def background_variances(self, point: Point, tasks: TaskRotation) -> np.ndarray:
        return np.asarray(point.background * tasks.variances)

    def mean(self, q: Sweep) -> np.ndarray:
        """Of W, background included."""
        dense = self.axes.mean(self.background_variances(q.point, q.tasks), q.residuals)
        return np.asarray(q.tasks.backward @ (q.weights + dense))

    def _rotation(self, point: Point) -> TaskRotation:
        covariance = self.tau * (point.shape + point.loadings @ point.loadings.T)
        return rotate_tasks(np.linalg.cholesky(point.site_noise), covariance)

    def _residuals(self, point: Point, tasks: TaskRotation, weights: np.ndarray) -> np.ndarray:
        response = point.response.of_features @ self.axes.of_response
        return np.asarray(tasks.forward @ (response - weights @ self.axes.features))

    def sweep(self, point: Point, weights: np.ndarray, leverages: list[np.ndarray]) -> Sweep:
        """Every q(γ_i, W_i) once, from the sparse part's present means, and then the ELBO."""
        tasks = self._rotation(point)
        e, rotated = np.asarray(tasks.variances), np.asarray(tasks.forward @ weights)
        precisions = self.axes.precisions(self.background_variances(point, tasks))
        residuals = self._residuals(point, tasks, weights)
        grid = self.prior.grid(point.search, self.n_points, self.task_variance, self.gain)
        log_masses, updated = np.log(self.prior.masses(point.search, grid)), []
        for bucket, roots, old in zip(self.buckets, point.roots, leverages, strict=True):
            logs = log_masses[:, bucket.groups] if log_masses.shape[1] > 1 else log_masses
            before = find_cavities(bucket, np.asarray(roots), e, precisions, rotated, residuals)
            own, tilted, moved = update_groups(
                bucket, before, precisions, rotated, old, logs, grid.points
            )
            residuals = residuals - moved
            updated.append((own, tilted))
        cavities, all_tilted = zip(*updated, strict=True)
        to_tasks = None if self.batches is None else np.asarray(tasks.backward)
        found = tuple(
            moments(own, tilted, grid.points, np.asarray(roots), e, to_tasks)
            for (own, tilted), roots in zip(updated, point.roots, strict=True)
        )
        pairs = zip(self.buckets, found, strict=True)
        q = Sweep(
            point,
            tasks,
            grid,
            cavities,
            all_tilted,
            found,
            weights=side_by_side([own.weights(tilted.mean) for own, tilted in updated]),
            residuals=residuals,
            variances=np.sum([b.fit_variances(own.covariances) for b, own in pairs], axis=0),
            intercepts=intercept_factor(self.data, point.response, point.site_noise),
        )
        return self._with_elbo(q, precisions)

    def _noise_scatter(self, q: Sweep, precisions: np.ndarray) -> np.ndarray:
        """⟨εεᵀ⟩ of the rotated noise of complete targets, less its variance given the sparse part:
        λ∘R and λ²V along the axes, and off them all that the intercepts leave.
        """
        along = self.data.response.of_features @ self.axes.of_response
        off = residual_products(self.data, self.data.null_fits(q.intercepts.mean)) - along @ along.T
        off += np.diag(q.intercepts.variance @ self.data.intercept_norms)
        scores, forward = precisions * q.residuals, q.tasks.forward
        of_sparse = np.diag((precisions**2 * q.variances).sum(1))
        return np.asarray(forward @ off @ forward.T + scores @ scores.T + of_sparse)

    def _cell_sums(self, q: Sweep, precisions: np.ndarray) -> targets.CellSums:
        """The background takes up part of any move of the sparse part, λ being what is left. Each
        task's cells are all scaled by the mean of that.
        """
        assert self.batches is not None
        squares = np.asarray(q.tasks.backward) ** 2
        left, whole = (squares @ (own * q.variances).sum(1) for own in (precisions**2, 1))
        factors = (left / (whole + 1e-300))[:, None, None]
        fitted = targets.Fitted(
            dual=np.asarray(self.data.fits(self.mean(q), q.intercepts.mean).dual),
            intercepts=q.intercepts,
            covariances=tuple(factors * np.asarray(own.task_covariances) for own in q.moments),
            axes=self.axes.of_response,
            axis_variances=(squares @ (1 - precisions))[:, : None if q.point.background else 0],
            noise=np.diag(q.point.noise),
            parameters=q.point.parameters,
        )
        return self.batches.sum(targets.sum_cells, fitted, likelihoods=self.hierarchy.likelihoods)

    def _with_elbo(self, q: Sweep, precisions: np.ndarray) -> Sweep:
        """⟨ln p(Y | W, μ)⟩ − KL(q ‖ p)."""
        point, hierarchy, cells = q.point, self.hierarchy, None
        if self.batches is None:
            misfit = np.trace(self._noise_scatter(q, precisions)) + (1 - precisions).sum()
            elbo = -(self.data.total * np.linalg.slogdet(2 * np.pi * point.noise)[1] + misfit) / 2
        else:
            elbo = (cells := self._cell_sums(q, precisions)).log_likelihood.sum()
        elbo -= sum(own.divergence.sum() for own in q.tilted) + intercepts_divergence(q.intercepts)
        elbo -= background.divergence(precisions, q.residuals**2 + q.variances)
        elbo -= covariances.loadings_cost(point.loadings, point.shape, self.n_columns)
        if hierarchy.sizes_with_covariance:
            elbo -= covariances.group_covariances_cost(
                point.group_covariances,
                sum(point.loadings.shape),
                hierarchy.wishart,
                point.wishart_point,
            )
        if hierarchy.group_penalty:  # Ω_i is a point mass in the guide
            matrices = (np.asarray(root @ root.mT) for root in point.roots)
            elbo += sum(
                graphical_lasso.log_prior(m, hierarchy.group_penalty).sum() for m in matrices
            )
        if family_of(hierarchy.prior) == "improper":  # it is cut off at the top of the grid
            omega, _, phi = hierarchy.prior.gig(1, 1)
            elbo += len(hierarchy.layout.sizes) * np.log(
                gammaincc(omega, phi / 2 / np.exp(q.grid.edges[-1]))
            )
        penalty = self.prior.penalty(point.search)
        if hierarchy.task_penalty:
            penalty += float(graphical_lasso.log_prior(point.shape, hierarchy.task_penalty))
        likelihoods = hierarchy.likelihoods.parameters
        penalty += likelihoods.log_density(point.parameters).sum()
        return q._replace(cells=cells, elbo=float(elbo), objective=float(elbo + penalty))

    def _scatter(
        self, q: Sweep, sums: np.ndarray, counts: np.ndarray, variances: np.ndarray, step: float
    ) -> tuple[np.ndarray, float]:
        """The expected scatter of n vectors, and n, for a covariance that is diag(variances) when
        rotated, and of which the ELBO has the slope that ``sums`` from ``counts`` vectors would.

        EM would take n to be all the rows or features. The most that inform any one rotated task is
        far fewer, and so moves faster.
        """
        n = (counts.max() + 1e-3) / step
        rotated = sums + np.diag((n - counts) * variances)
        return np.asarray(q.tasks.backward @ rotated @ q.tasks.backward.T), float(n)

    def _update_task_covariances(self, q: Sweep, point: Point, step: float) -> Point:
        """Ψ and then Σ. Of each cell, a part λ informs Ψ, and the rest the background's Σ."""
        hierarchy, e, total = self.hierarchy, np.asarray(q.tasks.variances), float(self.data.total)
        precisions = self.axes.precisions(self.background_variances(point, q.tasks))
        scores, gains = precisions * q.residuals, point.background * self.axes.spectrum
        dense = scores * gains @ scores.T + np.diag(precisions**2 * q.variances @ gains)
        sums = sum(own.task_scatter for own in q.moments) + np.outer(e, e) * dense
        counts = sum(own.counts for own in q.moments) + (1 - precisions).sum(1)
        scatter, count = self._scatter(q, sums, counts, e, step)
        scatter, noise, shape, loadings = (
            scatter / self.tau,
            point.noise,
            point.shape,
            point.loadings,
        )
        x = covariances.loadings_spread(loadings, shape, self.n_columns)

        if hierarchy.learns_noise and self.batches is None:
            left = total - (1 - precisions).sum(1)
            errors, n = self._scatter(q, self._noise_scatter(q, precisions), left, 1 + 0 * e, step)
            if hierarchy.noise != "correlated":
                noise = np.diag(
                    noise_variances(self.data, np.diag(errors), n + 0 * e, hierarchy.noise)
                )
            else:
                follows = hierarchy.follows_noise
                of_weights = covariances.residual_scatter(scatter, count, shape, loadings, x)
                variances, correlation = correlated_noise_step(
                    np.diag(noise),
                    correlation_of(noise),
                    errors,
                    n,
                    follows * of_weights,
                    follows * count,
                    self.data,
                )
                noise = np.asarray(correlation * np.sqrt(np.outer(variances, variances)))
                shape = np.asarray(correlation) if follows else shape
            point = point._replace(noise=noise, site_noise=noise)
        if hierarchy.task_penalty:
            shape = graphical_lasso.update_covariance(
                shape, scatter / count, count, hierarchy.task_penalty
            )
        elif hierarchy.rank:
            loadings = covariances.update_loadings(scatter, count, shape, hierarchy.rank, x)
        return point._replace(shape=shape, loadings=loadings)

    def _update_group_covariances(self, point: Point, scatters: list[np.ndarray]) -> Point:
        """From the scatter of each W_i. That of Z_i is what its prior expects."""
        hierarchy, (n_tasks, rank) = self.hierarchy, point.loadings.shape
        old = [np.asarray(root @ root.mT) for root in point.roots]
        if penalty := hierarchy.group_penalty:
            new = (
                graphical_lasso.update_correlations(matrix, own / n_tasks, n_tasks, penalty)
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

    def _update_cells(self, q: Sweep, point: Point, step: float) -> Point:
        assert q.cells is not None
        hierarchy, old = self.hierarchy, np.diag(point.noise)
        fits = self.data.fits(self.mean(q), q.intercepts.mean)
        response, precision = targets.update_pseudo_observations(
            point.response, 1 / np.diag(point.site_noise), fits, q.cells, step
        )
        noise, parameters = old, point.parameters
        if hierarchy.learns_noise:
            noise = old + step * (
                targets.update_noise(old, q.cells, self.data, hierarchy.noise) - old
            )
        if len(parameters):
            parameters = np.asarray(
                hierarchy.likelihoods.parameter_step(parameters, q.cells.scores, step)
            )
        site_noise = np.diag(noise / old / precision)
        return point._replace(
            response=response, site_noise=site_noise, noise=np.diag(noise), parameters=parameters
        )

    def _background(
        self, point: Point, tasks: TaskRotation, squares: np.ndarray, step: float
    ) -> Point:
        hierarchy = self.hierarchy
        if hierarchy.background_variance is not None or not hierarchy.has_background:
            return point
        best = background.best_variance(self.axes, np.asarray(tasks.variances), squares)
        return point._replace(background=point.background + step * (best - point.background))

    def next_point(self, q: Sweep, step: float) -> Point:
        """Each hyperparameter goes this share of the way to where the ELBO would be highest, were
        the cavities to stay.
        """
        point = self._background(q.point, q.tasks, q.residuals**2 + q.variances, step)
        point = self._update_task_covariances(q, point, step)
        point = self._update_group_covariances(point, [own.group_scatter for own in q.moments])
        point = point if q.cells is None else self._update_cells(q, point, step)
        search = point.search._replace(move=0 * point.search.move)
        return point._replace(search=self.prior.update(search, _evidence(q.tilted), q.grid, step))

    def _first_point(self, is_empty: bool) -> tuple[Point, np.ndarray]:
        problem, hierarchy, guess, n_tasks = (
            self.problem,
            self.hierarchy,
            self.guess,
            self.problem.n_tasks,
        )
        weights, intercepts = np.hsplit(guess.weights, [len(problem.layout.order)])
        weights, noise = 0 * weights if is_empty else weights, problem.initial_noise()
        noise = guess.noise if hierarchy.learns_noise and not is_empty else noise
        shape = correlation_of(noise) if hierarchy.follows_noise else np.eye(n_tasks)
        point = Point(
            search=self.prior.start(problem.weight_variance / self.task_variance),
            noise=noise,
            shape=np.asarray(
                shape if hierarchy.task_covariance is None else hierarchy.task_covariance
            ),
            loadings=np.zeros((n_tasks, hierarchy.rank)),
            background=hierarchy.background_variance or 0.0,
            roots=tuple(np.tile(np.eye(size), (n, 1, 1)) for n, size in problem.layout.shapes),
            group_covariances=(None,) * len(self.buckets),
            wishart_point=SearchSpace(hierarchy.wishart).start,
            parameters=guess.parameters,
            response=self.data.response,
            site_noise=noise,
        )
        point = self._update_group_covariances(
            point, [n_tasks * np.asarray(r) for r in point.roots]
        )
        if self.batches is not None:
            fits = self.data.fits(weights, intercepts)
            fitted = targets.Fitted(
                dual=np.asarray(fits.dual),
                intercepts=Intercepts(
                    intercepts, np.diag(noise)[:, None] * (0 * intercepts + 0.01)
                ),
                covariances=(np.zeros((weights.shape[1], n_tasks, 1, 1)),),
                axes=np.zeros(0),
                axis_variances=np.zeros(0),
                noise=np.diag(noise),
                parameters=guess.parameters,
            )
            sums = self.batches.sum(targets.sum_cells, fitted, likelihoods=hierarchy.likelihoods)
            response, precision = targets.update_pseudo_observations(
                fits.response, np.zeros(n_tasks), fits, sums, 1.0
            )
            point = point._replace(response=response, site_noise=np.diag(1 / precision))
        tasks = self._rotation(point)
        return self._background(
            point, tasks, self._residuals(point, tasks, weights) ** 2, 1.0
        ), weights

    def start(self, is_empty: bool) -> Sweep:
        """From no effects, or from the guess. The prior is first fitted to the cavities that those
        means leave, or its starting values would undo them.
        """
        point, weights = self._first_point(is_empty)
        tasks = self._rotation(point)
        given = (
            np.asarray(tasks.variances),
            self.axes.precisions(self.background_variances(point, tasks)),
            np.asarray(tasks.forward @ weights),
            self._residuals(point, tasks, weights),
        )
        pairs = zip(self.buckets, point.roots, strict=True)
        cavities = [find_cavities(bucket, np.asarray(roots), *given) for bucket, roots in pairs]
        search, grid = (
            point.search,
            self.prior.grid(point.search, self.n_points, self.task_variance, self.gain),
        )
        pieces = [own.take(rows) for own in cavities for rows in slices_of(own, grid.points)]
        evidence = _evidence([tilt(own, np.zeros(1), grid.points) for own in pieces])
        for _ in range(_STARTING_STEPS):
            search = self.prior.update(search._replace(move=0 * search.move), evidence, grid, 1.0)
        leverages = [np.zeros(len(bucket.features)) for bucket in self.buckets]
        return self.sweep(point._replace(search=search), weights, leverages)

    def ascend(self, is_empty: bool, stopping: Stopping) -> Outcome[Sweep]:
        """A step that lowers the ELBO is not kept, and the next is half as long. A sweep with no
        step at all cannot lower it, unless the observations are pseudo-observations; there the
        ascent goes on from the lower point, and the best so far is held.
        """

        def step(run: tuple[Sweep, Sweep, float]) -> tuple[tuple[Sweep, Sweep, float], float]:
            last, best, length = run
            try:
                weights = np.asarray(last.tasks.backward @ last.weights)
                new = self.sweep(
                    self.next_point(last, length), weights, [own.leverage for own in last.tilted]
                )
            except np.linalg.LinAlgError:
                new = last._replace(objective=np.nan)
            if last.objective <= new.objective < np.inf:
                last, length = new, min(_STEP_GROWTH * length, 1.0)
            else:
                goes_on = new.cells is not None and np.isfinite(new.objective)
                last, length = new if goes_on else last, max(length / 2, 1e-6)
            return (last, max(best, last, key=lambda q: q.objective), length), last.objective

        first = self.start(is_empty)
        (_, best, _), history, status = stopping.iterate(step, (first, first, 1.0))
        history = np.maximum.accumulate([first.objective, *history])[1:].tolist()
        return Outcome(best, history, status)
