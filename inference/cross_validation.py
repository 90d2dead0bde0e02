"""Comparing models by how well they predict rows that they were not fitted to."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from ..models._model import Model
from . import entry
from .checks import check_choice, check_count, listed
from .choose_method import method_named
from .data.encoding import subjects_of
from .data.tables import Table, check_rows
from .methods import CHOICES, METHODS, check_supported, unsupported_part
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


def _method_for(model: Model, choice: str, options: Mapping[str, object]) -> str:
    """Check that the chosen method can fit the model, or for "auto" find the first that can."""
    check_choice("method", choice, CHOICES)
    rows = {name: method_named(name, options) for name in METHODS}
    if choice == "auto":
        able = (name for name, row in rows.items() if not unsupported_part(row, model))
        choice = next(able, "ep")  # If no method can, EP's refusal says so.
    check_supported(rows[choice], lambda _: model)
    return choice


def _methods_by_model(
    models: Mapping[str, Model], method: str | Mapping[str, str], options: Mapping[str, object]
) -> dict[str, str]:
    """Settle each model's method, so that any refusal comes before the first fit."""
    choices = method if isinstance(method, Mapping) else dict.fromkeys(models, method)
    if unknown := [name for name in choices if name not in models]:
        raise ValueError(f"method has {listed(unknown)}, but the models are {listed(models)}.")
    methods = {}
    for name, model in models.items():
        if not isinstance(model, Model):
            raise TypeError(f"models[{name!r}] must be a Model; got {model!r}.")
        try:
            methods[name] = _method_for(model, choices.get(name, "auto"), options)
        except ValueError as error:
            raise ValueError(f"For the model {name!r}: {error}") from None
    return methods


def _options_by_method(
    methods: set[str], options: Mapping[str, object]
) -> dict[str, dict[str, object]]:
    """Give each method the options that it takes, and refuse an option that none takes."""
    by_method = {}
    for method in sorted(methods):
        accepted = inspect.signature(getattr(entry, f"fit_{method}")).parameters
        by_method[method] = {name: value for name, value in options.items() if name in accepted}
    if unused := [name for name in options if not any(name in of for of in by_method.values())]:
        functions = " or ".join(f"fit_{method}" for method in by_method)
        raise TypeError(f"{listed(unused)} is not an option of {functions}.")
    return by_method


def _ranking(
    scores: dict[str, np.ndarray],
    n_observations: np.ndarray,
    converged: dict[str, bool],
    methods: dict[str, str],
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
            "method": methods[name],
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.sort_values("log_predictive", ascending=False, kind="stable")


def cross_validate(
    models: Mapping[str, Model],
    X: Table,
    Y: Table,
    *,
    method: str | Mapping[str, str] = "auto",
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
        ``"ep"``, ``"gibbs"``, ``"vi"`` or ``"nuts"``, for all the models; or a dict of those by
        model. With ``"auto"``, or if the dict leaves it out, a model gets the first of these that
        can fit it.
    folds
        How many random parts to cut the rows into. They keep together the rows of each level of
        the random effect with most levels. It can also be a scikit-learn splitter, or a list of
        (training, test) positions, for rows in time order.
    seed
        The seed from which the random parts are drawn.
    **options
        Each is passed to the fits whose method takes it.

    Returns
    -------
    pandas.DataFrame
        A row per model, best first: the mean ``log_predictive`` of an observation, its
        ``difference`` from the best, the ``standard_error`` of that over rows, whether every
        fit ``converged``, and the ``method`` that made the fits.

    Examples
    --------
    >>> import sbmtl
    >>> X, Y = sbmtl.datasets.simulate(50, 60, 3, 2, r_squared=0.8)[:2]
    >>> priors = {"dense": sbmtl.priors.Laplace(), "sparse": sbmtl.priors.VarianceGamma()}
    >>> list(sbmtl.cross_validate({k: sbmtl.Model(p) for k, p in priors.items()}, X, Y).index)
    ['sparse', 'dense']
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f'models must be a dict such as {{"name": model}}; got {models!r}.')
    if "sample_weight" in options:
        raise ValueError("cross_validate takes no sample_weight: repeat the rows, and give folds.")
    methods = _methods_by_model(models, method, options)
    method_options = _options_by_method(set(methods.values()), {"progress": False} | options)
    X, Y = _indexable(X), _indexable(Y)
    if X.shape[0] != Y.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, but Y has {Y.shape[0]}.")
    check_rows(X, Y, "Y")

    random_effects = [name for model in models.values() for name in model.random_effects or ()]
    subjects = subjects_of(X, random_effects)
    splits = _splits(folds, X, Y, subjects, seed)
    held_out = np.concatenate([test for _, test in splits])
    unit_of_row = np.arange(len(held_out)) if subjects is None else subjects[held_out]

    scores = {}
    converged = dict.fromkeys(models, True)
    for name, model in models.items():
        fit = functools.partial(
            getattr(entry, f"fit_{methods[name]}"), **method_options[methods[name]]
        )
        by_fold = []
        for training, test in splits:
            posterior = fit(model, _take(X, training), _take(Y, training))
            by_fold.append(row_log_predictives(fit_of(posterior), _take(X, test), _take(Y, test)))
            converged[name] &= posterior.converged
        row_scores, row_counts = np.concatenate(by_fold, axis=1)
        scores[name] = np.bincount(unit_of_row, row_scores)
        n_observations = np.bincount(unit_of_row, row_counts)
    return _ranking(scores, n_observations, converged, methods)
