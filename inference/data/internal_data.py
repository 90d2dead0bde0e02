"""This module computes the regression's sufficient statistics, in internal coordinates."""

from typing import NamedTuple

import numpy as np

from ...models._likelihoods.tasks import TaskLikelihoods
from ..numerics.design import Design, GramDesign, RowDesign
from ..numerics.linalg import times_sparse
from .preprocessing import Preprocessing
from .products import Products
from .regression import Data, Intercepts, Response
from .rows import Chunk, row_slices
from .source import Source
from .summary import Columns, Summary


class InterceptOnlyFit(NamedTuple):
    """This is each task's fit without features, in the user's units."""

    predictor: np.ndarray  # f, (P,)
    noise_variance: np.ndarray  # σ², (P,)


def intercept_only_fit(likelihoods: TaskLikelihoods, targets: Columns) -> InterceptOnlyFit:
    """Fit each task with a constant, from the summary of its observed targets."""
    predictor, noise_variance = likelihoods.apply(
        lambda likelihood: likelihood._constant_fit, targets.mean, targets.variance, targets.total
    )
    return InterceptOnlyFit(np.asarray(predictor), np.asarray(noise_variance))


class _CrossProducts(NamedTuple):
    """These are the products of the internal features, the covariates and the targets."""

    design: Design
    feature_response: np.ndarray  # YᵀX or Yᵀ, whichever the design takes
    covariate_response: np.ndarray  # Yᵀ times the covariates
    target_products: np.ndarray  # YᵀY


def _cross_products_from_rows(
    whole: Chunk,
    preprocessing: Preprocessing,
    products: Products,
    target_mean: np.ndarray,
    n_shrunk: int,
) -> _CrossProducts:
    """Compute them when D > N. The rows in ``products`` are overwritten, and become the design."""
    targets = preprocessing.internal_targets(whole.targets)
    filled_targets = np.where(np.isnan(targets), target_mean, targets)
    response = filled_targets.T * np.sqrt(whole.sample_weights)

    columns = products.matrix
    for rows in row_slices(*columns.shape):
        columns[rows] = times_sparse(columns[rows], preprocessing.feature_map)
    return _CrossProducts(
        design=RowDesign(columns[:, :n_shrunk]),
        feature_response=response,
        covariate_response=response @ columns[:, n_shrunk:],
        target_products=response @ response.T,
    )


def _cross_products_from_scatter(
    summary: Summary,
    preprocessing: Preprocessing,
    products: Products,
    target_mean: np.ndarray,
    n_shrunk: int,
) -> _CrossProducts:
    """Compute them from the scatter matrix of [X Y], without the rows."""
    assert summary.scatter is not None
    feature_map = preprocessing.feature_map
    n_features = len(preprocessing.x_mean)
    target_columns = n_features + preprocessing.fitted
    scale = preprocessing.y_scale[preprocessing.fitted]

    target_scatter = summary.scatter[target_columns] / scale[:, None]
    response = times_sparse(target_scatter[:, :n_features] * preprocessing.x_factor, feature_map)
    centered_products = target_scatter[:, target_columns] / scale
    gram = times_sparse(products.matrix, feature_map)
    gram = times_sparse(gram.T, feature_map)
    return _CrossProducts(
        design=GramDesign(np.ascontiguousarray(gram[:n_shrunk, :n_shrunk])),
        feature_response=response[:, :n_shrunk],
        covariate_response=response[:, n_shrunk:],
        target_products=centered_products + summary.total * np.outer(target_mean, target_mean),
    )


def make_data(
    source: Source, preprocessing: Preprocessing, products: Products, covariate_norms: np.ndarray
) -> Data:
    """Compute the sufficient statistics of the fitted tasks.

    ``products`` are those of the standardised features. If they hold rows, those are overwritten.
    ``covariate_norms`` are the squared norms of the internal covariates.
    """
    summary = source.summary
    fitted = preprocessing.fitted
    n_features = len(preprocessing.x_mean)
    n_shrunk = n_features - len(covariate_norms)
    targets = summary.columns.take(n_features + fitted)
    scale = preprocessing.y_scale[fitted]
    target_mean = (targets.mean - preprocessing.y_mean[fitted]) / scale

    if summary.scatter is None:
        assert source.whole is not None
        cross = _cross_products_from_rows(
            source.whole, preprocessing, products, target_mean, n_shrunk
        )
    else:
        cross = _cross_products_from_scatter(
            summary, preprocessing, products, target_mean, n_shrunk
        )
    intercept_response = np.column_stack([cross.covariate_response, summary.total * target_mean])

    likelihoods = preprocessing.likelihoods.take(fitted)
    variance = targets.variance
    if len(fitted):
        variance = intercept_only_fit(likelihoods, targets).noise_variance
    return Data(
        design=cross.design,
        intercept_norms=np.append(covariate_norms, summary.total),
        total=np.array(summary.total),
        response=Response(cross.feature_response, intercept_response),
        target_products=cross.target_products,
        target_variance=np.where(likelihoods.has_noise, variance / scale**2, 1.0),
        has_noise=likelihoods.has_noise,
        intercept_prior=Intercepts.wide_prior(intercept_response.shape),
    )
