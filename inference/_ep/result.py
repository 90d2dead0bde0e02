"""From EP's last iterate to a posterior."""

import dataclasses

import numpy as np

from ...models._layout import in_model_order
from ...models._model import with_likelihoods
from .._data.problem import Problem
from .._helpers.checks import listed, warn_unconverged
from .._posterior import Posterior
from .._results.building import (
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
    held_groups,
    inclusion_by_feature,
)
from .._results.fit import Estimates, Fit
from .._results.scales import GridScales
from .._results.weights import GaussianWeights
from .few_rows import pooled
from .marginals import Marginals, feature_marginals
from .near_copies import copy_notices, near_copies
from .one_task import rare_labels
from .run import Result
from .state import Settings
from .uneven import corrected, overdispersed


def _replacements(problem: Problem, settings: Settings) -> list[str]:
    """Each part of the declaration that EP does not fit as it stands."""
    hierarchy, notices = problem.hierarchy, held_groups(problem, "EP")[1]
    is_declared = settings.tau is not None or problem.declared.rank is not None
    if is_declared and settings.learns_covariance and settings.n_classes < settings.n_tasks:
        notices.append(
            "Under EP, Σ has the given rank plus a multiple of the noise covariance, not plus τI, "
            "so tau sets only its size. fit_vi and fit_nuts fit VVᵀ + τI."
        )
    if hierarchy.has_one_task_effects and (is_rare := rare_labels(problem)).any():
        record = problem.preprocessing
        names = listed(record.encoding.tasks[p] for p in record.fitted[is_rare])
        notices.append(f"Label {names} is too rare for EP to give it effects of its own.")
    if hierarchy.rank > settings.n_tasks:
        notices.append(f"EP learns Σ itself, so a rank above {settings.n_tasks} adds nothing.")
    return notices


def _notices(problem: Problem, result: Result, max_iter: int) -> list[str]:
    notices = _replacements(problem, result.settings)
    if result.least_shape:
        notices.append(
            "EP did not settle under a sparser prior, as happens with nearly collinear features or "
            f"a label that the features separate, so the prior's shape was held at "
            f"{result.least_shape:g} or more."
        )
    if result.was_stuck:
        notices.append(
            "EP's first fit was stuck: the features could still predict its residuals, as happens "
            "when the difference of near copies matters. This fit started again from wider weights."
        )
    if result.averaged is not None:
        notices.append(
            "EP's iterates circle, as happens with nearly collinear features. Their mean is "
            "steady, and is what this fit reports."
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


def _marginals(problem: Problem, found: Marginals, weights: GaussianWeights) -> np.ndarray:
    """The standard deviation and lfsr of each weight, (2, P, D). Only covariates are Gaussian.

    The others gain the variance that a correction adds to the Gaussian, and lose the same share.
    """
    shrunk, covariates = problem.layout.order, problem.layout.covariates
    std, lfsr = found.std_and_lfsr()
    if weights.correction is not None:
        new_std, new_lfsr = gaussian_marginals(problem, weights, shrunk)
        factored = dataclasses.replace(weights, correction=None)
        old_std, old_lfsr = gaussian_marginals(problem, factored, shrunk)
        narrowed = std * np.minimum(new_std / np.where(old_std > 0, old_std, 1), 1)
        std = np.sqrt(narrowed**2 + np.maximum(new_std**2 - old_std**2, 0))
        lfsr = np.minimum(lfsr + np.maximum(new_lfsr - old_lfsr, 0), np.maximum(lfsr, 0.5))
    marginals = np.empty((2, problem.n_tasks, len(shrunk) + len(covariates)))
    marginals[..., shrunk] = std, lfsr
    if len(covariates):
        marginals[..., covariates] = gaussian_marginals(problem, weights, covariates)
    return marginals


def _scales(problem: Problem, result: Result, size: float) -> GridScales:
    """A one-task effect counts as the point of the grid with the same mean variance over tasks."""
    tilted, layout, copies = result.last.tilted, problem.layout, problem.copies
    task_variance = float(result.last.linear.tasks.mean_variance)
    variances = np.asarray(tilted.grid * task_variance)
    by_group = np.array(tilted.probabilities[:, result.scale_prior.first_features])
    if tilted.one_task is not None:
        equivalent = tilted.one_task.variances.mean(1) / problem.n_tasks
        nearest = np.abs(np.log(equivalent[:, None] / variances)).argmin(1)
        np.add.at(by_group, 1 + nearest, tilted.one_task.probabilities)
    by_group = np.asarray(in_model_order(by_group, layout.group_order))
    tied, group = np.flatnonzero(copies.counts > 1), layout.group_of_column
    by_group[:, group[tied]] = by_group[:, group[copies.first[tied]]] / copies.counts[tied]
    by_group[0, group[tied]] += 1 - 1 / copies.counts[tied]
    return GridScales(variances, by_group, size * task_variance)


def _one_task_notices(result: Result) -> list[str]:
    one_task = result.last.tilted.one_task
    if one_task is None or not (count := (one_task.probabilities.sum(0) > 0.5).sum()):
        return []
    return [f"{count:,} group(s) of features probably act on one task alone."]


def to_posterior(problem: Problem, result: Result, max_iter: int) -> Posterior:
    linear, declared, record = result.last.linear, problem.declared, problem.preprocessing
    record = record.with_parameters(np.asarray(result.last.state.pseudo_data.parameters))
    prior, size = result.scale_prior.fitted(result.last.state.search)
    kind = result.settings.noise
    offsets, noise, noise_dof = pooled(problem, result.last, kind)
    covariance = (linear.tasks.backward * size * linear.tasks.variances) @ linear.tasks.backward.T
    covariance, noise = np.array(covariance + covariance.T) / 2, (noise + noise.T) / 2
    is_fixed, known = declared.task_covariance is not None, declared.group_covariance
    model = dataclasses.replace(
        with_likelihoods(declared, record.encoding.kinds),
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
    weights, of_gaps = corrected(problem, result.last, result.settings, weights)
    mean = np.hstack([solution.mean, offsets.mean])
    weights = dataclasses.replace(weights, mean=mean, offset_variance=np.asarray(offsets.variance))
    found = result.averaged or feature_marginals(
        problem, result.last.tilted, linear.tasks, result.settings
    )
    std, lfsr = _marginals(problem, found, weights)
    by_group = found.included[result.scale_prior.first_features]
    pairs = near_copies(problem, linear.tasks.forward @ mean @ record.weight_functionals().T)
    estimates = Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=covariance,
        noise=noise,
        fit_variance=gaussian_fit_variance(problem, weights),
        lfsr_counts_zero=True,
        noise_dof=noise_dof,
        n_copies=problem.copies.counts if problem.copies.counts.max() > 1 else None,
        near_copies=pairs if len(pairs) else None,
        pip=inclusion_by_feature(problem, by_group) if problem.hierarchy.has_atom else None,
    )
    notices = (
        *_one_task_notices(result),
        *copy_notices(problem, pairs),
        *of_gaps,
        *overdispersed(problem, result.last, result.settings),
    )
    return Posterior(
        method="ep",
        model=model,
        converged=result.converged,
        n_iter=result.n_iter,
        notices=(*problem.notices, *notices, *_notices(problem, result, max_iter)),
        _fit=Fit(record, weights, estimates, _scales(problem, result, size)),
    )
