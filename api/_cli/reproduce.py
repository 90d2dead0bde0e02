"""This module repeats the paper's experiments with the paper's guide, beside its published numbers.

Figure 2 is a simulated regression. Table 1 and Figure 3 are multi-label classifications.
"""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import sbmtl

from .. import plots, priors
from .._files.csv_output import write_csv
from ..datasets import Simulation, paper_simulation
from .console import Console, say
from .multilabel import BASELINES, METRICS, MultiLabelData, load_multilabel, score_labels

# The simulation of Figure 2 is repeated as often as in the paper.
_SIMULATION_REPEATS = 25
_SIMULATION_MODEL = sbmtl.Model(priors.StudentT(), rank=1, noise="shared")
_SIMULATION_TRAINING_SIZES = range(20, 101, 10)
_SIMULATION_TEST_ROWS = 10_000
# The paper does not say how many features were active, so each result is given for two numbers.
_ACTIVE_COUNTS_FOR_ERRORS = (10, 25)
_ACTIVE_COUNTS_FOR_STRUCTURE = (25, 15)
# The recovery of the structure is measured with this many rows, and pictured with fewer.
_ROWS_FOR_STRUCTURE = 100
_ROWS_FOR_PICTURE = 60

# A classification is slower than the simulation, so it is repeated less often.
_CLASSIFICATION_REPEATS = 5
_CLASSIFICATION_PRIORS = {
    "Laplace": priors.Laplace(),
    "Student-t": priors.StudentT(),
    "ARD": priors.ARD(),
}
# This is the rank K of the task covariance. Table 1 also tries the lower ones, under Student-t.
_CLASSIFICATION_RANK = 10
_LOWER_RANKS = (0, 1, 3)
_SCENE_TRAINING_SIZES = (100, 200, 400, 600, 800, 1000)

# These are the accuracy and the AUC that the paper's Table 1 gives.
_PUBLISHED_SCORES = {
    "yeast": {
        "Laplace": (0.7987, 0.8349),
        "Student-t": (0.7988, 0.8349),
        "ARD": (0.7987, 0.8349),
        "per-label logistic": (0.5047, 0.5049),
        "pooled logistic": (0.4983, 0.5112),
    },
    "scene": {
        "Laplace": (0.8892, 0.9188),
        "Student-t": (0.8897, 0.9183),
        "ARD": (0.8896, 0.9187),
        "per-label logistic": (0.7362, 0.6153),
        "pooled logistic": (0.7862, 0.5433),
    },
}


def reproduce(arguments: Namespace, console: Console) -> None:
    """Run an experiment, print its tables, and write its results and any figure to a folder."""
    if arguments.repeats is not None and arguments.repeats < 1:
        raise ValueError(f"--repeats must be at least 1; got {arguments.repeats}.")
    folder = Path(arguments.out)
    folder.mkdir(parents=True, exist_ok=True)

    experiments = {"figure2": _figure_2, "table1": _table_1, "figure3": _figure_3}
    table, figure = experiments[arguments.experiment](arguments)

    stem = folder / arguments.experiment
    write_csv(table, f"{stem}.csv")
    if figure is None:
        say(f"Wrote {stem}.csv.")
    else:
        figure.savefig(f"{stem}.png", dpi=100)
        say(f"Wrote {stem}.csv and .png.")


