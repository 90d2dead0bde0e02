"""The Gaussian posterior under the sites, and the cavities that it leaves."""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, namespace
from ..data.regression import Data, Fits, Intercepts, intercept_posterior
from ..numerics.design import Design, RowDesign, Spectrum
from ..numerics.solver import Solution, TaskRotation, rotate_tasks, solve
from .state import Settings, Sites, State

_SQUARED_ROWS = 64


class Linear(NamedTuple):
    solution: Solution
    tasks: TaskRotation  # with the variances e of Σ, equal within a class
    intercepts: Intercepts
    fits: Fits  # of their means

    @property
    def dtype(self) -> type:
        """That of the decomposition. What is summed from its cavities needs no more digits."""
        return np.float32 if self.solution.covariance.basis.dtype == np.float32 else float


class Cavity(NamedTuple):
    """What everything but its own prior says about a rotated weight: exp(hw − cw²/2)."""

    precision: Array  # c, (classes, D)
    linear: Array  # h, P×D


class Rounding(NamedTuple):
    """A decomposition may be in float32 while ε·tr(LᵀGL)/ρ is under ``most``."""

    most: float
    column_squares: np.ndarray  # the diagonal of G

    def allows(self, roots: Array, tasks: TaskRotation) -> bool:
        trace = self.column_squares @ roots.ravel() ** 2
        return bool(np.finfo(np.float32).epsneg * trace * tasks.variances.max() < self.most)


def _spectrum(
    design: Design,
    roots: Array,
    tasks: TaskRotation,
    rounding: Rounding | None,
    held: Spectrum | None,
) -> Spectrum:
    """The held one or a new one, in the fewest digits that will do."""
    is_single = rounding is not None and rounding.allows(roots, tasks)
    if held and (is_single or held.basis.dtype != np.float32):
        return held
    return design.decompose((roots.astype(np.float32) if is_single else roots,))


def _fitted_response(design: Design, response: Array, solution: Solution) -> Array:
    """That of the mean. When D > N the rotated residuals are ρ R Vᵀ, which takes no pass over X."""
    if not isinstance(design, RowDesign):
        return design.response(solution.mean)
    covariance = solution.covariance
    residuals = (covariance.task_precision[:, None] * solution.by_axis) @ solution.eigenvectors.T
    return response - covariance.task_basis @ residuals


def task_rotation(noise: Array, covariance: Array, settings: Settings) -> TaskRotation:
    """That of the sites' noise and of Σ, with one variance for each class."""
    xp = namespace(noise, covariance)
    root = xp.linalg.cholesky(noise) if settings.noise == "correlated" else xp.sqrt(xp.diag(noise))
    n_leading = settings.n_classes - 1 if xp is np and settings.finds_leading_only else 0
    tasks = rotate_tasks(root, covariance, n_leading)
    return tasks._replace(variances=settings.class_means(tasks.variances)[settings.class_of_task])


def linear_stage(
    state: State,
    data: Data,
    settings: Settings,
    tasks: TaskRotation | None,
    held: Spectrum | None,
    rounding: Rounding | None,
) -> Linear:
    """Rotate the tasks by F, and solve (G + diag(a_k)) m_k = (FC)_k + a_k·m₀_k for each.

    The sites have the precisions a and the locations m₀. ``tasks`` is the rotation, if that is at
    hand, and ``held`` the last stage's spectrum, if the sites still have its scale.
    """
    sites, pseudo_data, k = state.sites, state.pseudo_data, settings.class_of_task
    xp, noise = namespace(sites.scale), pseudo_data.site_noise
    tasks = tasks or task_rotation(noise, state.task_covariance, settings)
    of_sites = tasks._replace(variances=tasks.variances * sites.ratio[k])
    roots = xp.sqrt(sites.scale)[:, None, None]
    solution = solve(
        data.design,
        pseudo_data.response.of_features,
        roots=(roots,),
        tasks=of_sites,
        location=sites.location,
        spectrum=_spectrum(data.design, roots, of_sites, rounding, held),
    )
    intercepts = intercept_posterior(data, pseudo_data.response, xp.diag(noise))
    fitted = _fitted_response(data.design, pseudo_data.response.of_features, solution)
    return Linear(solution, tasks, intercepts, data.fits(solution.mean, intercepts.mean, fitted))


def times_squares(left: Array, basis: Array) -> Array:
    """left·B², in the precision of B. NumPy squares a few rows at a time."""
    if not isinstance(basis, np.ndarray):
        return left @ basis**2
    left, total = left.astype(basis.dtype), np.zeros((len(left), basis.shape[1]), basis.dtype)
    step = max(_SQUARED_ROWS, 2 * len(left))
    for start in range(0, len(basis), step):
        total += left[:, start : start + step] @ basis[start : start + step] ** 2
    return total.astype(float, copy=False)


def cavities(linear: Linear, sites: Sites, settings: Settings) -> Cavity:
    """c = a·t/(1 − t) and h = (m − m₀)(a + c) + c·m₀.

    t = 1 − a·Var(w), the proportion of a weight that the data determine, comes straight from the
    eigenvalues, which avoids cancellation.
    """
    covariance, k = linear.solution.covariance, settings.class_of_task
    rho = covariance.task_precision[: settings.n_classes, None]
    axis_variances, basis = 1 / (covariance.spectrum + rho), covariance.basis
    if covariance.is_low_rank:
        determined = times_squares(axis_variances, basis)
        undetermined = namespace(basis).maximum(1 - determined, 1e-14)
    else:
        determined = times_squares(covariance.spectrum * axis_variances, basis)
        undetermined = times_squares(rho * axis_variances, basis)
    total = rho / sites.scale / undetermined  # a + c
    precision = total * determined
    location = linear.tasks.forward @ sites.location
    return Cavity(precision, linear.solution.rotated_shift * total[k] + precision[k] * location)
