"""This module runs EP for the pipeline, and makes a ``Fit`` from the iterate that EP reports.

The fit takes its posterior means and covariances from the linear stage, and predicts with them. It
takes each weight's standard deviation and lfsr from the tilted distribution, which is not Gaussian.
"""

import dataclasses

import numpy as np

from ...models._layout import in_model_order
from ...models._model import Model, fixed_task_covariance, with_likelihoods
from ...models.priors import Covariance
from ..data.preprocessing import Preprocessing
from ..data.problem import Problem
from ..numerics.solver import TaskRotation
from ..posterior.building import (
    Marginals,
    MethodResult,
    build_fit,
    count_observations,
    filled_noise,
    gaussian_fit_variance,
    gaussian_marginals,
    inclusion_by_feature,
    shared_proportions,
)
from ..posterior.cavities import Cavities, SpecificEffects
from ..posterior.fit import Estimates, Fit
from ..posterior.scales import GridScales
from ..posterior.weights import GaussianWeights
from ..refusals import Options
from ..status import Status
from . import fit as ep
from .corrections import correct_variances, predictive_dof
from .fit import Result
from .group_covariance import run_with_lasso
from .iteration import Iterate, Iteration
from .marginals import feature_marginals
from .notices import (
    declaration_notices,
    duplicate_notices,
    overdispersion_notices,
    stopping_message,
)


def _first_features(problem: Problem) -> np.ndarray:
    """Give the position of each group's first feature, in solver order."""
    sizes = problem.layout.sizes[problem.layout.group_order]
    return np.cumsum(sizes) - sizes


def _symmetrized(matrix: np.ndarray) -> np.ndarray:
    """Remove the asymmetry that rounding has left in a matrix."""
    return (matrix + matrix.T) / 2


def _task_covariance(tasks: TaskRotation, scale: float) -> np.ndarray:
    """Give the Σ that the fit has used, with the pooled tasks' variances equal, times its scale."""
    covariance = (tasks.backward * scale * tasks.variances) @ tasks.backward.T
    return _symmetrized(np.asarray(covariance))


def _fitted_model(
    iteration: Iteration,
    iterate: Iterate,
    preprocessing: Preprocessing,
    task_covariance: np.ndarray,
    noise: np.ndarray,
) -> Model:
    """Give the declared model with everything that EP has learnt fixed at its estimate."""
    declared = iteration.problem.declared
    noise_structure = iteration.settings.noise_structure
    model = with_likelihoods(declared, preprocessing.encoding.target_likelihoods)
    model = iteration.hyperparameter_search.fitted_model(iterate.state.search, model)
    if declared.background:
        scale = iteration.hyperparameter_search.scale(iterate.state.search)
        model = dataclasses.replace(
            model, background_variance=float(iterate.state.background_variance) / scale
        )
    is_fixed = fixed_task_covariance(declared) is not None
    has_known_groups = isinstance(declared.group_covariance, dict | Covariance)
    return dataclasses.replace(
        model,
        group_covariance=declared.group_covariance if has_known_groups else None,
        hold_scale=False,
        noise=noise_structure,
        noise_variance=filled_noise(iteration.problem, noise, noise_structure),
        tau=None,
        task_covariance=(
            declared.task_covariance if is_fixed else preprocessing.task_matrix(task_covariance)
        ),
    )


