"""The entry point of variational inference."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ...models._model import Model
from ...models.priors import Custom
from .._data.problem import Problem, make_problem
from .._data.source import read_source
from .._numerics.loop import (
    Outcome,
    Status,
    check_choice,
    check_stopping,
    fitting,
    warn_unconverged,
)
from .._posterior import Posterior, filled_noise, gaussian_estimates, offsets_only
from .._results.scales import VariationalScales
from .._results.weights import GaussianWeights
from .ascent import ascend, initial_state, make_settings, sparse_start
from .factors import Settings, State


def _check_model(model: Model) -> None:
    if isinstance(model.prior, Custom):
        raise ValueError(
            "fit_vi cannot use priors.Custom: its update of q(γ) needs a conjugate prior, which is "
            "the GIG family. Subclass priors.Prior for such a variant, or use fit_ep or fit_nuts."
        )
    if model.noise == "correlated":
        raise ValueError('fit_vi does not support noise="correlated"; use fit_ep or fit_nuts.')


def _posterior(problem: Problem, settings: Settings, outcome: Outcome[State]) -> Posterior:
    state: Any = jax.tree.map(np.array, outcome.state)
    declared, notices = problem.declared, problem.notices
    if outcome.status != Status.CONVERGED:
        notices += (
            f"VI did not converge in {len(outcome.history)} sweeps: the bound was still rising. "
            "Raise max_iter.",
        )
        warn_unconverged(notices[-1])
    noise, wishart = np.diag(state.noise), declared.group_covariance
    model = dataclasses.replace(
        declared,
        prior=declared.prior._fixed_at(state.prior),
        group_covariance=settings.wishart._fixed_at(state.wishart) if settings.wishart else wishart,
        noise_variance=filled_noise(problem, noise, declared.noise),
        tau=float(state.tau) if settings.learns_tau else declared.tau,
    )
    residual = state.tau * state.residual_shape
    mean, covariance = state.loadings
    task_covariance = mean @ mean.T + residual + np.trace(covariance) * np.eye(len(mean))
    weights = GaussianWeights.of(state.weights, state.offsets, problem.source.summary.n_rows)
    return Posterior(
        "vi",
        model,
        outcome.status == Status.CONVERGED,
        len(outcome.history),
        notices,
        problem.preprocessing,
        weights,
        VariationalScales(
            state.gamma, state.omegas, state.loadings, state.latent, float(np.diag(residual).mean())
        ),
        gaussian_estimates(problem, weights, task_covariance, noise),
        np.array(outcome.history),
    )


def fit_vi(
    model: Model,
    X: Any,
    Y: Any = None,
    *,
    sample_weight: Any = None,
    guide: str = "paper",
    start: str = "both",
    accelerate: bool = True,
    max_iter: int = 3000,
    tol: float = 1e-7,
    impute: bool = False,
    progress: bool = True,
) -> Posterior:
    """Fit by the paper's coordinate ascent, with type II maximum likelihood.

    Parameters
    ----------
    X, Y
        N×D features and N×P targets, in which NaN is missing: arrays, sparse matrices, data
        frames or Dask collections. Or one :class:`Statistics` in place of both.
    sample_weight
        How many times each row counts.
    guide
        ``"paper"`` is eq. 9. ``"joint"`` keeps W and Z together, and so finds the task
        correlations from fewer active features.
    start
        ``"uniform"``, ``"ard"`` (100 sweeps under ARD first), or ``"both"``, which keeps the
        higher bound.
    accelerate
        Extrapolate, keeping a step only when the bound rises. ``False`` gives the plain updates.
    max_iter, tol
        Stop when the bound rises by less than ``tol`` × P(N + D) per sweep, over ten sweeps. A
        fit that reaches ``max_iter`` first warns.
    impute
        Replace missing features by their mean, here and at prediction, and do not refuse them.
    progress
        Show a bar on standard error once the fit has taken a few seconds.
    """
    check_choice("guide", guide, ("paper", "joint"))
    check_choice("start", start, ("both", "uniform", "ard"))
    check_stopping(max_iter, tol)
    source = read_source(model, X, Y, sample_weight, impute)
    _check_model(model)
    problem = make_problem(model, source)
    if not problem.n_tasks:
        return offsets_only("vi", problem)
    settings, outcomes = make_settings(problem, guide == "joint"), []
    with fitting(len(problem.data.design.matrix)):
        data = jax.device_put(problem.data)
        uniform = initial_state(problem, data, settings)
        for name in ("uniform", "ard") if start == "both" else (start,):
            state = uniform
            if name == "ard":
                state = sparse_start(uniform, problem, data, settings, max_iter)
            label = f"VI, {name} start" if progress else None
            options: Any = {"accelerate": accelerate, "max_iter": max_iter, "tol": tol}
            outcomes.append(ascend(state, problem, data, settings, label=label, **options))
    outcomes = [outcome for outcome in outcomes if outcome.status != Status.UNSTABLE]
    if not outcomes:
        raise FloatingPointError(
            "The variational bound is not finite. Check that fixed hyperparameters suit the scale "
            "of the data, or leave standardize=True."
        )
    return _posterior(problem, settings, max(outcomes, key=lambda outcome: outcome.history[-1]))
