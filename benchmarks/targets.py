"""Measure the likelihoods that are not Gaussian, and the transfer to new tasks that have few rows.

    SBMTL_DATA=DIR python benchmarks/targets.py [PART ...]

The parts are outliers, censoring, counts, beetle, skew, transfer and school.
"""

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
import problems
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn.linear_model import PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler
from standard_errors import ratio_and_error
from tables import Table

from sbmtl import Posterior, SparseMultiTaskRegressor
from sbmtl.datasets import simulate
from sbmtl.likelihoods import Censored

# Each simulation has its numbers of rows, features, tasks and active features.
SHAPES = [(200, 50, 4, 5), (100, 300, 5, 6)]
R_SQUARED = 0.7

OUTLIER_PROPORTION = 0.02
# An outlier is moved by between these numbers of standard deviations of the noise.
MIN_OUTLIER_SHIFT = 20
MAX_OUTLIER_SHIFT = 100
# This proportion of each target is below its limit of detection, and is reported as that limit.
CENSORED_PROPORTION = 1 / 3

POISSON_PENALTIES = np.logspace(-4, 4, 17)
# On the beetles, Poisson regression is very slow at smaller penalties than these.
BEETLE_POISSON_PENALTIES = np.logspace(-1, 3, 5)
MAX_POISSON_ITERATIONS = 1000
# Predicted rates are raised to this, so that every count has a finite log probability.
MIN_POISSON_RATE = 1e-12
# The size of a negative binomial without features is sought between these logarithms.
LOG_SIZE_BOUNDS = (-7, 9)

N_NEW_TASK_ROWS = 15
RIDGE_PENALTIES = np.logspace(-2, 5, 29)
N_OLD_ROWS = 200
N_OLD_TASKS = 9
N_TRANSFER_SEEDS = 30
# An unrelated task comes from the simulation whose seed is greater by this much.
UNRELATED_SEED_OFFSET = 100
# The other 39 schools are the new tasks.
N_OLD_SCHOOLS = 100


def fit(X: np.ndarray, Y: np.ndarray, likelihood: Any = "gaussian", **options: Any) -> Posterior:
    """Fit the regressor with this likelihood."""
    return SparseMultiTaskRegressor(likelihood=likelihood, **options).fit(X, Y).posterior_


def add_ratios_to_clean_fit(
    table: Table, shape: tuple[int, ...], errors_by_seed: list[list[float]]
) -> None:
    """Add a row of mean errors, each divided by that of the first fit, which had clean data."""
    clean_errors, *later_errors = np.transpose(errors_by_seed)
    name = "×".join(map(str, shape[:3]))
    table.add(name, *(ratio_and_error(errors, clean_errors) for errors in later_errors))


