"""The same data fitted on both sides of each threshold, by moving the threshold and not the data.

python benchmarks/thresholds.py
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

# The two fits see the same rows, so they should differ by much less than their sampling error.
MAX_PREDICTION_DIFFERENCE = 0.5  # root mean square, in standard deviations of a fit's own error
MAX_EXPLAINED_DIFFERENCE = 0.05
MAX_PIP_DIFFERENCE = 0.5


class Data(NamedTuple):
    X: Any
    Y: Any
    X_test: Any
    options: dict


class Rule(NamedTuple):
    name: str  # of the constant or function that holds the rule, within ``sbmtl.inference``
    below: Any  # a value of it that puts the data below the threshold
    above: Any
    data: Callable[[], Data]
    fault: str = ""  # why the two sides are known to differ


def scenario(size=None, **choices):
    def data():
        simulation = simulate(Scenario(**choices), seed=0, shape=size)
        options = simulation.options | {"method": choices.get("method", "auto")}
        return Data(simulation.X, simulation.Y, simulation.X_test, options)

    return data


def many_subjects():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(450), 3)
    X = pd.DataFrame(rng.normal(size=(1350, 6))).add_prefix("x").assign(subject=subject)
    X["x1"] = rng.normal(size=450)[subject]
    Y = X[["x0", "x1"]].to_numpy() @ [[0.5, -0.5], [0.4, 0.4]] + rng.normal(size=(450, 2))[subject]
    return Data(X, Y + rng.normal(size=Y.shape), X, {"random_effects": "subject"})


def weak_curves():
    """Each of twelve curves is too weak to be plain by itself."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (900, 20))
    y = 0.25 * np.cos(2 * X[:, :12]).sum(1) + rng.normal(size=900)
    return Data(X[:600], y[:600], X[600:], {"smooth": True})


def rare_labels():
    """Each of eight labels, with a rate of about 10%, has a cause of its own."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 30))
    Y = 1.0 * (1.2 * X[:, :8] + rng.normal(size=(700, 8)) > 2)
    return Data(X[:400], Y[:400], X[400:], {"likelihood": "probit"})


RULES = {
    "Screening": Rule(
        "choose_method.MIN_WORK_FOR_SCREENING",
        np.inf,
        0,
        scenario(shape="screened"),
        "Screening has a model of its own.",
    ),
    "Levels of a random effect": Rule(
        "choose_terms.many_levels.MOST_INDICATORS", 450, 449, many_subjects
    ),
    "Features that get a curve": Rule(
        "choose_terms.smooth._MOST_SMOOTHED",
        20,
        19,
        weak_curves,
        "Only features whose curve is plain by itself get one.",
    ),
    "Rows that choose the curves": Rule(
        "choose_terms.smooth._SAMPLED_ROWS", 400, 399, scenario(extra="smooth")
    ),
    "Rate of a label": Rule(
        "ep.tuning.RARE_RATE",
        0.5,
        0.0,
        rare_labels,
        "EP gives a rare label no effects of its own.",
    ),
    "Rows of a task with heavy-tailed predictions": Rule(
        "ep.tuning.FEW_ROWS", 31, 30, scenario(size=(30, 20))
    ),
    "More features than rows": Rule(
        "data.source._is_wide",
        lambda *_: False,
        lambda *_: True,
        scenario(size=(100, 101), targets="missing"),
    ),
    "Size at which EP takes shortcuts": Rule(
        "ep.tuning.MANY_AXES", 201, 200, scenario(shape="wide")
    ),
    "Directions in which EP corrects a curvature": Rule(
        "ep.curvature._MOST_FLOATS", 4 * 20**2, 4 * 19**2, scenario(likelihood="poisson")
    ),
    "Directions in which EP corrects a variance": Rule(
        "ep.corrections._MOST_FLOATS", 4 * 20**2, 4 * 2**2, scenario(targets="missing")
    ),
    "Work of the single effects": Rule(
        "selection.single_effects._MOST_WORK", 1e9, 1, scenario(features="correlated")
    ),
    "Rows in one piece": Rule("data.rows._CHUNK_CELLS", 10**6, 1, scenario(likelihood="mixture")),
    "Weights that the Gibbs sampler draws at once": Rule(
        "gibbs.tuning.LARGEST_BLOCK", 256, 2, scenario(method="gibbs", features="correlated")
    ),
}


class Comparison(NamedTuple):
    faults: list[str]
    time_ratio: float  # above the threshold, to below it


def _fit(rule, value, data):
    start = time.perf_counter()
    with mock.patch(f"sbmtl.inference.{rule.name}", value), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is curved")
        estimator = sbmtl.SparseMultiTaskRegressor(random_state=0, **data.options)
        return estimator.fit(data.X, data.Y).posterior_, time.perf_counter() - start


def _fit_error(posterior, std):
    """Give the typical standard deviation of a fit's own error, in the units of each target."""
    estimates = posterior._fit.estimates
    proportion = estimates.fit_variance / (estimates.fit_variance + np.diag(estimates.noise))
    return np.sqrt(proportion * np.mean(std**2, axis=0))


def compare(rule):
    data, faults = rule.data(), []
    (below, seconds_below), (above, seconds_above) = (
        _fit(rule, value, data) for value in (rule.below, rule.above)
    )
    mean, std = below.predict(data.X_test, return_std=True)
    difference = np.sqrt(np.mean((above.predict(data.X_test) - mean) ** 2, axis=0))
    if (distance := (difference / _fit_error(below, std)).max()) > MAX_PREDICTION_DIFFERENCE:
        faults.append(f"predictions differ by {distance:.1f} standard errors")
    if n_changed := np.count_nonzero(np.abs(above.pip - below.pip) > MAX_PIP_DIFFERENCE):
        faults.append(f"{n_changed} features change their selection")
    gap = (above.explained_variance() - below.explained_variance())["noise"].abs().max()
    if gap > MAX_EXPLAINED_DIFFERENCE:
        faults.append(f"the explained variance differs by {gap:.2f}")
    return Comparison(faults, seconds_above / seconds_below)


if __name__ == "__main__":
    compare(RULES["Rows in one piece"])  # so that no time includes an import
    table = Table("thresholds", "Threshold", "The two sides", "Time above ÷ below")
    for name, rule in RULES.items():
        faults, time_ratio = compare(rule)
        table.add(name, "; ".join(faults) or "agree", f"{time_ratio:.1f}")
