"""This module works with the inner products G = XᵀX of the standardised features.

It uses them to find duplicate features, and to build the map from the standardised features to the
internal columns that the methods fit. When D > N, the products are computed from X as needed.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...models._arrays import Blocks
from ...models._layout import Layout
from ..numerics.linalg import block_diagonal
from .rows import Chunk, row_slices
from .summary import Summary

# Two features are duplicates if the absolute value of their correlation is above this.
DUPLICATE_CORRELATION = 0.99999
# Two features are collinear if the absolute value of their correlation is above this.
COLLINEAR_CORRELATION = 0.8

# When D > N, duplicates are sought among this many random projections of the features.
_N_PROJECTIONS = 5
# Those projections stretch a squared distance more than this with a probability below 10⁻¹².
_MAX_STRETCH = 66
# Candidate pairs are checked about this many at a time, since each needs a copy of its two columns.
_PAIRS_PER_BATCH = 1024

# An eigenvalue below this fraction of the features' sum of squares is zero but for rounding.
_MIN_RELATIVE_EIGENVALUE = 1e-11
# Tied eigenvalues are separated by about this fraction of the largest, which far exceeds rounding.
_TIE_BREAKING_FRACTION = 1e-6


class Products(NamedTuple):
    """This gives access to the entries of G = XᵀX, whether or not G has been formed."""

    matrix: np.ndarray  # G, D×D, if ``is_gram``; otherwise X, N×D
    diagonal: np.ndarray  # of G, (D,)
    is_gram: bool

    def rows(self, columns: np.ndarray) -> np.ndarray:
        """Return G[columns, :], the products of these features with all the features."""
        if self.is_gram:
            return self.matrix[columns]
        return self.matrix[:, columns].T @ self.matrix

    def blocks(self, columns: np.ndarray) -> np.ndarray:
        """Return the block of G for each row of ``columns``, as an array (blocks, size, size)."""
        if self.is_gram:
            return self.matrix[columns[:, :, None], columns[:, None, :]]
        features = self.matrix.T[columns]
        return features @ features.mT


def standardized_products(summary: Summary, whole: Chunk | None, factor: np.ndarray) -> Products:
    """Return the products of the features after each is centred and multiplied by its factor.

    ``whole`` holds all the rows, and is read only if the summary has no scatter matrix. The result
    is a new array, which the caller may overwrite.
    """
    n_features = len(factor)
    if summary.scatter is not None:
        gram = summary.scatter[:n_features, :n_features] * factor * factor[:, None]
        return Products(gram, np.diag(gram), is_gram=True)

    assert whole is not None
    standardized = np.empty(whole.features.shape)
    for rows in row_slices(*standardized.shape):
        chunk = whole.take(rows).dense()
        np.subtract(chunk.features, summary.columns.mean[:n_features], out=standardized[rows])
        standardized[rows] *= factor
        if (chunk.sample_weights != 1).any():
            standardized[rows] *= np.sqrt(chunk.sample_weights)[:, None]
    squares = np.einsum("nj,nj->j", standardized, standardized)
    return Products(standardized, squares, is_gram=False)


class Duplicates(NamedTuple):
    """This records the sets of duplicate features. Each set is fitted as one column."""

    first: np.ndarray  # for each feature, the first of its set, which stands for the set, (D,)
    sign: np.ndarray  # of each feature's correlation with the first of its set, (D,)

    @classmethod
    def none(cls, n_features: int) -> "Duplicates":
        """Put each feature in a set by itself."""
        return cls(np.arange(n_features), np.ones(n_features))

    @property
    def counts(self) -> np.ndarray:
        """Return the size of each feature's set, (D,)."""
        return np.bincount(self.first)[self.first]

    def averaging_map(self) -> sparse.csr_array:
        """Return the D×D map that puts the signed mean of each set in the set's first column.

        The set's later columns become zero.
        """
        n_features = len(self.first)
        entries = (np.arange(n_features), self.first)
        return sparse.csr_array((self.sign / self.counts, entries), shape=(n_features, n_features))


