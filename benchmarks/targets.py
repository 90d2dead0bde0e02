"""Targets that are not Gaussian, and new tasks from a few rows.

SBMTL_DATA=DIR python benchmarks/targets.py [outliers censoring counts beetle skew transfer school]
"""

import sys
import warnings

import numpy as np
import problems
from isolation import ratio_and_error
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn.linear_model import PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler
from tables import Table

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate
from sbmtl.likelihoods import Censored

SHAPES = [(200, 50, 4, 5), (100, 300, 5, 6)]


def fitted(X, Y, likelihood="gaussian", **options):
    return SparseMultiTaskRegressor(likelihood=likelihood, **options).fit(X, Y).posterior_


def ratios(errors):
    """Of each later column's mean to the first's."""
    first, *others = np.transpose(errors)
    return [ratio_and_error(own, first) for own in others]


def outliers():
    """2% of the targets are moved by 20 to 100 noise standard deviations."""
    table = Table("outliers", "Shape", "Student-t", "Student-t, clean", "Gaussian")
    for shape in SHAPES:
        errors = []
        for seed in range(10):
            data, rng = simulate(*shape, r_squared=0.7, seed=seed), np.random.default_rng(seed)
            moves = rng.choice([-1, 1], data.Y.shape) * rng.uniform(20, 100, data.Y.shape)
            corrupted = data.Y + moves * (rng.random(data.Y.shape) < 0.02)
            cases = [
                (data.Y, "gaussian"),
                (corrupted, "student_t"),
                (data.Y, "student_t"),
                (corrupted, "gaussian"),
            ]
            errors.append(
                [data.signal_error(fitted(data.X, *case).predict(data.X_test)) for case in cases]
            )
        table.add("×".join(map(str, shape[:3])), *ratios(errors))


def censoring():
    """The lowest third of each target is reported as its limit."""
    table = Table("censoring", "Shape", "Censored", "Gaussian on the limits")
    for shape in SHAPES:
        errors = []
        for seed in range(10):
            data = simulate(*shape, r_squared=0.7, seed=seed)
            limits = np.quantile(data.Y, 1 / 3, axis=0)
            reported, kinds = (
                np.maximum(data.Y, limits),
                [Censored(lower=limit) for limit in limits],
            )
            cases = [(data.Y, "gaussian"), (reported, kinds), (reported, "gaussian")]
            errors.append([np.sum((fitted(data.X, *case).coef - data.coef) ** 2) for case in cases])
        table.add("×".join(map(str, shape[:3])), *ratios(errors))


def log_probability(model, X, y):
    return stats.poisson.logpmf(y, model.predict(X).clip(1e-12)).mean()


def poisson_regression(split, penalties=None):
    scaler, logs = StandardScaler().fit(split.X), []
    for y, y_test in zip(split.Y.T, split.Y_test.T, strict=True):
        grid = {"alpha": np.logspace(-4, 4, 17) if penalties is None else penalties}
        search = GridSearchCV(PoissonRegressor(max_iter=1000), grid, scoring=log_probability)
        search.fit(scaler.transform(split.X), y)
        logs.append(log_probability(search, scaler.transform(split.X_test), y_test))
    return np.mean(logs)


def counts():
    """Held-out log probability."""
    kinds = "negative_binomial", "poisson"
    table = Table("counts", "Data", *kinds, "Poisson regression", "Converged")
    for name in ("sf2", "scpf"):
        scores, converged = [], []
        for split in problems.real_splits(name):
            fits = [fitted(split.X, split.Y, kind, groups=split.groups) for kind in kinds]
            scores.append(
                [
                    *(fit.log_predictive(split.X_test, split.Y_test) for fit in fits),
                    poisson_regression(split),
                ]
            )
            converged.append([fit.converged for fit in fits])
        table.add(
            name,
            *(f"{score:.3f}" for score in np.mean(scores, 0)),
            f"{np.sum(converged)} of {np.size(converged)}",
        )


def constant_negative_binomial(training, test):
    """The held-out log probabilities of one task, by maximum likelihood with no features."""
    mean = (training.sum() + 0.5) / len(training)

    def logs(log_size, y):
        return stats.nbinom.logpmf(y, np.exp(log_size), 1 / (1 + mean / np.exp(log_size)))

    return logs(minimize_scalar(lambda x: -logs(x, training).sum(), bounds=(-7, 9)).x, test)


