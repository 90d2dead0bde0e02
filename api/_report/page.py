"""One self-contained HTML page about a fit."""

from importlib import resources

import jinja2

import sbmtl
from sbmtl.inference._auto.methods import METHODS
from sbmtl.inference._data.tables import Table
from sbmtl.inference._helpers.files import File, write_whole
from sbmtl.inference._posterior import Posterior, fit_of

from . import figures
from .scores import score_held_out

_MOST_ROWS = 200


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
    features = posterior.summary()
    selected = features[features["selected"]].reset_index()
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        version=sbmtl.__version__,
        posterior=posterior,
        method=METHODS[posterior.method].title,
        scored=scored,
        held_out=held_out,
        n_selected=len(selected),
        selected=selected.head(_MOST_ROWS).to_dict("records"),
        most_features=figures.MOST_FEATURES,
        most_tasks=figures.MOST_TASKS,
        pictures={
            "scales": figures.scales(posterior),
            "weights": figures.weights(posterior),
            "tasks": figures.task_correlation(posterior) if len(posterior.coef) > 1 else None,
            "calibration": None if held_out is None else figures.calibration(held_out),
            "bound": None if fit_of(posterior).elbo is None else figures.bound(posterior),
        },
    )
    write_whole(path, page.encode())
