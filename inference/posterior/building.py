"""This module has the steps that the methods share in turning their results into a ``Fit``."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ...models._arrays import Array
from ...models._layout import in_model_order
from ...models._model import Model
from ...models.priors import family_of
from ..data.preprocessing import Preprocessing
from ..data.problem import Problem
from ..data.regression import Data
from ..data.rows import row_slices
from ..status import Reason, Status
from .factors import Draws
from .fit import SOURCES, Chains, Estimates, Fit, Selection, SelectionSource
from .groups import GroupFactors
from .scales import SampledScales, Scales
from .weights import GaussianWeights, MeanWeights, SampledWeights, Weights

# The leverages of at most this many training rows, evenly spaced, stand for those of all rows.
_MAX_ROWS_FOR_LEVERAGE = 256

# This is added to a variance that can be zero, before dividing by its root.
_TINY_VARIANCE = 1e-300


def build_fit(
    method: str,
    model: Model,
    status: Status,
    preprocessing: Preprocessing,
    weights: Weights,
    estimates: Estimates,
    *,
    scales: Scales | GroupFactors | None = None,
    chains: Chains | None = None,
    elbo: np.ndarray | None = None,
    notices: Iterable[str] = (),
) -> Fit:
    """Make a fit. Until the pipeline selects features, its selection is the method's estimates."""
    selection = Selection(
        SelectionSource.METHOD, lfsr=estimates.lfsr, std=estimates.std, pip=estimates.pip
    )
    return Fit(
        method=method,
        model=model,
        status=status,
        notices=tuple(notices),
        preprocessing=preprocessing,
        weights=weights,
        estimates=estimates,
        selection=selection,
        scales=scales,
        chains=chains,
        elbo=elbo,
    )


def _unchanged(fit: Fit) -> Fit:
    return fit


class MethodResult(NamedTuple):
    """This is what a method's ``run`` hands back to the pipeline.

    After screening, the problem and the fit cover only the working set of features. The pipeline
    applies ``extend_to_all_features`` once it has selected among those.
    """

    problem: Problem  # of the method's last run, in whose coordinates the fit is
    fit: Fit
    extend_to_all_features: Callable[[Fit], Fit] = _unchanged


def intercepts_only(method: str, problem: Problem) -> Fit:
    """Make the fit for a problem in which no task has anything to learn from."""
    n_features = len(problem.preprocessing.x_mean)
    estimates = Estimates(
        std=np.zeros((0, n_features)),
        lfsr=np.zeros((0, n_features)),
        task_covariance=np.zeros((0, 0)),
        noise=np.zeros((0, 0)),
        fit_variance=np.zeros(0),
        pip=np.zeros(n_features),
    )
    fit = build_fit(
        method=method,
        model=problem.declared,
        status=Status(Reason.CONVERGED, n_iter=0),
        preprocessing=problem.preprocessing,
        weights=MeanWeights(mean=np.zeros((0, n_features + 1)), typical_variance=np.zeros(0)),
        estimates=estimates,
        elbo=np.zeros(0) if method == "vi" else None,
    )
    n_sources = len(SOURCES) - 1  # all but the random effects
    return fit.with_selection(explained=np.zeros((0, n_sources)), sets=())


# The marginal posterior of each weight.