def beetle():
    """Five folds of 87 sites and 68 species. The peer is very slow at smaller penalties."""
    with np.load(problems.data_path("beetle")) as file:
        X, Y = file["X"].astype(float), file["Y"].astype(float)
    scores, largest = [], 0
    for training, test in KFold(5, shuffle=True, random_state=0).split(X):
        fit = fitted(X[training], Y[training], "negative_binomial")
        split = problems.Split(X[training], Y[training], X[test], Y[test], None)
        constant = np.mean(list(map(constant_negative_binomial, Y[training].T, Y[test].T)))
        peer = poisson_regression(split, np.logspace(-1, 3, 5))
        scores.append([fit.log_predictive(X[test], Y[test]), peer, constant])
        largest = max(largest, (fit.predict(X[test]) / Y.max(0)).max())
    headings = "negative_binomial", "Poisson regression", "No features"
    table = Table("beetle", "Data", *headings, "Largest mean ÷ the species' largest count")
    table.add("beetle", *(f"{score:.3f}" for score in np.mean(scores, 0)), f"{largest:.1f}")


def skew():
    table = Table("skew", "Likelihood", "Held-out log density", "Lower ends below zero")
    for kind in ("gaussian", "lognormal"):
        found = []
        for split in problems.real_splits("jura"):
            fit = fitted(split.X, split.Y, kind, groups=split.groups)
            lower = fit.predict_interval(split.X_test)[0]
            found.append([fit.log_predictive(split.X_test, split.Y_test), (lower < 0).mean()])
        table.add(kind, *(f"{value:.3f}" for value in np.mean(found, 0)))


def new_task(old, X, y, X_test, truth, y_test):
    """Ridge's squared error against the truth, transfer's, and its intervals' coverage."""
    new = old.transfer(X, y)
    guesses = RidgeCV(np.logspace(-2, 5, 29)).fit(X, y).predict(X_test), new.predict(X_test)
    lower, upper = new.predict_interval(X_test)
    return *(np.mean((guess - truth) ** 2) for guess in guesses), np.mean(
        (lower <= y_test) & (y_test <= upper)
    )


def transfer():
    """Nine old tasks of 200 rows and 100 features, and a new one with 15."""
    found = {"related": [], "unrelated": []}
    for seed in range(30):
        data, other = (simulate(215, 100, 10, 8, r_squared=0.7, seed=s) for s in (seed, 100 + seed))
        old = fitted(data.X[:200], data.Y[:200, :9])
        for name, own in [("related", data), ("unrelated", other)]:
            truth = own.X_test @ own.coef[9]
            found[name].append(
                new_task(old, own.X[200:], own.Y[200:, 9], own.X_test, truth, own.Y_test[:, 9])
            )
    table = Table("transfer", "New task", "Error ÷ ridge's", "Coverage")
    for name, rows in found.items():
        table.add(name, *ratios(np.array(rows)[:, :2]), f"{np.mean(rows, 0)[2]:.1%}")


def school():
    """A hundred old schools; each of the other 39 gives 15 pupils, and is tested on the rest."""
    with np.load(problems.data_path("school")) as file:
        X, Y, task = file["X"].astype(float), file["Y"], file["task"]
    rng, found = np.random.default_rng(0), []
    schools = rng.permutation(Y.shape[1])
    is_old = np.isin(task, schools[:100])
    old = fitted(X[is_old], Y[np.ix_(is_old, schools[:100])])
    for p in schools[100:]:
        few, rest = np.split(rng.permutation(np.flatnonzero(task == p)), [15])
        found.append(new_task(old, X[few], Y[few, p], X[rest], Y[rest, p], Y[rest, p]))
    (ratio,), coverage = ratios(np.array(found)[:, :2]), np.mean(found, 0)[2]
    table = Table("transfer", "New task", "Error ÷ ridge's", "Coverage")
    table.add("schools", ratio, f"{coverage:.1%}")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (outliers, censoring, counts, beetle, skew, transfer, school)
    }
    warnings.filterwarnings("ignore", "(Feature|Target) .* (has values over|varies up to)")
    warnings.simplefilter("ignore", RuntimeWarning)  # the peer's, on a fold of zeros
    for name in sys.argv[1:] or parts:
        parts[name]()
