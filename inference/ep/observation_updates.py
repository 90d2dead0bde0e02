"""From the sums over the cells to the next pseudo-observations, noise and loadings."""

from ...models._arrays import Array, Scalar, namespace
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.working_response import implied_score, newton_step
from ..data.regression import Data, Response, noise_variances
from ..numerics.backend import map_arrays, subtract
from . import tuning
from .curvature import Axes, own_steps
from .linear import Linear
from .noise_factors import update_loadings
from .observation_sites import CellSums
from .observations import rows_left, under_noise_prior
from .state import PseudoData, Settings, State


def _next_noise(
    old: PseudoData,
    sums: CellSums,
    linear: Linear,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> tuple[Array, Array]:
    """Ψ and L, which move no faster than the tasks' Newton steps.

    d_p = squared error/degrees of freedom, for a task that has noise of its own to learn.
    """
    xp, own, loadings = namespace(old.noise), old.own_noise, old.loadings
    step = xp.minimum(damping, old.step)
    if settings.learns_loadings and sums.factors is not None:
        leverages = 1 - rows_left(linear, data) / data.total
        loadings = update_loadings(
            loadings,
            old.loadings_move,
            own,
            sums.factors,
            linear.tasks.forward,
            leverages,
            data.total,
            step * tuning.LOADING_DAMPING,
            likelihoods,
        )
    if settings.learns_noise:
        assert sums.noise is not None
        errors, dof = under_noise_prior(*sums.noise, own, data.target_variance)
        own = own + step * (noise_variances(data, errors, dof, settings.noise) - own)
    own = xp.where(likelihoods.has_unit_noise, 1 - (loadings**2).sum(1), own)
    return loadings @ loadings.T + xp.diag(own), loadings


def secant_step(curvature: Array, last_step: Array, first: Scalar) -> Array:
    """1 over the curvature met along the last step, relative to the sites' own.

    It shortens the steps of a task whose informative rows are unlike the rest.
    """
    xp = namespace(last_step)
    longest = xp.minimum(tuning.LONGEST_STEP, tuning.STEP_GROWTH * last_step)
    return xp.where(last_step > 0, xp.minimum(longest, 1 / xp.maximum(curvature, 1)), first)


def _shared_part(loadings: Array, likelihoods: TaskLikelihoods) -> Scalar:
    """LLᵀ, where Π⁻¹ has it as a term."""
    return 0.0 if likelihoods.is_conjugate.all() else loadings @ loadings.T


def _step_lengths(
    state: State, linear: Linear, gradient: Response, precision: Array, likelihoods: TaskLikelihoods
) -> Array:
    """Gaussian tasks that are tied by their noise have one length. Any other task's is judged by
    the part of its shift that the factors do not take up.

    A change of Ψ moves the gradient too, so the curvature is held to what cells that were all seen
    exactly would give.
    """
    xp, old, shifts = namespace(precision), state.pseudo_data, subtract(linear.fits, state.fits)
    shared = _shared_part(old.loadings, likelihoods)
    metric, is_tied = old.site_noise - shared, likelihoods.is_conjugate.all() and old.loadings.size
    if old.loadings.size and not is_tied:
        shifts = map_arrays((metric @ precision).__matmul__, shifts)
    change = subtract(old.gradient, map_arrays(metric.__matmul__, gradient))
    met, own = (
        part.sum() if is_tied else part for part in (shifts.inner(change), shifts.squares())
    )
    most = tuning.MOST_CURVATURE * xp.diag(metric) / xp.diag(old.noise - shared)
    first = 1.0 if is_tied else old.own_noise / xp.diag(old.noise)
    return secant_step(xp.minimum(met / (own + 1e-300), most), old.step, first)


def _own_site_noise(
    old: PseudoData, diagonal: Array, sums: CellSums, damping: Scalar, likelihoods: TaskLikelihoods
) -> Array:
    """1/t in Π⁻¹ = LLᵀ + diag(1/t), as if all of a task's cells had the site precision t.

    It is moved so that Π's diagonal is the cells' own, weighted by their fits' variance. Π is tiny
    along L, and so is the true curvature; along any other direction, a step would overshoot.
    """
    xp, matching = namespace(diagonal), sums.precision / sums.variance
    own = xp.diag(old.site_noise) - (old.loadings**2).sum(1)
    matching = xp.where(
        likelihoods.needs_variance_correction, xp.maximum(matching, diagonal / 10), matching
    )
    wanted = xp.maximum(own + 1 / matching - 1 / diagonal, own * diagonal / matching / 2)
    wanted = xp.maximum(wanted, likelihoods.has_unit_noise * old.own_noise)
    return 1 / ((1 - damping) / own + damping / wanted)


def _rescaled(matrix: Array, old: Array, new: Array) -> Array:
    """A covariance between the tasks, after the map that takes their old noise to their new."""
    xp = namespace(matrix)
    change = xp.linalg.solve(xp.linalg.cholesky(old).T, xp.linalg.cholesky(new).T).T
    return change @ matrix @ change.T


def _site_noises(
    old: PseudoData,
    new: PseudoData,
    precision: Array,
    sums: CellSums,
    total: Scalar,
    damping: Scalar,
    likelihoods: TaskLikelihoods,
) -> tuple[Array, Array]:
    """The next Π⁻¹, under the old noise and under the new.

    Among Gaussian tasks that share noise, Π is the rows' mean precision.
    """
    xp = namespace(precision)
    if sums.factors is not None and sums.factors.precision is not None:
        found = xp.linalg.inv(precision + damping * (sums.factors.precision / total - precision))
        return found, _rescaled(found, old.noise, new.noise)
    own = _own_site_noise(old, precision.diagonal(), sums, damping, likelihoods)
    rescaled = own * xp.where(likelihoods.has_noise, new.own_noise / old.own_noise, 1.0)
    return (
        old.loadings @ old.loadings.T + xp.diag(own),
        new.loadings @ new.loadings.T + xp.diag(rescaled),
    )


def update_cell_sites(
    state: State,
    linear: Linear,
    sums: CellSums,
    curvature_axes: Axes | None,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> PseudoData:
    """The pseudo-observations are fit + Π⁻¹·gradient, a Newton step with the Hessian Π ⊗ G."""
    xp, old, fitted = namespace(linear.solution.mean), state.pseudo_data, linear.fits.response
    old_precision = linear.tasks.forward.T @ linear.tasks.forward
    noise, loadings = _next_noise(old, sums, linear, data, damping, settings, likelihoods)
    new = old._replace(noise=noise, loadings=loadings, loadings_move=loadings - old.loadings)
    site_noise, rescaled = _site_noises(
        old, new, old_precision, sums, data.total, damping, likelihoods
    )
    step = _step_lengths(state, linear, sums.gradient, old_precision, likelihoods)
    shared, parameters = _shared_part(old.loadings, likelihoods), old.parameters
    if sums.scores is not None and len(parameters):
        parameters = likelihoods.parameter_step(
            parameters, sums.scores, xp.minimum(damping, old.step)
        )
    of_sites = implied_score(old.response, fitted, old_precision)
    of_tasks = unmatched = subtract(sums.gradient, of_sites)
    if curvature_axes is not None and sums.curvatures is not None:
        of_tasks = own_steps(unmatched, curvature_axes, sums.curvatures, likelihoods)
        step = xp.where(
            likelihoods.has_varying_curvature, xp.minimum(damping, tuning.STALLED_DAMPING), step
        )

    def pseudo_observations(fit: Array, site_gradient: Array, change: Array, own: Array) -> Array:
        """Along L there is one length for all tasks, or their differences would be magnified."""
        own = step[:, None] * own
        along = old.loadings @ (old.loadings.T @ (step.mean() * change - own))
        return newton_step(fit, site_gradient + own, site_noise) + along

    return new._replace(
        response=map_arrays(pseudo_observations, fitted, of_sites, unmatched, of_tasks),
        site_noise=rescaled,
        step=step,
        gradient=map_arrays((site_noise - shared).__matmul__, sums.gradient),
        parameters=parameters,
    )
