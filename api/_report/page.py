"""This module writes one self-contained HTML page about a fit, by filling in ``report.html``."""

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
from .meaning import describe_effect
from .scores import HeldOutScores, describe_baseline_inputs, score_held_out

# The page's tables stop after this many rows. The commands ``summary`` and ``signals`` list all.
_MAX_TABLE_ROWS = 200


def write_report(
    posterior: Posterior,
    path: File,
    X_test: Table = None,
    Y_test: Table = None,
    *,
    held_out_fit: Posterior | None = None,
    title: str = "sbmtl report",
) -> None:
    """Write one HTML page that needs no other file, and no knowledge of the paper.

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
    scored_posterior = held_out_fit or posterior
    held_out = _held_out_scores(scored_posterior, X_test, Y_test)

    fit = fit_of(posterior)
    features, covariates = _summarize_features_and_covariates(posterior)
    selected = features[features["selected"]]
    curved_features = _curved_features(pd.concat([features, covariates]))
    signals = posterior.signals().to_dict("records") if has_signals(fit) else None
    explained = None if fit.selection.explained is None else posterior.explained_variance()
    method = METHODS[posterior.method].title if posterior.method in METHODS else posterior.method

    page = _load_template().render(
        title=title,
        version=sbmtl.__version__,
        posterior=posterior,
        method=method,
        is_sampled=fit.chains is not None,
        scored_posterior=scored_posterior,
        held_out=held_out,
        signals=signals,
        explained=explained,
        n_features=len(features),
        n_selected=len(selected),
        selected=_rows_with_meanings(posterior, selected),
        covariates=_rows_with_meanings(posterior, covariates),
        curved_features=curved_features,
        baseline_inputs=describe_baseline_inputs(fit),
        held_out_warnings=_warnings_about_features(scored_posterior, X_test),
        max_features=figures.MAX_FEATURES,
        max_tasks=figures.MAX_TASKS,
        max_panels=figures.MAX_PREDICTION_PANELS,
        max_rows=_MAX_TABLE_ROWS,
        pictures=_draw_pictures(posterior, curved_features, scored_posterior, held_out),
    )
    write_whole(path, page.encode())


def _load_template() -> jinja2.Template:
    """Load the page's template. It escapes every value, since names come from the user's files."""
    text = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(text)


def _held_out_scores(posterior: Posterior, X: Table, Y: Table) -> HeldOutScores | None:
    """Score the held-out rows, unless there are none or all their targets are missing."""
    if X is None:
        return None
    scores = score_held_out(posterior, X, Y)
    return scores if scores.continuous or scores.binary else None


def _summarize_features_and_covariates(posterior: Posterior) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split the summary into the rows of the features and the rows of the covariates."""
    summary = posterior.summary().reset_index()
    is_covariate = summary["relevance"].isna()
    return summary[~is_covariate], summary[is_covariate]


def _curved_features(summary: pd.DataFrame) -> list[str]:
    """Name the features whose effect is not a line."""
    if "curved" not in summary:
        return []
    return summary["feature"][summary["curved"]].tolist()


def _rows_with_meanings(posterior: Posterior, summary: pd.DataFrame) -> list[dict[str, Any]]:
    """Give the first rows of a summary, each with a sentence that says what its weight means."""
    fit = fit_of(posterior)
    rows = summary.head(_MAX_TABLE_ROWS).to_dict("records")
    return [row | {"meaning": describe_effect(fit, row)} for row in rows]


def _warnings_about_features(posterior: Posterior, X: Table) -> list[str]:
    """Say which held-out features are unlike the training rows, as if their unit had changed."""
    preprocessing = fit_of(posterior).preprocessing
    feature_model = preprocessing.feature_model
    if X is None or isinstance(X, Blocks) or not feature_model.std.any():
        return []
    encoding = preprocessing.encoding
    return feature_model.unlike_training(encoding.encode_features(X), encoding)


def _draw_pictures(
    posterior: Posterior,
    curved_features: list[str],
    scored_posterior: Posterior,
    held_out: HeldOutScores | None,
) -> dict[str, str | None]:
    """Draw each picture that the template names, or give None if it does not apply to this fit."""
    fit = fit_of(posterior)
    has_several_tasks = len(posterior.coef) > 1
    has_features = bool(posterior.feature_names)
    has_shrunk_features = (
        fit.preprocessing.group_of_feature[: len(posterior.feature_names)] >= 0
    ).any()
    return {
        "signals": figures.draw_signals(posterior) if has_signals(fit) and has_features else None,
        "predictions": figures.draw_predictions(scored_posterior, held_out) if held_out else None,
        "curves": figures.draw_curves(posterior, curved_features) if curved_features else None,
        "scales": figures.draw_scales(posterior) if has_shrunk_features else None,
        "weights": figures.draw_weights(posterior) if has_features else None,
        "tasks": figures.draw_task_correlation(posterior) if has_several_tasks else None,
        "noise": figures.draw_noise_network(posterior),
        "calibration": figures.draw_calibration(held_out) if held_out else None,
        "elbo": figures.draw_elbo(posterior) if fit.elbo is not None else None,
    }
