"""Comparing models by how well they predict rows that they were not fitted to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from ..models._model import Model
from . import entry
from .checks import check_choice, check_count
from .data.encoding import subjects_of
from .data.tables import Table, check_rows
from .methods import METHODS
from .posterior.prediction import row_log_predictives
from .public import fit_of


def _indexable(table: Table) -> Table:
    if sparse.issparse(table):
        return sparse.csr_array(table)
    return table if hasattr(table, "shape") else np.asarray(table)


def _take(table: Table, rows: np.ndarray) -> Table:
    return table.iloc[rows] if hasattr(table, "iloc") else table[rows]


def _table(
    sums: dict[str, np.ndarray], counts: np.ndarray, converged: dict[str, bool]
) -> pd.DataFrame:
    """From each model's sum over the observed cells of each held-out row, or subject."""
    best = max(sums.values(), key=np.sum)
    rows = {}
    for name, own in sums.items():
        difference = (own - best).sum() / counts.sum()
        std = np.std(own - best - difference * counts, ddof=1)
        rows[name] = {
            "log_predictive": own.sum() / counts.sum(),
            "difference": difference,
            "standard_error": std * np.sqrt(len(counts)) / counts.sum(),
            "converged": converged[name],
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.sort_values("log_predictive", ascending=False, kind="stable")


def cross_validate(
    models: Mapping[str, Model],
    X: Table,
    Y: Table,
    *,
    method: str = "ep",
    folds: Any = 5,
    seed: int = 0,
    **options: object,
) -> pd.DataFrame:
    """Compare models by refitting each without some rows, and scoring it on those rows.

    Use it where ``arviz.loo`` warns of large Pareto k, as it does when features outnumber rows.

    Parameters
    ----------
    models
        By name.
    X, Y
        As for :func:`fit_ep`, in memory.
    method
        The name of the method that fits them all.
    folds
        How many random parts to cut the rows into. They keep together the rows of each level of
        the random effect with most levels. It can also be a scikit-learn splitter, or a list of
        (training, test) positions, for rows in time order.
    seed
        Of the random parts.
    **options
        For each fit.

    Returns
    -------
    pandas.DataFrame
        A row per model, best first: the mean ``log_predictive`` of an observed cell, its
        ``difference`` from the best, the ``standard_error`` of that over rows, and whether every
        fit ``converged``.

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(50, 60, 3, 2, r_squared=0.8)[:2]
    >>> priors = {"dense": sbmtl.priors.Laplace(), "sparse": sbmtl.priors.VarianceGamma()}
    >>> list(sbmtl.cross_validate({k: sbmtl.Model(p) for k, p in priors.items()}, X, Y).index)
    ['sparse', 'dense']
    """
    check_choice("method", method, METHODS)
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f'models must be a dict such as {{"name": model}}; got {models!r}.')
    if "sample_weight" in options:
        raise ValueError("cross_validate takes no sample_weight: repeat the rows, and give folds.")
    X, Y = _indexable(X), _indexable(Y)
    if X.shape[0] != Y.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, but Y has {Y.shape[0]}.")
    check_rows(X, Y, "Y")
    subjects = subjects_of(X, [c for model in models.values() for c in model.random_effects or ()])
    if np.isscalar(folds):
        check_count("folds", folds, least=2)
        make = KFold if subjects is None else GroupKFold
        folds = make(folds, shuffle=True, random_state=seed)
    splitter = check_cv(folds)
    takes_groups = get_routing_for_object(splitter).consumes("split", ["groups"])
    splits = list(splitter.split(X, Y, subjects if takes_groups else None))
    held = np.concatenate([test for _, test in splits])
    units = np.arange(len(held)) if subjects is None else subjects[held]
    fit, options = getattr(entry, f"fit_{method}"), {"progress": False} | options
    sums, converged = {}, dict.fromkeys(models, True)
    for name, model in models.items():
        scores = []
        for training, test in splits:
            posterior = fit(model, *(_take(t, training) for t in (X, Y)), **options)
            held_out = (_take(table, test) for table in (X, Y))
            scores.append(row_log_predictives(fit_of(posterior), *held_out))
            converged[name] &= posterior.converged
        sums[name], counts = (np.bincount(units, own) for own in np.concatenate(scores, axis=1))
    return _table(sums, counts, converged)
