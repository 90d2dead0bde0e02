"""Every pair of options, fitted to a simulated truth and judged as a user would judge it.

python benchmarks/combinations.py [SEED [PART_OF_A_NAME]]

A new option is not finished until it is a value in ``OPTIONS``.
"""

import itertools
import re
import sys
import tempfile
import time
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from allpairspy import AllPairs
from scenarios import COUNTS, EFFECTS, Scenario, simulate
from scipy import sparse, stats
from tables import Table

import sbmtl

OPTIONS = {
    "likelihood": [
        *("gaussian", "probit", "student_t", "lognormal", "poisson", "negative_binomial"),
        *("ordinal", "censored", "categorical", "mixture"),
    ],
    "shape": ["tall", "wide", "screened"],
    "features": ["independent", "correlated", "binary", "rare", "category", "groups", "sparse"],
    "targets": ["complete", "missing"],
    "noise": ["independent", "shared"],
    "rows": ["plain", "weights", "bootstrap", "subjects", "nested"],
    "extra": ["none", "covariates", "smooth", "exposure", "missing_features"],
    "method": ["auto", "vi", "gibbs"],
}

# The likelihoods whose latent variable has standard normal noise, so that its variance is known.
LATENT_NORMAL = ("gaussian", "probit", "lognormal", "ordinal", "censored")

# A cause must be found if its own rank correlations with its targets are this unlikely by chance.
DETECTABLE_P_VALUE = 1e-9
MAX_FALSE_SELECTIONS = 2
# With 1,600 test values and a noise learnt from 100 rows, coverage has a standard error of 0.02.
MIN_COVERAGE_OF_90_PERCENT = 0.82
# From 100 rows, one task's explained variance has a standard error of 0.07, and four tasks' 0.04.
MAX_EXPLAINED_ERROR = 0.15
MAX_SAVED_DIFFERENCE = 0.03  # root mean square, in standard deviations of the target
MAX_LEAKED_CORRELATION = 0.6

_NOTICES_OF_MISFIT = re.compile("is curved|interact|is unequal|are skewed|share their features")
_EXPECTED_WARNINGS = re.compile("that have few rows|that had few rows")


def is_possible(choices):
    """Say whether the options chosen so far can go together."""
    chosen = dict(zip(OPTIONS, choices, strict=False))
    likelihood, method = chosen.get("likelihood"), chosen.get("method", "auto")
    needs_ep = likelihood in (*COUNTS, "student_t")
    if chosen.get("extra") == "exposure" and likelihood not in (*COUNTS, None):
        return False
    if chosen.get("shape") == "screened":
        has_terms = chosen.get("rows") in ("subjects", "nested")
        has_terms |= chosen.get("extra") in ("smooth", "exposure")
        has_groups = chosen.get("features") in ("category", "groups")
        return method == "auto" and not (needs_ep or has_terms or has_groups)
    return method == "auto" or not needs_ep


def pairs_of(choices):
    return set(itertools.combinations(zip(OPTIONS, choices, strict=True), 2))


def all_scenarios():
    """List combinations that hold every possible pair of values."""
    chosen = [tuple(row) for row in AllPairs(list(OPTIONS.values()), filter_func=is_possible)]
    covered = set().union(*map(pairs_of, chosen))
    possible = [row for row in itertools.product(*OPTIONS.values()) if is_possible(row)]
    candidates = [(row, pairs_of(row) - covered) for row in possible]
    while candidates := [(row, new - covered) for row, new in candidates if new - covered]:
        row, new = max(candidates, key=lambda candidate: len(candidate[1]))  # allpairspy missed it
        chosen.append(row)
        covered |= new
    return [Scenario(*row) for row in chosen]


def fit(scenario, data):
    estimator = sbmtl.SparseMultiTaskRegressor(method=scenario.method, random_state=0)
    estimator.set_params(**data.options)
    least_work = 0 if scenario.shape == "screened" else np.inf
    with mock.patch("sbmtl.inference.choose_method.MIN_WORK_FOR_SCREENING", least_work):
        return estimator.fit(data.X, data.Y, sample_weight=data.sample_weight).posterior_


def as_tasks(Y, posterior):
    """Give the targets as numbers, with an indicator for each class."""
    return pd.get_dummies(Y, prefix_sep="=", dtype=float)[posterior.task_names].to_numpy()


