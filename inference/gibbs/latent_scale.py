"""This module draws the common scale of the latent values and of all that explains them.

Labels, classes and ordinal levels say nothing of that scale. Multiplying the latent values, the
weights, the intercepts and the thresholds by one factor c leaves every observation as it is. The
other steps hold either the latent values or the weights, and so change the scale very slowly. This
step is the parameter expansion of Liu and Wu (1999).

With more features than rows, a larger background looks just like a larger scale. So v₀ moves
together with c, while the background and the groups' variances are integrated out. Let A(v₀) be the
sum of the squares of the n standardised residuals and intercepts, at c = 1. The posterior of ln c
and ln v₀ is then

    p(v₀) Π_kn √λ_kn · cⁿ exp(−c²A/2) · g(c)

Here g is the prior density of the rescaled weights and thresholds, times their Jacobian. Each
Metropolis step proposes a v₀, and then c² = χ²_n/A. If g were constant, that would be an exact draw
of c given v₀.
"""

import numpy as np

from ...models._constants import INTERCEPT_VARIANCE
from ..data.regression import Data
from . import background, tuning
from .effects import Conditional, VariancePosterior, draw_variances
from .random_draws import accepts
from .sampler import Sampler
from .state import State


class _ScalePosterior:
    """This evaluates the factors of the posterior of c and v₀."""

    def __init__(self, sampler: Sampler, state: State, given: Conditional, data: Data):
        assert state.latent_targets is not None
        effects = state.effects
        forward = np.asarray(given.tasks.forward)
        self.sampler = sampler
        self.parameters = state.likelihood_parameters
        self.variances = VariancePosterior.of(effects, given)
        self.n_values = state.latent_targets.size + state.intercepts.size
        self.unit_signal_to_noise = np.outer(given.tasks.variances, sampler.components.spectrum)
        self.squares = (given.response - forward @ sampler.sparse_fits(effects)) ** 2
        self.other_squares = np.vdot(forward @ background.pure_noise_products(data, state), forward)
        self.other_squares += (state.intercepts**2).sum() / INTERCEPT_VARIANCE

    def at_background(self, variance: float) -> tuple[float, float]:
        """Give A, and the log density of v₀ once c is integrated out, without g or any prior."""
        total_to_noise = 1 + variance * self.unit_signal_to_noise
        squares = self.other_squares + (self.squares / total_to_noise).sum()
        return squares, -(np.log(total_to_noise).sum() + self.n_values * np.log(squares)) / 2

    def parameters_at(self, scale: float) -> np.ndarray:
        """Give the likelihoods' parameters, which are the log gaps between thresholds."""
        return self.parameters + np.log(scale) * self.sampler.hierarchy.likelihoods.is_learnt

    def log_prior_of_scale(self, scale: float) -> float:
        """Give ln g."""
        hyperprior = self.sampler.hierarchy.likelihoods.hyperprior
        parameters = self.parameters_at(scale)
        if ((parameters < hyperprior.low) | (parameters > hyperprior.high)).any():
            return -np.inf
        return hyperprior.log_density(parameters).sum() + self.variances.log_density_at(scale)


def draw_latent_scale(
    rng: np.random.Generator, sampler: Sampler, state: State, given: Conditional, data: Data
) -> State:
    """Draw c, with v₀ if it is learnt, and rescale the state. The background is integrated out."""
    hierarchy = sampler.hierarchy
    learns_background = hierarchy.has_background and hierarchy.background_variance is None
    posterior = _ScalePosterior(sampler, state, given, data)

    def log_weight(variance: float, log_marginal: float, scale: float) -> float:
        log_prior = 0.0
        if learns_background:
            n_features = sampler.features.n_columns
            log_prior = background.log_prior(variance, sampler.max_background_variance, n_features)
        return log_prior + log_marginal + posterior.log_prior_of_scale(scale)

    variance, scale = state.background_variance, 1.0
    current = log_weight(variance, posterior.at_background(variance)[1], scale)
    for step_size in tuning.BACKGROUND_STEP_SIZES if learns_background else [0.0]:
        proposed_variance = variance * np.exp(step_size * rng.normal())
        squares, log_marginal = posterior.at_background(proposed_variance)
        proposed_scale = np.sqrt(rng.chisquare(posterior.n_values) / squares)
        proposed = log_weight(proposed_variance, log_marginal, proposed_scale)
        if accepts(rng, proposed - current):
            variance, scale, current = proposed_variance, proposed_scale, proposed

    assert state.latent_targets is not None
    effects = state.effects._replace(weights=scale * state.effects.weights)
    return state._replace(
        effects=draw_variances(rng, effects, given),
        intercepts=scale * state.intercepts,
        background_variance=variance,
        latent_targets=scale * state.latent_targets,
        likelihood_parameters=posterior.parameters_at(scale),
    )
