"""Correlated noise when targets are missing, or when some tasks are labels.

Row n has the precision Λ_n: the inverse of Ψ's block for the Gaussian tasks that it has, padded
with zeros. The linear stage sees the mean precision Λ̄ and the pseudo-observations fit + Λ̄⁻¹Λ_n
r_n, whose fixed point has the means of the exact likelihood. The patterns of missing values vary
from row to row, so this runs on the host.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of
from ...models._constants import NOISE_FLOOR
from .._data.batches import Batch, Batches, open_batches
from .._data.regression import Fits, Response, shrink_correlation
from .._numerics.backend import NUMPY, map_arrays, subtract, to_host
from .._numerics.linalg import solve_observed
from .cells import CellObservations, secant_step
from .linear import Linear
from .observations import Residuals, held_out_variance, under_noise_prior
from .state import PseudoData, Settings, State


class RowPosterior(NamedTuple):
    """What a batch of rows needs to know. All of it is of the Gaussian tasks alone."""

    tasks: Array
    dual: Array  # of the mean weights
    intercepts: Array
    noise: Array  # Ψ
    cavity: Array  # the covariance of a typical row's fits, were that row left out


class RowSums(NamedTuple):
    """Sums over rows, with g = Λ_n r_n."""

    gradient: Response  # of g
    precision: Array  # Σ Λ_n
    scatter: Array  # Σ ggᵀ
    pairs: Array  # the rows that have both of two tasks
    held_out: Array  # Σ (r + cavity·g)², over observed cells


def match_rows(batch: Batch, q: RowPosterior, is_wide: bool) -> RowSums:
    residuals = batch.targets[:, q.tasks] - batch.fits(q.dual, q.intercepts, is_wide)
    sample_weights, is_observed = np.asarray(batch.sample_weights), ~np.isnan(residuals)
    gradient, precision = solve_observed(np.asarray(q.noise), np.asarray(residuals), sample_weights)
    return RowSums(
        gradient=batch.response(gradient, is_wide),
        precision=precision,
        scatter=gradient.T * sample_weights @ gradient,
        pairs=is_observed.T * sample_weights @ is_observed,
        held_out=sample_weights @ np.where(is_observed, residuals + gradient @ q.cavity, 0) ** 2,
    )


class _Rotation(NamedTuple):
    """The Gaussian tasks' part of F and F⁻¹, and the proportion of rows that each fit leaves."""

    forward: Array
    backward: Array
    cavity: Array  # the variance of a row's rotated fit without that row
    left: Array


def _rotation(linear: Linear, noise: Array, tasks: Array, cells: CellObservations) -> _Rotation:
    forward, backward, _ = to_host(linear.tasks)
    cavity = np.asarray(held_out_variance(linear, cells.data))
    rotated_noise = (forward @ noise * forward).sum(1)
    return _Rotation(
        forward[:, tasks], backward[tasks], cavity, rotated_noise / (rotated_noise + cavity)
    )


def _expected_products(noise: Array, sums: RowSums, rotation: _Rotation) -> Array:
    """Σ_n (Ψg)(Ψg)ᵀ, with each rotated task scaled up by what its fit took from the residuals.

    Ψg is the residual, with its conditional mean in the missing values.
    """
    restore = (rotation.backward / rotation.left**0.5) @ rotation.forward
    to_residuals = noise @ sums.precision @ restore @ np.linalg.inv(sums.precision)
    return to_residuals @ sums.scatter @ to_residuals.T


def update_noise(
    old: Array,
    sums: RowSums,
    rotation: _Rotation,
    variance: Array,
    total: float,
    damping: float,
) -> Array:
    """EM's step, Ψ + Ψ(Σ ggᵀ − Σ Λ_n)Ψ/N, which the missing values shorten. It is lengthened again
    before the correlations are shrunk, or they would be shrunk again and again for the same data.
    """
    products, explained = _expected_products(old, sums, rotation), old @ sums.precision @ old
    variances, dof = np.diag(old), np.diag(explained) / np.diag(old)
    variances = np.divide(*under_noise_prior(np.diag(products), dof, variances, variance))
    variances = np.maximum(variances, NOISE_FLOOR * variance)

    n_pairs = max((sums.pairs - np.diag(np.diag(sums.pairs))).max(), 1.0)
    proportion, correlation = n_pairs / total, correlation_of(old)
    stepped = correlation_of(old + (products - explained) / total)
    target = correlation + (stepped - correlation) / proportion
    target = shrink_correlation(target, n_pairs * rotation.left.mean())
    correlation = correlation + damping * proportion**0.5 * (target - correlation)
    std = np.sqrt(np.diag(old) + damping * (variances - np.diag(old)))
    return correlation * np.outer(std, std)


