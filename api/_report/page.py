"""One self-contained HTML page about a fit."""

from importlib import resources

import jinja2
import numpy as np
import pandas as pd

import sbmtl
from sbmtl.inference._auto.methods import METHODS
from sbmtl.inference._data.encoding import Encoding
from sbmtl.inference._data.tables import Table
from sbmtl.inference._helpers import File, write_whole
from sbmtl.inference._posterior import Posterior, fit_of
from sbmtl.inference._results.selection import second_moments
from sbmtl.inference._results.signals import has_signals

from . import figures
from .scores import score_held_out

_MOST_ROWS = 200


def _baselines(encoding: Encoding) -> list[str]:
    """What each feature's effect is measured against."""
    by_column = [
        "one unit less"
        if not levels
        else f"{column}={levels[0]}"
        if len(levels) == 2
        else f"the average level of {column}"
        for column, levels in zip(encoding.columns, encoding.levels, strict=True)
    ]
    return [by_column[column] for column in encoding.column_of_feature]


def _selected(posterior: Posterior) -> pd.DataFrame:
    fit, table = fit_of(posterior), posterior.summary()
    order = np.argsort(-second_moments(fit), kind="stable")
    baselines = np.array(_baselines(fit.preprocessing.encoding), object)[order]
    return table.assign(baseline=baselines)[table["selected"]].reset_index()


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
    selected = _selected(posterior)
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
        if fit_of(posterior).estimates.explained is None
        else posterior.explained_variance(),
        n_selected=len(selected),
        selected=selected.head(_MOST_ROWS).to_dict("records"),
        most_features=figures.MOST_FEATURES,
        most_tasks=figures.MOST_TASKS,
        most_panels=figures.MOST_PANELS,
        most_rows=_MOST_ROWS,
        pictures={
            "signals": None if signals is None else figures.signals(posterior),
            "predictions": None if held_out is None else figures.predictions(scored, held_out),
            "scales": figures.scales(posterior),
            "weights": figures.weights(posterior),
            "tasks": figures.task_correlation(posterior) if len(posterior.coef) > 1 else None,
            "noise": figures.noise_network(posterior),
            "calibration": None if held_out is None else figures.calibration(held_out),
            "bound": None if fit_of(posterior).elbo is None else figures.bound(posterior),
        },
    )
    write_whole(path, page.encode())