class Marginals(NamedTuple):
    """These are expectations for each weight w, P×D in solver order.

    Unlike standard deviations and lfsr, they can be averaged over several iterates.
    """

    mean: np.ndarray  # ⟨w⟩
    second_moment: np.ndarray  # ⟨w²⟩
    negative: np.ndarray  # the probability that w < 0
    zero: np.ndarray  # the probability that w = 0
    included: np.ndarray  # the probability that the group is not zero, (D,)

    def std_and_lfsr(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each weight's standard deviation, and its lfsr, min(P(w ≤ 0), P(w ≥ 0))."""
        std = np.sqrt(np.maximum(self.second_moment - self.mean**2, 0))
        lfsr = np.minimum(self.zero + self.negative, 1 - self.negative)
        return std, np.clip(lfsr, 0, 1)


def normal_terms(probability: Array, mean: Array, variance: Array) -> np.ndarray:
    """Give what a normal component of a mixture adds to ⟨w⟩, ⟨w²⟩ and P(w < 0), (3, P, D)."""
    negative = ndtr(-mean / np.sqrt(variance + _TINY_VARIANCE))
    terms = np.stack([mean, mean**2 + variance, negative])
    terms *= probability
    return terms


def background_terms(
    probability: Array, mean: Array, variance: Array
) -> tuple[np.ndarray, np.ndarray]:
    """Give the terms of a component in which weights have only their background, as above.

    A background supports a sign only by the margin by which that sign is likelier than the other.
    The remaining probability counts as that of zero, and is the second result. So as a background
    shrinks to nothing, the lfsr tends to that of a model without one.
    """
    negative = ndtr(-mean / np.sqrt(variance + _TINY_VARIANCE))
    margin = 2 * negative - 1
    terms = np.stack([mean, mean**2 + variance, margin.clip(0)])
    return terms * probability, (1 - np.abs(margin)) * probability


def moments_if_acting(
    probability: np.ndarray, mean: np.ndarray, second_moment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give a weight's mean and variance given that an effect acts on it, with this probability."""
    probability = np.maximum(probability, _TINY_VARIANCE)
    conditional_mean = mean / probability
    return conditional_mean, np.maximum(second_moment / probability - conditional_mean**2, 0)


def gaussian_marginals(
    problem: Problem, weights: GaussianWeights, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the standard deviation and lfsr of these features' standardised weights, (P, n) each."""
    functionals = problem.preprocessing.weight_functionals()[features]
    mean = weights.mean @ functionals.T
    chunks = row_slices(len(features), len(weights.covariance.spectrum))
    std = np.sqrt(np.vstack([weights.variance(functionals[chunk]) for chunk in chunks])).T
    return std, ndtr(-np.abs(mean) / np.where(std > 0, std, 1))


def marginals_of_draws(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the standard deviation and lfsr of draws that lie along the first axis."""
    lfsr = np.minimum((draws >= 0).mean(0), (draws <= 0).mean(0))
    return draws.std(0), lfsr


def inclusion_by_feature(problem: Problem, by_group: np.ndarray) -> np.ndarray:
    """Give each feature its group's inclusion probability, from groups in solver order.

    A covariate is always included, and a constant feature never is.
    """
    preprocessing = problem.preprocessing
    # A covariate has the group −1, and so reads the appended 1.
    pip = np.append(in_model_order(by_group, problem.layout.group_order), 1.0)
    return np.where(preprocessing.x_factor > 0, pip[preprocessing.group_of_feature], 0.0)


def count_observations(problem: Problem) -> np.ndarray:
    """Give the total weight of the rows in which each fitted task is observed, (P,)."""
    n_tasks = len(problem.preprocessing.y_mean)
    return problem.source.summary.columns.total[-n_tasks:][problem.preprocessing.fitted]


# The posterior variance of the fitted values in a typical new row.


def sampled_fit_variance(data: Data, total_variance: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Give the variance of a typical new row's fit, (P,), from its total over the training rows.

    That total over the noise variance is the degrees of freedom. As in generalised
    cross-validation, the total is divided by the number of rows less the degrees of freedom.
    """
    degrees_of_freedom = np.where(data.has_noise, total_variance / noise, 0)
    return total_variance / np.maximum(data.total - degrees_of_freedom, 1)


def _leverages(problem: Problem, weights: GaussianWeights) -> np.ndarray:
    """Give the leverages of some training rows in each rotated task, (rows, P).

    If the rows are not at hand, give one row with the mean leverage.
    """
    data = problem.data
    all_rows = problem.source.whole
    if all_rows is None:
        n_unshrunk = np.count_nonzero(data.intercept_norms)
        degrees_of_freedom = weights.covariance.degrees_of_freedom() + n_unshrunk
        return np.asarray(degrees_of_freedom / data.total)[None]

    stride = 1 + len(all_rows.targets) // _MAX_ROWS_FOR_LEVERAGE
    features = all_rows.take(slice(None, None, stride)).features
    whitened, unshrunk = weights.split(problem.preprocessing.internal_features(features))
    inverse_norms = 1 / np.where(data.intercept_norms > 0, data.intercept_norms, np.inf)
    return weights.rotated_variance(whitened) + (unshrunk**2 @ inverse_norms)[:, None]


def gaussian_fit_variance(problem: Problem, weights: GaussianWeights) -> np.ndarray:
    """Give the variance of a typical new row's fit, (P,), under Gaussian weights.

    Each rotated task has unit noise. So a training row of leverage h has the variance h/(1 − h)
    when it is left out.
    """
    data = problem.data
    covariance = weights.covariance
    leverages = _leverages(problem, weights)
    left_out_variances = leverages / np.maximum(1 - leverages, 1 / data.total**2)
    variance = np.array(covariance.task_basis**2 @ left_out_variances.mean(0))

    correction = weights.correction
    if correction is not None:
        # Find the variance that the factored form gives a mean row along each direction.
        sums_of_squares = np.append(
            covariance.spectrum[correction.eigenvector_indices], data.intercept_norms
        )
        scaled_directions = correction.directions * weights.coordinate_std(correction)
        factored_variances = scaled_directions**2 @ (sums_of_squares / data.total)
        np.add.at(variance, correction.tasks, (correction.ratios - 1) * factored_variances)
    return variance


# The model as it was fitted.


def model_fitted_on_grid(problem: Problem, method: str) -> tuple[Model, list[str]]:
    """Give the model that a method on a grid of variances really fits, and notices of the changes.

    ``method`` is the method's name as it begins a sentence.
    """
    model = problem.declared
    notices = []
    if problem.hierarchy.sizes_with_covariance:
        notices.append(
            f"{method} holds Ω_i = I in place of its inverse Wishart prior. Declare "
            "group_covariance=None to match."
        )
        model = dataclasses.replace(model, group_covariance=None)
    if family_of(model.prior) == "improper":
        notices.append(
            f"{method} cuts ARD's improper prior off at the top of its grid of variances."
        )
    return model, notices


def shared_proportions(problem: Problem, proportions: np.ndarray) -> np.ndarray | None:
    """Keep the proportion of its noise that each task shares, for the tasks where it matters.

    If a task's noise is all normal, its two parts need not be told apart, and its proportion
    becomes zero. Give None if that leaves only zeros.
    """
    proportions = np.where(problem.hierarchy.likelihoods.is_latent_normal, 0.0, proportions)
    return proportions if proportions.any() else None


def filled_noise(problem: Problem, noise: np.ndarray, structure: str) -> float | np.ndarray | None:
    """Turn Ψ of the fitted tasks into the ``noise_variance`` of a model of all tasks.

    That argument cannot say how much of a count's noise is shared. If some is, the noise is left as
    it was declared, to be learnt again.
    """
    hierarchy = problem.hierarchy
    has_shared_part = (
        hierarchy.n_noise_factors
        and np.triu(noise, 1).any()
        and not hierarchy.likelihoods.is_latent_normal.all()
    )
    if has_shared_part or not hierarchy.learns_noise:
        return problem.declared.noise_variance
    if structure == "shared":
        return float(np.diag(noise)[hierarchy.likelihoods.has_noise][0])
    noise_of_all_tasks = problem.preprocessing.task_matrix(noise)
    return noise_of_all_tasks if structure == "correlated" else np.diag(noise_of_all_tasks)


# A fit from a sampler's draws.


def mean_task_covariance(draws: Iterable[np.ndarray]) -> np.ndarray:
    """Average draws of Σ.

    The size of Σ is not identified. So the draws are averaged at a trace of 1, and the mean is then
    given their median trace.
    """
    total = np.zeros(())
    traces = []
    for covariance in draws:
        trace = np.trace(covariance)
        total = total + covariance / trace
        traces.append(trace)
    return total / len(traces) * np.median(traces)


def mean_noise(chains: Chains) -> np.ndarray:
    """Average the draws of Ψ, P×P."""
    if chains.is_diagonal:
        return np.diag(chains.noise_variances().mean((0, 1)))
    return (chains.noise_roots @ chains.noise_roots.mT).mean((0, 1))


def _total_fit_variance(problem: Problem, weights: np.ndarray) -> np.ndarray:
    """Sum Var(Wx) over the training rows, (P,), from draws of shape (chain, draw, P, D + 1)."""
    deviations = (weights - weights.mean((0, 1))).reshape(-1, weights.shape[-1])
    sums_of_squares = problem.data.fits(*problem.split(deviations)).squares()
    return np.asarray(sums_of_squares.reshape(-1, problem.n_tasks).mean(0))


def _estimates_of_draws(
    problem: Problem, weights: np.ndarray, sites: Draws, chains: Chains
) -> Estimates:
    """Summarise a sampler's draws."""
    functionals = problem.preprocessing.weight_functionals()
    standardized = weights.reshape(-1, weights.shape[-1]) @ functionals.T
    std, lfsr = marginals_of_draws(standardized.reshape(-1, problem.n_tasks, functionals.shape[0]))
    noise = mean_noise(chains)
    total_fit_variance = _total_fit_variance(problem, weights)

    annotations = problem.hierarchy.annotations
    annotation_effects = None
    if annotations is not None:
        means = sites["annotation_effects"].mean((0, 1)).tolist()
        annotation_effects = dict(zip(annotations.names, means, strict=True))

    return Estimates(
        std=std,
        lfsr=lfsr,
        task_covariance=mean_task_covariance(np.concatenate(sites["task_covariance"])),
        noise=noise,
        fit_variance=sampled_fit_variance(problem.data, total_fit_variance, np.diag(noise)),
        annotation_effects=annotation_effects,
        n_observations=count_observations(problem),
    )


def sampled_fit(
    method: str,
    problem: Problem,
    status: Status,
    weights: np.ndarray,
    sites: Draws,
    chains: Chains,
    parameters: np.ndarray,
) -> Fit:
    """Make a fit from a sampler's draws.

    ``weights`` are internal, (chain, draw, P, D + 1). ``sites`` must include ``task_covariance``,
    and ``parameters`` are the draws of the likelihoods' parameters.
    """
    estimates = _estimates_of_draws(problem, weights, sites, chains)
    hierarchy = problem.hierarchy
    task_correlations_vary = (
        "V" in sites or hierarchy.task_penalty or hierarchy.learnt_task_covariance
    )
    if not task_correlations_vary:
        sites = {name: values for name, values in sites.items() if name != "task_covariance"}
    return build_fit(
        method=method,
        model=problem.declared,
        status=status,
        preprocessing=problem.preprocessing.with_parameters(parameters.mean((0, 1))),
        weights=SampledWeights(weights),
        estimates=estimates,
        scales=SampledScales(sites),
        chains=chains,
    )
