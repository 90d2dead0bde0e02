"""One self-contained HTML page about a fit."""

import os
from importlib import resources
from typing import Any

import jinja2

import sbmtl
from sbmtl.inference._posterior import Posterior
from sbmtl.inference._store.file import replacing

from . import figures
from .scores import score_held_out

_MOST_ROWS = 200
_METHODS = {
    "ep": "expectation propagation",
    "vi": "variational inference",
    "nuts": "the No-U-Turn sampler",
}


def write_report(
    posterior: Posterior,
    path: str | os.PathLike[str],
    X_test: Any = None,
    Y_test: Any = None,
    *,
    held_out_fit: Posterior | None = None,
    title: str = "sbmtl report",
) -> None:
    """Write one HTML page, readable without knowing the paper, that needs no other file.

    Parameters
    ----------
    X_test, Y_test
        Rows that were held out, for the sections on accuracy and calibration.
    held_out_fit
        The fit to score on them, if ``posterior`` itself was fitted to all rows.
    """
    if (X_test is None) != (Y_test is None):
        raise ValueError("Give both X_test and Y_test, or neither.")
    scored = held_out_fit or posterior
    held_out = None if X_test is None else score_held_out(scored, X_test, Y_test)
    has_scores = held_out is not None and bool(held_out.continuous or held_out.binary)
    features = posterior.summary()
    selected = features[features["selected"]].reset_index()
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        version=sbmtl.__version__,
        posterior=posterior,
        method=_METHODS[posterior.method],
        scored=scored,
        held_out=held_out if has_scores else None,
        n_selected=len(selected),
        selected=selected.head(_MOST_ROWS).to_dict("records"),
        most_features=figures.MOST_FEATURES,
        most_tasks=figures.MOST_TASKS,
        pictures={
            "scales": figures.scales(posterior),
            "weights": figures.weights(posterior),
            "tasks": len(posterior.coef) > 1 and figures.task_correlation(posterior),
            "calibration": held_out and has_scores and figures.calibration(held_out),
            "bound": posterior.method == "vi" and figures.bound(posterior),
        },
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