def _apply_correction(
    problem: Problem, weights: GaussianWeights, std: np.ndarray, lfsr: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Carry the correction of the Gaussian covariance over to the shrunk weights' std and lfsr.

    Where the Gaussian gains variance, a weight gains the same amount. Where the Gaussian loses
    variance, a weight loses the same proportion. An lfsr can only rise, and not past a half.
    """
    shrunk = problem.layout.order
    uncorrected = dataclasses.replace(weights, correction=None)
    old_std, old_lfsr = gaussian_marginals(problem, uncorrected, shrunk)
    new_std, new_lfsr = gaussian_marginals(problem, weights, shrunk)

    narrowed_std = std * np.minimum(new_std / np.where(old_std > 0, old_std, 1), 1)
    gained_variance = np.maximum(new_std**2 - old_std**2, 0)
    raised_lfsr = lfsr + np.maximum(new_lfsr - old_lfsr, 0)
    max_lfsr = np.maximum(lfsr, 0.5)
    return np.sqrt(narrowed_std**2 + gained_variance), np.minimum(raised_lfsr, max_lfsr)


def _std_and_lfsr(problem: Problem, marginals: Marginals, weights: GaussianWeights) -> np.ndarray:
    """Give the standard deviation and the lfsr of every weight in model order, (2, P, D).

    The covariates have no sparse prior, so their marginals are Gaussian.
    """
    shrunk = problem.layout.order
    covariates = problem.layout.covariates
    std, lfsr = marginals.std_and_lfsr()
    if weights.correction is not None:
        std, lfsr = _apply_correction(problem, weights, std, lfsr)
    std_and_lfsr = np.empty((2, problem.n_tasks, len(shrunk) + len(covariates)))
    std_and_lfsr[..., shrunk] = std, lfsr
    if len(covariates):
        std_and_lfsr[..., covariates] = gaussian_marginals(problem, weights, covariates)
    return std_and_lfsr


def _estimates(
    iteration: Iteration,
    result: Result,
    weights: GaussianWeights,
    task_covariance: np.ndarray,
    noise: np.ndarray,
) -> Estimates:
    """Gather the posterior summaries that a fit stores."""
    problem = iteration.problem
    iterate = result.iterate
    marginals = result.mean_marginals
    if marginals is None:
        marginals = feature_marginals(
            problem, iterate.tilted, iterate.linear.tasks, iteration.settings
        )
    std, lfsr = _std_and_lfsr(problem, marginals, weights)
    pip = None
    if problem.hierarchy.has_point_mass:
        pip = inclusion_by_feature(problem, marginals.included[_first_features(problem)])
    shared_noise = np.square(iterate.working.loadings).sum(1)
    return Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=task_covariance,
        noise=noise,
        fit_variance=gaussian_fit_variance(problem, weights),
        lfsr_counts_zero=True,
        shared_noise=shared_proportions(problem, shared_noise / np.diag(noise)),
        noise_dof=predictive_dof(problem, iterate),
        pip=pip,
        annotation_effects=iteration.hyperparameter_search.annotation_effects(iterate.state.search),
        statement_guide=iterate.state.search.statement_guide,
        n_observations=count_observations(problem),
    )


def _specific_effects(
    iteration: Iteration, iterate: Iterate, variances: np.ndarray
) -> SpecificEffects | None:
    """Give the task-specific components, each in the bin that has its mean variance over tasks."""
    if iterate.tilted.task_specific is None:
        return None
    assert iteration.task_specific_prior is not None
    components, probabilities = iterate.tilted.task_specific.with_linear_response(
        iterate.tilted.cavity, iterate.linear.tasks, iteration.settings
    )
    slab_variances = iteration.task_specific_prior.variances[components.variance_indices]
    mean_variances = slab_variances * components.takes_part.mean(0) / components.nonempty
    return SpecificEffects(
        groups=components.groups,
        sizes=components.columns.sizes,
        bins=1 + np.abs(np.log(mean_variances[:, None] / variances)).argmin(1),
        probabilities=probabilities,
        takes_part=components.takes_part,
        mean=components.mean,
        variance=components.variance,
    )


def _group_scales(
    iteration: Iteration, iterate: Iterate, task_covariance_scale: float
) -> GridScales:
    """Give the posterior of each group's prior variance, on the grid, in model order."""
    problem = iteration.problem
    layout = problem.layout
    tilted = iterate.tilted
    task_variance = float(iterate.linear.tasks.mean_variance)
    variances = np.asarray(tilted.grid * task_variance)
    probabilities = np.array(tilted.probabilities[:, _first_features(problem)])

    specific = _specific_effects(iteration, iterate, variances)
    if specific is not None:
        probabilities += specific.by_bin(probabilities.shape)
    probabilities = np.asarray(in_model_order(probabilities, layout.group_order))

    # Each of m duplicates has the chance 1/m of having their variance, and is otherwise zero.
    duplicates = problem.duplicates
    tied_features = np.flatnonzero(duplicates.counts > 1)
    m = duplicates.counts[tied_features]
    tied_groups = layout.group_of_column[tied_features]
    first_groups = layout.group_of_column[duplicates.first[tied_features]]
    probabilities[:, tied_groups] = probabilities[:, first_groups] / m
    probabilities[0, tied_groups] += 1 - 1 / m
    first_duplicates = np.arange(len(layout.sizes))
    first_duplicates[tied_groups] = first_groups

    tasks = TaskRotation._make(map(np.asarray, iterate.linear.tasks))
    cavities = Cavities(
        precision=np.asarray(tilted.cavity.precision),
        weighted_mean=np.asarray(tilted.cavity.weighted_mean),
        background_variances=np.asarray(tilted.background.variance[0] / tasks.variances[0]),
        tasks=tasks,
        specific=specific,
        first_duplicates=first_duplicates if len(tied_groups) else None,
    )
    return GridScales(variances, probabilities, task_covariance_scale * task_variance, cavities)


def to_fit(iteration: Iteration, result: Result) -> Fit:
    """Make the record of a fit from the result of EP."""
    problem = iteration.problem
    settings = iteration.settings
    iterate = result.iterate
    linear = iterate.linear

    likelihood_parameters = np.asarray(iterate.state.working.parameters)
    preprocessing = problem.preprocessing.with_parameters(likelihood_parameters)
    task_covariance_scale = iteration.hyperparameter_search.scale(iterate.state.search)
    task_covariance = _task_covariance(linear.tasks, task_covariance_scale)
    noise = _symmetrized(np.asarray(iterate.noise))

    n_rows = problem.source.summary.n_rows
    solution = linear.solution
    weights = GaussianWeights.of(solution.mean, solution.covariance, linear.intercepts, n_rows)
    weights, correction_notices = correct_variances(problem, iterate, settings, weights)

    notices = (
        *duplicate_notices(problem),
        *correction_notices,
        *overdispersion_notices(problem, iterate, settings),
        *declaration_notices(problem, settings),
    )
    return build_fit(
        "ep",
        _fitted_model(iteration, iterate, preprocessing, task_covariance, noise),
        Status.of_runs(result.reason, result.runs, stopping_message(result)),
        preprocessing,
        weights,
        _estimates(iteration, result, weights, task_covariance, noise),
        scales=_group_scales(iteration, iterate, task_covariance_scale),
        notices=notices,
    )


def run(problem: Problem, start: None, options: Options) -> MethodResult:
    """Fit a problem by EP. The pipeline gives every method a ``start``, but EP needs none."""
    max_iter = options["max_iter"]
    tol = options["tol"]
    backend = ep.choose_backend(options["backend"], problem)
    iteration, result = ep.run(problem, backend, max_iter, tol, progress=options["progress"])
    if problem.hierarchy.group_penalty:
        iteration, result = run_with_lasso(iteration, result, max_iter, tol, options["backend"])
    return MethodResult(iteration.problem, to_fit(iteration, result))
