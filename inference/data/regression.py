"""This module holds the regression of Y on the internal features, through sufficient statistics.

None of the arrays grows with N, unless D > N. The module also has the conjugate formulas on those
statistics that several methods use.

The *intercepts* are the covariates' weights followed by μ, (P, covariates + 1). Their columns in
the regression are orthogonal to each other and to the shrunk features.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._constants import INTERCEPT_VARIANCE, NOISE_FLOOR
from ..numerics.design import Design

# A count of observations is floored here, so that a task with none does not divide by zero.
_MIN_COUNT = 1e-6
# This is added to the variance of some eigenvalues, which is zero if they are all equal.
_TINY = 1e-300


class Response(NamedTuple):
    """This is an N×P array, such as Y, in the form that the solver needs."""

    of_features: Array  # YᵀX or Yᵀ, whichever the design takes
    of_intercepts: Array  # Yᵀ[covariates, 1], (P, covariates + 1)


class Fits(NamedTuple):
    """This stands for the N×P fitted values f of some weights and intercepts.

    Every field is linear in the weights and intercepts, so two ``Fits`` can be added.
    """

    weights: Array  # P×D
    intercepts: Array  # (P, covariates + 1)
    dual: Array  # see ``GramDesign.dual``
    response: Response  # of f

    def inner(self, response: Response) -> Array:
        """Return Σ_n f_np y_np, (P,), for the array y that has this response."""
        from_features = (self.dual * response.of_features).sum(1)
        from_intercepts = (self.intercepts * response.of_intercepts).sum(1)
        return from_features + from_intercepts

    def squares(self) -> Array:
        """Return Σ_n f_np², (P,)."""
        return self.inner(self.response)


class Intercepts(NamedTuple):
    """This gives each intercept an independent normal distribution."""

    mean: Array  # (P, covariates + 1)
    variance: Array  # (P, covariates + 1)

    @classmethod
    def wide_prior(cls, shape: tuple[int, ...]) -> "Intercepts":
        """Give the prior that the intercepts have unless the user declares another."""
        return cls(np.zeros(shape), np.full(shape, INTERCEPT_VARIANCE))


class NoisePrior(NamedTuple):
    """This prior of each σ_p² amounts to n₀ imaginary errors, whose squares sum to s₀."""

    counts: Array  # n₀, (P,)
    squares: Array  # s₀, (P,)


class Data(NamedTuple):
    """This holds the sufficient statistics of the regression, and its conjugate priors.

    In ``response`` and ``target_products``, a missing target is replaced by its task's mean.
    """

    design: Design
    intercept_norms: Array  # the squared norms of the covariates and of the constant
    total: Array  # N, as the sum of the sample weights
    response: Response  # of Y
    target_products: Array  # YᵀY, P×P
    target_variance: Array  # (P,); 1 for a task without a noise parameter
    has_noise: Array  # whether each task has a noise parameter, (P,)
    intercept_prior: Intercepts
    noise_prior: NoisePrior | None = None  # only if it stands in for a prior that the user declared

    def fits(self, weights: Array, intercepts: Array, of_features: Array | None = None) -> Fits:
        """Return the fitted values of these weights and intercepts.

        Pass ``of_features`` if ``design.response(weights)`` is already at hand.
        """
        if of_features is None:
            of_features = self.design.response(weights)
        response = Response(of_features, intercepts * self.intercept_norms)
        return Fits(weights, intercepts, self.design.dual(weights, of_features), response)

    def null_fits(self, intercepts: Array) -> Fits:
        """Return the fitted values of the intercepts alone, on NumPy, without a matrix product."""
        n_features = self.design.matrix.shape[1]
        weights = np.zeros((len(intercepts), n_features))
        return self.fits(weights, intercepts, np.zeros_like(self.response.of_features))


def intercept_posterior(data: Data, response: Response, noise: Array) -> Intercepts:
    """Return the posterior of the intercepts, given independent noise with the variances σ², (P,).

        μ_p ~ N(v(Σ_n y_np/σ_p² + m₀/v₀), v)        v = 1/(N/σ_p² + 1/v₀)

    The prior is N(m₀, v₀). A covariate's weight has the covariate in place of the constant.
    """
    prior = data.intercept_prior
    variance = 1 / (data.intercept_norms / noise[:, None] + 1 / prior.variance)
    mean = variance * (response.of_intercepts / noise[:, None] + prior.mean / prior.variance)
    return Intercepts(mean, variance)


def residual_products(data: Data, fits: Fits) -> Array:
    """Return RᵀR, P×P, for the residuals R = Y − f. No target may be missing.

    RᵀR = YᵀY + H + Hᵀ, where H = fᵀ(f/2 − Y).
    """
    fitted = fits.response
    observed = data.response
    from_features = fits.dual @ (fitted.of_features / 2 - observed.of_features).T
    from_intercepts = fits.intercepts @ (fitted.of_intercepts / 2 - observed.of_intercepts).T
    half = from_features + from_intercepts
    return data.target_products + half + half.T


def residual_squares(response: Response, squares: Array, fits: Fits) -> Array:
    """Return Σ_n (y_np − f_np)², (P,), from the response of Y and from ``squares``, Σ_n y_np²."""
    return squares - 2 * fits.inner(response) + fits.squares()


def latent_given_weights(loadings: Array, gram: Array, tau: Scalar) -> tuple[Array, Array]:
    """Return S_Z, K×K, and H, K×P, of the matrix normal Z | W ~ MN(HW, S_Z, A⁻¹).

        S_Z = (I + VᵀV/τ)⁻¹        H = S_Z Vᵀ/τ

    ``loadings`` is V and ``gram`` is VᵀV, or their expectations.
    """
    xp = namespace(loadings)
    covariance = xp.linalg.inv(xp.eye(len(gram)) + gram / tau)
    gain = covariance @ loadings.T / tau
    return covariance, gain


def noise_variances(
    data: Data, errors: Array, counts: Array, noise: str, unique_proportions: Scalar = 1.0
) -> Array:
    """Estimate each σ_p², (P,), as the task's sum of squared errors divided by its count.

    The tasks are pooled if ``noise`` is "shared". No estimate is below the noise floor, and a task
    without a noise parameter gets 1. If the errors are those of only a proportion of the noise,
    which the tasks do not share, any imaginary errors of the prior are scaled by that proportion.
    """
    xp = namespace(errors)
    if data.noise_prior is not None:
        errors = errors + unique_proportions * data.noise_prior.squares
        counts = counts + data.noise_prior.counts
    floor = NOISE_FLOOR * data.target_variance
    if noise == "shared":
        errors = xp.mean(errors, where=data.has_noise)
        counts = xp.mean(counts, where=data.has_noise)
        floor = xp.mean(floor, where=data.has_noise)
    variances = xp.maximum(errors / xp.maximum(counts, _MIN_COUNT), floor)
    return xp.where(data.has_noise, variances, 1.0)


def shrink_correlation(covariance: Array, n_rows: Scalar) -> Array:
    """Pull a sample covariance's correlations towards zero, and keep its variances.

    The eigenvalues of the correlation matrix are pulled towards their mean, by as much as sampling
    alone would have spread them. The Marchenko–Pastur edge is the largest eigenvalue that sampling
    gives to uncorrelated variables. Any excess above it comes from a shared factor, and is kept.
    """
    xp = namespace(covariance)
    size = len(covariance)
    values, vectors = xp.linalg.eigh(correlation_of(covariance))
    edge = (1 + xp.sqrt(size / n_rows)) ** 2
    bulk = xp.clip(values, 0, edge)

    sampling_variance = bulk.mean() ** 2 * (size - 1) / n_rows
    min_shrinkage = size / (size + n_rows)
    shrinkage = xp.clip(sampling_variance / (bulk.var() + _TINY), min_shrinkage, 1)
    shrunk_values = xp.maximum(values, 0) - shrinkage * (bulk - bulk.mean())
    shrunk = (vectors * shrunk_values) @ vectors.T

    std_ratios = xp.sqrt(xp.diag(covariance) / xp.diag(shrunk))
    return shrunk * xp.outer(std_ratios, std_ratios)
