"""Save the fixtures of a file format, and record all that the release reads back from them.

    python tests/released/recording.py

Run it once for each format, with the commit that releases it. Its files are never rewritten.

For format N, each fixture is saved as formatN_NAME.nc. Their results are all in formatN.npz, under
the keys NAME/RESULT. The names of the results are stored there, and so must not change.
"""

import contextlib
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from released_fits import all_fixtures

import sbmtl
from sbmtl._cli.main import main
from sbmtl.inference.storage.writer import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"

# Every posterior has these arrays.
ESTIMATES = (
    "coef",
    "coef_std",
    "lfsr",
    "intercept",
    "relevance",
    "task_covariance",
    "noise_covariance",
)
# These are the fields that a model had in format 1.
FORMAT_1_MODEL_FIELDS = (
    "prior",
    "rank",
    "groups",
    "covariates",
    "group_covariance",
    "likelihood",
    "noise",
    "noise_variance",
    "tau",
    "task_covariance",
    "standardize",
)


def _description(posterior):
    """Write the model's first fields, the posterior itself, its notices and its names as text."""
    values = [getattr(posterior.model, name) for name in FORMAT_1_MODEL_FIELDS]
    values += [posterior, posterior.notices, posterior.classes]
    values += [posterior.feature_names, posterior.task_names, posterior.group_names]
    texts = [repr(np.asarray(value, object).tolist()) for value in values]
    # A posterior's text ends with its notices, which are recorded by themselves.
    return np.array([text.split("\n  Notice")[0] for text in texts])


def _format_1_results(posterior, X):
    """Give what a user could read from a file of any format."""
    results = {name: getattr(posterior, name) for name in ESTIMATES}
    results["mean"], results["std"] = posterior.predict(X, return_std=True)
    results["support"] = posterior.support()
    results["description"] = _description(posterior)
    with contextlib.suppress(AttributeError):  # Only VI has an ELBO.
        results["elbo"] = posterior.elbo
    with contextlib.suppress(ValueError):  # A file of means alone has no draws.
        for name, draws in posterior.to_arviz(draws=8)["posterior"].items():
            results[f"draws of {name}"] = draws.values[:, :2]
    return results


def _format_2_results(posterior, X):
    """Give the results that were first recorded for format 2."""
    results = {"interval": np.array(posterior.predict_interval(X, 0.8))}
    for target, probabilities in posterior.predict_levels(X).items():
        results[f"levels of {target}"] = probabilities
    for name, column in posterior.summary("weight").items():
        values = column.fillna(-1) if name == "signal" else column
        results[f"summary's {name}"] = np.array(values.tolist())
    with contextlib.suppress(ValueError):  # Not every fit has signals.
        # No release with a recording had these two columns.
        signals = posterior.signals().drop(columns=["places", "pips"], errors="ignore")
        results["signals"] = np.array(signals.round(9).to_csv())
    model = posterior.model
    declared = [model.prior_weights, model.hold_scale, model.task_specific]
    results["declared"] = np.array(repr([*declared, posterior.likelihoods, posterior.levels]))
    return results


def _format_3_results(posterior):
    """Give the results that were first recorded for format 3. Most fits lack some of them."""
    results = {}
    with contextlib.suppress(AttributeError):
        results["pip"] = posterior.pip
    with contextlib.suppress(AttributeError):
        results["annotation effects"] = posterior.annotation_effects.to_numpy()
    with contextlib.suppress(ValueError):
        results["explained"] = posterior.explained_variance().to_numpy()
    results["network"] = posterior.network().to_numpy()
    model = posterior.model
    for column in [posterior.feature_names[0], *(model.random_effects or ())]:
        with contextlib.suppress(ValueError):  # The level of a category is not a column.
            effect = posterior.effect(column)
            results[f"effect of {column}"] = effect[["effect", "lower", "upper"]].to_numpy()
    terms = [model.smooth, model.random_effects, model.exposure]
    results["terms"] = np.array(repr([*terms, model.background, model.background_variance]))
    return results


def all_results(posterior, X):
    """Give all that a user reads from an opened model, with its predictions of the rows X."""
    results = _format_1_results(posterior, X)
    results |= _format_2_results(posterior, X)
    results |= _format_3_results(posterior)
    return results


def fixture_path(version, name):
    return FIXTURES / f"format{version}_{name}.nc"


def read_recording(version, name):
    """Give the rows that a fixture predicted, and its recorded results."""
    prefix = f"{name}/"
    with np.load(FIXTURES / f"format{version}.npz") as arrays:
        keys = [key for key in arrays if key.startswith(prefix)]
        results = {key.removeprefix(prefix): arrays[key] for key in keys}
    X = results.pop("X")
    if X.ndim == 0:  # A frame is recorded as the text of a CSV file.
        X = pd.read_csv(io.StringIO(X.item()))
    return X, results


def record_fixtures(version):
    """Save each fixture, open it again, and record its results."""
    arrays = {}
    for fixture in all_fixtures():
        path = fixture_path(version, fixture.name)
        fixture.posterior.save(path, means_only=fixture.means_only, row_level=fixture.row_level)
        X = fixture.X_new
        results = all_results(sbmtl.load(path), X)
        results["X"] = X.to_csv(index=False) if isinstance(X, pd.DataFrame) else X
        arrays |= {f"{fixture.name}/{key}": values for key, values in results.items()}
    np.savez_compressed(FIXTURES / f"format{version}.npz", **arrays)


def record_command_line(version):
    """Fit a spreadsheet by the command line, and save its predictions and its summary."""
    stem = f"format{version}_command_line"
    model = f"{stem}.nc"
    options = ["--targets=level,ill", "--id=id", "--na-values=-999", "--not-na=NA"]
    options += ["--covariates=d", "--method=ep"]
    with contextlib.chdir(FIXTURES):
        main(["fit", "study_de.csv", "--out", model, *options])
        main(["predict", model, "study_de.csv", "--out", f"{stem}_predict.csv"])
        main(["summary", model, "--out", f"{stem}_summary.csv"])


if __name__ == "__main__":
    # The samplers take too few draws to converge, which does not matter here.
    with warnings.catch_warnings(action="ignore"):
        record_fixtures(FORMAT_VERSION)
        record_command_line(FORMAT_VERSION)