def _candidate_pairs(products: Products, norms: np.ndarray) -> np.ndarray:
    """Return the pairs of features that may be duplicates, (pairs, 2), the lower index first.

    When D > N, no D×D array is formed. Duplicates scaled to unit length are close to each other, up
    to sign, so they are also close in a few random projections, where a tree can find them.
    """
    if products.is_gram:
        is_duplicate = np.abs(products.matrix) > DUPLICATE_CORRELATION * np.outer(norms, norms)
        return np.argwhere(np.triu(is_duplicate, 1))
    from scipy.spatial import KDTree

    varying_features = np.flatnonzero(norms)
    n_rows = len(products.matrix)
    directions = np.random.default_rng(0).normal(size=(_N_PROJECTIONS, n_rows))
    projections = (
        np.abs(directions @ products.matrix)[:, varying_features] / norms[varying_features]
    )
    max_squared_distance = 2 * (1 - DUPLICATE_CORRELATION)
    radius = np.sqrt(max_squared_distance * _MAX_STRETCH)
    return varying_features[KDTree(projections.T).query_pairs(radius, output_type="ndarray")]


def _pair_products(products: Products, pairs: np.ndarray) -> np.ndarray:
    """Return the inner product of the two features of each pair."""
    batches = np.array_split(pairs, len(pairs) // _PAIRS_PER_BATCH + 1)
    return np.concatenate([products.blocks(batch)[:, 0, 1] for batch in batches])


def find_duplicates(is_free: np.ndarray, products: Products) -> Duplicates:
    """Gather the features that ``is_free`` marks into sets of duplicates.

    Each member of a set is a duplicate of the set's first feature. Duplicates of duplicates do not
    join it, or all the channels of a smooth spectrum would form one set.
    """
    n_features = len(is_free)
    norms = np.sqrt(products.diagonal)
    pairs = _candidate_pairs(products, norms)
    is_eligible = is_free & (norms > 0)
    pairs = pairs[is_eligible[pairs].all(1)]
    min_products = DUPLICATE_CORRELATION * norms[pairs].prod(1)
    pairs = pairs[np.abs(_pair_products(products, pairs)) > min_products]

    first = np.arange(n_features)
    sorted_pairs = pairs[np.lexsort(pairs.T[::-1])]
    for earlier, later in sorted_pairs.tolist():
        if first[earlier] == earlier and first[later] == later:
            first[later] = earlier

    later_members = np.flatnonzero(first != np.arange(n_features))
    member_and_first = np.column_stack([later_members, first[later_members]])
    sign = np.ones(n_features)
    sign[later_members] = np.sign(_pair_products(products, member_and_first))
    return Duplicates(first, sign)


def _eigh_without_null_space(
    blocks: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors, both set to zero for directions in which no row varies.

    Those are the directions whose eigenvalues are negligible beside ``scale``. A scale of −∞ keeps
    every direction.
    """
    values, vectors = np.linalg.eigh(blocks)
    is_nonzero = values > _MIN_RELATIVE_EIGENVALUE * scale
    return values * is_nonzero, vectors * is_nonzero[..., None, :]


def _break_ties(values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Choose the eigenvectors of equal eigenvalues by a fixed rule, so that rounding does not.

    The indicators of a balanced category have equal eigenvalues. The rule adds a slightly different
    tiny amount to each feature's sum of squares, and decomposes again.
    """
    size = values.shape[-1]
    amount = _TIE_BREAKING_FRACTION * values.max(-1)[:, None, None]
    perturbation = amount * (vectors.mT * np.linspace(1, 2, size)) @ vectors
    perturbed = values[..., None] * np.eye(size) + perturbation
    return vectors @ np.linalg.eigh(perturbed)[1]


class _CovariateRegression(NamedTuple):
    """This is the regression of every feature on the principal components of the c covariates."""

    rotation: np.ndarray  # from the covariates to their principal components, c×c
    squared_norms: np.ndarray  # of the components, (c,)
    cross_products: np.ndarray  # of the components with the features, c×D
    slopes: np.ndarray  # of the features on the components, c×D


def _regress_on_covariates(products: Products, covariates: np.ndarray) -> _CovariateRegression:
    """Regress every feature on the covariates, which may be linearly dependent."""
    covariate_products = products.rows(covariates)
    scale = products.diagonal[covariates].max(initial=0)
    squared_norms, rotation = _eigh_without_null_space(covariate_products[:, covariates], scale)
    cross_products = rotation.T @ covariate_products
    slopes = cross_products / np.where(squared_norms > 0, squared_norms, 1)[:, None]
    return _CovariateRegression(rotation, squared_norms, cross_products, slopes)


def _residual_blocks(
    products: Products, regression: _CovariateRegression, columns: np.ndarray
) -> np.ndarray:
    """Return each group's block of G after the covariates are regressed out.

    ``columns`` is (groups, size), and the result is (groups, size, size).
    """
    is_single = columns.shape[1] == 1
    blocks = products.diagonal[columns][..., None] if is_single else products.blocks(columns)
    explained = np.einsum(
        "cga,cgb->gab", regression.cross_products[:, columns], regression.slopes[:, columns]
    )
    return blocks - explained


def _within_group_maps(
    blocks: np.ndarray, scale: np.ndarray, known_root: np.ndarray | None, orthogonal_groups: bool
) -> np.ndarray:
    """Return the maps from features to internal columns, for groups of one size.

    ``blocks`` are the groups' blocks of G, and like the result are (groups, size, size). ``scale``,
    (groups, 1), is the sum of squares beside which a direction is judged not to vary.
    """
    if known_root is not None:
        blocks = known_root.mT @ blocks @ known_root
        mean_known_variance = (known_root**2).sum(2).mean(1, keepdims=True)
        scale = scale * mean_known_variance
    values, vectors = _eigh_without_null_space(blocks, scale)
    # Either rotate to the principal components, or only project out the null space.
    maps = _break_ties(values, vectors) if orthogonal_groups else vectors @ vectors.mT
    return maps if known_root is None else known_root @ maps


def _separate_covariates(
    layout: Layout, regression: _CovariateRegression, duplicates: Duplicates
) -> sparse.sparray:
    """Return the D×D map that regresses out the covariates and averages each set of duplicates.

    Its columns are the shrunk features in solver order, followed by the unchanged covariates.
    """
    n_features = len(layout.group_of_column)
    n_shrunk = len(layout.order)
    reordering = sparse.eye_array(n_features, format="csc")[:, layout.column_order]
    select_shrunk = reordering[:, :n_shrunk]
    select_covariates = reordering[:, n_shrunk:]
    covariate_slopes = sparse.csr_array(regression.rotation @ regression.slopes[:, layout.order])
    average_duplicates = duplicates.averaging_map()[layout.order][:, layout.order]
    to_residuals = (select_shrunk - select_covariates @ covariate_slopes) @ average_duplicates
    return sparse.hstack([to_residuals, select_covariates])


def make_feature_map(
    layout: Layout,
    products: Products,
    count: float,
    orthogonal_groups: bool,
    known_roots: Blocks | None,
    duplicates: Duplicates,
    is_random: np.ndarray,
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the sparse D×D map to the internal columns, and the covariates' squared norms there.

    The standardised features times the map are the internal columns. The map does the following.

    1. It rotates the covariates to be orthogonal, and regresses them out of the shrunk features, as
       centring does for the intercept.
    2. It replaces each set of duplicates by their mean.
    3. It multiplies a group that has a known Ω_i = LLᵀ by L, so that every method sees Ω_i = I.
       ``known_roots`` holds these L.
    4. Within a group, it drops any direction in which no row varies, such as the sum of a
       category's indicators. The data say nothing about that direction, and it would only widen
       every interval.
    5. With ``orthogonal_groups``, it rotates each group to its principal components.

    Two sorts of group skip step 4. A random effect, which ``is_random`` marks, needs the direction
    to say how well the average of its levels, and the weights of their covariates, are known. In a
    group with at least ``count`` features, the number of rows, such directions are an accident of
    the sample.
    """
    regression = _regress_on_covariates(products, layout.covariates)

    group_maps = []
    start = 0
    for batch, (n_groups, size) in enumerate(layout.shapes):
        columns = layout.order[start : start + n_groups * size].reshape(n_groups, size)
        start += n_groups * size
        blocks = _residual_blocks(products, regression, columns)
        keeps_every_direction = is_random[columns[:, :1]] | (size >= count)
        largest_squares = products.diagonal[columns].max(1, keepdims=True)
        scale = np.where(keeps_every_direction, -np.inf, largest_squares)
        known_root = None if known_roots is None else np.asarray(known_roots[batch])
        group_maps.append(
            _within_group_maps(blocks, scale, known_root, orthogonal_groups=orthogonal_groups)
        )

    separation = _separate_covariates(layout, regression, duplicates)
    within_blocks = block_diagonal([*group_maps, regression.rotation[None]])
    return sparse.csr_array(separation @ within_blocks), regression.squared_norms
