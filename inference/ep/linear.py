"""The *linear stage* finds the Gaussian posterior of the weights under the current sites.

It is a ridge regression of the working response on the features, in which each weight has its own
penalty and its own prior mean. Dividing that posterior by a weight's site gives its cavity.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ..data.regression import Data, Fits, Intercepts, intercept_posterior
from ..numerics.design import Design, RowDesign, Spectrum
from ..numerics.solver import Solution, TaskRotation, rotate_tasks, solve
from .shortcuts import RoundingLimit, cheapest_spectrum
from .state import Settings, Sites, State

# NumPy squares at least this many rows of a matrix at a time, so that its loop stays short.
_MIN_ROWS_TO_SQUARE = 64
# The proportion of a weight that the data leave undetermined is floored here, despite rounding.
_MIN_UNDETERMINED = 1e-14
# A fit that interpolates is taken to leave this many rows, so that nothing is divided by zero.
_MIN_ROWS_LEFT = 1e-6


class LinearStage(NamedTuple):
    """The Gaussian posterior of the weights and the intercepts."""

    solution: Solution
    tasks: TaskRotation  # with the variances e of Σ, which are equal within a pool
    intercepts: Intercepts
    fits: Fits  # the fitted values of the posterior means

    @property
    def dtype(self) -> type:
        """Give the precision of the decomposition. Sums over its cavities need no more digits."""
        return np.float32 if self.solution.covariance.basis.dtype == np.float32 else float


class Cavity(NamedTuple):
    """The factor exp(hw − cw²/2): all that is known of a rotated weight w, but for its prior."""

    precision: Array  # c, (pools, D)
    weighted_mean: Array  # h, the mean times the precision, P×D


def task_rotation(noise: Array, task_covariance: Array, settings: Settings) -> TaskRotation:
    """Find the rotation that makes the tasks independent, and give each pool its mean variance.

    ``noise`` is the covariance of the working response.
    """
    xp = namespace(noise, task_covariance)
    if settings.noise_structure == "correlated":
        noise_root = xp.linalg.cholesky(noise)
    else:
        noise_root = xp.sqrt(xp.diag(noise))
    if xp is np and settings.finds_leading_tasks_only:
        tasks = rotate_tasks(noise_root, task_covariance, settings.n_pools - 1)
    else:
        tasks = rotate_tasks(noise_root, task_covariance)
    pool_variances = settings.pool_means(tasks.variances)
    return tasks._replace(variances=pool_variances[settings.pool_of_task])


def _fitted_response(design: Design, response: Array, solution: Solution) -> Array:
    """Give the response of the fitted values of the posterior mean.

    When D > N this needs no pass over X. The rotated residuals are ρRVᵀ, where R holds the
    solution's coordinates along the eigenvectors V.
    """
    if not isinstance(design, RowDesign):
        return design.response(solution.mean)
    covariance = solution.covariance
    residual_coordinates = covariance.task_precision[:, None] * solution.by_axis
    rotated_residuals = residual_coordinates @ solution.eigenvectors.T
    return response - covariance.task_basis @ rotated_residuals


def linear_stage(
    state: State,
    data: Data,
    settings: Settings,
    tasks: TaskRotation | None,
    held_spectrum: Spectrum | None,
    rounding_limit: RoundingLimit | None,
) -> LinearStage:
    """Rotate the tasks by F, and solve for the posterior mean m_k of each rotated task.

        (G + diag(a_k)) m_k = (FC)_k + a_k·m₀_k

    The sites have the precisions a and the locations m₀. G is XᵀX, and C holds the products of the
    working response with X. Pass ``tasks`` if the rotation is already at hand.
    """
    sites = state.sites
    working = state.working
    xp = namespace(sites.scale)
    if tasks is None:
        tasks = task_rotation(working.response_noise, state.task_covariance, settings)

    # The sites' variances are a factor for each task times a factor for each feature.
    site_tasks = tasks._replace(variances=tasks.variances * sites.factor)
    roots = xp.sqrt(sites.scale)[:, None, None]
    solution = solve(
        data.design,
        working.response.of_features,
        roots=(roots,),
        tasks=site_tasks,
        location=sites.location,
        spectrum=cheapest_spectrum(data.design, roots, site_tasks, held_spectrum, rounding_limit),
    )
    intercepts = intercept_posterior(data, working.response, xp.diag(working.response_noise))
    fitted_response = _fitted_response(data.design, working.response.of_features, solution)
    fits = data.fits(solution.mean, intercepts.mean, fitted_response)
    return LinearStage(solution, tasks, intercepts, fits)


def times_squares(left: Array, right: Array) -> Array:
    """Multiply ``left`` by the matrix of the squared entries of ``right``, in the latter's dtype.

    NumPy squares a few rows at a time, because ``right`` can be as large as X.
    """
    if not isinstance(right, np.ndarray):
        return left @ right**2
    left = left.astype(right.dtype)
    product = np.zeros((len(left), right.shape[1]), right.dtype)
    n_rows = max(_MIN_ROWS_TO_SQUARE, 2 * len(left))
    for start in range(0, len(right), n_rows):
        rows = slice(start, start + n_rows)
        product += left[:, rows] @ right[rows] ** 2
    return product.astype(float, copy=False)


def cavities(linear: LinearStage, sites: Sites, settings: Settings) -> Cavity:
    """Divide each rotated weight's posterior, with the mean m, by its site.

        c = a·t/(1 − t)        h = (m − m₀)(a + c) + c·m₀

    The site has the precision a and the location m₀. t = 1 − a·Var(w) is the proportion of the
    weight that the data determine. It comes straight from the eigenvalues, to avoid cancellation.
    """
    covariance = linear.solution.covariance
    eigenvalues = covariance.spectrum
    basis = covariance.basis
    task_precision = covariance.task_precision[: settings.n_pools, None]
    eigenvector_variances = 1 / (eigenvalues + task_precision)
    if covariance.is_low_rank:
        determined = times_squares(eigenvector_variances, basis)
        undetermined = namespace(basis).maximum(1 - determined, _MIN_UNDETERMINED)
    else:
        determined = times_squares(eigenvalues * eigenvector_variances, basis)
        undetermined = times_squares(task_precision * eigenvector_variances, basis)

    posterior_precision = task_precision / sites.scale / undetermined  # a + c
    c = posterior_precision * determined
    location = linear.tasks.forward @ sites.location
    pool = settings.pool_of_task
    h = linear.solution.rotated_shift * posterior_precision[pool] + c[pool] * location
    return Cavity(c, h)


def rows_left(linear: LinearStage, data: Data) -> Array:
    """Give each rotated task's residual degrees of freedom: N, less those that its fit has used."""
    n_intercepts = (data.intercept_norms > 0).sum()
    used = n_intercepts + linear.solution.covariance.degrees_of_freedom()
    return (data.total - used).clip(_MIN_ROWS_LEFT)


def typical_determination(linear: LinearStage) -> Array:
    """Give Σt²/Σt, where the data determine the proportion t of each eigenvector of each task.

    It is near 1 if a few weights are well known, and near 0 if many are each known a little.
    """
    covariance = linear.solution.covariance
    t = covariance.axis_variances() * covariance.spectrum + _MIN_UNDETERMINED
    return (t**2).sum() / t.sum()


def leave_one_out_variance(linear: LinearStage, data: Data) -> Array:
    """Give the variance of a typical row's fitted value if that row is left out, (P,).

    It is for the rotated tasks, whose noise has a variance of 1.
    """
    return data.total / rows_left(linear, data) - 1