def with_outliers(Y: np.ndarray, seed: int) -> np.ndarray:
    """Move a few of the targets far up or down."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], Y.shape)
    shifts = signs * rng.uniform(MIN_OUTLIER_SHIFT, MAX_OUTLIER_SHIFT, Y.shape)
    is_outlier = rng.random(Y.shape) < OUTLIER_PROPORTION
    return np.where(is_outlier, Y + shifts, Y)


def outliers() -> None:
    """Compare the errors of Student-t and Gaussian fits, with and without outliers."""
    table = Table("outliers", "Shape", "Student-t", "Student-t, clean", "Gaussian")
    for shape in SHAPES:
        errors_by_seed = []
        for seed in range(problems.N_SEEDS):
            data = simulate(*shape, r_squared=R_SQUARED, seed=seed)
            corrupted = with_outliers(data.Y, seed)
            posteriors = [
                fit(data.X, data.Y, "gaussian"),
                fit(data.X, corrupted, "student_t"),
                fit(data.X, data.Y, "student_t"),
                fit(data.X, corrupted, "gaussian"),
            ]
            errors = [data.signal_error(posterior.predict(data.X_test)) for posterior in posteriors]
            errors_by_seed.append(errors)
        add_ratios_to_clean_fit(table, shape, errors_by_seed)


def censoring() -> None:
    """Compare the errors of the weights under ``Censored``, and with the limits taken as values."""
    table = Table("censoring", "Shape", "Censored", "Gaussian on the limits")
    for shape in SHAPES:
        errors_by_seed = []
        for seed in range(problems.N_SEEDS):
            data = simulate(*shape, r_squared=R_SQUARED, seed=seed)
            limits = np.quantile(data.Y, CENSORED_PROPORTION, axis=0)
            reported = np.maximum(data.Y, limits)
            posteriors = [
                fit(data.X, data.Y, "gaussian"),
                fit(data.X, reported, [Censored(lower=limit) for limit in limits]),
                fit(data.X, reported, "gaussian"),
            ]
            errors = [np.sum((posterior.coef - data.coef) ** 2) for posterior in posteriors]
            errors_by_seed.append(errors)
        add_ratios_to_clean_fit(table, shape, errors_by_seed)


def poisson_log_probability(estimator: Any, X: np.ndarray, y: np.ndarray) -> float:
    """Give the mean log probability of counts under the rates that an estimator predicts."""
    return stats.poisson.logpmf(y, estimator.predict(X).clip(MIN_POISSON_RATE)).mean()


def poisson_regression_score(split: problems.Split, penalties: np.ndarray) -> float:
    """Give the held-out log probability of a cross-validated Poisson regression for each task."""
    scaler = StandardScaler().fit(split.X)
    X = scaler.transform(split.X)
    X_test = scaler.transform(split.X_test)
    scores = []
    for y, y_test in zip(split.Y.T, split.Y_test.T, strict=True):
        search = GridSearchCV(
            PoissonRegressor(max_iter=MAX_POISSON_ITERATIONS),
            {"alpha": penalties},
            scoring=poisson_log_probability,
        )
        search.fit(X, y)
        scores.append(poisson_log_probability(search, X_test, y_test))
    return np.mean(scores)


def real_counts() -> None:
    """Compare the held-out log probabilities of the two count likelihoods with the peer's."""
    likelihoods = ("negative_binomial", "poisson")
    table = Table("counts", "Data", *likelihoods, "Poisson regression", "Converged")
    for name in ("sf2", "scpf"):
        scores_by_split = []
        has_converged = []
        for split in problems.real_splits(name):
            scores = []
            for likelihood in likelihoods:
                posterior = fit(split.X, split.Y, likelihood, groups=split.groups)
                scores.append(posterior.log_predictive(split.X_test, split.Y_test))
                has_converged.append(posterior.converged)
            scores.append(poisson_regression_score(split, POISSON_PENALTIES))
            scores_by_split.append(scores)
        cells = [f"{score:.3f}" for score in np.mean(scores_by_split, axis=0)]
        table.add(name, *cells, f"{sum(has_converged)} of {len(has_converged)}")


def featureless_log_probabilities(y: np.ndarray, y_test: np.ndarray) -> np.ndarray:
    """Give one task's held-out log probabilities under a negative binomial with no features.

    Its size is fitted by maximum likelihood. Its mean has half a count added, and so is never zero.
    """
    mean = (y.sum() + 0.5) / len(y)

    def log_probabilities(log_size: float, counts: np.ndarray) -> np.ndarray:
        size = np.exp(log_size)
        return stats.nbinom.logpmf(counts, size, 1 / (1 + mean / size))

    def negative_log_likelihood(log_size: float) -> float:
        return -log_probabilities(log_size, y).sum()

    best_log_size = minimize_scalar(negative_log_likelihood, bounds=LOG_SIZE_BOUNDS).x
    return log_probabilities(best_log_size, y_test)


def beetle_counts() -> None:
    """Compare held-out log probabilities over five folds of 87 sites, with 68 species."""
    with np.load(problems.data_path("beetle")) as file:
        X = file["X"].astype(float)
        Y = file["Y"].astype(float)
    scores_by_fold = []
    largest_ratio = 0
    for training, test in KFold(5, shuffle=True, random_state=0).split(X):
        split = problems.Split(X[training], Y[training], X[test], Y[test], groups=None)
        posterior = fit(split.X, split.Y, "negative_binomial")
        featureless = [
            featureless_log_probabilities(y, y_test)
            for y, y_test in zip(split.Y.T, split.Y_test.T, strict=True)
        ]
        scores_by_fold.append(
            [
                posterior.log_predictive(split.X_test, split.Y_test),
                poisson_regression_score(split, BEETLE_POISSON_PENALTIES),
                np.mean(featureless),
            ]
        )
        ratios_to_largest_count = posterior.predict(split.X_test) / Y.max(0)
        largest_ratio = max(largest_ratio, ratios_to_largest_count.max())

    methods = ("negative_binomial", "Poisson regression", "No features")
    table = Table("beetle", "Data", *methods, "Largest mean ÷ the species' largest count")
    cells = [f"{score:.3f}" for score in np.mean(scores_by_fold, axis=0)]
    table.add("beetle", *cells, f"{largest_ratio:.1f}")


