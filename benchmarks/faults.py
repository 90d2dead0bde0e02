"""This module judges a fit to a simulated scenario as a user would judge it.

A *fault* is a phrase that says what is wrong. Each ``check_`` function yields those that it finds.
A *null* feature is one that a fit has no reason to select.
"""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from leaks import leaked_correlation
from scenarios import EFFECTS, Scenario, Simulation
from scipy import sparse, stats

import sbmtl
from sbmtl import Posterior

# A cause must be found if its own rank correlations with its targets are this unlikely by chance.
DETECTABLE_P_VALUE = 1e-9
MAX_FALSE_SELECTIONS = 2

INTERVAL_PROBABILITY = 0.9
# With 1,600 test values and a noise learnt from 100 rows, coverage has a standard error of 0.02.
MIN_COVERAGE = 0.82

# The likelihoods whose latent variable has standard normal noise, so that its variance is known.
LATENT_NORMAL_LIKELIHOODS = {"gaussian", "probit", "lognormal", "ordinal", "censored"}
# From 100 rows, one task's explained variance has a standard error of 0.07, and four tasks' 0.04.
MAX_EXPLAINED_VARIANCE_ERROR = 0.15

# The mean of this many draws must be within one posterior standard deviation of ``coef``.
N_DRAWS = 200
# Two outputs may also differ by this much, in case that standard deviation is zero.
ROUNDING_TOLERANCE = 1e-9

# Saving may move predictions by this root mean square, in standard deviations of the target.
MAX_SAVED_DIFFERENCE = 0.03
# A saved model gives away the products of its features if ``leaked_correlation`` is above this.
MAX_LEAKED_CORRELATION = 0.6

# The model fits every scenario, so each of these notices is false.
NOTICES_OF_MISFIT = re.compile("is curved|interact|is unequal|are skewed")
# Saving rightly warns that small levels are left out, and so does predicting from the saved model.
EXPECTED_WARNINGS = re.compile("that have few rows|that had few rows")
# A fault quotes this many characters of a notice or a warning.
MAX_QUOTED_LENGTH = 60


def _numeric_targets(Y: pd.DataFrame, posterior: Posterior) -> np.ndarray:
    """Give a column for each of the posterior's tasks, with an indicator for each class."""
    return pd.get_dummies(Y, prefix_sep="=", dtype=float)[posterior.task_names].to_numpy()


def check_notices(posterior: Posterior, scenario: Scenario) -> Iterator[str]:
    for notice in posterior.notices:
        is_true = scenario.extra == "interacting" and "interact" in notice
        if NOTICES_OF_MISFIT.search(notice) and not is_true:
            yield f"notice: {notice[:MAX_QUOTED_LENGTH]}"


def check_warnings(caught: list[warnings.WarningMessage]) -> Iterator[str]:
    for warning in caught:
        text = str(warning.message)
        is_for_users = issubclass(warning.category, UserWarning | RuntimeWarning)
        if is_for_users and not EXPECTED_WARNINGS.search(text):
            yield f"warning: {text[:MAX_QUOTED_LENGTH]}"


def check_route(posterior: Posterior, scenario: Scenario) -> Iterator[str]:
    """Check that the fit used screening if, and only if, the scenario asks for it."""
    was_screened = any("with screening" in notice for notice in posterior.notices)
    if was_screened != (scenario.shape == "screened"):
        yield "takes another route"


def _is_detectable(data: Simulation, cause: int) -> bool:
    """Test one cause against the ranks of the targets that it affects, counting each row once."""
    is_distinct = ~pd.concat([pd.DataFrame(data.features), data.Y], axis=1).duplicated()
    affected_tasks = np.flatnonzero(EFFECTS[cause])
    chi_squared = 0.0
    for task in affected_tasks:
        target = data.Y.iloc[:, task]
        is_used = is_distinct & target.notna()
        values = data.features[is_used, cause]
        if np.ptp(values):  # A rare feature can be zero in all the rows that are used.
            chi_squared += len(values) * np.corrcoef(values, target[is_used].rank())[0, 1] ** 2
    return stats.chi2.sf(chi_squared, len(affected_tasks)) < DETECTABLE_P_VALUE


def selected_features(posterior: Posterior) -> set[str]:
    return set(np.array(posterior.feature_names)[posterior.support()])


def null_features(posterior: Posterior, data: Simulation) -> set[str]:
    causes = {f"x{cause}" for cause in EFFECTS}
    return set(posterior.feature_names) - causes - data.acceptable_selections


def _features_in_signals(posterior: Posterior) -> set[str]:
    return set().union(*posterior.signals()["features"])


def check_selection(posterior: Posterior, data: Simulation) -> Iterator[str]:
    """Check that each detectable cause is selected or in a credible set, and few null features."""
    selected = selected_features(posterior)
    reported = selected | _features_in_signals(posterior)
    for cause in EFFECTS:
        if _is_detectable(data, cause) and f"x{cause}" not in reported:
            yield "misses a cause"
    n_false = len(selected & null_features(posterior, data))
    if n_false > MAX_FALSE_SELECTIONS:
        yield f"selects {n_false} null features"


