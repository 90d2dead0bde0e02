"""One self-contained HTML page about a fit."""

from importlib import resources
from typing import Any

import jinja2
import pandas as pd

import sbmtl

from ..inference.data.blocks import Blocks
from ..inference.data.tables import Table
from ..inference.methods import METHODS
from ..inference.posterior.credible_sets import has_signals
from ..inference.public import Posterior, fit_of
from ..inference.writing import File, write_whole
from . import figures
from .meaning import meaning
from .scores import known_columns, score_held_out

_MOST_ROWS = 200


def _effects(posterior: Posterior) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The summary's rows for the features and for the covariates."""
    table = posterior.summary().reset_index()
    is_covariate = table["relevance"].isna()
    return table[~is_covariate], table[is_covariate]


def _in_words(posterior: Posterior, table: pd.DataFrame) -> list[dict[str, Any]]:
    rows = table.head(_MOST_ROWS).to_dict("records")
    return [row | {"meaning": meaning(fit_of(posterior), row)} for row in rows]


def _unlike_training(posterior: Posterior, X: Table) -> list[str]:
    record = fit_of(posterior).preprocessing
    if X is None or isinstance(X, Blocks) or not record.feature_model.std.any():
        return []
    return record.feature_model.unlike_training(record.encoding.encode_features(X), record.encoding)


def write_report(
    posterior: Posterior,
    path: File,
    X_test: Table = None,
    Y_test: Table = None,
    *,
    held_out_fit: Posterior | None = None,
    title: str = "sbmtl report",
) -> None:
    """Write one HTML page, readable without knowing the paper, that needs no other file.

    Parameters
    ----------
    posterior
        The fit to describe.
    path
        Where to write the page.
    X_test, Y_test
        Rows that were held out, for the sections on accuracy and calibration.
    held_out_fit
        The fit to score on them, if ``posterior`` itself was fitted to all rows.
    title
        The page's heading.
    """
    if (X_test is None) != (Y_test is None):
        raise ValueError("Give both X_test and Y_test, or neither.")
    scored = held_out_fit or posterior
    held_out = None if X_test is None else score_held_out(scored, X_test, Y_test)
    if held_out is not None and not (held_out.continuous or held_out.binary):
        held_out = None
    features, covariates = _effects(posterior)
    every = pd.concat([features, covariates])
    curved = every["feature"][every["curved"]].tolist() if "curved" in every else []
    signals = posterior.signals().to_dict("records") if has_signals(fit_of(posterior)) else None
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        version=sbmtl.__version__,
        posterior=posterior,
        method=METHODS[posterior.method].title if posterior.method in METHODS else posterior.method,
        is_sampled=fit_of(posterior).chains is not None,
        scored=scored,
        held_out=held_out,
        signals=signals,
        explained=None
        if fit_of(posterior).selection.explained is None
        else posterior.explained_variance(),
        n_features=len(features),
        n_selected=features["selected"].sum(),
        selected=_in_words(posterior, features[features["selected"]]),
        covariates=_in_words(posterior, covariates),
        curved=curved,
        known=known_columns(fit_of(posterior)),
        unlike_training=_unlike_training(scored, X_test),
        most_features=figures.MOST_FEATURES,
        most_tasks=figures.MOST_TASKS,
        most_panels=figures.MOST_PANELS,
        most_rows=_MOST_ROWS,
        pictures={
            "signals": None if signals is None else figures.signals(posterior),
            "predictions": None if held_out is None else figures.predictions(scored, held_out),
            "curves": figures.curves(posterior, curved),
            "scales": figures.scales(posterior),
            "weights": figures.weights(posterior),
            "tasks": figures.task_correlation(posterior) if len(posterior.coef) > 1 else None,
            "noise": figures.noise_network(posterior),
            "calibration": None if held_out is None else figures.calibration(held_out),
            "bound": None if fit_of(posterior).elbo is None else figures.bound(posterior),
        },
    )
    write_whole(path, page.encode())
