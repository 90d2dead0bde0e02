"""The passes over the rows that an iteration makes when each cell has a site."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from ...models._hierarchy import loadings_of
from ...models._likelihoods.tasks import TaskLikelihoods
from ..data.batches import Batch, Batches, open_batches
from ..data.problem import Problem
from ..data.regression import Data, Response
from ..numerics.backend import NUMPY, Backend, add, map_arrays, subtract, to_host
from . import tuning
from .curvature import curvature_along, leading_axes
from .linear import Linear
from .noise_factors import RowFactors, first_loadings, sharing_tasks
from .observation_sites import CellPosterior, cell_posterior, cell_sites, match_cells
from .observation_updates import update_cell_sites
from .observations import Residuals, held_out_variance
from .state import PseudoData, Settings, State


def _first_factors(
    q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods, n_steps: int, batch: Batch
) -> RowFactors | None:
    if likelihoods.is_conjugate.all() or not q.loadings.size:
        return None
    return cell_sites(to_host(batch), q, is_wide, likelihoods, None, n_steps).factors


def _residual_products(
    batch: Batch, q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods
) -> Array:
    """Of the cells' slopes, in their standard deviations, without the pull of extreme ones, and of
    a column of ones.
    """
    scores = (cell_sites(batch, q, is_wide, likelihoods).gradient * q.site_noise**0.5).clip(-4, 4)
    scores = np.column_stack([scores, np.ones(len(scores))])
    return scores.T * batch.sample_weights @ scores


def _sum_residuals(
    batch: Batch,
    q: CellPosterior,
    site_noise: Array,
    cavity: Array,
    is_wide: bool,
    likelihoods: TaskLikelihoods,
) -> Residuals:
    sites, counts = cell_sites(batch, q, is_wide, likelihoods), batch.sample_weights
    held_out = np.nan_to_num(batch.targets - sites.fit + sites.gradient @ cavity)
    residuals = sites.gradient @ site_noise
    return Residuals(
        counts @ held_out**2, batch.response(residuals, is_wide).of_features, counts @ residuals**2
    )


def _rough_shifts(
    batch: Batch, level: Array, is_wide: bool, likelihoods: TaskLikelihoods
) -> Response:
    """A first step from the base rate would throw a large count's fit far beyond it."""
    shifts = (
        likelihoods.apply(lambda likelihood: likelihood._rough_predictor, batch.targets) - level
    )
    shifts = shifts if batch.offsets is None else shifts - batch.offsets
    return batch.response(namespace(shifts).nan_to_num(shifts), is_wide)


def _added_noise(loadings: Array, likelihoods: TaskLikelihoods) -> Array:
    """What these add to a diagonal Ψ. Only a count's variance grows by them."""
    return loadings @ loadings.T - np.diag(
        (loadings**2).sum(1) * ~likelihoods.has_varying_curvature
    )


