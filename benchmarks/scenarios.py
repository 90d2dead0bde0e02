"""Simulated data with a known truth, for any combination of the package's options."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sbmtl import likelihoods

N_TASKS = 4
N_TEST_ROWS = 400
SHAPES = {"tall": (400, 20), "wide": (200, 240), "screened": (300, 400)}

# The standardised effects of three features: on all tasks, on two, and on one.
EFFECTS = {2: [0.6, -0.6, 0.6, 0.6], 9: [0.0, 0.8, -0.8, 0.0], 16: [0.0, 0.0, 0.0, 1.0]}

COUNTS = ("poisson", "negative_binomial")
MIXTURE = ("gaussian", "probit", "ordinal", "lognormal")
DETECTION_LIMIT = -0.5
N_SUBJECTS = 20
SUBJECTS_PER_SITE = 4


class Scenario(NamedTuple):
    """One value of each option."""

    likelihood: str = "gaussian"
    shape: str = "tall"
    features: str = "independent"
    targets: str = "complete"
    noise: str = "independent"
    rows: str = "plain"
    extra: str = "none"
    method: str = "auto"

    @property
    def name(self):
        return "-".join(self)

    @property
    def task_likelihoods(self):
        return MIXTURE if self.likelihood == "mixture" else (self.likelihood,) * N_TASKS


class Simulation(NamedTuple):
    X: Any
    Y: pd.DataFrame
    X_test: Any
    Y_test: pd.DataFrame
    sample_weight: np.ndarray | None
    options: dict  # of the estimator
    features: np.ndarray  # the training rows' numeric features, with no missing values
    causes: dict[int, list[str]]  # by position among those, the names that stand for each cause
    harmless: set[str]  # the features that have no effect of their own but may be selected
    explained: np.ndarray  # the proportion of each task's latent variance that the features explain


def _draw_features(kind, n_rows, n_features, rng):
    values = rng.normal(size=(n_rows, n_features))
    if kind == "correlated":
        for j in range(1, n_features):
            values[:, j] = 0.8 * values[:, j - 1] + 0.6 * values[:, j]
    frequency = {"binary": 0.4, "rare": 0.06, "sparse": 0.25}.get(kind)
    if frequency is None:
        return values
    is_present = rng.random(values.shape) < frequency
    return is_present * (1 + 0.3 * values if kind == "sparse" else 1.0)


def _observe(likelihood, signal, noise, shared_noise, exposure, rng):
    """Draw one target, from its linear predictor and standard normal noise."""
    latent = signal + noise
    match likelihood:
        case "gaussian":
            return 10 + 3 * latent
        case "probit":
            return 1.0 * (latent > 0.3)
        case "student_t":
            return signal + shared_noise + rng.standard_t(4, len(signal))
        case "lognormal":
            return np.exp(latent / 2)
        case "ordinal":
            return 1.0 * np.digitize(latent, [-1.0, 0.0, 1.2])
        case "censored":
            return np.maximum(latent, DETECTION_LIMIT)
        case "categorical":
            utilities = np.outer(signal + shared_noise, [-1, 0, 1])
            utilities += rng.normal(size=utilities.shape)
            return np.array(["a", "b", "c"], object)[utilities.argmax(1)]
    rate = exposure * np.exp(1.5 + (signal + shared_noise) / 2)
    if likelihood == "negative_binomial":
        rate = rate * rng.gamma(4, 1 / 4, len(rate))
    return 1.0 * rng.poisson(rate)


def _declared(likelihood):
    return likelihoods.Censored(lower=DETECTION_LIMIT) if likelihood == "censored" else likelihood


def simulate(scenario, seed, shape=None):
    """Draw the training and test rows of a scenario, and the options that declare it."""
    rng = np.random.default_rng(seed)
    n_train, n_features = shape or SHAPES[scenario.shape]
    n_rows = n_train + N_TEST_ROWS
    features = _draw_features(scenario.features, n_rows, n_features, rng)
    X = pd.DataFrame(features).add_prefix("x")
    standardized = (features - features.mean(0)) / features.std(0)
    signal = standardized[:, list(EFFECTS)] @ np.array(list(EFFECTS.values()))
    causes, harmless = {j: [f"x{j}"] for j in EFFECTS}, set()
    options = {"likelihood": list(map(_declared, scenario.task_likelihoods))}

    if scenario.features == "category":
        level = rng.integers(3, size=n_rows)
        X["colour"] = np.array(["blue", "green", "red"])[level]
        signal += np.outer(level - 1, [0.5, 0.5, 0.0, 0.0])
        harmless |= {"colour=blue", "colour=green", "colour=red"}
    if scenario.extra == "smooth":
        X["dose"] = rng.uniform(-2, 2, n_rows)
        signal += np.outer(np.cos(1.5 * X["dose"]), [0.8, 0.8, 0.0, 0.0])
        options["smooth"] = True
        harmless.add("dose")
    known = np.zeros_like(signal)
    if scenario.extra == "covariates":
        X["age"] = 50 + 10 * (0.5 * standardized[:, 0] + 0.87 * rng.normal(size=n_rows))
        known += np.outer((X["age"] - 50) / 10, [0.5, -0.5, 0.5, 0.0])
        options["covariates"] = ["age"]
        harmless.add("age")
    exposure = 1.0
    if scenario.extra == "exposure":
        X["days"] = exposure = rng.uniform(0.3, 3, n_rows)
        options["exposure"] = "days"
    if scenario.rows in ("subjects", "nested"):
        X["subject"] = subject = np.arange(n_rows) % N_SUBJECTS
        known += rng.normal(0, 0.6, (N_SUBJECTS, N_TASKS))[subject]
        options["random_effects"] = ["subject"]
    if scenario.rows == "nested":
        X["site"] = site = subject // SUBJECTS_PER_SITE
        known += rng.normal(0, 0.5, (site.max() + 1, N_TASKS))[site]
        options["random_effects"] = ["subject", "site"]
    if scenario.features == "groups":
        options["groups"] = [f"g{j // 2}" for j in range(n_features)] + list(X)[n_features:]
        harmless |= {f"x{j ^ 1}" for j in EFFECTS}

    correlation = 0.5 if scenario.noise == "shared" else 0.0
    shared_noise = np.sqrt(correlation) * rng.normal(size=n_rows)
    noise = shared_noise[:, None] + np.sqrt(1 - correlation) * rng.normal(size=signal.shape)
    Y = pd.DataFrame(
        {
            f"y{p}": _observe(
                kind, (signal + known)[:, p], noise[:, p], shared_noise, exposure, rng
            )
            for p, kind in enumerate(scenario.task_likelihoods)
        }
    )
    explained = signal[:n_train].var(0) / (signal[:n_train].var(0) + known[:n_train].var(0) + 1)

    X_train, Y_train = X[:n_train].copy(), Y[:n_train]
    if scenario.targets == "missing":
        Y_train = Y_train.mask(rng.random(Y_train.shape) < 0.3)
    if scenario.extra == "missing_features":
        is_missing = rng.random((n_train, n_features)) < 0.03
        X_train.iloc[:, :n_features] = np.where(is_missing, np.nan, features[:n_train])
        options["impute"] = True
    rows = np.arange(n_train)
    if scenario.rows == "bootstrap":
        rows = rng.choice(n_train, n_train)
    X_train, Y_train = (table.iloc[rows].reset_index(drop=True) for table in (X_train, Y_train))
    X_test, Y_test = X[n_train:], Y[n_train:]
    if scenario.features == "sparse":
        options = _by_position(options, list(X))
        harmless = {f"x{list(X).index(name)}" for name in harmless}
        X_train, X_test = (sparse.csr_array(table.to_numpy(float)) for table in (X_train, X_test))
    return Simulation(
        X=X_train,
        Y=Y_train,
        X_test=X_test,
        Y_test=Y_test,
        sample_weight=rng.lognormal(1, 0.5, n_train) if scenario.rows == "weights" else None,
        options=options,
        features=features[rows],
        causes=causes,
        harmless=harmless,
        explained=explained,
    )


def _by_position(options, columns):
    """A sparse matrix has no column names."""
    positional = dict(options)
    for option in ("covariates", "random_effects"):
        if option in options:
            positional[option] = [columns.index(name) for name in options[option]]
    if "exposure" in options:
        positional["exposure"] = columns.index(options["exposure"])
    return positional
