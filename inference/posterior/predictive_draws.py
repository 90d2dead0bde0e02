"""This module turns draws of the weights into simulated targets and log-likelihoods, for ArviZ.

Everything is in the user's units. The shared and unique parts of the noise are defined in
``mixtures.py``.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...models._arrays import diagonal
from ..data.tables import Matrix
from ..memory import require_memory
from .fit import Fit
from .mixtures import Mixture, split_noise
from .new_rows import NewRows, filled_rows, linear_predictor
from .prediction import observation_log_densities

# The simulated targets, their log-likelihoods and ArviZ's selection from each are this many arrays.
_COPIES_OF_RESULT = 4
# About this many values are simulated at once.
_VALUES_AT_ONCE = 2**20


class PredictorDraws(NamedTuple):
    """These are draws of all that the targets depend on."""

    f: np.ndarray  # the linear predictor, (chain, draw, N, P)
    noise_root: np.ndarray  # Ψ's Cholesky factor, (P, P) or (chain, draw, P, P)
    noise_factors: np.ndarray | float  # as in ``NewRows``

    @property
    def noise_variances(self) -> np.ndarray:
        """Give the diagonal of Ψ, (P,) or (chain, draw, P)."""
        return (self.noise_root**2).sum(-1)


def _draw_predictors(
    fit: Fit,
    rng: np.random.Generator,
    rows: NewRows,
    internal_fits: np.ndarray,
    noise_root: np.ndarray,
) -> PredictorDraws:
    """Give the linear predictor of each row under each draw of the weights.

    A missing feature or a new level adds random noise to it.
    """
    preprocessing = fit.preprocessing
    f = linear_predictor(fit, rows, internal_fits)
    added_variance = rows.from_missing + rows.from_terms
    if added_variance.any():
        f += np.sqrt(added_variance) * rng.normal(size=f.shape)
    root = preprocessing.y_scale[:, None] * preprocessing.task_matrix(noise_root)
    return PredictorDraws(f, root, rows.noise_factors)


def _simulate_targets(fit: Fit, rng: np.random.Generator, predictors: PredictorDraws) -> np.ndarray:
    """Draw the targets, (chain, draw, N, P).

    The normal part of the noise is drawn here, jointly for all tasks. For a task whose noise is not
    all normal, such as a count, that is only the shared part, which is added to f. Its likelihood
    then draws the unique part.
    """
    likelihoods = fit.preprocessing.likelihoods
    f, root, noise_factors = predictors
    shared_noise, unique_noise = split_noise(fit, predictors.noise_variances)
    if shared_noise.any():
        # What is left of Ψ can be singular, so its root comes from an eigendecomposition.
        non_normal_noise = np.where(likelihoods.is_latent_normal, 0.0, unique_noise)
        covariance = root @ root.mT - np.eye(len(likelihoods)) * non_normal_noise[..., None]
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        root = eigenvectors * np.sqrt(eigenvalues.clip(0))[..., None, :]

    normal_noise = rng.normal(size=f.shape) @ root.mT
    if shared_noise.any():
        f = np.where(likelihoods.is_latent_normal, f, f + normal_noise)
    simulated = likelihoods.apply(
        lambda likelihood: functools.partial(likelihood._simulate, rng),
        f,
        normal_noise,
        unique_noise[..., None, :] * noise_factors,
    )
    return np.asarray(simulated)


def _gaussian_conditionals(
    predictors: PredictorDraws, targets: np.ndarray, *, given_whole_row: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and noise variance of each observation, given other observations of its row.

    It is given either all the others, or only those of earlier tasks. Let M be the inverse of Ψ in
    the first case, and the inverse of Ψ's Cholesky factor in the second. The conditional residual
    of task p is then (M(y − f))_p / M_pp, and its variance is 1/M_pp or 1/M_pp².
    """
    f = predictors.f
    noise = predictors.noise_root @ predictors.noise_root.mT
    mean = np.empty_like(f)
    variance = np.empty((*noise.shape[:-2], *targets.shape))
    identity = np.eye(targets.shape[1])

    patterns, pattern_of_row = np.unique(~np.isnan(targets), axis=0, return_inverse=True)
    for pattern, is_observed in enumerate(patterns):
        rows = np.flatnonzero(pattern_of_row == pattern) if len(patterns) > 1 else slice(None)
        # A task that is not observed is made independent of the others, and so keeps its f.
        separated = noise * np.maximum(np.outer(is_observed, is_observed), identity)
        m = np.linalg.inv(separated if given_whole_row else np.linalg.cholesky(separated))
        m_diagonal = diagonal(m)[..., None, :]
        slopes = identity - m.mT / m_diagonal

        of_rows = f[..., rows, :]
        mean[..., rows, :] = of_rows + (np.nan_to_num(targets[rows]) - of_rows) @ slopes
        variance[..., rows, :] = 1 / m_diagonal if given_whole_row else m_diagonal**-2
    return mean, variance


