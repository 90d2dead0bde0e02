"""The regression of Y on the internal features, through arrays that do not grow with N unless
D > N, and the conjugate formulas on them that several methods use.

The *intercepts* are μ and the covariates' weights, (P, covariates + 1). Their columns are
orthogonal to each other and to the shrunk features.
"""

from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, correlation_of, namespace
from ...models._constants import INTERCEPT_VARIANCE, NOISE_FLOOR
from ..numerics.design import Design


class Response(NamedTuple):
    """An N×P array, such as Y, as the solver sees it."""

    of_features: Array  # see the design
    of_intercepts: Array  # Yᵀ[covariates, 1]


class Fits(NamedTuple):
    """The N×P fits f of some weights and intercepts. They are linear, so they can be added."""

    weights: Array
    intercepts: Array
    dual: Array  # see the design
    response: Response

    def inner(self, response: Response) -> Array:
        """Σ_n f_np y_np, (P,), for the array y behind the response."""
        by_features = (self.dual * response.of_features).sum(1)
        return by_features + (self.intercepts * response.of_intercepts).sum(1)

    def squares(self) -> Array:
        """Σ_n f_np², (P,)."""
        return self.inner(self.response)


class Data(NamedTuple):
    design: Design
    intercept_norms: Array  # the squared norms of the covariates and of the constant
    total: Array  # N, counting sample weights
    response: Response  # of Y; here and in YᵀY a missing target has its mean
    target_products: Array  # YᵀY
    target_variance: Array  # (P,); 1 for a task without a noise parameter
    has_noise: Array  # (P,)

    def fits(self, weights: Array, intercepts: Array, of_features: Array | None = None) -> Fits:
        """``of_features`` is the weights' response, if that is at hand."""
        if of_features is None:
            of_features = self.design.response(weights)
        response = Response(of_features, intercepts * self.intercept_norms)
        return Fits(weights, intercepts, self.design.dual(weights, of_features), response)

    def null_fits(self, intercepts: Array) -> Fits:
        """Those of zero weights, which take no product. On the host."""
        weights = np.zeros((len(intercepts), self.design.matrix.shape[1]))
        return self.fits(weights, intercepts, np.zeros_like(self.response.of_features))


class Intercepts(NamedTuple):
    """Independent normals for the intercepts."""

    mean: Array
    variance: Array


def intercept_posterior(data: Data, response: Response, noise: Array) -> Intercepts:
    """μ_p ~ N(v Σ_n y_np/σ_p², v) with v = 1/(N/σ_p² + 1/25), and likewise the covariates."""
    variance = 1 / (data.intercept_norms / noise[:, None] + 1 / INTERCEPT_VARIANCE)
    return Intercepts(variance * response.of_intercepts / noise[:, None], variance)


def residual_products(data: Data, fits: Fits) -> Array:
    """RᵀR, P×P, for the residuals R of complete targets."""
    fitted, observed = fits.response, data.response
    half = fits.dual @ (fitted.of_features / 2 - observed.of_features).T
    half = half + fits.intercepts @ (fitted.of_intercepts / 2 - observed.of_intercepts).T
    return data.target_products + half + half.T


def residual_squares(response: Response, squares: Array, fits: Fits) -> Array:
    """Σ_n (y_np − f_np)², (P,), from the response of Y and Σ_n y_np²."""
    return squares - 2 * fits.inner(response) + fits.squares()


def latent_given_weights(loadings: Array, gram: Array, tau: Scalar) -> tuple[Array, Array]:
    """S_Z = (I + VᵀV/τ)⁻¹ and H = S_Z Vᵀ/τ, which make Z | W = MN(HW, S_Z, A⁻¹)."""
    xp = namespace(loadings)
    covariance = xp.linalg.inv(xp.eye(len(gram)) + gram / tau)
    return covariance, covariance @ loadings.T / tau


def noise_variances(data: Data, errors: Array, counts: Array, noise: str) -> Array:
    """σ_p² = squared error/count, pooled if the noise is shared, and no less than the floor."""
    xp, floor = namespace(errors), NOISE_FLOOR * data.target_variance
    if noise == "shared":
        errors, counts, floor = (xp.mean(v, where=data.has_noise) for v in (errors, counts, floor))
    return xp.where(data.has_noise, xp.maximum(errors / xp.maximum(counts, 1e-6), floor), 1.0)


def shrink_correlation(covariance: Array, n_rows: Scalar) -> Array:
    """Pull the correlations towards zero by as much as sampling alone would have spread them.

    What an eigenvalue has above the Marchenko–Pastur edge is a shared factor, and is kept.
    """
    xp, size = namespace(covariance), len(covariance)
    values, vectors = xp.linalg.eigh(correlation_of(covariance))
    bulk = xp.clip(values, 0, (1 + xp.sqrt(size / n_rows)) ** 2)
    sampling_variance = bulk.mean() ** 2 * (size - 1) / n_rows
    shrinkage = xp.clip(sampling_variance / (bulk.var() + 1e-300), size / (size + n_rows), 1)
    shrunk = (vectors * (xp.maximum(values, 0) - shrinkage * (bulk - bulk.mean()))) @ vectors.T
    rescale = xp.sqrt(xp.diag(covariance) / xp.diag(shrunk))
    return shrunk * xp.outer(rescale, rescale)