def _fit_with_papers_guide(model: sbmtl.Model, X: np.ndarray, Y: np.ndarray) -> sbmtl.Posterior:
    """Fit without a warning of collapse, since the experiments report the guide as it is."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The guide 'paper' has collapsed")
        return sbmtl.fit_vi(model, X, Y, guide="paper", progress=False)


def _with_progress_bar[Item](items: Sequence[Item], name: str | None = None) -> Iterable[Item]:
    """Iterate with a progress bar that shows only on a terminal, and then disappears."""
    return tqdm(items, desc=name, leave=False, disable=None)


def _print_table(title: str, table: pd.DataFrame) -> None:
    print(title)
    print(table.to_string(float_format="{:.4f}".format, na_rep=""))
    print()


# Figure 2: the simulation.


def _figure_2(arguments: Namespace) -> tuple[pd.DataFrame, Figure]:
    """Measure the test error against the number of rows, and the recovery of the structure."""
    n_repeats = arguments.repeats or _SIMULATION_REPEATS
    errors = {
        n_active: _simulation_errors(n_active, n_repeats) for n_active in _ACTIVE_COUNTS_FOR_ERRORS
    }
    for n_active, table in errors.items():
        _print_table(f"Mean squared test error, {n_active} active features", table)
    _print_table(
        f"Structure at {_ROWS_FOR_STRUCTURE} rows (true correlation 0.9)",
        _structure_recovery(n_repeats),
    )
    n_active_drawn = _ACTIVE_COUNTS_FOR_ERRORS[0]
    figure = _draw_figure_2(errors[n_active_drawn], n_active_drawn)
    return pd.concat(errors, names=["active"]).reset_index(), figure


def _least_squares_weights(data: Simulation) -> np.ndarray:
    """Give the least-squares estimate of W, P×D."""
    return np.linalg.lstsq(data.X, data.Y)[0].T


def _simulation_errors(n_active: int, n_repeats: int) -> pd.DataFrame:
    """Tabulate each estimate's mean squared test error, by the number of training rows."""
    results = []
    runs = list(itertools.product(_SIMULATION_TRAINING_SIZES, range(n_repeats)))
    for n_rows, seed in _with_progress_bar(runs):
        data = paper_simulation(n_rows, n_active=n_active, n_test=_SIMULATION_TEST_ROWS, seed=seed)
        posterior = _fit_with_papers_guide(_SIMULATION_MODEL, data.X, data.Y)
        predictions = {
            "sbmtl": posterior.predict(data.X_test),
            "least squares": data.X_test @ _least_squares_weights(data).T,
            "true W": data.X_test @ data.coef.T,
        }
        errors = {
            name: np.mean((predicted - data.Y_test) ** 2) for name, predicted in predictions.items()
        }
        results.append({"rows": n_rows} | errors)
    return pd.DataFrame(results).groupby("rows").mean()


def _structure_recovery(n_repeats: int) -> pd.DataFrame:
    """Tabulate how well each guide finds the active features and the tasks' correlations."""
    results = []
    runs = itertools.product(("paper", "joint"), _ACTIVE_COUNTS_FOR_STRUCTURE, range(n_repeats))
    for guide, n_active, seed in runs:
        data = paper_simulation(_ROWS_FOR_STRUCTURE, n_active=n_active, seed=seed)
        posterior = sbmtl.fit_vi(_SIMULATION_MODEL, data.X, data.Y, guide=guide)
        relevance = posterior.relevance
        task_pairs = np.triu_indices(len(data.coef), k=1)
        correlations = posterior.task_correlation[task_pairs]
        results.append(
            {
                "guide": guide,
                "active": n_active,
                "active rank first": relevance[data.active].min() > relevance[~data.active].max(),
                "right signs": np.mean(correlations * data.task_covariance[task_pairs] > 0),
                "mean correlation": np.abs(correlations).mean(),
            }
        )
    return pd.DataFrame(results).groupby(["guide", "active"], sort=False).mean()


def _draw_figure_2(errors: pd.DataFrame, n_active: int) -> Figure:
    """Draw the errors with ``n_active`` active features, and one fit beside its truth."""
    data = paper_simulation(_ROWS_FOR_PICTURE)
    posterior = _fit_with_papers_guide(_SIMULATION_MODEL, data.X, data.Y)

    figure = Figure(figsize=(11, 9), layout="constrained")
    layout: list[Any] = [
        ["errors", "errors", "estimated correlation", "true correlation"],
        ["errors", "errors", "relevance", "relevance"],
        ["W, sbmtl"] * 4,
        ["W, least squares"] * 4,
        ["W, true"] * 4,
    ]
    axes = figure.subplot_mosaic(layout, height_ratios=[1.5, 1.3, 1, 1, 1])

    errors.plot(ax=axes["errors"], logy=True, marker="o", title=f"{n_active} active features")
    axes["errors"].set(xlabel="training rows", ylabel="squared test error")

    correlations = {"estimated": posterior.task_correlation, "true": data.task_covariance}
    for title, correlation in correlations.items():
        plots.plot_task_correlation(correlation, ax=axes[f"{title} correlation"]).set_title(title)

    ax = axes["relevance"]
    inactive = np.flatnonzero(~data.active)
    ax.bar(range(len(data.active)), posterior.relevance, color=np.where(data.active, "C0", "C3"))
    ax.plot(inactive, np.zeros(len(inactive)), "x", color="C3", label="truly zero")
    ax.set(xlabel=f"feature ({data.active.sum()} active, {len(data.X)} rows)", ylabel="relevance")
    ax.legend()

    weights_by_title = {
        "W, sbmtl": posterior.coef,
        "W, least squares": _least_squares_weights(data),
        "W, true": data.coef,
    }
    largest_weight = np.abs(data.coef).max()
    for title, weights in weights_by_title.items():
        plots.plot_hinton(weights, ax=axes[title], largest=largest_weight).set_title(title)
    return figure


# Table 1 and Figure 3: multi-label classification.


