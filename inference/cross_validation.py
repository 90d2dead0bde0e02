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

type _Split = tuple[np.ndarray, np.ndarray]  # the positions of the training rows and the test rows


def _indexable(table: Table) -> Table:
    """Give the table in a form from which rows can be taken by position."""
    if sparse.issparse(table):
        return sparse.csr_array(table)
    return table if hasattr(table, "shape") else np.asarray(table)


def _take(table: Table, rows: np.ndarray) -> Table:
    return table.iloc[rows] if hasattr(table, "iloc") else table[rows]


def _splits(folds: Any, X: Table, Y: Table, subjects: np.ndarray | None, seed: int) -> list[_Split]:
    """Cut the rows into folds, keeping each subject's rows together if the splitter can."""
    if np.isscalar(folds):
        check_count("folds", folds, minimum=2)
        splitter_type = KFold if subjects is None else GroupKFold
        folds = splitter_type(folds, shuffle=True, random_state=seed)
    splitter = check_cv(folds)
    takes_groups = get_routing_for_object(splitter).consumes("split", ["groups"])
    return list(splitter.split(X, Y, subjects if takes_groups else None))


def _ranking(
    scores: dict[str, np.ndarray], n_observations: np.ndarray, converged: dict[str, bool]
) -> pd.DataFrame:
    """Tabulate the models, best first.

    ``scores`` has each model's total log predictive density in each independent unit, which is a
    row or a subject. ``n_observations`` counts the observed values in each unit.
    """
    best = max(scores.values(), key=np.sum)
    n_total = n_observations.sum()
    rows = {}
    for name, score in scores.items():
        difference = (score - best).sum() / n_total
        # This is the usual standard error of a ratio of two sums.
        residuals = score - best - difference * n_observations
        rows[name] = {
            "log_predictive": score.sum() / n_total,
            "difference": difference,
            "standard_error": np.std(residuals, ddof=1) * np.sqrt(len(residuals)) / n_total,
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
        The models to compare, each under its name.
    X, Y
        As for :func:`fit_ep`, in memory.
    method
        The name of the method that fits them all.
    folds
        How many random parts to cut the rows into. They keep together the rows of each level of
        the random effect with most levels. It can also be a scikit-learn splitter, or a list of
        (training, test) positions, for rows in time order.
    seed
        The seed from which the random parts are drawn.
    **options
        These are passed to each fit.

    Returns
    -------
    pandas.DataFrame
        A row per model, best first: the mean ``log_predictive`` of an observation, its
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

    random_effects = [name for model in models.values() for name in model.random_effects or ()]
    subjects = subjects_of(X, random_effects)
    splits = _splits(folds, X, Y, subjects, seed)
    held_out = np.concatenate([test for _, test in splits])
    unit_of_row = np.arange(len(held_out)) if subjects is None else subjects[held_out]

    fit = getattr(entry, f"fit_{method}")
    options = {"progress": False} | options
    scores = {}
    converged = dict.fromkeys(models, True)
    for name, model in models.items():
        by_fold = []
        for training, test in splits:
            posterior = fit(model, _take(X, training), _take(Y, training), **options)
            by_fold.append(row_log_predictives(fit_of(posterior), _take(X, test), _take(Y, test)))
            converged[name] &= posterior.converged
        row_scores, row_counts = np.concatenate(by_fold, axis=1)
        scores[name] = np.bincount(unit_of_row, row_scores)
        n_observations = np.bincount(unit_of_row, row_counts)
    return _ranking(scores, n_observations, converged)
