"""scikit-learn's cross-validated linear models, each given standardised data.

Each returns its predictions, and whether it chose the most flexible model on its grid. A grid
reaches a constant fit at one end, and is lengthened while its other end is chosen.
"""

import contextlib
import functools
import warnings

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LassoCV, LogisticRegressionCV, MultiTaskLassoCV, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

RIDGE_PENALTIES = np.logspace(-8, 8, 65)
LASSO_DECADES = 2, 3, 4, 6
LOGISTIC_INVERSE_PENALTIES = np.logspace(-6, 4, 21)
FOLDS = KFold(shuffle=True, random_state=0)


def _standardized(method):
    @functools.wraps(method)
    def predict(X, Y, X_test):
        features, targets = StandardScaler().fit(X), StandardScaler().fit(Y)
        with warnings.catch_warnings(action="ignore"):
            scaled, at_edge = method(
                features.transform(X), targets.transform(Y), features.transform(X_test)
            )
        return targets.inverse_transform(scaled.reshape(len(X_test), -1)), at_edge

    return predict


def _by_task(method, X, Y, X_test):
    found = []
    for y in Y.T:
        seen = ~np.isnan(y)
        is_fitted = seen.sum() >= 5 and np.ptp(y[seen]) > 0
        found.append(method(X[seen], y[seen], X_test) if is_fitted else (0 * X_test[:, 0], False))
    columns, at_edge = zip(*found, strict=True)
    return np.column_stack(columns), any(at_edge)


def _ridge(X, Y, X_test):
    fitted = RidgeCV(RIDGE_PENALTIES).fit(X, Y)
    return fitted.predict(X_test), fitted.alpha_ == RIDGE_PENALTIES[0]


def _lasso(X, Y, X_test):
    make = LassoCV if Y.ndim == 1 else MultiTaskLassoCV
    for decades in LASSO_DECADES:
        options = {"eps": 10.0**-decades, "alphas": 15 * decades, "max_iter": 1000 * (decades - 1)}
        fitted = make(cv=FOLDS, **options).fit(X, Y)
        if not (at_edge := fitted.alpha_ <= fitted.alphas_[-2]):
            break
    return fitted.predict(X_test), at_edge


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
    X, X_test, columns, at_edge = features.transform(X), features.transform(X_test), [], False
    options = {"Cs": LOGISTIC_INVERSE_PENALTIES, "scoring": "neg_log_loss", "max_iter": 200}
    for y in Y.T:
        if min(y.sum(), len(y) - y.sum()) < 5:
            columns.append(np.full(len(X_test), (y.sum() + 0.5) / (len(y) + 1)))
            continue
        with warnings.catch_warnings(action="ignore"):
            fitted = LogisticRegressionCV(cv=folds, **options).fit(X, y)
            at_edge |= np.max(fitted.C_) == LOGISTIC_INVERSE_PENALTIES[-1]
        columns.append(fitted.predict_proba(X_test)[:, 1])
    return np.column_stack(columns), at_edge
