"""The Gaussian posterior under the sites, and the cavities that it leaves."""

from typing import NamedTuple

from ...models._arrays import Array, namespace
from .._data.regression import Data, Offsets, offset_posterior
from .._numerics.solver import Solution, TaskRotation, rotate_tasks, solve
from .state import Settings, Sites, State


class Linear(NamedTuple):
    solution: Solution
    tasks: TaskRotation  # with the variances e of Σ, equal within a class
    offsets: Offsets


class Cavity(NamedTuple):
    """What everything but its own prior says about a rotated weight: exp(hw − cw²/2)."""

    precision: Array  # c, (classes, D)
    linear: Array  # h, P×D


def linear_stage(state: State, data: Data, settings: Settings) -> Linear:
    """Rotate the tasks by F, and solve (G + diag(a_k)) m_k = (FC)_k + a_k·m₀_k for each.

    The sites have the precisions a and the locations m₀.
    """
    sites, pseudo_data, k = state.sites, state.pseudo_data, settings.class_of_task
    xp, noise = namespace(sites.scale), pseudo_data.site_noise
    root = xp.linalg.cholesky(noise) if settings.noise == "correlated" else xp.sqrt(xp.diag(noise))
    tasks = rotate_tasks(root, state.task_covariance)
    tasks = tasks._replace(variances=settings.class_means(tasks.variances)[k])
    solution = solve(
        data.design,
        pseudo_data.response.of_features,
        roots=(xp.sqrt(sites.scale)[:, None, None],),
        tasks=tasks._replace(variances=tasks.variances * sites.ratio[k]),
        location=sites.location,
    )
    return Linear(solution, tasks, offset_posterior(data, pseudo_data.response, xp.diag(noise)))


def cavities(linear: Linear, sites: Sites, settings: Settings) -> Cavity:
    """c = a·t/(1 − t) and h = (m − m₀)(a + c) + c·m₀.

    t = 1 − a·Var(w), the share of a weight that the data determine, comes straight from the
    eigenvalues, which avoids cancellation.
    """
    covariance, k = linear.solution.covariance, settings.class_of_task
    rho = covariance.task_precision[: settings.n_classes, None]
    axis_variances, squares = 1 / (covariance.spectrum + rho), covariance.basis**2
    if covariance.is_low_rank:
        determined = axis_variances @ squares
        undetermined = namespace(squares).maximum(1 - determined, 1e-14)
    else:
        determined = (covariance.spectrum * axis_variances) @ squares
        undetermined = (rho * axis_variances) @ squares
    total = rho / sites.scale / undetermined  # a + c
    precision = total * determined
    location = linear.tasks.forward @ sites.location
    return Cavity(precision, linear.solution.rotated_shift * total[k] + precision[k] * location)