def _is_detectable(data, cause):
    distinct = ~pd.concat([pd.DataFrame(data.features), data.Y], axis=1).duplicated()
    squares = []
    for task in np.flatnonzero(EFFECTS[cause]):
        target = data.Y.iloc[:, task]
        rows = distinct & target.notna()
        correlation = np.corrcoef(data.features[rows, cause], target[rows].rank())[0, 1]
        squares.append(rows.sum() * correlation**2)
    return stats.chi2.sf(sum(squares), len(squares)) < DETECTABLE_P_VALUE


def _check_selection(posterior, data, figures):
    selected = set(np.array(posterior.feature_names)[posterior.support()])
    found = selected.union(*posterior.signals()["features"])
    for cause, names in data.causes.items():
        if _is_detectable(data, cause) and found.isdisjoint(names):
            yield "misses a cause"
    null = set(posterior.feature_names).difference(data.harmless, *data.causes.values())
    figures |= {"null": len(null), "false": len(selected & null)}
    if figures["false"] > MAX_FALSE_SELECTIONS:
        yield f"selects {figures['false']} null features"


def _check_prediction(posterior, data, figures):
    observed, mean = as_tasks(data.Y_test, posterior), posterior.predict(data.X_test)
    errors = np.abs(observed - mean).mean(0) / np.abs(observed - observed.mean(0)).mean(0)
    figures["error"] = errors.mean()
    if not errors.mean() < 1:
        yield "predicts worse than the mean"
    has_interval = np.array([set(column) != {0, 1} for column in observed.T])
    if has_interval.any():
        lower, upper = posterior.predict_interval(data.X_test, 0.9)
        figures["coverage"] = ((lower <= observed) & (observed <= upper))[:, has_interval].mean()
        if figures["coverage"] < MIN_COVERAGE_OF_90_PERCENT:
            yield f"90% intervals cover {figures['coverage']:.0%}"


def _check_explained_variance(posterior, data, scenario):
    if set(scenario.task_likelihoods) <= set(LATENT_NORMAL):
        explained = posterior.explained_variance()[["selected", "background"]].sum(axis=1).mean()
        truth = data.explained.mean()
        if abs(explained - truth) > MAX_EXPLAINED_ERROR:
            yield f"explains {explained:.2f} of the variance, for a true {truth:.2f}"


def _check_outputs(posterior, data, folder):
    summary = posterior.summary().loc[posterior.feature_names]
    if (summary["selected"] != posterior.support()).any():
        yield "summary() disagrees with support()"
    if set(summary.index[summary["signal"].notna()]) != set().union(*posterior.signals().features):
        yield "summary() disagrees with signals()"
    cause = next(iter(EFFECTS))
    name, coef, std = f"x{cause}", posterior.coef[:, cause], posterior.coef_std[:, cause]
    draws = posterior.to_arviz(draws=200)["posterior"]["W"].sel(feature=name)
    if (np.abs(draws.mean(("chain", "draw")) - coef) > std + 1e-9).any():
        yield "to_arviz() disagrees with coef"
    curves = posterior.effect(name).groupby("task", sort=False)
    slopes = np.array([np.polyfit(curve["value"], curve["effect"], 1)[0] for _, curve in curves])
    if (np.abs(slopes - coef) > 2 * std + 1e-9).any():
        yield "effect() disagrees with coef"
    sbmtl.plots.plot_weights(posterior, features=[name])
    sbmtl.write_report(posterior, folder / "report.html", data.X_test, data.Y_test)
    plt.close("all")
    if name not in (folder / "report.html").read_text("utf-8"):
        yield "the report lacks a cause"


def leaked_correlation(path, features):
    """Say how well any array of a saved model gives the chance correlations of the features.

    Each array is tried as XᵀX, and as a factor of it, in either orientation. What neighbouring
    features have in common by design is not chance, so the mean at each distance is taken out.
    """
    with xr.open_datatree(path) as tree:
        arrays = [v.values.ravel() for node in tree.subtree for v in node.data_vars.values()]
    width, largest = features.shape[1], 0.0
    pairs = np.triu_indices(width, 1)

    def by_chance(correlations):
        values = pd.Series(correlations[pairs])
        return values - values.groupby(pairs[1] - pairs[0]).transform("mean")

    truth = by_chance(np.corrcoef(features.T))
    for array in arrays:
        if array.dtype.kind != "f" or array.size < 10 * width or array.size % width:
            continue
        for factor in (array.reshape(-1, width), array.reshape(width, -1).T):
            products = [factor.T @ factor] + [factor] * (len(factor) == width)
            for product in products:
                scale = np.sqrt(np.abs(np.diag(product))) + 1e-150
                guess = by_chance(product / np.outer(scale, scale))
                if guess.std() > 1e-12:
                    largest = max(largest, abs(np.corrcoef(guess, truth)[0, 1]))
    return largest