class CellObservations(NamedTuple):
    problem: Problem
    batches: Batches
    data: Data  # on the backend of the batches
    factors: collections.deque[RowFactors | None] | None  # of each batch in this process

    @classmethod
    def of(cls, problem: Problem, backend: Backend, data: Data) -> "CellObservations":
        batches = open_batches(problem, backend)
        return cls(problem, batches, data, collections.deque() if batches.rows.is_local else None)

    def start(self) -> tuple[PseudoData, Array]:
        """Each task at its base rate, or for counts at their logarithms."""
        problem, data, record = self.problem, self.problem.data, self.problem.preprocessing
        likelihoods, noise = problem.hierarchy.likelihoods, problem.initial_noise()
        seen = problem.source.summary.columns.take(len(record.x_mean) + record.fitted)
        level = problem.base_rates()
        information = likelihoods.apply(
            lambda likelihood: likelihood._information, level, np.diag(noise)
        )
        zeros = map_arrays(np.zeros_like, data.response)
        intercepts = np.column_stack([zeros.of_intercepts[:, :-1], level])
        response = zeros._replace(of_intercepts=intercepts * data.intercept_norms)
        if likelihoods.has_varying_curvature.any():
            response = add(
                response, self.batches.sum(_rough_shifts, level, likelihoods=likelihoods)
            )
        loadings, variance = loadings_of(noise), data.total / (seen.total * information)
        if self.factors is not None:
            self.factors.clear()
        pseudo_data = PseudoData(
            response=response,
            site_noise=np.diag(variance) + _added_noise(loadings, likelihoods),
            loadings=loadings,
            loadings_move=0 * loadings,
            noise=noise,
            step=np.zeros(problem.n_tasks),
            gradient=zeros,
            parameters=likelihoods.parameters.centre,
        )
        return pseudo_data, intercepts

    def with_factors(self, old: PseudoData, linear: Linear, settings: Settings) -> PseudoData:
        """With the first loadings, from the residuals of this fit."""
        problem, likelihoods = self.problem, self.problem.hierarchy.likelihoods
        batches, old = open_batches(problem, NUMPY), to_host(old)
        q = cell_posterior(to_host(linear), old, settings, batches.is_wide)
        products = batches.sum(_residual_products, q, likelihoods=likelihoods)
        centred = (
            products[:-1, :-1] - np.outer(products[-1, :-1], products[-1, :-1]) / products[-1, -1]
        )
        shares = sharing_tasks(likelihoods)
        first = first_loadings(
            centred[np.ix_(shares, shares)], products[-1, -1], q.site_noise[shares], q.noise[shares]
        )
        loadings = np.eye(problem.n_tasks)[:, shares] @ first
        added = _added_noise(loadings, likelihoods)
        return old._replace(
            site_noise=old.site_noise + added,
            noise=old.noise + added,
            loadings=loadings,
            loadings_move=0 * loadings,
        )

    def residuals(self, linear: Linear, pseudo_data: PseudoData, settings: Settings) -> Residuals:
        batches, likelihoods = open_batches(self.problem, NUMPY), self.problem.hierarchy.likelihoods
        q = cell_posterior(linear, pseudo_data, settings, batches.is_wide)
        backward = linear.tasks.backward
        cavity = backward * held_out_variance(linear, self.problem.data) @ backward.T
        found = batches.sum(
            _sum_residuals, q, backward @ backward.T, cavity, likelihoods=likelihoods
        )
        return map_arrays(lambda part: part[likelihoods.is_conjugate], found)

    def update(
        self, state: State, linear: Linear, damping: float, settings: Settings
    ) -> tuple[PseudoData, Scalar]:
        batches, compile = self.batches, self.batches.backend.compile
        q = compile(cell_posterior, "settings", "is_wide")(
            linear, state.pseudo_data, settings, batches.is_wide
        )
        likelihoods = self.problem.hierarchy.likelihoods
        if len(varying := np.flatnonzero(likelihoods.has_varying_curvature)):
            noise, norms = state.pseudo_data.site_noise.diagonal(), self.data.intercept_norms
            q = q._replace(curvature_axes=leading_axes(linear, q.axes, noise, norms, varying))
        n_steps = tuning.FRESH_FACTOR_STEPS if self.factors is None else tuning.FIRST_FACTOR_STEPS
        start = functools.partial(_first_factors, to_host(q), batches.is_wide, likelihoods, n_steps)
        sums = batches.sum_with_states(match_cells, start, self.factors, q, likelihoods=likelihoods)
        update = compile(update_cell_sites, "settings", "likelihoods")
        pseudo_data = update(
            state, linear, sums, q.curvature_axes, self.data, damping, settings, likelihoods
        )
        sensitivity = np.array(sums.sensitivity / self.problem.data.total)
        if q.curvature_axes is not None and sums.curvatures is not None:
            shifts = subtract(linear.fits, state.fits)
            sensitivity[varying] = curvature_along(
                shifts, q.curvature_axes, sums.curvatures, varying
            )
        return pseudo_data, sensitivity