def fit_labels(
    prior: priors.Prior, X: np.ndarray, Y: np.ndarray, rank: int = _CLASSIFICATION_RANK
) -> sbmtl.Posterior:
    """Fit the paper's multi-label model, as its Table 1 and Figure 3 do."""
    return _fit_with_papers_guide(sbmtl.Model(prior, rank=rank, likelihood="probit"), X, Y)


def _score_models(
    data: MultiLabelData,
    training_rows: np.ndarray,
    is_test: np.ndarray,
    extra_ranks: Sequence[int] = (),
) -> list[dict[str, Any]]:
    """Score the three priors, Student-t at any extra ranks, and the baselines on one split."""
    X = data.X[training_rows]
    Y = data.Y[training_rows]
    X_test = data.X[is_test]

    probabilities = {}
    for name, prior in _CLASSIFICATION_PRIORS.items():
        probabilities[name] = fit_labels(prior, X, Y).predict(X_test)
    for rank in extra_ranks:
        posterior = fit_labels(priors.StudentT(), X, Y, rank)
        probabilities[f"Student-t, K = {rank}"] = posterior.predict(X_test)
    for name, predict_baseline in BASELINES.items():
        probabilities[name] = predict_baseline(X, Y, X_test)
    return [
        {"model": name} | score_labels(data.Y[is_test], predicted)
        for name, predicted in probabilities.items()
    ]


def _table_1(arguments: Namespace) -> tuple[pd.DataFrame, None]:
    """Score every model on Yeast and on Scene, beside the paper's scores."""
    n_random_splits = arguments.repeats or _CLASSIFICATION_REPEATS
    tables = {}
    for name, published_scores in _PUBLISHED_SCORES.items():
        table = _score_on_splits(name, load_multilabel(name, arguments.data), n_random_splits)
        published = pd.DataFrame(published_scores, index=["paper: accuracy", "paper: AUC"]).T
        tables[name] = table.join(published)
        _print_table(
            f"{name}, K = {_CLASSIFICATION_RANK}: the standard split, "
            f"{n_random_splits} random splits, and the paper",
            tables[name],
        )
    return pd.concat(tables, names=["data"]).reset_index(), None


def _score_on_splits(name: str, data: MultiLabelData, n_random_splits: int) -> pd.DataFrame:
    """Tabulate the scores on the standard split, and over random splits of the same sizes."""
    random_splits = [
        np.random.default_rng(seed).permutation(data.is_training) for seed in range(n_random_splits)
    ]
    scores_by_split = []
    for is_training in _with_progress_bar([data.is_training, *random_splits], name):
        # Scene's rows are sorted by label, which would mislead the baselines' cross-validation.
        training_rows = np.random.default_rng(0).permutation(np.flatnonzero(is_training))
        scores = _score_models(data, training_rows, ~is_training, extra_ranks=_LOWER_RANKS)
        scores_by_split.append(pd.DataFrame(scores))

    table = scores_by_split[0].set_index("model")
    random_scores = pd.concat(scores_by_split[1:]).groupby("model")
    ddof = 1 if n_random_splits > 1 else 0
    for metric in METRICS:
        mean = random_scores[metric].mean().map("{:.4f}".format)
        std = random_scores[metric].std(ddof=ddof).map("{:.4f}".format)
        table[f"random: {metric}"] = mean + " ± " + std
    return table


def _figure_3(arguments: Namespace) -> tuple[pd.DataFrame, Figure]:
    """Score every model on Scene's standard test rows, against the number of training rows."""
    data = load_multilabel("scene", arguments.data)
    n_repeats = arguments.repeats or _CLASSIFICATION_REPEATS
    available_rows = np.flatnonzero(data.is_training)
    results = []
    runs = list(itertools.product(_SCENE_TRAINING_SIZES, range(n_repeats)))
    for n_rows, seed in _with_progress_bar(runs):
        training_rows = np.random.default_rng(seed).choice(available_rows, n_rows, replace=False)
        for scores in _score_models(data, training_rows, ~data.is_training):
            results.append({"rows": n_rows} | scores)
    repeated_scores = pd.DataFrame(results).groupby(["rows", "model"], sort=False)

    figure = Figure(figsize=(10, 4), layout="constrained")
    for ax, metric in zip(figure.subplots(1, 2), ("accuracy", "micro AUC"), strict=True):
        mean = repeated_scores[metric].mean().unstack()
        std = repeated_scores[metric].std().unstack().fillna(0)
        _print_table(f"Scene, {metric}", mean)
        mean.plot(ax=ax, yerr=std, marker="o", capsize=2, xlabel="training rows", ylabel=metric)
    return repeated_scores.mean().reset_index(), figure
