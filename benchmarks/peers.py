"""This module has the *peers*, which are the methods that sbmtl is compared with.

Each peer takes X, Y and X_test, and returns a ``PeerResult``.

The linear peers are given standardised data, and are tuned by cross-validation over a grid. A grid
reaches a constant fit at one end, and is lengthened for as long as its other end is chosen. For
regression it stops only where nothing lies beyond: at least squares, or at every component.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import exact_lasso
import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LassoCV, LogisticRegressionCV, MultiTaskLassoCV, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

FOLDS = KFold(shuffle=True, random_state=0)
# Five folds need this many observations of a task, or of each value of a label.
MIN_OBSERVATIONS = 5
# A fit counts as least squares if its standardised fitted values are all this close to them.
LEAST_SQUARES_TOLERANCE = 0.01

RIDGE_PENALTIES = np.logspace(-8, 8, 65)
LOGISTIC_PENALTIES = np.logspace(6, -4, 21)
MAX_LOGISTIC_ITERATIONS = 200

# The lasso's grid falls from the penalty at which every weight is zero, with this many to a decade.
PENALTIES_PER_DECADE = 15
# scikit-learn's lasso searches this many decades.
COORDINATE_DESCENT_DECADES = 2
# If that is too few, the exact lasso searches this many, in turn.
EXACT_LASSO_DECADES = (4, 6, 9)

# PLS first tries up to this many components. Each later grid has twice as many, and this many more.
INITIAL_PLS_COMPONENTS = 10


class PeerResult(NamedTuple):
    """A peer's predictions, and whether it chose the most flexible model on its grid."""

    predictions: np.ndarray
    is_at_grid_end: bool


type Peer = Callable[[np.ndarray, np.ndarray, np.ndarray], PeerResult]


