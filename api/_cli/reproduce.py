"""The paper's experiments, with the paper's guide, beside its published numbers."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from tqdm import tqdm

import sbmtl

from .. import plots, priors
from .._files.table import write_csv
from ..datasets import paper_simulation
from .main import say
from .multilabel import BASELINES, METRICS, load_multilabel, scores

_PRIORS = {"Laplace": priors.Laplace(), "Student-t": priors.StudentT(), "ARD": priors.ARD()}
_SIMULATED = sbmtl.Model(priors.StudentT(), rank=1, noise="shared")
_RANK, _OTHER_RANKS = 10, (0, 1, 3)
_PUBLISHED = {  # Table 1: accuracy and AUC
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


def _show(title: str, table: pd.DataFrame) -> None:
    print(title, table.to_string(float_format="{:.4f}".format, na_rep=""), "", sep="\n")


def _fit_paper(model: sbmtl.Model, X: Any, Y: Any) -> sbmtl.Posterior:
    """The experiments report what the paper's guide does, collapsed or not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The guide 'paper' has collapsed")
        return sbmtl.fit_vi(model, X, Y, guide="paper", progress=False)


def fit_labels(prior: priors.Prior, X: Any, Y: Any, rank: int = _RANK) -> sbmtl.Posterior:
    """Fit the paper's multi-label model, as its Table 1 and Figure 3 do."""
    return _fit_paper(sbmtl.Model(prior, rank=rank, likelihood="probit"), X, Y)


def _simulation_errors(n_active: int, repeats: int) -> pd.DataFrame:
    rows = []
    for n_rows, seed in tqdm(
        [(n, s) for n in range(20, 101, 10) for s in range(repeats)], leave=False, disable=None
    ):
        truth = paper_simulation(n_rows, n_active=n_active, n_test=10_000, seed=seed)
        predictions = {
            "sbmtl": _fit_paper(_SIMULATED, truth.X, truth.Y).predict(truth.X_test),
            "least squares": truth.X_test @ np.linalg.lstsq(truth.X, truth.Y)[0],
            "true W": truth.X_test @ truth.coef.T,
        }
        rows.append(
            {"rows": n_rows} | {k: np.mean((v - truth.Y_test) ** 2) for k, v in predictions.items()}
        )
    return pd.DataFrame(rows).groupby("rows").mean()


def _structure_recovery(repeats: int) -> pd.DataFrame:
    rows, pairs = [], np.triu_indices(5, 1)
    for guide, n_active in [("paper", 25), ("paper", 15), ("joint", 25), ("joint", 15)]:
        for seed in range(repeats):
            truth = paper_simulation(100, n_active=n_active, seed=seed)
            fit = sbmtl.fit_vi(_SIMULATED, truth.X, truth.Y, guide=guide)
            found = fit.task_correlation[pairs]
            rows.append(
                {
                    "guide": guide,
                    "active": n_active,
                    "active rank first": fit.relevance[truth.active].min()
                    > fit.relevance[~truth.active].max(),
                    "right signs": np.mean(found * truth.task_covariance[pairs] > 0),
                    "mean correlation": np.abs(found).mean(),
                }
            )
    return pd.DataFrame(rows).groupby(["guide", "active"], sort=False).mean()


def _figure2(arguments: Namespace) -> tuple[pd.DataFrame, Figure]:
    # The paper does not say how many features were active.
    errors = {n: _simulation_errors(n, arguments.repeats or 25) for n in (10, 25)}
    for n_active, table in errors.items():
        _show(f"Mean squared test error, {n_active} active features", table)
    _show(
        "Structure at 100 rows (true correlation 0.9)", _structure_recovery(arguments.repeats or 25)
    )
    truth = paper_simulation(60)
    fit = _fit_paper(_SIMULATED, truth.X, truth.Y)
    figure = Figure(figsize=(11, 9), layout="constrained")
    axes = figure.subplot_mosaic("eeab;eess;WWWW;LLLL;TTTT", height_ratios=[1.5, 1.3, 1, 1, 1])
    errors[10].plot(ax=axes["e"], logy=True, marker="o", title="10 active features")
    axes["e"].set(xlabel="training rows", ylabel="squared test error")
    plots.plot_task_correlation(fit.task_correlation, ax=axes["a"]).set_title("estimated")
    plots.plot_task_correlation(truth.task_covariance, ax=axes["b"]).set_title("true")
    axes["s"].bar(range(50), fit.relevance, color=np.where(truth.active, "C0", "C3"))
    axes["s"].plot(np.flatnonzero(~truth.active), np.zeros(25), "x", color="C3", label="truly zero")
    axes["s"].set(xlabel="feature (25 active, 60 rows)", ylabel="relevance")
    axes["s"].legend()
    estimates = {
        "sbmtl": fit.coef,
        "least squares": np.linalg.lstsq(truth.X, truth.Y)[0].T,
        "true": truth.coef,
    }
    for key, (name, coef) in zip("WLT", estimates.items(), strict=True):
        plots.plot_hinton(coef, ax=axes[key], largest=np.abs(truth.coef).max()).set_title(
            f"W, {name}"
        )
    return pd.concat(errors, names=["active"]).reset_index(), figure


