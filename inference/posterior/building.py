"""From what a method found to the records of a fit."""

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

_ROWS_LEFT_OUT = 256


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
    """Make the record of a fit. Until the pipeline selects, its selection is the method's own."""
    return Fit(
        method=method,
        model=model,
        status=status,
        notices=tuple(notices),
        preprocessing=preprocessing,
        weights=weights,
        estimates=estimates,
        selection=Selection(SelectionSource.METHOD, estimates.lfsr, estimates.std, estimates.pip),
        scales=scales,
        chains=chains,
        elbo=elbo,
    )


def _unchanged(fit: Fit) -> Fit:
    return fit


class MethodResult(NamedTuple):
    """What a method's ``run`` hands back to the pipeline."""

    problem: Problem  # that of its last run, in whose coordinates the fit is
    fit: Fit
    # After screening, both are of the working set. This is applied once selection is done.
    extend_to_all_features: Callable[[Fit], Fit] = _unchanged


class Marginals(NamedTuple):
    """Expectations, P×D in solver order. Those of several iterates can be averaged."""

    first: np.ndarray  # of w
    second: np.ndarray  # of w²
    negative: np.ndarray  # the probability that w < 0
    zero: np.ndarray
    included: np.ndarray  # the probability that the group is not zero, (D,)

    def std_and_lfsr(self) -> tuple[np.ndarray, np.ndarray]:
        lfsr = np.clip(np.minimum(self.zero + self.negative, 1 - self.negative), 0, 1)
        return np.sqrt(np.maximum(self.second - self.first**2, 0)), lfsr


def normal_terms(probability: Array, mean: Array, variance: Array) -> np.ndarray:
    """What a normal component adds to ⟨w⟩, ⟨w²⟩ and P(w < 0), (3, P, D)."""
    terms = np.stack([mean, mean**2 + variance, ndtr(-mean / np.sqrt(variance + 1e-300))])
    terms *= probability
    return terms


