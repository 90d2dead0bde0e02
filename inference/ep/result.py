"""Running EP for the pipeline, and making a fit from its last iterate."""

import dataclasses

import numpy as np

from ...models._layout import in_model_order
from ...models._model import fixed_task_covariance, with_likelihoods
from ..checks import listed
from ..data.problem import Problem
from ..posterior.building import (
    Marginals,
    MethodResult,
    build_fit,
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
    held_groups,
    inclusion_by_feature,
    shared_proportions,
)
from ..posterior.fit import Estimates, Fit
from ..posterior.scales import GridScales
from ..posterior.weights import GaussianWeights
from ..refusals import Options
from ..status import Reason, Status
from . import fit as ep
from .corrections import corrected, noise_dof, overdispersed
from .fit import Result
from .group_covariance import run_with_lasso
from .iteration import Iteration
from .marginals import feature_marginals
from .state import Settings
from .task_specific import rare_labels


def _first_features(problem: Problem) -> np.ndarray:
    """Give the position of each group's first feature, in solver order."""
    sizes = problem.layout.sizes[problem.layout.group_order]
    return np.cumsum(sizes) - sizes


def _duplicate_notices(problem: Problem) -> list[str]:
    if not (is_tied := problem.duplicates.counts > 1).any():
        return []
    names = np.array(problem.preprocessing.encoding.features)[is_tied].tolist()
    return [
        f"Feature {listed(names)} has a duplicate, up to its unit. Duplicates divide one weight "
        "and its probability between them, and share a credible set."
    ]


def _replacements(problem: Problem, settings: Settings) -> list[str]:
    """Each part of the declaration that EP does not fit as it stands."""
    hierarchy, notices = problem.hierarchy, held_groups(problem, "EP")[1]
    is_declared = settings.tau is not None or problem.declared.rank is not None
    if is_declared and settings.learns_covariance and settings.n_classes < settings.n_tasks:
        notices.append(
            "EP's estimate of Σ has the given rank plus a multiple of the noise covariance, so "
            "tau sets only its size."
        )
    if hierarchy.has_task_specific_effects and (is_rare := rare_labels(problem)).any():
        record = problem.preprocessing
        names = listed(record.encoding.tasks[p] for p in record.fitted[is_rare])
        notices.append(f"Label {names} is too rare for EP to give it effects of its own.")
    if hierarchy.rank > settings.n_tasks:
        notices.append(f"EP learns Σ itself, so a rank above {settings.n_tasks} adds nothing.")
    return notices


def _message(result: Result) -> str | None:
    """Say what happened and what to try, unless EP simply converged."""
    if result.reason == Reason.CONVERGED:
        return None
    if result.reason == Reason.AVERAGED:
        return (
            "EP's iterates oscillate, as happens with nearly collinear features, so this fit is "
            'their mean, which is steady. To check it, use method="gibbs".'
        )
    if result.was_restart_cut_short:
        return (
            f"EP did not converge in {result.n_iter} iterations. Its first run settled on a fit "
            "that the residuals cast doubt on, and its restart was cut short. This is the first "
            "run's fit. Raise max_iter."
        )
    return (
        f"EP did not converge in {result.n_iter} iterations; this is the iterate that changed "
        "least. Raise max_iter, or group collinear features."
    )


