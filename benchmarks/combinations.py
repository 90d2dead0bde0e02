"""Fit every pair of options to a simulated truth, and judge each fit as a user would judge it.

    python benchmarks/combinations.py [SEED [PART_OF_A_NAME]]

A new option is not finished until it is a value in ``OPTIONS``. The module ``scenarios`` simulates
the data, and ``faults`` has the checks. If only some names are run, no table is saved.
"""

import itertools
import os
import re
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import faults
import matplotlib.pyplot as plt
import numpy as np
from allpairspy import AllPairs
from scenarios import COUNT_LIKELIHOODS, ROWS_WITH_SUBJECTS, Scenario, Simulation, simulate
from tables import Table

import sbmtl
from sbmtl.inference import choose_method

# A choice is the name of an option, and its value.
type Choice = tuple[str, str]

# Each of these stages adds its values after those before it, so that no earlier scenario changes.
LATER_ROWS = ("slopes", "kinship", "series")
LATER_EXTRAS = ("interacting", "product", "dependence")
LATER_LIKELIHOODS = ("zero_inflated", "binomial")
LAST_EXTRAS = ("auto_likelihood", "statement_prior")
STAGES = (LATER_ROWS, LATER_EXTRAS, LATER_LIKELIHOODS, LAST_EXTRAS)
OPTIONS = {
    "likelihood": [
        "gaussian",
        "probit",
        "student_t",
        "lognormal",
        "poisson",
        "negative_binomial",
        "ordinal",
        "censored",
        "categorical",
        "mixture",
        *LATER_LIKELIHOODS,
    ],
    "shape": ["tall", "wide", "screened"],
    "features": ["independent", "correlated", "binary", "rare", "category", "groups", "sparse"],
    "targets": ["complete", "missing"],
    "noise": ["independent", "shared"],
    "rows": ["plain", "weights", "bootstrap", "subjects", "nested", *LATER_ROWS],
    "extra": [
        "none",
        "covariates",
        "smooth",
        "exposure",
        "missing_features",
        *LATER_EXTRAS,
        *LAST_EXTRAS,
    ],
    "method": ["auto", "vi", "gibbs"],
}
# The Gibbs sampler refuses these.
LIKELIHOODS_WITHOUT_LATENT_NORMAL = (*COUNT_LIKELIHOODS, "student_t")
# The values of a target alone cannot show that it has one of these likelihoods.
UNDETECTABLE_LIKELIHOODS = ("student_t", "censored", "zero_inflated", "binomial")

N_PROCESSES = 2
# A fault quotes this many characters of an exception.
MAX_QUOTED_ERROR_LENGTH = 120


class Verdict(NamedTuple):
    """What is wrong with the fit to a scenario, and the figures that are pooled over scenarios."""

    scenario: Scenario
    faults: list[str]
    seconds: float = 0.0
    n_null_features: int = 0
    n_false_selections: int = 0
    coverage: float = np.nan  # NaN if there are no intervals


def is_possible(values: Sequence[str]) -> bool:
    """Say whether these values of the first few options can go together."""
    chosen = dict(zip(OPTIONS, values, strict=False))
    likelihood = chosen.get("likelihood")
    if chosen.get("extra") == "exposure" and likelihood not in COUNT_LIKELIHOODS:
        return False

    if chosen.get("extra") == "auto_likelihood" and likelihood in UNDETECTABLE_LIKELIHOODS:
        return False

    method = chosen.get("method", "auto")
    # The sampler refuses such a prior, and R2D2 is not sparse enough for wide data.
    if chosen.get("extra") == "statement_prior" and (
        method == "gibbs" or chosen["shape"] != "tall"
    ):
        return False
    if chosen.get("shape") != "screened":
        return method != "gibbs" or likelihood not in LIKELIHOODS_WITHOUT_LATENT_NORMAL

    has_random_effects = chosen.get("rows") in ROWS_WITH_SUBJECTS
    has_terms = has_random_effects or chosen.get("extra") in ("smooth", "exposure", *LATER_EXTRAS)
    has_groups = chosen.get("features") in ("category", "groups")
    return method == "auto" and not (has_terms or has_groups)


def pairs_of(values: Sequence[str]) -> set[tuple[Choice, Choice]]:
    """Give every pair of choices in a scenario."""
    choices = zip(OPTIONS, values, strict=True)
    return set(itertools.combinations(choices, 2))


def possible_scenarios() -> list[Scenario]:
    """List every scenario whose values can go together."""
    combinations = itertools.product(*OPTIONS.values())
    return [Scenario(*values) for values in combinations if is_possible(values)]


def _is_in_first_stage(values: Sequence[str]) -> bool:
    """Say whether these values can go together, with counts and Student-t left to EP."""
    chosen = dict(zip(OPTIONS, values, strict=False))
    is_by_ep = chosen.get("method", "auto") == "auto" and chosen.get("shape") != "screened"
    needs_ep = chosen.get("likelihood") in LIKELIHOODS_WITHOUT_LATENT_NORMAL
    return is_possible(values) and (is_by_ep or not needs_ep)


