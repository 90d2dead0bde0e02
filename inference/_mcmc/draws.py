"""From any sampler's draws to the record of a fit."""

from collections.abc import Iterable

import numpy as np

from .._data.problem import Problem
from .._results.building import sampled_fit_variance
from .._results.fit import Chains, Estimates, Fit
from .._results.scales import Draws, SampledScales
from .._results.weights import SampledWeights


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
    squares = problem.data.fits(*np.hsplit(shifts, [len(problem.layout.order)])).squares()
    return np.asarray(squares.reshape(-1, problem.n_tasks).mean(0))


def sampled_fit(
    problem: Problem, weights: np.ndarray, sites: Draws, chains: Chains, parameters: np.ndarray
) -> Fit:
    """``weights`` are internal, (chain, draw, P, D + 1), and ``sites`` has ``task_covariance``."""
    flat = weights.reshape(-1, weights.shape[-1]) @ problem.preprocessing.weight_functionals().T
    standardized = flat.reshape(-1, problem.n_tasks, flat.shape[-1])
    estimates = Estimates(
        std=standardized.std(0),
        lfsr=np.minimum((standardized >= 0).mean(0), (standardized <= 0).mean(0)),
        task_covariance=mean_task_covariance(np.concatenate(sites["task_covariance"])),
        noise=mean_noise(chains),
        fit_variance=sampled_fit_variance(
            problem.data, _fit_squares(problem, weights), np.diag(mean_noise(chains))
        ),
    )
    if "V" not in sites:  # the task correlations never vary
        sites = {name: values for name, values in sites.items() if name != "task_covariance"}
    scales = SampledScales(sites)
    record = problem.preprocessing.with_parameters(parameters.mean((0, 1)))
    return Fit(record, SampledWeights(weights), estimates, scales, chains)
