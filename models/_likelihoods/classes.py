"""A target with K classes has the multinomial probit likelihood (Girolami and Rogers, 2006).

Each class is a task, with a latent z_k ~ N(f_k, 1). The class that is observed has the largest z_k.
So only the differences between the f_k matter, and a *common shift* of them all changes nothing.

The tasks of one target form a *block*, whose targets are the indicators of the classes. Unlike any
other likelihood, this one works across its last axis, which must be a whole block. A value that
belongs to the row, such as its log-likelihood, is put in the column of the observed class, and the
other columns get zero.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from .._arrays import Array, are_all_below, namespace
from .base import Likelihood
from .discrete import MIN_PROBABILITY, Probit
from .largest_normal import Maximum, WinnerPosterior, expected_log_probability, winner_posterior
from .latent import LatentGaussian
from .truncated_normal import LOG_ROOT_2PI

# The last Newton step towards a row's cavity integrates with this many nodes.
_N_PRECISE_NODES = 8
# The steps before it need only this many.
_N_ROUGH_NODES = 3
# There is one such step for each of these variances that some cavity reaches.
_VARIANCES_FOR_ROUGH_STEPS = (0.1, 0.3)

# The means that give the classes their frequencies are found in this many steps.
_N_FREQUENCY_STEPS = 30

# This keeps a row that has no curvature, as its class is missing, from being divided by.
_TINY = 1e-300


def contrast_variances(centred_variances: np.ndarray) -> np.ndarray:
    """Give the variances v of K independent normals, from those of their distances to their mean.

    Those distances have the variances v_k(1 − 2/K) + Σv/K². A common shift does not change them, so
    this gives any normals a stand-in that is independent, and has about the same differences.
    """
    n_classes = centred_variances.shape[-1]
    from_mean = centred_variances.sum(-1, keepdims=True) / (n_classes * (n_classes - 1))
    return ((centred_variances - from_mean) * n_classes / (n_classes - 2)).clip(0)


def _as_one_normal(mean: Array, variance: Array, noise: Array) -> tuple[Any, Any, Any]:
    """Replace a mixture, (components, rows, K), by independent normals, (rows, K).

    Return the means and the variances of f, and the noise. A quadrature for each of a sampler's
    draws would take minutes.
    """
    mean, variance, noise = np.broadcast_arrays(mean, variance, noise)
    centred = mean - mean.mean(-1, keepdims=True)
    return mean.mean(0), variance.mean(0) + contrast_variances(centred.var(0)), noise.mean(0)


def _clipped(probabilities: np.ndarray) -> np.ndarray:
    return probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)


def means_for_frequencies(frequencies: Array, variances: np.ndarray) -> np.ndarray:
    """Find means under which independent normals are each the largest with these frequencies."""
    means = np.zeros(len(frequencies))
    for _ in range(_N_FREQUENCY_STEPS):
        probabilities = _clipped(Maximum.of(means, variances).probabilities())
        means = means + np.sqrt(variances) * (ndtri(frequencies) - ndtri(probabilities))
    return means


def _newton_step(
    posterior: WinnerPosterior, residual: Array, cavity_variance: Array, total_variance: Array
) -> tuple[Array, Array]:
    """Give the step δ of the cavity's means that solves (I − VH)δ = ``residual``, and then Hδ.

    V holds the cavity's variances. The information H is about diag(t) − ttᵀ/Σt, where t is the
    curvature of each class's factor in the integral. So the Sherman–Morrison formula applies.
    """
    t = namespace(residual).where(
        posterior.is_winner, 1 / total_variance, posterior.rival_curvatures()
    )
    site_precisions = t / (1 - cavity_variance * t)
    total = site_precisions.sum(-1, keepdims=True) + _TINY
    common_shift = (site_precisions * residual).sum(-1, keepdims=True) / total
    score_fall = site_precisions * (residual - common_shift)
    return residual + cavity_variance * score_fall, score_fall


class Categorical(LatentGaussian):
    """The target is one of several classes that have no order, under a multinomial probit model.

    Each class becomes a task named ``target=class``, which has the latent score f + N(0, 1). The
    class with the highest score is observed. A target with two classes is a single, plain label.
    """

    _read_as = "classes"
    _is_multinomial = True
    _allowed_values_description = "the indicator of a class, as 0 and 1"

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return self if len(levels) > 2 else Probit()

    def _of_target(self, target: int) -> Likelihood:
        return ClassesOfTarget(target=target)

    def _allows(self, y: np.ndarray) -> np.ndarray:
        return (y == 0) | (y == 1)

    def _observe(self, latent: Array) -> Array:
        is_largest = np.arange(latent.shape[-1]) == latent.argmax(-1)[..., None]
        return is_largest.astype(latent.dtype)

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        """Return the whole line, since a class bounds only the differences of the latent values."""
        return np.full(y.shape, -np.inf), np.full(y.shape, np.inf)

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """Find the f that gives the classes their frequencies, and averages zero over the rows."""
        # Half an imaginary row of each class keeps f finite.
        counts = average * count + 0.5
        frequencies = counts / counts.sum()
        noise = np.ones_like(frequencies)
        f = means_for_frequencies(frequencies, noise)
        return f - frequencies @ f, noise

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        is_winner = y > 0
        log_probability = winner_posterior(is_winner, f, noise).log_normalizer
        return namespace(log_probability).where(is_winner, log_probability, 0.0)

    def _expected_log_likelihood(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> Array:
        """Give a lower bound, which is exact if f has no variance."""
        is_winner = y > 0
        return np.where(is_winner, expected_log_probability(is_winner, mean, variance, noise), 0.0)

    def _predictive_derivatives(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        return winner_posterior(y > 0, mean, variance + noise).score_and_information()

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Give each class's probability under a whole mixture, as a single component."""
        mean, variance, noise = _as_one_normal(mean, variance, noise)
        probability = _clipped(Maximum.of(mean, variance + noise).probabilities())[None]
        return probability, probability * (1 - probability)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Compute a quantile of each class's probability p, and not of its indicator.

        Φ⁻¹(p) is nearly linear in f, and so is nearly N(μ, ω). The predictive probability then has
        the probit μ/√(1 + ω). If that has the gradient b in the mean of f, Σb²v is ω/(1 + ω).
        """
        mean, variance, noise = _as_one_normal(mean, variance, noise)
        maximum = Maximum.of(mean, variance + noise)
        probit = ndtri(_clipped(maximum.probabilities()))
        gradients = maximum.jacobian() * np.exp(probit**2 / 2 + LOG_ROOT_2PI)[..., None]
        # The limit holds for the exact gradient, and guards against rounding in the far tails.
        max_uncertain = (variance / (variance + noise)).max(-1, keepdims=True)
        uncertain = np.minimum(np.matvec(gradients**2, variance), max_uncertain)
        return ndtr((probit + ndtri(proportion) * np.sqrt(uncertain)) / np.sqrt(1 - uncertain))

    def _information(self, mean: Array, noise: Array) -> Array:
        """Compute the diagonal of the Fisher information, Σ_l (∂p_l/∂f_k)²/p_l."""
        maximum = Maximum.of(mean, noise)
        return np.matvec(maximum.jacobian() ** 2, 1 / _clipped(maximum.probabilities()))

    def _sensitivity(self, mean: Array, variance: Array) -> Array:
        """Give a class's squared derivative of its probability, against its best rival alone."""
        xp = namespace(mean)
        ranked = xp.sort(mean, axis=-1)
        best = ranked[..., -1:]
        gap = mean - xp.where(mean == best, ranked[..., -2:-1], best)
        gap_variance = 2 * (1 + variance)
        return xp.exp(-(gap**2) / gap_variance) / (2 * np.pi * gap_variance)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Find the cavity's means by Newton's method, for all the classes of a row together.

        Each class gets a site of its own, which matches its marginal tilted mean and variance.
        """
        is_winner = y > 0
        total_variance = noise + cavity_variance
        cavity_mean = mean
        n_rough_steps = sum(
            not are_all_below(cavity_variance, limit) for limit in _VARIANCES_FOR_ROUGH_STEPS
        )
        for n_nodes in [_N_ROUGH_NODES] * n_rough_steps + [_N_PRECISE_NODES]:
            posterior = winner_posterior(is_winner, cavity_mean, total_variance, n_nodes)
            score, information = posterior.score_and_information()
            residual = mean - cavity_mean - cavity_variance * score
            step, score_fall = _newton_step(posterior, residual, cavity_variance, total_variance)
            cavity_mean = cavity_mean + step
        # A class says no more about f than its latent value would, whatever the quadrature's error.
        information = namespace(information).minimum(information, 1 / total_variance)
        # The score is from before the last step, so it is extrapolated over that step.
        return score - score_fall, information / (1 - information * cavity_variance)

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Compute the moments of N(mean, σ²), given that the observed class is the largest.

        The entropies of a row's classes sum to the entropy of their joint distribution.
        """
        is_winner = y > 0
        posterior = winner_posterior(is_winner, mean, noise)
        score, information = posterior.score_and_information()
        variance = noise * (1 - noise * information)
        cross_entropy = LOG_ROOT_2PI + (np.log(noise) + variance / noise + noise * score**2) / 2
        entropy = cross_entropy + np.where(is_winner, posterior.log_normalizer, 0.0)
        return mean + noise * score, variance, entropy