def _compete(X: Any, Y: Any, train: Any, test: Any, other_ranks: tuple[int, ...] = ()) -> list[Any]:
    """Scores of the three priors and the baselines on one split."""
    entries = [(name, prior, _RANK) for name, prior in _PRIORS.items()]
    entries += [(f"Student-t, K = {rank}", priors.StudentT(), rank) for rank in other_ranks]
    predictions = {
        name: fit_labels(prior, X[train], Y[train], rank).predict(X[test])
        for name, prior, rank in entries
    }
    predictions |= {
        name: baseline(X[train], Y[train], X[test]) for name, baseline in BASELINES.items()
    }
    return [{"model": name} | scores(Y[test], predicted) for name, predicted in predictions.items()]


def _shuffled(mask: np.ndarray) -> np.ndarray:
    """Scene's rows are sorted by label, which would mislead the baselines' cross-validation."""
    return np.random.default_rng(0).permutation(np.flatnonzero(mask))


def _table1(arguments: Namespace) -> tuple[pd.DataFrame, None]:
    tables = {}
    for name, published in _PUBLISHED.items():
        X, Y, standard = load_multilabel(name, arguments.data)
        splits = [
            np.random.default_rng(seed).permutation(standard)
            for seed in range(arguments.repeats or 5)
        ]
        runs = [
            pd.DataFrame(_compete(X, Y, _shuffled(train), ~train, _OTHER_RANKS))
            for train in tqdm([standard, *splits], desc=name, leave=False, disable=None)
        ]
        table = runs[0].set_index("model")
        random = pd.concat(runs[1:]).groupby("model")
        for metric in METRICS:
            mean, spread = random[metric].mean(), random[metric].std(ddof=min(1, len(splits) - 1))
            table[f"random: {metric}"] = mean.map("{:.4f} ± ".format) + spread.map("{:.4f}".format)
        tables[name] = table.join(pd.DataFrame(published, ["paper: accuracy", "paper: AUC"]).T)
        _show(
            f"{name}, K = {_RANK}: the standard split, {len(splits)} random splits, and the paper",
            tables[name],
        )
    return pd.concat(tables, names=["data"]).reset_index(), None


def _figure3(arguments: Namespace) -> tuple[pd.DataFrame, Figure]:
    X, Y, standard = load_multilabel("scene", arguments.data)
    runs = [
        (n, seed) for n in (100, 200, 400, 600, 800, 1000) for seed in range(arguments.repeats or 5)
    ]
    rows = []
    for n_rows, seed in tqdm(runs, leave=False, disable=None):
        train = np.random.default_rng(seed).choice(np.flatnonzero(standard), n_rows, replace=False)
        rows += [{"rows": n_rows} | row for row in _compete(X, Y, train, ~standard)]
    results = pd.DataFrame(rows).groupby(["rows", "model"], sort=False)
    figure = Figure(figsize=(10, 4), layout="constrained")
    for ax, metric in zip(figure.subplots(1, 2), METRICS, strict=False):
        mean, spread = results[metric].mean().unstack(), results[metric].std().unstack().fillna(0)
        _show(f"Scene, {metric}", mean)
        mean.plot(ax=ax, yerr=spread, marker="o", capsize=2, xlabel="training rows", ylabel=metric)
    return results.mean().reset_index(), figure


def reproduce(arguments: Namespace) -> None:
    if arguments.repeats is not None and arguments.repeats < 1:
        raise ValueError(f"--repeats must be at least 1; got {arguments.repeats}.")
    run = {"figure2": _figure2, "table1": _table1, "figure3": _figure3}[arguments.experiment]
    stem = Path(arguments.out) / arguments.experiment
    stem.parent.mkdir(parents=True, exist_ok=True)
    table, figure = run(arguments)
    write_csv(table, f"{stem}.csv")
    if figure:
        figure.savefig(f"{stem}.png", dpi=100)
    say(f"Wrote {stem}.csv{' and .png' if figure else ''}.")