def _curvature(shifts: Fits, change: Response, site_noise: Array, noise: Array) -> float:
    """That met along the last shift of the fits, relative to the sites' own.

    A change of Ψ moves the residuals too, so it is held to what rows with no missing value would
    give.
    """
    weighted = map_arrays(np.linalg.inv(site_noise).__matmul__, shifts)
    met, own = (weighted.inner(response).sum() for response in (change, shifts.response))
    most = np.linalg.eigvals(np.linalg.solve(noise, site_noise)).real.max()
    return float(min(met / (own + 1e-300), most))


class CorrelatedObservations(NamedTuple):
    cells: CellObservations  # the labels' sites are theirs
    batches: Batches  # on the host

    @classmethod
    def of(cls, cells: CellObservations) -> "CorrelatedObservations":
        is_compiled = cells.batches.backend.is_compiled
        return cls(cells, open_batches(cells.problem, NUMPY) if is_compiled else cells.batches)

    @property
    def tasks(self) -> np.ndarray:
        return np.flatnonzero(self.cells.problem.hierarchy.likelihoods.is_conjugate)

    def start(self) -> tuple[PseudoData, Array]:
        return self.cells.start()

    def _sum_rows(self, linear: Linear, noise: Array) -> tuple[RowSums, _Rotation]:
        tasks = self.tasks
        rotation = _rotation(linear, noise, tasks, self.cells)
        q = RowPosterior(
            tasks=tasks,
            dual=np.asarray(linear.fits.dual)[tasks],
            intercepts=np.asarray(linear.intercepts.mean)[tasks],
            noise=noise[np.ix_(tasks, tasks)],
            cavity=rotation.backward * rotation.cavity @ rotation.backward.T,
        )
        return self.batches.sum(match_rows, q), rotation

    def residuals(self, linear: Linear, noise: Array) -> Residuals:
        sums = self._sum_rows(linear, noise)[0]
        site_noise = self.cells.problem.data.total * np.linalg.inv(sums.precision)
        return Residuals(
            held_out=sums.held_out,
            response=site_noise @ sums.gradient.of_features,
            squares=np.diag(site_noise @ sums.scatter @ site_noise),
        )

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        """The Gaussian tasks' parts of the pseudo-data replace those that the cells give."""
        old, tasks, data = to_host(state.pseudo_data), self.tasks, self.cells.problem.data
        new, sensitivity = (
            self.cells.update(state, linear, damping, settings)
            if len(tasks) < settings.n_tasks
            else (old, 1.0)
        )
        sums, rotation = self._sum_rows(linear, old.noise)
        block, site_noise = np.ix_(tasks, tasks), data.total * np.linalg.inv(sums.precision)

        def of_tasks[T](tree: T) -> T:
            return map_arrays(lambda part: np.asarray(part)[tasks], tree)

        fits = of_tasks(linear.fits)
        residuals = map_arrays(site_noise.__matmul__, sums.gradient)
        shifts = subtract(fits, of_tasks(state.fits))
        change = subtract(of_tasks(old.gradient), residuals)
        curvature = _curvature(shifts, change, site_noise, old.noise[block])
        step = secant_step(np.array([curvature]), old.step[tasks].min(keepdims=True))
        response = map_arrays(
            lambda previous, fit, residual: previous + step * (fit + residual - previous),
            of_tasks(old.response),
            fits.response,
            residuals,
        )

        noise = old.noise[block]
        if settings.learns_noise:
            variance, slowed = (
                data.target_variance[tasks],
                min(damping, float(old.step[tasks].min())),
            )
            noise = update_noise(noise, sums, rotation, variance, float(data.total), slowed)
        new = map_arrays(np.array, new)
        new.noise[block], new.site_noise[block] = noise, site_noise + noise - old.noise[block]
        new.response.of_features[tasks], new.response.of_intercepts[tasks] = response
        new.gradient.of_features[tasks], new.gradient.of_intercepts[tasks] = residuals
        new.step[tasks] = step
        return new, sensitivity