def _with_remaining_pairs(chosen: list[Scenario], candidates: list[Scenario]) -> list[Scenario]:
    """Add in turn the candidate that holds most of the pairs that are still missing."""
    chosen = list(chosen)
    covered = set().union(*map(pairs_of, chosen))
    new_pairs = {scenario: pairs_of(scenario) - covered for scenario in candidates}
    while any(new_pairs.values()):
        best = max(new_pairs, key=lambda scenario: len(new_pairs[scenario]))
        chosen.append(best)
        covered |= new_pairs[best]
        new_pairs = {scenario: pairs - covered for scenario, pairs in new_pairs.items() if pairs}
    return chosen


def covering_scenarios() -> list[Scenario]:
    """List a few scenarios that between them hold every possible pair of choices.

    allpairspy misses some pairs. It also chooses quite other scenarios if any choice is added, and
    the tests name theirs. So it is given only a first stage of the choices, which never changes.
    """
    later_values = set().union(*STAGES)
    earlier_options = {
        option: [value for value in values if value not in later_values]
        for option, values in OPTIONS.items()
    }
    rows = AllPairs(list(earlier_options.values()), filter_func=_is_in_first_stage)
    candidates = possible_scenarios()
    first_stage = [
        scenario
        for scenario in candidates
        if later_values.isdisjoint(scenario) and _is_in_first_stage(scenario)
    ]
    chosen = _with_remaining_pairs([Scenario(*values) for values in rows], first_stage)
    for stage in ((), *STAGES):
        later_values -= set(stage)
        chosen = _with_remaining_pairs(chosen, list(filter(later_values.isdisjoint, candidates)))
    return chosen


def fit(scenario: Scenario, data: Simulation) -> sbmtl.Posterior:
    """Fit the regressor. The scenario's shape, and not the data's size, decides on screening."""
    regressor = sbmtl.SparseMultiTaskRegressor(
        method=scenario.method, random_state=0, **data.options
    )
    min_work = 0 if scenario.shape == "screened" else np.inf
    with mock.patch.object(choose_method, "MIN_WORK_FOR_SCREENING", min_work):
        return regressor.fit(data.X, data.Y, sample_weight=data.sample_weight).posterior_


def judge(scenario: Scenario, seed: int) -> Verdict:
    """Fit one scenario, and list whatever a user would find wrong with the result."""
    # Each scenario has its own data, which do not depend on the other scenarios.
    data = simulate(scenario, seed=[seed, zlib.crc32(scenario.name.encode())])
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("always")
        posterior = fit(scenario, data)
        seconds = time.perf_counter() - start
        null_features = faults.null_features(posterior, data)
        false_selections = null_features & faults.selected_features(posterior)
        coverage = faults.interval_coverage(posterior, data)
        all_faults = [
            *faults.check_notices(posterior, scenario),
            *faults.check_selection(posterior, data),
            *faults.check_prediction(posterior, data),
            *faults.check_coverage(coverage),
            *faults.check_explained_variance(posterior, data, scenario),
            *faults.check_summary(posterior),
            *faults.check_reference(posterior),
            *faults.check_first_cause(posterior, data, Path(folder)),
            *faults.check_saving(posterior, data, Path(folder)),
            *faults.check_route(posterior, scenario),
        ]
    all_faults += faults.check_warnings(caught)
    return Verdict(
        scenario=scenario,
        faults=list(dict.fromkeys(all_faults)),  # each one once, in order
        seconds=seconds,
        n_null_features=len(null_features),
        n_false_selections=len(false_selections),
        coverage=coverage,
    )


def judge_and_print(scenario: Scenario, seed: int) -> Verdict:
    """Judge a scenario and print the verdict. An exception counts as a fault."""
    try:
        verdict = judge(scenario, seed)
    except Exception as error:
        description = f"{type(error).__name__}: {error}"
        verdict = Verdict(scenario, faults=[description[:MAX_QUOTED_ERROR_LENGTH]])
    print(scenario.name, f"{verdict.seconds:.0f} s", verdict.faults, flush=True)
    return verdict


def tabulate_totals(verdicts: list[Verdict]) -> None:
    n_passed = sum(not verdict.faults for verdict in verdicts)
    n_false = sum(verdict.n_false_selections for verdict in verdicts)
    n_null = sum(verdict.n_null_features for verdict in verdicts)
    coverage = np.nanmean([verdict.coverage for verdict in verdicts])
    columns = ("Combinations", "Pass", "Null features selected", "90% intervals cover")
    table = Table("combinations", *columns, n_keys=0)
    table.add(len(verdicts), n_passed, f"{n_false / n_null:.2%}", f"{coverage:.1%}")


def tabulate_failures(verdicts: list[Verdict]) -> None:
    table = Table("combinations-failing", "Combination", "What is wrong")
    table.path.unlink(missing_ok=True)  # A scenario that passes must lose its saved row.
    for verdict in verdicts:
        if verdict.faults:
            table.add(", ".join(verdict.scenario), "; ".join(verdict.faults))


def main(seed: str = "1", name_pattern: str = "") -> None:
    plt.switch_backend("agg")
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # The scenarios already keep every core busy.
    scenarios = [
        scenario for scenario in covering_scenarios() if re.search(name_pattern, scenario.name)
    ]
    with ProcessPoolExecutor(N_PROCESSES) as pool:
        verdicts = list(pool.map(judge_and_print, scenarios, itertools.repeat(int(seed))))
    if not name_pattern:
        tabulate_totals(verdicts)
        tabulate_failures(verdicts)


if __name__ == "__main__":
    main(*sys.argv[1:])