def _log_likelihoods(
    fit: Fit, predictors: PredictorDraws, targets: np.ndarray, by: str
) -> np.ndarray:
    """Give each observation's log-likelihood, (chain, draw, N, P), and zero if it is missing.

    With ``by="cell"``, each observation is given the remainder of its row. With ``by="row"``, it is
    given the observations before it, so that the sum is the row's joint density. The two differ
    only where the noise is correlated. An observation that is not Gaussian is always taken alone.
    """
    preprocessing = fit.preprocessing
    mean = predictors.f
    noise = predictors.noise_variances[..., None, :]
    is_noise_correlated = np.tril(predictors.noise_root, -1).any()
    if is_noise_correlated:
        working_targets = preprocessing.encoding.working_targets(targets)
        gaussian_targets = np.where(preprocessing.likelihoods.is_conjugate, working_targets, np.nan)
        mean, noise = _gaussian_conditionals(
            predictors, gaussian_targets, given_whole_row=by == "cell"
        )
    shared_noise, unique_noise = split_noise(fit, noise)
    mixture = Mixture(mean, shared_noise, unique_noise * predictors.noise_factors)
    return observation_log_densities(fit, targets, mixture)


def draws_for_rows(
    fit: Fit,
    rng: np.random.Generator,
    inputs: Matrix,
    weights: np.ndarray,
    noise_root: np.ndarray,
    targets: np.ndarray | None = None,
    by: str = "row",
) -> tuple[np.ndarray, np.ndarray | None]:
    """Simulate targets, and give the log-likelihoods of any ``targets``, (chain, draw, N, P) each.

    ``weights`` and ``noise_root`` are internal. Only a few draws are worked on at a time, so that
    the results take nearly all the memory.
    """
    preprocessing = fit.preprocessing
    rows = filled_rows(fit, inputs)
    n_chains, n_draws = weights.shape[:2]
    shape = (n_chains, n_draws, len(rows.features), len(preprocessing.y_mean))
    require_memory(
        _COPIES_OF_RESULT * math.prod(shape),
        "Draws for every row",
        "Ask for fewer draws, or pass fewer rows.",
    )

    features = preprocessing.internal_features(rows.features)
    simulated = np.empty(shape)
    log_likelihoods = None if targets is None else np.empty(shape)
    n_draws_at_once = max(_VALUES_AT_ONCE // max(simulated[:, 0].size, 1), 1)
    for start in range(0, n_draws, n_draws_at_once):
        draws = np.s_[:, start : start + n_draws_at_once]
        root = noise_root[draws] if noise_root.ndim > 2 else noise_root
        predictors = _draw_predictors(fit, rng, rows, features @ weights[draws].mT, root)
        simulated[draws] = _simulate_targets(fit, rng, predictors)
        if targets is not None and log_likelihoods is not None:
            log_likelihoods[draws] = _log_likelihoods(fit, predictors, targets, by)
    return simulated, log_likelihoods