def check_prediction(posterior: Posterior, data: Simulation) -> Iterator[str]:
    """Check that the fit has a lower absolute error than the mean of the test rows has."""
    observed = _numeric_targets(data.Y_test, posterior)
    errors = np.abs(observed - posterior.predict(data.X_test)).mean(0)
    errors_of_mean = np.abs(observed - observed.mean(0)).mean(0)
    is_better = (errors / errors_of_mean).mean() < 1  # False if a prediction is NaN
    if not is_better:
        yield "predicts worse than the mean"


def interval_coverage(posterior: Posterior, data: Simulation) -> float:
    """Give the proportion of test values in their intervals, or NaN if every task is binary."""
    observed = _numeric_targets(data.Y_test, posterior)
    has_interval = np.array([set(column) != {0, 1} for column in observed.T])
    if not has_interval.any():
        return np.nan
    lower, upper = posterior.predict_interval(data.X_test, INTERVAL_PROBABILITY)
    is_covered = (lower <= observed) & (observed <= upper)
    return is_covered[:, has_interval].mean()


def check_coverage(coverage: float) -> Iterator[str]:
    if coverage < MIN_COVERAGE:
        yield f"{INTERVAL_PROBABILITY:.0%} intervals cover {coverage:.0%}"


def check_explained_variance(
    posterior: Posterior, data: Simulation, scenario: Scenario
) -> Iterator[str]:
    """Check the mean explained variance of the tasks, where its true value is known."""
    if not LATENT_NORMAL_LIKELIHOODS.issuperset(scenario.task_likelihoods):
        return
    estimate = posterior.explained_variance()[["selected", "background"]].sum(axis=1).mean()
    truth = data.explained_variance.mean()
    if abs(estimate - truth) > MAX_EXPLAINED_VARIANCE_ERROR:
        yield f"explains {estimate:.2f} of the variance, for a true {truth:.2f}"


def check_summary(posterior: Posterior) -> Iterator[str]:
    summary = posterior.summary().loc[posterior.feature_names]
    if (summary["selected"] != posterior.support()).any():
        yield "summary() disagrees with support()"
    if set(summary.index[summary["signal"].notna()]) != _features_in_signals(posterior):
        yield "summary() disagrees with signals()"


def check_reference(posterior: Posterior) -> Iterator[str]:
    """Check that the summary against a reference level has the differences of the weights."""
    names = posterior.feature_names
    if "colour=red" not in names:
        return
    summary = posterior.summary("weight", reference={"colour": "blue"})
    contrasts = summary.loc[summary["feature"] == "colour=red", "coef"].to_numpy()
    red, blue = (posterior.coef[:, names.index(f"colour={level}")] for level in ("red", "blue"))
    if not np.allclose(contrasts, red - blue):
        yield "summary(reference=) disagrees with coef"


def check_first_cause(posterior: Posterior, data: Simulation, folder: Path) -> Iterator[str]:
    """Check that the draws, the effect and the report show the cause that acts on every task."""
    cause = next(iter(EFFECTS))
    name = f"x{cause}"
    coef = posterior.coef[:, cause]
    std = posterior.coef_std[:, cause]

    draws = posterior.to_arviz(draws=N_DRAWS)["posterior"]["W"].sel(feature=name)
    if (np.abs(draws.mean(("chain", "draw")) - coef) > std + ROUNDING_TOLERANCE).any():
        yield "to_arviz() disagrees with coef"

    curves = posterior.effect(name).groupby("task", sort=False)
    slopes = np.array([np.polyfit(curve["value"], curve["effect"], 1)[0] for _, curve in curves])
    if (np.abs(slopes - coef) > 2 * std + ROUNDING_TOLERANCE).any():
        yield "effect() disagrees with coef"

    sbmtl.plots.plot_weights(posterior, features=[name])
    sbmtl.write_report(posterior, folder / "report.html", data.X_test, data.Y_test)
    plt.close("all")
    if name not in (folder / "report.html").read_text("utf-8"):
        yield "the report lacks a cause"


def _test_rows_of_new_subjects(data: Simulation) -> pd.DataFrame | np.ndarray:
    """Give the test rows, without the levels of their random effects."""
    columns = [getattr(entry, "column", entry) for entry in data.options.get("random_effects", [])]
    if not sparse.issparse(data.X_test):
        return data.X_test.drop(columns=columns)
    X = data.X_test.toarray()
    X[:, columns] = np.nan
    return X


def check_saving(posterior: Posterior, data: Simulation, folder: Path) -> Iterator[str]:
    """Check that a saved model gives the same results, and does not give away its features."""
    path = folder / "model.nc"
    posterior.save(path)
    loaded = sbmtl.load(path)

    # A small level is not saved, so only new levels must be predicted alike.
    X = _test_rows_of_new_subjects(data)
    target_std = _numeric_targets(data.Y_test, loaded).std(0)
    differences = (loaded.predict(X) - posterior.predict(X)) / target_std
    if np.sqrt((differences**2).mean(0)).max() > MAX_SAVED_DIFFERENCE:
        yield "predicts otherwise once saved"
    if not loaded.summary().equals(posterior.summary()):
        yield "has another summary once saved"
    if leaked_correlation(path, data.features) > MAX_LEAKED_CORRELATION:
        yield "saves the products of its features"
