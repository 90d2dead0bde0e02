"""Measure random effects, and the check of the residuals.

    python benchmarks/terms.py [PART ...]

The parts are many, subjects, elimination and check.
"""

import sys
import time
import warnings
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from isolation import peak_gigabytes_with_parent
from tables import Table

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate
from sbmtl.inference import pipeline
from sbmtl.inference.choose_terms import many_levels

# Some features are constant within a subject, and the others vary between its visits.
N_SUBJECT_FEATURES = 20
N_VISIT_FEATURES = 4
# The first feature of each kind has these effects on the tasks.
SUBJECT_FEATURE_EFFECTS = [0.6, -0.6, 0.6]
VISIT_FEATURE_EFFECTS = [0.3, 0.3, -0.3]
N_TASKS = 3
# A subject's random effects are standard normal values times one of these matrices.
RANDOM_EFFECT_ROOTS = {
    "alike": np.eye(N_TASKS),
    "unequal": np.diag([0.2, 0.7, 2]),
    "shared by the tasks": 1 / N_TASKS**0.5 + 0.2 * np.eye(N_TASKS),
}
# Each case has its kind of random effects, and its likelihood.
RANDOM_EFFECT_CASES = [
    ("alike", "gaussian"),
    ("unequal", "gaussian"),
    ("shared by the tasks", "gaussian"),
    ("alike", "probit"),
    ("alike", "poisson"),
]
RANDOM_EFFECT_SEEDS = range(100, 300)
ELIMINATION_SEEDS = range(10, 13)


class ResidualCase(NamedTuple):
    """A simulation on which the check of the residuals is tried."""

    shape: tuple[int, int, int, int]
    n_seeds: int
    has_labels: bool = False


RESIDUAL_CASES = [
    ResidualCase((60, 20, 3, 3), n_seeds=200),
    ResidualCase((300, 10, 1, 3), n_seeds=200),
    ResidualCase((100, 500, 5, 10), n_seeds=100),
    ResidualCase((5000, 100, 10, 10), n_seeds=40),
    ResidualCase((500, 5000, 20, 20), n_seeds=5),
    ResidualCase((300, 30, 5, 5), n_seeds=100, has_labels=True),
]


def fit(X: Any, Y: np.ndarray, **options: Any) -> SparseMultiTaskRegressor:
    return SparseMultiTaskRegressor(**options).fit(X, Y)


class Visits(NamedTuple):
    """Simulated visits of subjects, with a row for each visit."""

    X: pd.DataFrame  # the numeric features, and then the column "subject"
    Y: np.ndarray
    is_null: np.ndarray  # for each numeric feature, whether it has no effect


def simulate_visits(
    seed: int,
    n_subjects: int,
    random_effects: str = "alike",
    likelihood: str = "gaussian",
    min_visits: int = 2,
    max_visits: int = 8,
) -> Visits:
    """Simulate targets that depend on one feature of the subject, and on one of the visit."""
    rng = np.random.default_rng(seed)
    n_visits = rng.integers(min_visits, max_visits + 1, n_subjects)
    subject = np.repeat(np.arange(n_subjects), n_visits)
    subject_features = rng.normal(size=(n_subjects, N_SUBJECT_FEATURES))
    visit_features = rng.normal(size=(len(subject), N_VISIT_FEATURES))
    features = np.hstack([subject_features[subject], visit_features])

    W = np.zeros((N_TASKS, features.shape[1]))
    W[:, 0] = SUBJECT_FEATURE_EFFECTS
    W[:, N_SUBJECT_FEATURES] = VISIT_FEATURE_EFFECTS
    subject_effects = rng.normal(size=(n_subjects, N_TASKS)) @ RANDOM_EFFECT_ROOTS[random_effects]
    predictor = features @ W.T + subject_effects[subject]
    if likelihood == "poisson":
        Y = rng.poisson(np.exp(predictor))
    else:
        latent = predictor + rng.normal(size=predictor.shape)
        Y = latent > 0 if likelihood == "probit" else latent

    X = pd.DataFrame(features).add_prefix("x").assign(subject=subject)
    return Visits(X, Y, is_null=~W.any(0))


