"""scikit-learn's cross-validated linear models, each given standardised data."""

import warnings

import numpy as np
from sklearn.linear_model import LassoCV, LogisticRegressionCV, MultiTaskLassoCV, RidgeCV
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

RIDGE_PENALTIES = np.logspace(-6, 6, 49)


def _standardized(method):
    def predict(X, Y, X_test):
        features, targets = StandardScaler().fit(X), StandardScaler().fit(Y)
        with warnings.catch_warnings(action="ignore"):
            scaled = method(features.transform(X), targets.transform(Y), features.transform(X_test))
        return targets.inverse_transform(scaled)

    return predict


def _by_task(make, X, Y, X_test):
    columns = []
    for y in Y.T:
        seen = ~np.isnan(y)
        if seen.sum() < 5:
            columns.append(np.zeros(len(X_test)))
        else:
            columns.append(make().fit(X[seen], y[seen]).predict(X_test))
    return np.column_stack(columns)


@_standardized
def ridge(X, Y, X_test):
    if np.isnan(Y).any():
        return _by_task(lambda: RidgeCV(RIDGE_PENALTIES), X, Y, X_test)
    return RidgeCV(RIDGE_PENALTIES).fit(X, Y).predict(X_test)


@_standardized
def multitask_lasso(X, Y, X_test):
    return MultiTaskLassoCV(cv=5).fit(X, Y).predict(X_test)


@_standardized
def per_task_lasso(X, Y, X_test):
    return _by_task(lambda: LassoCV(cv=5), X, Y, X_test)


def logistic(X, Y, X_test):
    """LogisticRegressionCV on log loss; a label too rare for its folds gets its smoothed rate."""
    features, folds = StandardScaler().fit(X), StratifiedKFold(shuffle=True, random_state=0)
    X, X_test, columns = features.transform(X), features.transform(X_test), []
    for y in Y.T:
        if min(y.sum(), len(y) - y.sum()) < 5:
            columns.append(np.full(len(X_test), (y.sum() + 0.5) / (len(y) + 1)))
            continue
        with warnings.catch_warnings(action="ignore"):
            fitted = LogisticRegressionCV(scoring="neg_log_loss", cv=folds, max_iter=200).fit(X, y)
        columns.append(fitted.predict_proba(X_test)[:, 1])
    return np.column_stack(columns)