def _marginals(problem: Problem, found: Marginals, weights: GaussianWeights) -> np.ndarray:
    """The standard deviation and lfsr of each weight, (2, P, D). Only covariates are Gaussian.

    The others gain the variance that a correction adds to the Gaussian, and lose the same
    proportion.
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


def _scales(iteration: Iteration, result: Result, size: float) -> GridScales:
    """A task-specific effect counts as the point of the grid with the same mean variance over
    tasks.
    """
    problem = iteration.problem
    tilted, layout, duplicates = result.last.tilted, problem.layout, problem.duplicates
    task_variance = float(result.last.linear.tasks.mean_variance)
    variances = np.asarray(tilted.grid * task_variance)
    by_group = np.array(tilted.probabilities[:, _first_features(iteration.problem)])
    if tilted.task_specific is not None:
        equivalent = tilted.task_specific.variances.mean(1) / problem.n_tasks
        nearest = np.abs(np.log(equivalent[:, None] / variances)).argmin(1)
        np.add.at(by_group, 1 + nearest, tilted.task_specific.probabilities)
    by_group = np.asarray(in_model_order(by_group, layout.group_order))
    tied, group = np.flatnonzero(duplicates.counts > 1), layout.group_of_column
    by_group[:, group[tied]] = by_group[:, group[duplicates.first[tied]]] / duplicates.counts[tied]
    by_group[0, group[tied]] += 1 - 1 / duplicates.counts[tied]
    return GridScales(variances, by_group, size * task_variance)


def _task_specific_notices(result: Result) -> list[str]:
    task_specific = result.last.tilted.task_specific
    if task_specific is None or not (count := (task_specific.probabilities.sum(0) > 0.5).sum()):
        return []
    return [f"{count:,} group(s) of features probably act on one task alone."]


def to_fit(iteration: Iteration, result: Result) -> Fit:
    problem = iteration.problem
    linear, declared, record = result.last.linear, problem.declared, problem.preprocessing
    record = record.with_parameters(np.asarray(result.last.state.pseudo_data.parameters))
    hyperparameter_search, search = iteration.hyperparameter_search, result.last.state.search
    size = hyperparameter_search.scale(search)
    structure = iteration.settings.noise
    noise = np.asarray(result.last.noise)
    covariance = (linear.tasks.backward * size * linear.tasks.variances) @ linear.tasks.backward.T
    covariance, noise = np.array(covariance + covariance.T) / 2, (noise + noise.T) / 2
    is_fixed, known = fixed_task_covariance(declared) is not None, declared.group_covariance
    model = dataclasses.replace(
        hyperparameter_search.fitted_model(
            search, with_likelihoods(declared, record.encoding.kinds)
        ),
        group_covariance=known if isinstance(known, dict) else None,
        hold_scale=False,
        noise=structure,
        noise_variance=filled_noise(problem, noise, structure),
        tau=None,
        task_covariance=declared.task_covariance if is_fixed else record.task_matrix(covariance),
    )

    solution, n_rows = linear.solution, problem.source.summary.n_rows
    weights = GaussianWeights.of(solution.mean, solution.covariance, linear.intercepts, n_rows)
    weights, of_missing = corrected(problem, result.last, iteration.settings, weights)
    found = result.averaged or feature_marginals(
        problem, result.last.tilted, linear.tasks, iteration.settings
    )
    std, lfsr = _marginals(problem, found, weights)
    by_group = found.included[_first_features(iteration.problem)]
    estimates = Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=covariance,
        noise=noise,
        fit_variance=gaussian_fit_variance(problem, weights),
        lfsr_counts_zero=True,
        shared_noise=shared_proportions(
            problem, np.square(result.last.pseudo_data.loadings).sum(1) / np.diag(noise)
        ),
        noise_dof=noise_dof(problem, result.last),
        pip=inclusion_by_feature(problem, by_group) if problem.hierarchy.has_point_mass else None,
        annotation_effects=hyperparameter_search.annotation_effects(search),
    )
    notices = (
        *_task_specific_notices(result),
        *_duplicate_notices(problem),
        *of_missing,
        *overdispersed(problem, result.last, iteration.settings),
        *_replacements(problem, iteration.settings),
    )
    status = Status.of_runs(result.reason, result.runs, _message(result))
    scales = _scales(iteration, result, size)
    return build_fit(
        "ep", model, status, record, weights, estimates, scales=scales, notices=notices
    )


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    max_iter, tol = options["max_iter"], options["tol"]
    backend = ep.choose_backend(options["backend"], problem)
    iteration, result = ep.run(problem, backend, max_iter, tol, options["progress"])
    if problem.hierarchy.group_penalty:
        iteration, result = run_with_lasso(iteration, result, max_iter, tol, options["backend"])
    return MethodResult(iteration.problem, to_fit(iteration, result))
