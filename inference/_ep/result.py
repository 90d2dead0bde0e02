"""From EP's last iterate to a posterior."""

import dataclasses

import numpy as np

from ...models._layout import in_model_order
from ...models.priors import family_of
from .._data.problem import Problem
from .._helpers.checks import warn_unconverged
from .._posterior import Posterior
from .._results.building import filled_noise, gaussian_fit_variance, gaussian_marginals
from .._results.fit import Estimates, Fit
from .._results.scales import GridScales
from .._results.weights import GaussianWeights
from .run import Result
from .state import Settings
from .tilted import tilted_marginals


def _replacements(problem: Problem, settings: Settings) -> list[str]:
    """Each part of the declaration that EP does not fit as it stands."""
    hierarchy, notices = problem.hierarchy, []
    if hierarchy.sizes_with_covariance:
        notices.append(
            "EP holds Ω_i = I in place of its inverse Wishart prior. Declare group_covariance=None "
            "to match, or use fit_vi or fit_nuts."
        )
    if family_of(hierarchy.prior) == "improper":
        notices.append("EP cuts ARD's improper prior off at the top of its grid of variances.")
    is_declared = settings.tau is not None or problem.declared.rank is not None
    if is_declared and settings.learns_covariance and settings.n_classes < settings.n_tasks:
        notices.append(
            "Under EP, Σ has the given rank plus a multiple of the noise covariance, not plus τI, "
            "so tau sets only its size. fit_vi and fit_nuts fit VVᵀ + τI."
        )
    if hierarchy.rank > settings.n_tasks:
        notices.append(f"EP learns Σ itself, so a rank above {settings.n_tasks} adds nothing.")
    return notices


def _notices(problem: Problem, result: Result, max_iter: int) -> list[str]:
    notices = _replacements(problem, result.settings)
    if result.least_shape:
        notices.append(
            "EP did not settle under a sparser prior, as happens with nearly collinear features, "
            f"so the prior's shape was held at {result.least_shape:g} or more."
        )
    if not result.converged:
        ran_out = result.n_iter >= max_iter
        remedy = "Raise max_iter." if ran_out else "Try fit_vi, or group similar features."
        notices.append(
            f"EP did not converge in {result.n_iter} iterations; this is its steadiest iterate, "
            f"which still changed by {result.last.change:.2g}. {remedy}"
        )
        warn_unconverged(notices[-1])
    return notices


def _marginals(problem: Problem, result: Result, weights: GaussianWeights) -> np.ndarray:
    """The standard deviation and lfsr of each weight, (2, P, D). Only covariates are Gaussian."""
    shrunk, covariates = problem.layout.order, problem.layout.covariates
    within_groups = problem.preprocessing.feature_map[shrunk][:, : len(shrunk)]
    marginals = np.empty((2, problem.n_tasks, len(shrunk) + len(covariates)))
    marginals[..., shrunk] = tilted_marginals(
        result.last.tilted, result.last.linear.tasks, within_groups, result.settings
    )
    if len(covariates):
        marginals[..., covariates] = gaussian_marginals(problem, weights, covariates)
    return marginals


def to_posterior(problem: Problem, result: Result, max_iter: int) -> Posterior:
    linear, tilted, noise, state, _ = result.last
    declared, record, kind = problem.declared, problem.preprocessing, result.settings.noise
    prior, size = result.scale_prior.fitted(state.search)
    covariance = (linear.tasks.backward * size * linear.tasks.variances) @ linear.tasks.backward.T
    covariance, noise = np.array(covariance + covariance.T) / 2, np.array(noise + noise.T) / 2
    is_fixed, known = declared.task_covariance is not None, declared.group_covariance
    model = dataclasses.replace(
        declared,
        prior=prior,
        group_covariance=known if isinstance(known, dict) else None,
        hold_scale=False,
        noise=kind,
        noise_variance=filled_noise(problem, noise, kind),
        tau=None,
        task_covariance=declared.task_covariance if is_fixed else record.task_matrix(covariance),
    )

    solution, n_rows = linear.solution, problem.source.summary.n_rows
    weights = GaussianWeights.of(solution.mean, solution.covariance, linear.offsets, n_rows)
    std, lfsr = _marginals(problem, result, weights)
    estimates = Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=covariance,
        noise=noise,
        fit_variance=gaussian_fit_variance(problem, weights),
        lfsr_counts_zero=True,
    )
    by_group = tilted.probabilities[:, result.scale_prior.first_features]
    task_variance = float(linear.tasks.mean_variance)
    scales = GridScales(
        variances=np.asarray(tilted.grid * task_variance),
        probabilities=np.asarray(in_model_order(by_group, problem.layout.group_order)),
        task_variance=size * task_variance,
    )
    return Posterior(
        method="ep",
        model=model,
        converged=result.converged,
        n_iter=result.n_iter,
        notices=(*problem.notices, *_notices(problem, result, max_iter)),
        _fit=Fit(record, weights, estimates, scales),
    )