def random_effects_of_subjects() -> None:
    """Check the interval of the subjects' active feature, and count the false selections."""
    columns = ("Subjects' effects", "Likelihood", "Coverage", "False", "Without the term")
    table = Table("random-effects", *columns, n_keys=2)
    true_weights = np.array(SUBJECT_FEATURE_EFFECTS)
    for random_effects, likelihood in RANDOM_EFFECT_CASES:
        is_covered = []
        n_false_with_term = 0
        n_false_without_term = 0
        for seed in RANDOM_EFFECT_SEEDS:
            X, Y, is_null = simulate_visits(
                seed, n_subjects=100, random_effects=random_effects, likelihood=likelihood
            )
            with_term = fit(X, Y, likelihood=likelihood, random_effects="subject")
            without_term = fit(X.drop(columns="subject"), Y, likelihood=likelihood)
            weights = with_term.summary("weight").query("feature == 'x0'")
            is_covered.append((weights["lower"] < true_weights) & (true_weights < weights["upper"]))
            n_false_with_term += with_term.support_[is_null].sum()
            n_false_without_term += without_term.support_[is_null].sum()
        coverage = f"{np.mean(is_covered):.1%}"
        table.add(random_effects, likelihood, coverage, n_false_with_term, n_false_without_term)


def elimination() -> None:
    """Compare fits that eliminate the levels with fits that have a column for each level."""
    columns = ("Distance of the means", "Ratio of standard deviations", "Ratio of times")
    table = Table("elimination", "Subjects' effects", "Likelihood", *columns, n_keys=2)
    for random_effects, likelihood in RANDOM_EFFECT_CASES:
        distances, ratios, seconds = [], [], np.zeros(2)
        for seed in ELIMINATION_SEEDS:
            X, Y, is_null = simulate_visits(seed, 600, random_effects, likelihood)
            fits = []
            for side, min_reduction in enumerate([np.inf, 1]):
                start = time.perf_counter()
                with mock.patch.object(many_levels, "MIN_REDUCTION", min_reduction):
                    fits.append(fit(X, Y, likelihood=likelihood, random_effects="subject"))
                seconds[side] += time.perf_counter() - start
            means = [each.coef_[:, np.flatnonzero(~is_null)] for each in fits]
            stds = [each.coef_std_[:, np.flatnonzero(~is_null)] for each in fits]
            distances.append(np.abs(means[1] - means[0]) / stds[0])
            ratios.append(stds[1] / stds[0])
        ratio_range = f"{np.min(ratios):.2f} to {np.max(ratios):.2f}"
        cells = (f"{np.mean(distances):.2f}", ratio_range, f"{seconds[1] / seconds[0]:.2f}")
        table.add(random_effects, likelihood, *cells)


def many_subjects() -> None:
    """Measure the time and memory of a random effect that has 10,000 levels."""
    visits = simulate_visits(seed=0, n_subjects=10_000, min_visits=5, max_visits=5)
    start = time.perf_counter()
    fit(visits.X, visits.Y, random_effects="subject")
    seconds = time.perf_counter() - start
    peak = peak_gigabytes_with_parent()
    table = Table("many-subjects", "Shape", "Subjects", "Seconds", "Peak GB")
    table.add("50,000×24×3", "10,000", f"{seconds:.0f}", f"{peak:.2f}")


def try_residual_check(case: ResidualCase) -> tuple[int, float]:
    """Count the fits in which the check gives a notice, and give the proportion of time it adds."""
    check_residuals = pipeline.check_residuals
    check_seconds = 0.0
    n_alarms = 0

    def timed_check(*arguments: Any) -> list[str]:
        nonlocal check_seconds, n_alarms
        start = time.perf_counter()
        notices = check_residuals(*arguments)
        check_seconds += time.perf_counter() - start
        if notices:
            n_alarms += 1
        return notices

    total_seconds = 0.0
    with mock.patch.object(pipeline, "check_residuals", timed_check):
        for seed in range(case.n_seeds):
            noise_correlation = 0.5 if seed % 2 else 0.0
            data = simulate(
                *case.shape, seed=seed, labels=case.has_labels, noise_correlation=noise_correlation
            )
            start = time.perf_counter()
            fit(data.X, data.Y, likelihood="probit" if case.has_labels else "gaussian")
            total_seconds += time.perf_counter() - start
    return n_alarms, check_seconds / (total_seconds - check_seconds)


def residual_check() -> None:
    """Try the check of the residuals on data that the model fits, where every notice is false."""
    table = Table("residual-check", "Data", "False alarms", "Time added")
    for case in RESIDUAL_CASES:
        n_alarms, time_added = try_residual_check(case)
        name = "×".join(f"{size:,}" for size in case.shape[:3])
        if case.has_labels:
            name += " labels"
        table.add(name, f"{n_alarms} of {case.n_seeds}", f"{time_added:.0%}")


# "many" comes first, or must be run by itself, because the peak memory is that of the process.
PARTS = {
    "many": many_subjects,
    "subjects": random_effects_of_subjects,
    "elimination": elimination,
    "check": residual_check,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
