"""Cross-validated linear models, each given standardised data.

Each returns its predictions, and whether it chose the most flexible model on its grid. A grid
reaches a constant fit at one end, and is lengthened while its other end is chosen. For regression
it stops only where nothing lies beyond: at least squares, or at every component.
"""

import contextlib
import functools
import warnings

import exact_lasso
import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LassoCV, LogisticRegressionCV, MultiTaskLassoCV, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

RIDGE_PENALTIES = np.logspace(-8, 8, 65)
USUAL_DECADES, LONGER_DECADES, PENALTIES_PER_DECADE = 2, (4, 6, 9), 15
LOGISTIC_PENALTIES = np.logspace(6, -4, 21)
FOLDS = KFold(shuffle=True, random_state=0)


def _standardized(method):
    @functools.wraps(method)
    def predict(X, Y, X_test):
        features, targets = StandardScaler().fit(X), StandardScaler().fit(Y)
        with warnings.catch_warnings(action="ignore"):
            scaled, at_end = method(
                features.transform(X), targets.transform(Y), features.transform(X_test)
            )
        return targets.inverse_transform(scaled.reshape(len(X_test), -1)), at_end

    return predict


def _by_task(method, X, Y, X_test):
    found = []
    for y in Y.T:
        seen = ~np.isnan(y)
        is_fitted = seen.sum() >= 5 and np.ptp(y[seen]) > 0
        found.append(method(X[seen], y[seen], X_test) if is_fitted else (0 * X_test[:, 0], False))
    columns, at_end = zip(*found, strict=True)
    return np.column_stack(columns), any(at_end)


def _check_is_least_squares(X, Y, fitted):
    X, centre = X - X.mean(0), Y.mean(0)
    if np.abs(fitted - centre - X @ np.linalg.lstsq(X, Y - centre)[0]).max() > 0.01:
        raise RuntimeError("A peer chose the end of its grid, short of least squares: lengthen it.")


def _ridge(X, Y, X_test):
    fitted = RidgeCV(RIDGE_PENALTIES).fit(X, Y)
    if at_end := fitted.alpha_ == RIDGE_PENALTIES[0]:
        _check_is_least_squares(X, Y, fitted.predict(X))
    return fitted.predict(X_test), at_end


def _lasso_path(X, Y, X_test, alphas):
    """The predictions at each penalty, (alphas, rows, tasks)."""
    x_mean, y_mean = X.mean(0), Y.mean(0)
    return y_mean + (X_test - x_mean) @ exact_lasso.path(X - x_mean, Y - y_mean, alphas)


def _exact_lasso(X, Y, X_test, lengths):
    Y = Y.reshape(len(Y), -1)
    largest = np.linalg.norm(X.T @ (Y - Y.mean(0)), axis=1).max() / len(X)
    for decades in lengths:
        alphas = largest * np.logspace(0, -decades, PENALTIES_PER_DECADE * decades)
        misses = (_lasso_path(X[a], Y[a], X[b], alphas) - Y[b] for a, b in FOLDS.split(X))
        best = np.argmin(sum((miss**2).mean((1, 2)) for miss in misses))
        if not (at_end := best >= len(alphas) - 2):
            break
    else:
        _check_is_least_squares(X, Y, _lasso_path(X, Y, X, alphas)[best])
    return _lasso_path(X, Y, X_test, alphas[: best + 1])[best], at_end


def _lasso(X, Y, X_test):
    """The held-out error can dip twice, so the whole path is searched where that is cheap."""
    if len(X) > X.shape[1]:
        return _exact_lasso(X, Y, X_test, LONGER_DECADES[-1:])
    make = LassoCV if Y.ndim == 1 else MultiTaskLassoCV
    options = {"eps": 10.0**-USUAL_DECADES, "alphas": PENALTIES_PER_DECADE * USUAL_DECADES}
    fitted = make(cv=FOLDS, **options).fit(X, Y)
    if fitted.alpha_ > fitted.alphas_[-2]:
        return fitted.predict(X_test), False
    return _exact_lasso(X, Y, X_test, LONGER_DECADES)


def _pls_path(X, Y, X_test, n_components):
    """The predictions with 0, 1, … components, (components + 1, rows, tasks).

    Components beyond those that the rows can give add nothing.
    """
    Y = Y.reshape(len(Y), -1)
    terms = np.zeros((n_components + 1, len(X_test), Y.shape[1]))
    for n in range(n_components, 0, -1):
        with contextlib.suppress(ValueError):
            fitted = PLSRegression(n, scale=False).fit(X, Y)
            terms[1 : n + 1] = np.einsum("nk,pk->knp", fitted.transform(X_test), fitted.y_loadings_)
            break
    return Y.mean(0) + terms.cumsum(0)


def _pls(X, Y, X_test):
    folds = list(FOLDS.split(X))
    most = min(np.count_nonzero(np.ptp(X, axis=0)), len(folds[0][0]) - 1)
    best = tried = 0
    while best == tried < most:
        tried = min(most, 2 * tried + 10)
        misses = (_pls_path(X[a], Y[a], X[b], tried) - Y[b].reshape(len(b), -1) for a, b in folds)
        best = np.nanargmin(sum((miss**2).sum((1, 2)) for miss in misses))
    return _pls_path(X, Y, X_test, best)[best], best == most


@_standardized
def ridge(X, Y, X_test):
    return _by_task(_ridge, X, Y, X_test) if np.isnan(Y).any() else _ridge(X, Y, X_test)


@_standardized
def pls(X, Y, X_test):
    return _by_task(_pls, X, Y, X_test) if np.isnan(Y).any() else _pls(X, Y, X_test)


@_standardized
def multitask_lasso(X, Y, X_test):
    return _lasso(X, Y, X_test)


@_standardized
def per_task_lasso(X, Y, X_test):
    return _by_task(_lasso, X, Y, X_test)


def logistic(X, Y, X_test):
    """LogisticRegressionCV on log loss; a label too rare for its folds gets its smoothed rate."""
    features, folds = StandardScaler().fit(X), StratifiedKFold(shuffle=True, random_state=0)
    X, X_test, columns, at_end = features.transform(X), features.transform(X_test), [], False
    options = {"alphas": LOGISTIC_PENALTIES, "scoring": "neg_log_loss", "max_iter": 200}
    for y in Y.T:
        if min(y.sum(), len(y) - y.sum()) < 5:
            columns.append(np.full(len(X_test), (y.sum() + 0.5) / (len(y) + 1)))
            continue
        with warnings.catch_warnings(action="ignore"):
            fitted = LogisticRegressionCV(cv=folds, **options).fit(X, y)
            at_end |= np.isclose(fitted.alpha_, LOGISTIC_PENALTIES[-1]).any()
        columns.append(fitted.predict_proba(X_test)[:, 1])
    return np.column_stack(columns), at_end


def _with_defaults(make, X, Y, X_test):
    seen = ~np.isnan(Y)
    fits = (
        make().fit(X[rows], y[rows]).predict(X_test) for y, rows in zip(Y.T, seen.T, strict=True)
    )
    return np.column_stack(list(fits)), False


def extra_trees(X, Y, X_test):
    return _with_defaults(lambda: ExtraTreesRegressor(random_state=0), X, Y, X_test)


def lightgbm(X, Y, X_test):
    from lightgbm import LGBMRegressor

    return _with_defaults(lambda: LGBMRegressor(verbose=-1, n_jobs=1), X, Y, X_test)
