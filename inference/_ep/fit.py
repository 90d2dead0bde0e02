"""The entry point of expectation propagation."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ...models._model import Model
from .._auto.noise import choose_fit, fit_with_gaps
from .._data.problem import Problem, make_problem
from .._data.source import read_source
from .._numerics.loop import check_stopping, fitting, warn_unconverged
from .._posterior import Posterior, filled_noise, gaussian_estimates, offsets_only
from .._results.scales import GridScales
from .._results.weights import GaussianWeights
from .marginals import tilted_marginals
from .run import Result, Runner, make_settings


def _may_share_noise(runner: Runner) -> bool:
    return runner.settings.learns_covariance and (~runner.problem.data.is_probit).sum() > 1


def _notices(problem: Problem, result: Result, max_iter: int) -> list[str]:
    notices = []
    if make_settings(problem).learns_covariance and not result.settings.learns_covariance:
        notices.append(
            "The targets seem to share noise, which cannot be modelled when some are labels or "
            "missing, so the task correlations were held at zero. Give a rank to learn them anyway."
        )
    if result.least_shape:
        notices.append(
            "EP did not settle under a sparser prior, as happens with nearly collinear features, "
            f"so the prior's shape was held at {result.least_shape:g} or more."
        )
    if not result.converged:
        remedy = (
            "Raise max_iter."
            if result.n_iter >= max_iter
            else "Try fit_vi, or group similar features."
        )
        notices.append(
            f"EP did not converge in {result.n_iter} iterations; this is its steadiest iterate, "
            f"which still changed by {result.last.change:.2g}. {remedy}"
        )
        warn_unconverged(notices[-1])
    return notices


def _posterior(problem: Problem, result: Result, max_iter: int) -> Posterior:
    start, state, linear, tilted, _ = jax.tree.map(np.asarray, result.last)
    settings, declared, record = result.settings, problem.declared, problem.preprocessing
    _, backward, e = linear.tasks
    shape = (backward * e) @ backward.T
    size = np.exp(state.search.point[-1]) if settings.learns_size else 1.0
    task_covariance, noise = size * (shape + shape.T) / 2, start.likelihood.noise
    noise = (noise + noise.T) / 2
    model = dataclasses.replace(
        declared,
        prior=declared.prior._fixed_at(state.search.point),
        group_covariance=None,
        noise=result.noise,
        noise_variance=filled_noise(problem, noise, result.noise),
        tau=None,
        task_covariance=record.task_matrix(task_covariance)
        if declared.task_covariance is None
        else declared.task_covariance,
    )
    offsets = linear.offset_mean, linear.offset_variance
    weights = GaussianWeights.of(linear.solution[:2], offsets, problem.source.summary.n_rows)
    estimates = gaussian_estimates(problem, weights, task_covariance, noise)
    shrunk = problem.layout.order
    estimates.std[:, shrunk], estimates.lfsr[:, shrunk] = tilted_marginals(
        problem, settings, tilted, backward, e
    )
    mean_variance = float(np.diag(shape).mean())
    scales = GridScales(
        tilted.grid * mean_variance,
        tilted.probabilities[:, : len(problem.layout.sizes)].copy(),
        size * mean_variance,
    )
    notices = (*problem.notices, *_notices(problem, result, max_iter))
    return Posterior(
        "ep", model, result.converged, result.n_iter, notices, record, weights, scales, estimates
    )


def fit_ep(
    model: Model,
    X: Any,
    Y: Any = None,
    *,
    sample_weight: Any = None,
    choose_noise: bool = False,
    max_iter: int = 300,
    tol: float = 1e-3,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Fit by expectation propagation, the most accurate method when features outnumber rows.

    Σ is a point estimate and Ω_i is held at I; ``posterior.model`` records both. The prior
    :class:`~sbmtl.priors.VarianceGamma` suits it best.

    Parameters
    ----------
    X, Y, sample_weight, impute, progress
        As for :func:`fit_vi`.
    choose_noise
        Choose between ``noise="per_task"`` and ``"correlated"`` from the data, in place of the
        model's own setting.
    max_iter, tol
        Stop when the root mean square change of the fits, relative to the noise, is under ``tol``,
        and that of the log noise variances under 20 × ``tol``. A fit that does not get there warns.
    """
    check_stopping(max_iter, tol)
    source = read_source(model, X, Y, sample_weight, impute)
    if choose_noise:
        if model.noise_variance is not None:
            raise ValueError(
                "choose_noise needs the noise to be learnt, but noise_variance is set."
            )
        model = dataclasses.replace(model, noise="per_task")
    problem = make_problem(model, source, for_ep=True)
    if not problem.n_tasks:
        return offsets_only("ep", problem)
    with fitting(len(problem.data.design.matrix)):
        runner = Runner(problem, max_iter, tol, progress)
        if choose_noise and problem.blocks is None and problem.n_tasks > 1:
            result = choose_fit(runner, allow_independent=True)
        elif choose_noise and model.rank is None and _may_share_noise(runner):
            result = fit_with_gaps(runner)
        elif model.noise == "correlated" and model.noise_variance is None:
            result = choose_fit(runner, allow_independent=False)
        else:
            result = runner.run(model.noise)
    return _posterior(problem, result, max_iter)