class ClassesOfTarget(Categorical):
    """This is the likelihood of one block. It equals that of no other, so blocks are kept apart."""

    target: int

    def __repr__(self) -> str:
        return "Categorical()"


class OneAgainstRest(Probit):
    """This is how releases up to format 3 fitted classes, and how their saved models predict.

    Each class is a label of its own. A row's probabilities are divided by their sum.
    """

    target: int = 0

    _read_as = "classes"

    def __repr__(self) -> str:
        return "Categorical()"

    def _with_levels(self, levels: tuple[Any, ...]) -> Likelihood:
        return self if len(levels) > 2 else Probit()

    def _of_target(self, target: int) -> Likelihood:
        return dataclasses.replace(self, target=target)

    def _label_probabilities(self, mean: Array, variance: Array, noise: Array) -> Array:
        """Give the probability of each label under a whole mixture, (rows, K)."""
        return Probit()._predict(mean, variance, noise)[0].mean(0)

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        labels = self._label_probabilities(mean, variance, noise)
        probability = (labels / labels.sum(-1, keepdims=True))[None]
        return probability, probability * (1 - probability)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        total = self._label_probabilities(mean, variance, noise).sum(-1, keepdims=True)
        return np.minimum(Probit()._quantile(proportion, mean, variance, noise) / total, 1)
