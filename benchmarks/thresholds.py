"""Fit the same data on both sides of each threshold, by moving the threshold and not the data.

    python benchmarks/thresholds.py

A *rule* changes how a model is fitted when a size or a rate of the data crosses its threshold. The
two fits see the same rows, so they should differ by much less than their sampling error.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scenarios import Scenario, simulate
from tables import Table

import sbmtl

# Predictions may differ by this root mean square, in standard deviations of a fit's own error.
MAX_PREDICTION_DIFFERENCE = 0.5
# Any task's proportion of explained variance may differ by this much.
MAX_EXPLAINED_DIFFERENCE = 0.05
# A feature changes its selection if its inclusion probability moves by more than this.
MAX_PIP_DIFFERENCE = 0.5


class Data(NamedTuple):
    """The rows on which a rule is tried, and the options of the regressor that fits them."""

    X: Any
    Y: Any
    X_test: Any
    options: dict[str, Any]


class Rule(NamedTuple):
    """A threshold, two values for it, and data that lie between those values."""

    attribute: str  # the constant or function that holds the rule, within ``sbmtl.inference``
    below: Any  # a value of it that puts the data below the threshold
    above: Any  # a value of it that puts the data above the threshold
    make_data: Callable[[], Data]


class Comparison(NamedTuple):
    """How the fits on the two sides of a threshold differ."""

    faults: list[str]
    time_ratio: float  # the time above the threshold, divided by the time below it


def from_scenario(size: tuple[int, int] | None = None, **choices: str) -> Callable[[], Data]:
    """Return a function that simulates a scenario, with ``size`` rows and features if given."""
    scenario = Scenario(**choices)

    def make_data() -> Data:
        simulation = simulate(scenario, seed=0, shape=size)
        options = simulation.options | {"method": scenario.method}
        return Data(simulation.X, simulation.Y, simulation.X_test, options)

    return make_data


def many_subjects() -> Data:
    """Simulate 450 subjects with three rows each. x0 acts on rows, and x1 on whole subjects."""
    rng = np.random.default_rng(0)
    n_subjects = 450
    subject = np.repeat(np.arange(n_subjects), 3)
    X = pd.DataFrame(rng.normal(size=(len(subject), 6))).add_prefix("x").assign(subject=subject)
    X["x1"] = rng.normal(size=n_subjects)[subject]
    signal = X[["x0", "x1"]].to_numpy() @ [[0.5, -0.5], [0.4, 0.4]]
    subject_effects = rng.normal(size=(n_subjects, 2))
    Y = signal + subject_effects[subject] + rng.normal(size=signal.shape)
    return Data(X, Y, X_test=X, options={"random_effects": "subject"})


RULES = {
    "Screening": Rule(
        "choose_method.MIN_WORK_FOR_SCREENING",
        below=np.inf,
        above=0,
        make_data=from_scenario(shape="screened"),
    ),
    "Screening, with missing targets": Rule(
        "choose_method.MIN_WORK_FOR_SCREENING",
        below=np.inf,
        above=0,
        make_data=from_scenario(shape="screened", targets="missing", noise="shared"),
    ),
    "Levels of a random effect": Rule(
        "choose_terms.many_levels.MIN_REDUCTION",
        below=np.inf,
        above=1,
        make_data=many_subjects,
    ),
    "Rows that choose the curves": Rule(
        "choose_terms.kernel.terms._ROW_LIMITS",
        below=(400, 400),
        above=(399, 399),
        make_data=from_scenario(extra="smooth"),
    ),
    "Rows of a task with heavy-tailed predictions": Rule(
        "ep.tuning.MIN_ROWS_FOR_NORMAL_TAILS",
        below=31,
        above=30,
        make_data=from_scenario(size=(30, 20)),
    ),
    "More features than rows": Rule(
        "data.source._is_wide",
        below=lambda *_: False,
        above=lambda *_: True,
        make_data=from_scenario(size=(100, 101), targets="missing"),
    ),
    "Size at which EP takes shortcuts": Rule(
        "ep.tuning.MIN_SIZE_FOR_SHORTCUTS",
        below=201,
        above=200,
        make_data=from_scenario(shape="wide"),
    ),
    # These two limits count elements, and each of the four tasks has a square matrix of directions.
    "Directions in which EP corrects a curvature": Rule(
        "ep.information._MAX_ELEMENTS",
        below=4 * 20**2,
        above=4 * 19**2,
        make_data=from_scenario(likelihood="poisson"),
    ),
    "Directions in which EP corrects a variance": Rule(
        "ep.corrections._MAX_ELEMENTS",
        below=4 * 20**2,
        above=4 * 2**2,
        make_data=from_scenario(targets="missing"),
    ),
    "Work of the single effects": Rule(
        "selection.single_effects._MAX_WORK",
        below=1e9,
        above=1,
        make_data=from_scenario(features="correlated"),
    ),
    "Groups that compete without a screen": Rule(
        "selection.one_effect._MAX_GROUPS_WITHOUT_SCREEN",
        below=np.inf,
        above=0,
        make_data=from_scenario(features="correlated", shape="wide"),
    ),
    "Time at which the Gibbs sampler starts processes": Rule(
        "gibbs.chains.MIN_SECONDS_FOR_PROCESSES",
        below=np.inf,
        above=0,
        make_data=from_scenario(method="gibbs"),
    ),
    "Rows in one piece": Rule(
        "data.rows._CHUNK_VALUES",
        below=10**6,
        above=1,
        make_data=from_scenario(likelihood="mixture"),
    ),
    "Weights that the Gibbs sampler draws at once": Rule(
        "gibbs.tuning.MAX_BLOCK_SIZE",
        below=256,
        above=2,
        make_data=from_scenario(method="gibbs", features="correlated"),
    ),
}


def _timed_fit(rule: Rule, threshold: Any, data: Data) -> tuple[sbmtl.Posterior, float]:
    """Fit the data with the rule's threshold at this value, and give the seconds that it took."""
    start = time.perf_counter()
    with mock.patch(f"sbmtl.inference.{rule.attribute}", threshold), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is curved")
        regressor = sbmtl.SparseMultiTaskRegressor(random_state=0, **data.options)
        regressor.fit(data.X, data.Y)
        return regressor.posterior_, time.perf_counter() - start


