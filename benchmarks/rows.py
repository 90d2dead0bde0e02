"""Measure what design effects do to the selection, on dependent rows and on independent ones.

    SBMTL_DATA=DIR python benchmarks/rows.py [nulls] [independent] [time]

Each cell compares the fit with one whose design effects are all 1.
"""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import problems
import row_designs
from row_designs import Design
from tables import Table

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate
from sbmtl.inference.selection import select
from sbmtl.inference.selection.design_effects.estimate import DesignEffects

LIKELIHOODS = {"Gaussian": "gaussian", "Labels": "probit", "Counts": "negative_binomial"}
N_NULL_SEEDS = 5
N_INDEPENDENT_SEEDS = 20
N_CAUSES = 6
# Each shape has its numbers of rows, features, tasks and active features.
TIMED_SHAPES = [
    (70, 15, 3, 3),
    (300, 100, 4, 6),
    (2000, 50, 7, 8),
    (100, 1000, 5, 8),
    (100_000, 50, 5, 8),
]

type Problem = tuple[Design, Any, np.ndarray, str]  # with its targets, causes and likelihood


def without_design_effects() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(select, "design_effects", lambda _, fit, __: DesignEffects.none(fit))


def selections(design: Design, Y: Any, likelihood: str) -> np.ndarray:
    """Say which features are selected without the design effects and with them, (2, features)."""
    supports = []
    for context in (without_design_effects(), contextlib.nullcontext()):
        regressor = SparseMultiTaskRegressor(likelihood=likelihood, **design.options)
        with context:
            regressor.fit(design.X, Y, design.sample_weight)
        supports.append(regressor.support_[: design.features.shape[1]])
    return np.array(supports)


def false_selections() -> None:
    """Count the selected features, where none has an effect."""
    table = Table("rows-nulls", "Rows", "Features", *LIKELIHOODS)
    for name, make_design in row_designs.DEPENDENT.items():
        cells = []
        for likelihood in LIKELIHOODS.values():
            selected = []
            for seed in range(N_NULL_SEEDS):
                rng = np.random.default_rng(seed)
                design = make_design(rng)
                Y = design.targets(np.zeros(1), likelihood, rng)
                selected.append(selections(design, Y, likelihood))
            before, after = np.hstack(selected).sum(1)
            cells.append(f"{before} → {after}")
        table.add(name, np.hstack(selected).shape[1], *cells)


def weak_effects(
    seed: int,
    likelihood: str = "gaussian",
    n_rows: int = 300,
    n_features: int = 30,
    n_tasks: int = row_designs.N_TASKS,
    is_sorted: bool = False,
    is_curved: bool = False,
) -> Problem:
    """Give independent rows some effects, of which many are only just detectable."""
    rng = np.random.default_rng(seed)
    design = row_designs.independent(rng, n_rows, n_features, n_tasks)
    causes = rng.choice(n_features, N_CAUSES, replace=False)
    x = design.features[:, causes]
    predictor = x @ rng.normal(size=(N_CAUSES, n_tasks)) * 5 / (n_rows * n_tasks**0.5) ** 0.5
    if is_curved:
        curves = np.column_stack([x[:, 0] ** 2, np.sin(2 * x[:, 1]), x[:, 2] * x[:, 3]])
        predictor += 0.5 * curves @ rng.normal(size=(3, n_tasks))
    Y = design.targets(predictor, likelihood, rng)
    order = np.argsort(Y[:, 0], kind="stable") if is_sorted else np.arange(n_rows)
    return design._replace(features=design.features[order]), Y[order], causes, likelihood


def _genotypes(seed: int) -> Problem:
    simulations = problems.genotype_simulations()
    names = simulations["NAMES"][:-1]
    data = simulations["problem"](names[seed % len(names)], seed)
    return Design(data["X"], data["Y"]), data["Y"], np.flatnonzero(data["W"].any(1)), "gaussian"


def _independent_problems() -> Iterator[tuple[str, Callable[[int], Problem]]]:
    variations: dict[str, dict[str, Any]] = {
        "Plain": {},
        "60 rows": {"n_rows": 60},
        "One task": {"n_tasks": 1},
        "Labels": {"likelihood": "probit"},
        "Counts": {"likelihood": "negative_binomial"},
        "Sorted by a target": {"is_sorted": True},
        "Sorted by the only target": {"is_sorted": True, "n_tasks": 1, "n_rows": 2000},
        "Sorted by the only label": {"is_sorted": True, "n_tasks": 1, "likelihood": "probit"},
        "Curved effects": {"is_curved": True},
        "Curved effects, 8 features": {"is_curved": True, "n_features": 8, "n_rows": 2000},
    }
    for name, options in variations.items():
        yield name, lambda seed, options=options: weak_effects(seed, **options)
    yield "Genotypes", _genotypes


def true_selections() -> None:
    """Count the selected causes, where the rows are independent."""
    table = Table("rows-independent", "Rows", "Causes selected", "Kept")
    for name, make_problem in _independent_problems():
        counts = np.zeros(2, int)
        for seed in range(N_INDEPENDENT_SEEDS):
            design, Y, causes, likelihood = make_problem(seed)
            counts += selections(design, Y, likelihood)[:, causes].sum(1)
        before, after = counts
        table.add(name, f"{before} → {after}", f"{after / before:.0%}")


def time_added() -> None:
    """Give the time that the design effects take, beside that of the rest of a fit."""
    table = Table("rows-time", "Shape", "Fit, ms", "Time added")
    estimate = select.design_effects
    seconds: list[float] = []

    def timed_estimate(*arguments: Any) -> DesignEffects:
        start = time.perf_counter()
        design_effects = estimate(*arguments)
        seconds.append(time.perf_counter() - start)
        return design_effects

    with mock.patch.object(select, "design_effects", timed_estimate):
        for shape in TIMED_SHAPES:
            seconds.clear()
            total_seconds = []
            for seed in range(N_NULL_SEEDS):
                data = simulate(*shape, seed=seed)
                start = time.perf_counter()
                SparseMultiTaskRegressor().fit(data.X, data.Y)
                total_seconds.append(time.perf_counter() - start)
            rest = np.median(total_seconds) - np.median(seconds)
            name = "×".join(f"{size:,}" for size in shape[:3])
            table.add(name, f"{1000 * rest:.0f}", f"{np.median(seconds) / rest:.0%}")


PARTS = {"nulls": false_selections, "independent": true_selections, "time": time_added}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