def gaussian_marginals(
    problem: Problem, weights: GaussianWeights, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and local false sign rate of these features' weights, (P, n)."""
    functionals = problem.preprocessing.weight_functionals()[features]
    pieces = row_slices(len(features), len(weights.covariance.spectrum))
    std = np.sqrt(np.vstack([weights.variance(functionals[rows]) for rows in pieces])).T
    return std, ndtr(-np.abs(weights.mean @ functionals.T) / np.where(std > 0, std, 1))


def sampled_fit_variance(data: Data, squares: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The variance of a typical new row's fit, from the sum of those of the training rows.

    That sum over the noise is the degrees of freedom. As in generalised cross-validation, it is
    divided by the rows that those leave.
    """
    return squares / np.maximum(data.total - data.has_noise * squares / noise, 1)


def gaussian_fit_variance(problem: Problem, weights: GaussianWeights) -> np.ndarray:
    """Each rotated task has unit noise, so a row of leverage h has the variance h/(1 − h) when it
    is left out. Some of the rows, if they are at hand, stand for all.
    """
    covariance, data, whole = weights.covariance, problem.data, problem.source.whole
    n_intercepts = np.count_nonzero(data.intercept_norms)
    leverages = (covariance.degrees_of_freedom() + n_intercepts)[None] / data.total
    if whole is not None:
        some = whole.take(slice(None, None, 1 + len(whole.targets) // _ROWS_LEFT_OUT))
        white, intercepts = weights.split(problem.preprocessing.internal_features(some.features))
        of_intercepts = intercepts**2 @ (
            1 / np.where(data.intercept_norms > 0, data.intercept_norms, np.inf)
        )
        leverages = weights.rotated_variance(white) + of_intercepts[:, None]
    rotated = leverages / np.maximum(1 - leverages, 1 / data.total**2)
    variance = np.array(covariance.task_basis**2 @ rotated.mean(0))
    if (correction := weights.correction) is not None:
        squares = np.append(covariance.spectrum[correction.axes], data.intercept_norms) / data.total
        along = (correction.directions * weights.coordinate_std(correction)) ** 2 @ squares
        np.add.at(variance, correction.tasks, (correction.ratios - 1) * along)
    return variance


def inclusion_by_feature(problem: Problem, by_group: np.ndarray) -> np.ndarray:
    """From groups in solver order. A covariate is always in, and a constant never."""
    record = problem.preprocessing
    pip = np.append(in_model_order(by_group, problem.layout.group_order), 1.0)
    return pip[record.group_of_feature] * (record.x_factor > 0)


def held_groups(problem: Problem, method: str) -> tuple[Model, list[str]]:
    """The model that a method on the grid of variances fits, and how that differs."""
    declared, notices = problem.declared, []
    if problem.hierarchy.sizes_with_covariance:
        notices.append(
            f"{method} holds Ω_i = I in place of its inverse Wishart prior. Declare "
            "group_covariance=None to match."
        )
        declared = dataclasses.replace(declared, group_covariance=None)
    if family_of(declared.prior) == "improper":
        notices.append(
            f"{method} cuts ARD's improper prior off at the top of its grid of variances."
        )
    return declared, notices


def intercepts_only(method: str, problem: Problem) -> Fit:
    """The fit when no task has anything to learn from."""
    n_features = len(problem.preprocessing.x_mean)
    estimates = Estimates(
        std=np.zeros((0, n_features)),
        lfsr=np.zeros((0, n_features)),
        task_covariance=np.zeros((0, 0)),
        noise=np.zeros((0, 0)),
        fit_variance=np.zeros(0),
        pip=np.zeros(n_features),
    )
    weights = MeanWeights(np.zeros((0, n_features + 1)), np.zeros(0))
    fit = build_fit(
        method,
        problem.declared,
        Status(Reason.CONVERGED, n_iter=0),
        problem.preprocessing,
        weights,
        estimates,
        elbo=np.zeros(0) if method == "vi" else None,
    )
    return fit.with_selection(explained=np.zeros((0, len(SOURCES) - 1)), sets=())


def shared_proportions(problem: Problem, proportions: np.ndarray) -> np.ndarray | None:
    """Of the noise. A task whose noise is all normal need not have the two parts told apart."""
    kept = proportions * ~problem.hierarchy.likelihoods.is_latent_normal
    return kept if kept.any() else None


def filled_noise(problem: Problem, noise: np.ndarray, structure: str) -> float | np.ndarray | None:
    """Ψ of the fitted tasks as the ``noise_variance`` of a model of all tasks. It cannot say how
    much of a count's noise is shared, so that is left to be learnt.
    """
    hierarchy = problem.hierarchy
    is_split = (
        hierarchy.n_noise_factors
        and np.triu(noise, 1).any()
        and not hierarchy.likelihoods.is_latent_normal.all()
    )
    if is_split or not hierarchy.learns_noise:
        return problem.declared.noise_variance
    if structure == "shared":
        return float(np.diag(noise)[problem.hierarchy.likelihoods.has_noise][0])
    of_all_tasks = problem.preprocessing.task_matrix(noise)
    return of_all_tasks if structure == "correlated" else np.diag(of_all_tasks)


def mean_task_covariance(draws: Iterable[np.ndarray]) -> np.ndarray:
    """Σ's size is not identified, so each draw counts by its shape alone."""
    total, sizes = np.zeros(()), []
    for covariance in draws:
        sizes.append(np.trace(covariance))
        total = total + covariance / sizes[-1]
    return total / len(sizes) * np.median(sizes)


def mean_noise(chains: Chains) -> np.ndarray:
    if chains.is_diagonal:
        return np.diag(chains.noise_variances().mean((0, 1)))
    return (chains.noise_roots @ chains.noise_roots.mT).mean((0, 1))


def _fit_squares(problem: Problem, weights: np.ndarray) -> np.ndarray:
    shifts = (weights - weights.mean((0, 1))).reshape(-1, weights.shape[-1])
    squares = problem.data.fits(*problem.split(shifts)).squares()
    return np.asarray(squares.reshape(-1, problem.n_tasks).mean(0))


def marginals_of_draws(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and lfsr, along the first axis."""
    return draws.std(0), np.minimum((draws >= 0).mean(0), (draws <= 0).mean(0))


def sampled_fit(
    method: str,
    problem: Problem,
    status: Status,
    weights: np.ndarray,
    sites: Draws,
    chains: Chains,
    parameters: np.ndarray,
) -> Fit:
    """``weights`` are internal, (chain, draw, P, D + 1), and ``sites`` has ``task_covariance``."""
    flat = weights.reshape(-1, weights.shape[-1]) @ problem.preprocessing.weight_functionals().T
    standardized = flat.reshape(-1, problem.n_tasks, flat.shape[-1])
    estimates = Estimates(
        *marginals_of_draws(standardized),
        task_covariance=mean_task_covariance(np.concatenate(sites["task_covariance"])),
        noise=mean_noise(chains),
        fit_variance=sampled_fit_variance(
            problem.data, _fit_squares(problem, weights), np.diag(mean_noise(chains))
        ),
    )
    if (annotations := problem.hierarchy.annotations) is not None:
        means = sites["annotation_effects"].mean((0, 1)).tolist()
        estimates = estimates._replace(
            annotation_effects=dict(zip(annotations.names, means, strict=True))
        )
    if "V" not in sites and not problem.hierarchy.task_penalty:  # the correlations never vary
        sites = {name: values for name, values in sites.items() if name != "task_covariance"}
    scales = SampledScales(sites)
    record = problem.preprocessing.with_parameters(parameters.mean((0, 1)))
    return build_fit(
        method,
        problem.declared,
        status,
        record,
        SampledWeights(weights),
        estimates,
        scales=scales,
        chains=chains,
    )
