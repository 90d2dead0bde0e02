"""This module writes one self-contained HTML page about a fit, by filling in ``report.html``."""

from importlib import resources
from typing import Any

import jinja2
import numpy as np
import pandas as pd

import sbmtl

from ..inference.data.blocks import Blocks
from ..inference.data.tables import Table
from ..inference.methods import METHODS
from ..inference.posterior.contrasts import reference_level
from ..inference.posterior.credible_sets import DEFAULT_LEVEL, has_signals
from ..inference.posterior.fit import Fit
from ..inference.posterior.summaries import COVARIATE_GROUP
from ..inference.public import Posterior, fit_of
from ..inference.writing import File, write_whole
from . import figures
from .meaning import describe_effect
from .scores import HeldOutScores, describe_baseline_inputs, score_held_out

# The page's tables stop after this many rows. The commands ``summary`` and ``signals`` list all.
_MAX_TABLE_ROWS = 200
# These are the limits on the covariates' effects, on pairs of tasks, and on the names in one cell.
_MAX_COVARIATE_ROWS = 40
_MAX_PAIRS = 21
_MAX_NAMES_IN_CELL = 12
# A category with up to this many levels is described by contrasts with a reference level.
_MAX_LEVELS_TO_CONTRAST = 20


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
    references = _references(fit)
    features, covariates = _split_off_covariates(
        posterior.summary(reference=references).reset_index()
    )
    covariate_weights = _covariate_weights(posterior, references) if len(covariates) else covariates
    selected = features[features["selected"]]
    curved_features = _curved_features(pd.concat([features, covariates]))
    signals = _signal_rows(posterior) if has_signals(fit) else None
    explained = None if fit.selection.explained is None else posterior.explained_variance()
    method = METHODS[posterior.method].title if posterior.method in METHODS else posterior.method

    is_shrunk = _is_shrunk(posterior)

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
        is_genome=fit.schema.variants is not None,
        **_genetic_rows(posterior),
        n_features=int(is_shrunk.sum()),
        n_selected=int((is_shrunk & posterior.support()).sum()),
        n_covariate_weights=len(covariate_weights),
        clear_covariates=covariates["feature"][
            covariates["selected"] & (covariates["lfsr"] < DEFAULT_LEVEL / 2)
        ].tolist(),
        max_names=_MAX_NAMES_IN_CELL,
        selected=_rows_with_meanings(posterior, selected),
        covariates=_rows_with_meanings(posterior, covariate_weights[:_MAX_COVARIATE_ROWS]),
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


def _is_shrunk(posterior: Posterior) -> np.ndarray:
    """Mark the named features that are not covariates."""
    return fit_of(posterior).preprocessing.group_of_feature[: len(posterior.feature_names)] >= 0


def _references(fit: Fit) -> dict[str, str]:
    """Give each category of a few levels its reference level."""
    encoding = fit.preprocessing.encoding
    names = [
        category.group
        for column, category in encoding.categories.items()
        if column not in encoding.aside and 1 < len(category.levels) <= _MAX_LEVELS_TO_CONTRAST
    ]
    return {name: reference_level(fit, name) for name in names} | dict(fit.schema.references)


def _split_off_covariates(summary: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split a summary into the rows of the features and the rows of the covariates."""
    is_covariate = summary["group"] == COVARIATE_GROUP
    return summary[~is_covariate], summary[is_covariate]


def _covariate_weights(posterior: Posterior, references: dict[str, str]) -> pd.DataFrame:
    """Give a row for each covariate and task, with the clearest first if there are many."""
    _, weights = _split_off_covariates(posterior.summary("weight", reference=references))
    if len(weights) <= _MAX_COVARIATE_ROWS:
        return weights
    # Each covariate's clearest task comes before any covariate's second.
    weights = weights.sort_values("lfsr", kind="stable")
    return weights.iloc[weights.groupby("feature").cumcount().argsort(kind="stable")]


def _signal_rows(posterior: Posterior) -> list[dict[str, Any]]:
    """Give the signals, with each member's probability and the stretch of genome that they span."""
    pip = pd.Series(posterior.pip, posterior.feature_names)
    rows = posterior.signals().to_dict("records")
    for row in rows:
        row["members"] = [f"{name} ({pip[name]:.0%})" for name in row["features"]]
        places = [place.rpartition(":") for place in row.get("places", ()) if place]
        positions = [
            int(position) for chromosome, _, position in places if chromosome == places[0][0]
        ]
        ends = (
            " to ".join(f"{end:,}" for end in sorted({min(positions), max(positions)}))
            if places
            else ""
        )
        row["span"] = f"chromosome {places[0][0]}, {ends}" if places else "–"
    return rows


def _genetic_rows(posterior: Posterior) -> dict[str, list[dict[str, Any]]]:
    """Give a genome's heritabilities, and its clearest genetic correlations."""
    fit = fit_of(posterior)
    if fit.schema.variants is None or fit.selection.genetic is None:
        return {"heritabilities": [], "genetic_correlations": []}
    pairs = posterior.genetic_correlation("pair")
    clarity = pairs["estimate"].abs() / (pairs["upper"] - pairs["lower"])
    return {
        "heritabilities": posterior.heritability().reset_index().to_dict("records"),
        "genetic_correlations": pairs.loc[clarity.nlargest(_MAX_PAIRS).index]
        .reset_index()
        .to_dict("records"),
    }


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
    has_shrunk_features = _is_shrunk(posterior).any()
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