def _with_new_subjects(X, options):
    """A small level is not saved, so only new levels must be predicted alike."""
    columns = options.get("random_effects", [])
    if not sparse.issparse(X):
        return X.drop(columns=columns)
    X = X.toarray()
    X[:, columns] = np.nan
    return X


def _check_saving(posterior, data, folder):
    posterior.save(folder / "model.nc")
    loaded, X = sbmtl.load(folder / "model.nc"), _with_new_subjects(data.X_test, data.options)
    differences = (loaded.predict(X) - posterior.predict(X)) / as_tasks(data.Y_test, loaded).std(0)
    if np.sqrt((differences**2).mean(0)).max() > MAX_SAVED_DIFFERENCE:
        yield "predicts otherwise once saved"
    if not loaded.summary().equals(posterior.summary()):
        yield "has another summary once saved"
    if leaked_correlation(folder / "model.nc", data.features) > MAX_LEAKED_CORRELATION:
        yield "saves the products of its features"


def _false_notices(posterior):
    notices = [notice for notice in posterior.notices if _NOTICES_OF_MISFIT.search(notice)]
    return [f"notice: {notice[:60]}" for notice in notices]


class Verdict(NamedTuple):
    scenario: Scenario
    faults: list[str]
    figures: dict[str, float]


def judge(scenario, seed):
    """Fit one scenario, and list whatever a user would find wrong with the result."""
    data = simulate(scenario, [seed, zlib.crc32(scenario.name.encode())])
    figures, start = {}, time.perf_counter()
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("always")
        posterior = fit(scenario, data)
        figures["seconds"] = time.perf_counter() - start
        faults = [
            *_false_notices(posterior),
            *_check_selection(posterior, data, figures),
            *_check_prediction(posterior, data, figures),
            *_check_explained_variance(posterior, data, scenario),
            *_check_outputs(posterior, data, Path(folder)),
            *_check_saving(posterior, data, Path(folder)),
        ]
    if (scenario.shape == "screened") != any("with screening" in n for n in posterior.notices):
        faults.append("takes another route")
    messages = (
        str(w.message) for w in caught if issubclass(w.category, UserWarning | RuntimeWarning)
    )
    faults += [f"warning: {text[:60]}" for text in messages if not _EXPECTED_WARNINGS.search(text)]
    return Verdict(scenario, list(dict.fromkeys(faults)), figures)


def _judge_or_fail(scenario, seed):
    try:
        verdict = judge(scenario, seed)
    except Exception as error:
        verdict = Verdict(scenario, [f"{type(error).__name__}: {error}"[:120]], {})
    print(scenario.name, f"{verdict.figures.get('seconds', 0):.0f} s", verdict.faults, flush=True)
    return verdict


def main(seed=1, part=""):
    plt.switch_backend("agg")
    scenarios = [scenario for scenario in all_scenarios() if re.search(part, scenario.name)]
    with ProcessPoolExecutor(2) as pool:
        verdicts = list(pool.map(_judge_or_fail, scenarios, itertools.repeat(int(seed))))
    if part:
        return
    figures = pd.DataFrame([verdict.figures for verdict in verdicts])
    Table(
        "combinations",
        "Combinations",
        "Pass",
        "Null features selected",
        "90% intervals cover",
        n_keys=0,
    ).add(
        len(verdicts),
        sum(not verdict.faults for verdict in verdicts),
        f"{figures['false'].sum() / figures['null'].sum():.2%}",
        f"{figures['coverage'].mean():.1%}",
    )
    failures = Table("combinations-failing", "Combination", "What is wrong")
    failures.path.unlink(missing_ok=True)
    for scenario, faults, _ in verdicts:
        if faults:
            failures.add(", ".join(scenario), "; ".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