def skewed_targets() -> None:
    """Compare the Gaussian and log-normal likelihoods on jura's concentrations."""
    table = Table("skew", "Likelihood", "Held-out log density", "Lower ends below zero")
    for likelihood in ("gaussian", "lognormal"):
        log_densities = []
        negative_proportions = []
        for split in problems.real_splits("jura"):
            posterior = fit(split.X, split.Y, likelihood, groups=split.groups)
            lower, _ = posterior.predict_interval(split.X_test)
            log_densities.append(posterior.log_predictive(split.X_test, split.Y_test))
            negative_proportions.append((lower < 0).mean())
        table.add(
            likelihood, f"{np.mean(log_densities):.3f}", f"{np.mean(negative_proportions):.3f}"
        )


class NewTask(NamedTuple):
    """The few training rows of a new task, and its test rows."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    truth: np.ndarray  # what the errors are measured against: the signal, or else ``y_test``


class TransferScores(NamedTuple):
    """How well a new task is learnt by ridge regression and by ``transfer``."""

    ridge_error: float
    transfer_error: float
    coverage: float  # of the 95% predictive intervals of ``transfer``


def score_transfer(old_posterior: Posterior, task: NewTask) -> TransferScores:
    """Learn a new task with the help of old tasks, and by ridge regression without them."""
    posterior = old_posterior.transfer(task.X, task.y)
    ridge = RidgeCV(RIDGE_PENALTIES).fit(task.X, task.y)
    lower, upper = posterior.predict_interval(task.X_test)
    return TransferScores(
        ridge_error=np.mean((ridge.predict(task.X_test) - task.truth) ** 2),
        transfer_error=np.mean((posterior.predict(task.X_test) - task.truth) ** 2),
        coverage=np.mean((lower <= task.y_test) & (task.y_test <= upper)),
    )


def tabulate_transfer(rows: dict[str, list[TransferScores]]) -> None:
    table = Table("transfer", "New task", "Error ÷ ridge's", "Coverage")
    for name, scores in rows.items():
        ridge_errors, transfer_errors, coverages = np.transpose(scores)
        table.add(name, ratio_and_error(transfer_errors, ridge_errors), f"{coverages.mean():.1%}")


def simulated_transfer() -> None:
    """Learn the last task of a simulation from its last rows, after the other tasks and rows."""
    shape = (N_OLD_ROWS + N_NEW_TASK_ROWS, 100, N_OLD_TASKS + 1, 8)
    rows = {"related": [], "unrelated": []}
    for seed in range(N_TRANSFER_SEEDS):
        related = simulate(*shape, r_squared=R_SQUARED, seed=seed)
        unrelated = simulate(*shape, r_squared=R_SQUARED, seed=seed + UNRELATED_SEED_OFFSET)
        old_posterior = fit(related.X[:N_OLD_ROWS], related.Y[:N_OLD_ROWS, :N_OLD_TASKS])
        for name, data in [("related", related), ("unrelated", unrelated)]:
            task = NewTask(
                X=data.X[N_OLD_ROWS:],
                y=data.Y[N_OLD_ROWS:, -1],
                X_test=data.X_test,
                y_test=data.Y_test[:, -1],
                truth=data.X_test @ data.coef[-1],
            )
            rows[name].append(score_transfer(old_posterior, task))
    tabulate_transfer(rows)


def transfer_to_schools() -> None:
    """Learn each new school from a few of its pupils, and test it on its other pupils."""
    with np.load(problems.data_path("school")) as file:
        X = file["X"].astype(float)
        Y = file["Y"]
        school_of_pupil = file["task"]
    rng = np.random.default_rng(0)
    old_schools, new_schools = np.split(rng.permutation(Y.shape[1]), [N_OLD_SCHOOLS])
    is_in_old_school = np.isin(school_of_pupil, old_schools)
    old_posterior = fit(X[is_in_old_school], Y[np.ix_(is_in_old_school, old_schools)])

    scores = []
    for school in new_schools:
        pupils = rng.permutation(np.flatnonzero(school_of_pupil == school))
        training, test = np.split(pupils, [N_NEW_TASK_ROWS])
        task = NewTask(
            X=X[training],
            y=Y[training, school],
            X_test=X[test],
            y_test=Y[test, school],
            truth=Y[test, school],
        )
        scores.append(score_transfer(old_posterior, task))
    tabulate_transfer({"schools": scores})


PARTS = {
    "outliers": outliers,
    "censoring": censoring,
    "counts": real_counts,
    "beetle": beetle_counts,
    "skew": skewed_targets,
    "transfer": simulated_transfer,
    "school": transfer_to_schools,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".* (has values over|varies up to)")
    warnings.simplefilter("ignore", RuntimeWarning)  # Poisson regression warns on a fold of zeros.
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