def _standard_error_of_fit(posterior: sbmtl.Posterior, predictive_std: np.ndarray) -> np.ndarray:
    """Give the typical standard deviation of a fit's own error, in the units of each target."""
    estimates = posterior._fit.estimates
    proportion = estimates.fit_variance / (estimates.fit_variance + np.diag(estimates.noise))
    return np.sqrt(proportion * np.mean(predictive_std**2, axis=0))


def compare(rule: Rule) -> Comparison:
    """Fit the rule's data on each side of its threshold, and say how the two fits differ."""
    data = rule.make_data()
    below, seconds_below = _timed_fit(rule, rule.below, data)
    above, seconds_above = _timed_fit(rule, rule.above, data)
    faults = []

    mean, std = below.predict(data.X_test, return_std=True)
    differences = np.sqrt(np.mean((above.predict(data.X_test) - mean) ** 2, axis=0))
    n_standard_errors = (differences / _standard_error_of_fit(below, std)).max()
    if n_standard_errors > MAX_PREDICTION_DIFFERENCE:
        faults.append(f"predictions differ by {n_standard_errors:.1f} standard errors")

    n_changed = np.count_nonzero(np.abs(above.pip - below.pip) > MAX_PIP_DIFFERENCE)
    if n_changed:
        faults.append(f"{n_changed} features change their selection")

    unexplained_changes = above.explained_variance()["noise"] - below.explained_variance()["noise"]
    largest_change = unexplained_changes.abs().max()
    if largest_change > MAX_EXPLAINED_DIFFERENCE:
        faults.append(f"the explained variance differs by {largest_change:.2f}")
    return Comparison(faults, time_ratio=seconds_above / seconds_below)


def main() -> None:
    compare(RULES["Rows in one piece"])  # This runs first so that no time includes an import.
    table = Table("thresholds", "Threshold", "The two sides", "Time above ÷ below")
    for name, rule in RULES.items():
        faults, time_ratio = compare(rule)
        table.add(name, "; ".join(faults) or "agree", f"{time_ratio:.1f}")


if __name__ == "__main__":
    main()
