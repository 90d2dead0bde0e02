"""What is worked out from the rows once EP has stopped: variance corrections, tails and checks.

The linear stage gives every row of task p one precision π_p. That leaves the means exact, but a
feature that is never seen with the task looks as well known as any other. So each task with missing
values, or with counts or the like, is given its own curvature, Σ_n π_np x_n x_nᵀ, along the axes
that the data help to determine.
"""

import dataclasses
import math

import numpy as np
from scipy.linalg import block_diag

from ...models._arrays import Array, outer
from ...models._likelihoods.tasks import TaskLikelihoods
from ...models.likelihoods import Poisson
from ..checks import listed
from ..data.batches import Batch, open_batches
from ..data.problem import Problem
from ..numerics.backend import NUMPY
from ..posterior.weights import Correction, GaussianWeights
from ..status import WarningNotice
from . import tuning
from .curvature import curvatures, leading_axes
from .iteration import Iterate
from .observation_sites import CellPosterior, cell_posterior, cell_sites
from .observations import held_out_variance
from .state import Settings

_MOST_FLOATS = 1e7


def _own_curvatures(
    batch: Batch, q: CellPosterior, tasks: np.ndarray, is_wide: bool, likelihoods: TaskLikelihoods
) -> Array:
    assert q.curvature_axes is not None
    precision = cell_sites(batch, q, is_wide, likelihoods).marginal_precision(q.loadings)
    return curvatures(batch, q.curvature_axes, precision[:, tasks], is_wide)


def _prior_kept(weights: GaussianWeights, unit_axes: Array) -> np.ndarray:
    """The proportion of the sites' precision that stands for a prior, (A + intercepts)².

    The sites have been narrowed by data that the task may not have. Without those data, a feature's
    weight could be as large as the other tasks' are.
    """
    covariance, n_shrunk = weights.covariance, unit_axes.shape[1]
    by_task = (covariance.task_basis**2 @ (1 / covariance.task_precision)).mean()
    site_variances = by_task * covariance.roots[0].ravel() ** 2
    kept = site_variances / np.maximum(site_variances, (weights.mean[:, :n_shrunk] ** 2).mean(0))
    return block_diag(unit_axes * kept @ unit_axes.T, np.eye(weights.intercept_variance.shape[1]))


def corrected(
    problem: Problem, last: Iterate, settings: Settings, weights: GaussianWeights
) -> tuple[GaussianWeights, list[str]]:
    """The weights with a correction for each task that needs one, and a notice if it is partial.

    In units of the factored standard deviations, the data have the precision diag(t) and the prior
    K, and the covariance gains (K + curvature)⁻¹ − (K + diag(t))⁻¹.
    """
    has_missing = problem.source.has_missing[problem.preprocessing.fitted]
    tasks = np.flatnonzero(has_missing | problem.hierarchy.likelihoods.needs_variance_correction)
    if not len(tasks):
        return weights, []
    covariance, site_noise = weights.covariance, (last.linear.tasks.backward**2).sum(1)
    variances = covariance.task_basis[tasks] ** 2 @ covariance.axis_variances()
    proportions = variances * covariance.spectrum / site_noise[tasks, None]
    n_wanted = np.count_nonzero(proportions.max(0) > tuning.LEAST_DETERMINED)
    n_affordable = math.isqrt(int(_MOST_FLOATS / len(tasks)))
    chosen = np.arange(len(covariance.spectrum))[::-1][: min(n_wanted, n_affordable)][::-1]
    batches = open_batches(problem, NUMPY)
    q = cell_posterior(last.linear, last.pseudo_data, settings, batches.is_wide)
    axes = leading_axes(
        last.linear, q.axes, site_noise, problem.data.intercept_norms, tasks, len(chosen)
    )
    own = batches.sum(
        _own_curvatures,
        q._replace(curvature_axes=axes),
        tasks,
        likelihoods=problem.hierarchy.likelihoods,
    )
    identity, of_prior = np.eye(axes.std.shape[1]), np.sqrt(axes.prior_proportion)
    prior = _prior_kept(weights, covariance.unit_axes(chosen)) * outer(of_prior)
    true = prior + own * outer(axes.std) + 1e-12 * identity
    pooled = prior + (1 - axes.prior_proportion + 1e-12)[:, None] * identity
    # A task with nearly no noise makes these ill-conditioned, and an LU inverse far from symmetric.
    true, pooled = np.linalg.pinv([true, pooled], rtol=0, hermitian=True)
    gains, vectors = np.linalg.eigh(true - pooled)
    ratios = np.maximum(1 + gains, tuning.NARROWEST_CORRECTION)
    task, r = np.nonzero(np.abs(np.log(ratios)) > np.log(tuning.LEAST_CORRECTION))
    correction = Correction(chosen, tasks[task], ratios[task, r], vectors[task, :, r])
    notice = (
        f"With {len(tasks):,} tasks whose rows are unevenly informative, the standard "
        f"deviations allow for that along only {n_affordable:,} of {n_wanted:,} directions, and "
        "can be too small."
    )
    weights = dataclasses.replace(weights, correction=correction if len(task) else None)
    return weights, [notice] if n_wanted > n_affordable else []


def _surprise(
    batch: Batch, q: CellPosterior, is_wide: bool, likelihoods: TaskLikelihoods
) -> np.ndarray:
    """Σ slope² and Σ precision for each task. They agree if its likelihood is right."""
    sites = cell_sites(batch, q, is_wide, likelihoods)
    cells = np.array(
        [sites.gradient**2, sites.precision / (1 + sites.precision * sites.factors.cavity_variance)]
    )
    return np.asarray(batch.sample_weights @ cells)


def overdispersed(problem: Problem, last: Iterate, settings: Settings) -> list[str]:
    """A notice of the Poisson tasks that vary far more than Poisson counts do."""
    likelihoods, record = problem.hierarchy.likelihoods, problem.preprocessing
    is_poisson = np.array([likelihood == Poisson() for likelihood in likelihoods.of_task])
    if not is_poisson.any():
        return []
    batches = open_batches(problem, NUMPY)
    q = cell_posterior(last.linear, last.pseudo_data, settings, batches.is_wide)
    found, expected = batches.sum(_surprise, q, likelihoods=likelihoods)
    is_over = is_poisson & (found > tuning.OVERDISPERSION * expected)
    if not (names := [record.encoding.tasks[p] for p in record.fitted[is_over]]):
        return []
    notice = (
        f"Target {listed(names)} varies up to {(found / expected)[is_over].max():.3g} times as "
        "much as Poisson counts do, so the fit is too sure of itself. Use negative_binomial."
    )
    return [WarningNotice(notice)]


def noise_dof(problem: Problem, last: Iterate) -> np.ndarray | None:
    """The degrees of freedom of each task's predictive Student-t, (P,), which says how little is
    known of its noise. They are infinite for a task with enough rows, and None if all have.
    """
    record, has_noise = problem.preprocessing, problem.data.has_noise
    observed = problem.source.summary.columns.total[len(record.x_mean) + record.fitted]
    is_few = has_noise & (observed < tuning.FEW_ROWS)
    if not (is_few.any() and problem.hierarchy.learns_noise):
        return None
    noise, cavity = np.diag(last.noise), held_out_variance(last.linear, problem.data)
    dof = observed * noise / (noise + last.linear.tasks.backward**2 @ cavity)
    dof = dof[has_noise].sum() if problem.hierarchy.noise == "shared" else dof
    return np.where(is_few, np.maximum(dof, tuning.LEAST_NOISE_DOF), np.inf)