def _on_standardized_data(peer: Peer) -> Peer:
    """Make a peer work on standardised data, and give its predictions in the original units."""

    @functools.wraps(peer)
    def standardizing_peer(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
        feature_scaler = StandardScaler().fit(X)
        target_scaler = StandardScaler().fit(Y)
        with warnings.catch_warnings(action="ignore"):
            predictions, is_at_grid_end = peer(
                feature_scaler.transform(X),
                target_scaler.transform(Y),
                feature_scaler.transform(X_test),
            )
        predictions = target_scaler.inverse_transform(predictions.reshape(len(X_test), -1))
        return PeerResult(predictions, is_at_grid_end)

    return standardizing_peer


def _fit_each_task(peer: Peer, X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Fit each standardised task to the rows in which it is observed.

    A task that is constant, or has too few observations, is predicted by its mean of zero.
    """
    results = []
    for y in Y.T:
        is_observed = ~np.isnan(y)
        if is_observed.sum() >= MIN_OBSERVATIONS and np.ptp(y[is_observed]) > 0:
            results.append(peer(X[is_observed], y[is_observed], X_test))
        else:
            results.append(PeerResult(np.zeros(len(X_test)), is_at_grid_end=False))
    return PeerResult(
        predictions=np.column_stack([result.predictions for result in results]),
        is_at_grid_end=any(result.is_at_grid_end for result in results),
    )


def _fit_together_if_complete(
    peer: Peer, X: np.ndarray, Y: np.ndarray, X_test: np.ndarray
) -> PeerResult:
    """Fit all tasks at once, or each by itself if some targets are missing."""
    if np.isnan(Y).any():
        return _fit_each_task(peer, X, Y, X_test)
    return peer(X, Y, X_test)


def _check_is_least_squares(X: np.ndarray, Y: np.ndarray, fitted_values: np.ndarray) -> None:
    """Raise RuntimeError unless these are the fitted values of least squares."""
    centered_X = X - X.mean(0)
    target_mean = Y.mean(0)
    weights = np.linalg.lstsq(centered_X, Y - target_mean)[0]
    differences = fitted_values - target_mean - centered_X @ weights
    if np.abs(differences).max() > LEAST_SQUARES_TOLERANCE:
        raise RuntimeError("A peer chose the end of its grid, short of least squares: lengthen it.")


def _ridge(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    estimator = RidgeCV(RIDGE_PENALTIES).fit(X, Y)
    is_at_grid_end = estimator.alpha_ == RIDGE_PENALTIES[0]
    if is_at_grid_end:
        _check_is_least_squares(X, Y, estimator.predict(X))
    return PeerResult(estimator.predict(X_test), is_at_grid_end)


def _lasso_path(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """Give the exact lasso's predictions at each penalty, (alphas, rows, tasks)."""
    feature_mean = X.mean(0)
    target_mean = Y.mean(0)
    weights = exact_lasso.path(X - feature_mean, Y - target_mean, alphas)
    return target_mean + (X_test - feature_mean) @ weights


def _best_lasso_penalty(X: np.ndarray, Y: np.ndarray, alphas: np.ndarray) -> int:
    """Give the index of the penalty that has the lowest cross-validated error."""
    errors = np.zeros(len(alphas))
    for training, held_out in FOLDS.split(X):
        predictions = _lasso_path(X[training], Y[training], X[held_out], alphas)
        errors += ((predictions - Y[held_out]) ** 2).mean((1, 2))
    return int(np.argmin(errors))


def _exact_lasso(
    X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, grid_decades: tuple[int, ...]
) -> PeerResult:
    """Search grids of each length in turn, until the best penalty is not one of the last two."""
    Y = Y.reshape(len(Y), -1)
    max_alpha = np.linalg.norm(X.T @ (Y - Y.mean(0)), axis=1).max() / len(X)
    for n_decades in grid_decades:
        alphas = max_alpha * np.logspace(0, -n_decades, PENALTIES_PER_DECADE * n_decades)
        best = _best_lasso_penalty(X, Y, alphas)
        is_at_grid_end = best >= len(alphas) - 2
        if not is_at_grid_end:
            break
    if is_at_grid_end:
        _check_is_least_squares(X, Y, _lasso_path(X, Y, X, alphas)[best])
    predictions = _lasso_path(X, Y, X_test, alphas[: best + 1])[best]
    return PeerResult(predictions, is_at_grid_end)


def _lasso(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Fit the lasso if Y is a vector, and otherwise the multi-task lasso."""
    n_rows, n_features = X.shape
    if n_rows > n_features:
        # The held-out error can dip twice, so the longest grid is searched where that is cheap.
        return _exact_lasso(X, Y, X_test, EXACT_LASSO_DECADES[-1:])

    estimator_class = LassoCV if Y.ndim == 1 else MultiTaskLassoCV
    estimator = estimator_class(
        cv=FOLDS,
        eps=10.0**-COORDINATE_DESCENT_DECADES,
        alphas=PENALTIES_PER_DECADE * COORDINATE_DESCENT_DECADES,
    )
    estimator.fit(X, Y)
    if estimator.alpha_ > estimator.alphas_[-2]:
        return PeerResult(estimator.predict(X_test), is_at_grid_end=False)
    return _exact_lasso(X, Y, X_test, EXACT_LASSO_DECADES)


def _pls_path(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray, max_components: int) -> np.ndarray:
    """Give the predictions with 0, 1, … components, (components + 1, rows, tasks).

    Components beyond those that the rows can give add nothing.
    """
    terms = np.zeros((max_components + 1, len(X_test), Y.shape[1]))
    for n_components in range(max_components, 0, -1):
        try:
            estimator = PLSRegression(n_components, scale=False).fit(X, Y)
            scores = estimator.transform(X_test)
        except ValueError:
            continue
        terms[1 : n_components + 1] = np.einsum("nk,pk->knp", scores, estimator.y_loadings_)
        break
    return Y.mean(0) + terms.cumsum(0)


def _best_n_components(X: np.ndarray, Y: np.ndarray, max_components: int) -> int:
    """Give the number of components that has the lowest cross-validated error."""
    errors = np.zeros(max_components + 1)
    for training, held_out in FOLDS.split(X):
        predictions = _pls_path(X[training], Y[training], X[held_out], max_components)
        errors += ((predictions - Y[held_out]) ** 2).sum((1, 2))
    return int(np.nanargmin(errors))


def _pls(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    Y = Y.reshape(len(Y), -1)
    n_varying_features = np.count_nonzero(np.ptp(X, axis=0))
    smallest_training_fold, _ = next(FOLDS.split(X))
    n_possible = min(n_varying_features, len(smallest_training_fold) - 1)

    n_tried = 0
    n_chosen = 0
    while n_chosen == n_tried and n_tried < n_possible:
        n_tried = min(n_possible, 2 * n_tried + INITIAL_PLS_COMPONENTS)
        n_chosen = _best_n_components(X, Y, n_tried)
    predictions = _pls_path(X, Y, X_test, n_chosen)[n_chosen]
    return PeerResult(predictions, is_at_grid_end=n_chosen == n_possible)


@_on_standardized_data
def ridge(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by ridge regression."""
    return _fit_together_if_complete(_ridge, X, Y, X_test)


@_on_standardized_data
def pls(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by partial least squares (PLS)."""
    return _fit_together_if_complete(_pls, X, Y, X_test)


@_on_standardized_data
def multitask_lasso(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by the multi-task lasso, which cannot fit missing targets."""
    return _lasso(X, Y, X_test)


@_on_standardized_data
def per_task_lasso(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by a separate lasso for each task."""
    return _fit_each_task(_lasso, X, Y, X_test)


def logistic(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict the probability of each label by a logistic regression, tuned for log loss.

    A label that is too rare for the folds gets its smoothed frequency instead.
    """
    scaler = StandardScaler().fit(X)
    X = scaler.transform(X)
    X_test = scaler.transform(X_test)
    probabilities = []
    is_at_grid_end = False
    for y in Y.T:
        n_positive = y.sum()
        if min(n_positive, len(y) - n_positive) < MIN_OBSERVATIONS:
            frequency = (n_positive + 0.5) / (len(y) + 1)
            probabilities.append(np.full(len(X_test), frequency))
            continue
        with warnings.catch_warnings(action="ignore"):
            estimator = LogisticRegressionCV(
                cv=StratifiedKFold(shuffle=True, random_state=0),
                alphas=LOGISTIC_PENALTIES,
                scoring="neg_log_loss",
                max_iter=MAX_LOGISTIC_ITERATIONS,
            )
            estimator.fit(X, y)
            is_at_grid_end |= np.isclose(estimator.alpha_, LOGISTIC_PENALTIES[-1]).any()
        probabilities.append(estimator.predict_proba(X_test)[:, 1])
    return PeerResult(np.column_stack(probabilities), is_at_grid_end)


def _fit_without_tuning(
    make_estimator: Callable[[], Any], X: np.ndarray, Y: np.ndarray, X_test: np.ndarray
) -> PeerResult:
    """Fit a new estimator to each task, on the rows in which the task is observed."""
    predictions = []
    for y in Y.T:
        is_observed = ~np.isnan(y)
        estimator = make_estimator().fit(X[is_observed], y[is_observed])
        predictions.append(estimator.predict(X_test))
    return PeerResult(np.column_stack(predictions), is_at_grid_end=False)


def extra_trees(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by extremely randomised trees, with their default settings."""
    return _fit_without_tuning(lambda: ExtraTreesRegressor(random_state=0), X, Y, X_test)


def lightgbm(X: np.ndarray, Y: np.ndarray, X_test: np.ndarray) -> PeerResult:
    """Predict by LightGBM, with its default settings."""
    from lightgbm import LGBMRegressor  # not a dependency of the project

    return _fit_without_tuning(lambda: LGBMRegressor(verbose=-1, n_jobs=1), X, Y, X_test)
