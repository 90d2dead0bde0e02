"""This module holds the commands that fit and save a model: fit, transfer and demo."""

import contextlib
import dataclasses
import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import sbmtl

from .._files.dataset import Dataset
from .._files.table import Table, table_of_names
from ..inference.checks import counted, listed
from ..inference.data.encoding import subjects_of
from ..inference.data.named_products import TIMES
from ..inference.methods import options_of
from ..inference.public import Posterior, fit_of
from ..models._random_effects import groupings_of
from .console import Console, say
from .files import (
    check_outputs,
    data_paths,
    load_model,
    read_training_data,
    read_transfer_data,
    references_asked_for,
)
from .parser import PRIORS

# A printed table must fit on a screen. The commands ``signals`` and ``summary`` list everything.
_MAX_ROWS_PRINTED = 15
_PRINTED_COLUMNS = ["task", "coef", "lower", "upper", "lfsr", "n_tasks", "signal"]

# No rows are held out if that would leave too few rows, or too few levels of a random effect.
_MIN_TRAINING_ROWS = 3
_MIN_TRAINING_LEVELS = 2

# The demo has few rows for its 50 features, so that sparsity has something to gain.
_DEMO_ROWS = 60
_DEMO_ACTIVE_FEATURES = 15


def fit(arguments: Namespace, console: Console) -> None:
    """Fit a model to a file, save it, write any report, and print what was selected."""
    _check_fit_options(arguments)
    check_outputs(
        outputs=[arguments.out, arguments.report], inputs=[*data_paths(arguments), arguments.groups]
    )

    with _connect_to_cluster(arguments):
        dataset = read_training_data(arguments)
        console.say_notices(dataset.notices)
        posterior = fit_as_asked(
            dataset,
            arguments,
            arguments.method,
            reference=references_asked_for(arguments, getattr(dataset.X, "columns", ())),
        )
    console.say_notices(posterior.notices)

    _save_model(posterior, arguments)
    if arguments.report:
        _write_report(posterior, dataset, arguments)

    console.only_printing_remains = True
    _print_signals(posterior)
    _print_selected_features(posterior)
    _print_comparisons(posterior)


def transfer(arguments: Namespace, console: Console) -> None:
    """Learn new targets from a few rows and a saved model, and save the new model."""
    check_outputs(outputs=[arguments.out], inputs=[*data_paths(arguments), arguments.model])
    saved_posterior = load_model(arguments.model)
    dataset = read_transfer_data(arguments, saved_posterior)
    console.say_notices(dataset.notices)
    posterior = saved_posterior.transfer(dataset.X, dataset.Y, likelihood=dataset.likelihood)
    _save_model(posterior, arguments)


def demo(arguments: Namespace, console: Console) -> None:
    """Fit the paper's simulation, compare the fit with least squares, and write a report."""
    folder = Path(arguments.out)
    folder.mkdir(parents=True, exist_ok=True)

    data = sbmtl.datasets.paper_simulation(_DEMO_ROWS, n_active=_DEMO_ACTIVE_FEATURES)
    n_tasks, n_features = data.coef.shape
    say(
        f"Fitting the paper's simulation: {_DEMO_ROWS} rows, {n_features} features of which "
        f"{_DEMO_ACTIVE_FEATURES} matter, {n_tasks} tasks."
    )
    model = sbmtl.Model(sbmtl.priors.StudentT(), rank=1, noise="shared")
    posterior = sbmtl.fit_vi(model, data.X, data.Y, guide="paper")

    is_selected = posterior.support()
    n_true_positives = (is_selected & data.active).sum()
    print(
        f"Selected {is_selected.sum()} features, {n_true_positives} of them among the "
        f"{_DEMO_ACTIVE_FEATURES} true ones."
    )
    error = data.signal_error(posterior.predict(data.X_test))
    least_squares_weights = np.linalg.lstsq(data.X, data.Y)[0]
    least_squares_error = data.signal_error(data.X_test @ least_squares_weights)
    print(f"Error against the true signal: {error:.4f} (least squares: {least_squares_error:.4f}).")

    posterior.save(folder / "model.nc")
    report_path = folder / "report.html"
    title = "sbmtl demo: the paper's simulation"
    sbmtl.write_report(posterior, report_path, data.X_test, data.Y_test, title=title)
    print(f"Open {report_path} to see the fit.")


# Fitting and saving.


def _check_fit_options(arguments: Namespace) -> None:
    """Refuse the values of options that the parser lets through."""
    if not 0 <= arguments.holdout < 1:
        raise ValueError(f"--holdout must be at least 0 and below 1; got {arguments.holdout:g}.")
    if arguments.seed < 0:
        raise ValueError(f"--seed must not be negative; got {arguments.seed}.")


def _connect_to_cluster(arguments: Namespace) -> contextlib.AbstractContextManager[Any]:
    """Give a context in which Dask uses the cluster of --scheduler, if there is one."""
    if arguments.scheduler is None:
        return contextlib.nullcontext()
    if not arguments.dask:
        raise ValueError("--scheduler needs --dask.")
    from distributed import Client  # an optional dependency

    return Client(arguments.scheduler)


def fit_as_asked(dataset: Dataset, arguments: Namespace, method: str, **options: Any) -> Posterior:
    """Fit the model that the arguments describe, by the given method."""
    if "seed" in options_of(method):
        options["seed"] = arguments.seed
    return sbmtl.fit_dataset(
        dataset,
        method=method,
        prior=None if arguments.prior is None else PRIORS[arguments.prior](),
        rank=arguments.rank,
        noise=arguments.noise,
        task_specific=arguments.task_specific,
        smooth=_smooth_features(dataset, arguments),
        interactions=_named_products(dataset, arguments),
        progress=True,
        **options,
    )


def _smooth_features(dataset: Dataset, arguments: Namespace) -> list[str] | bool:
    """Give the features that --smooth names, or True for all and False for none."""
    if arguments.smooth is None:
        return False
    if "*" in arguments.smooth:
        return True
    return _table_of_features(dataset, arguments).select(arguments.smooth, "--smooth")


def _named_products(dataset: Dataset, arguments: Namespace) -> list[tuple[str, ...]]:
    """Give the products that --interactions names. A glob gives one for each of its columns."""
    products: list[tuple[str, ...]] = []
    for entry in arguments.interactions or ():
        if TIMES not in entry:
            raise ValueError(f"--interactions takes products such as arm:month; got {entry!r}.")
        features = _table_of_features(dataset, arguments)
        factors = (features.select(name, "--interactions") for name in entry.split(TIMES))
        products += itertools.product(*factors)
    return products


def _table_of_features(dataset: Dataset, arguments: Namespace) -> Table:
    """Give a table from which to select the names of features."""
    non_features = {*_columns_of_levels(dataset), dataset.exposure, *dataset.dependence}
    features = [name for name in dataset.X.columns if name not in non_features]
    return table_of_names(arguments.files[0], features)


def _save_model(posterior: Posterior, arguments: Namespace) -> None:
    posterior.save(arguments.out, row_level=arguments.row_level, means_only=arguments.means_only)
    say(f"Saved the model to {arguments.out}.")
    if arguments.row_level:
        say("The file can give training rows away: share it only as you would share them.")


# The report, and its held-out rows.


def _write_report(posterior: Posterior, dataset: Dataset, arguments: Namespace) -> None:
    """Write the report. Its accuracy is that of a second fit, on rows which that fit left out."""
    if arguments.dask or arguments.ld:
        say(f"The report has no held-out accuracy with {'--ld' if arguments.ld else '--dask'}.")
        is_test = None
    else:
        is_test = _choose_test_rows(dataset, proportion=arguments.holdout, seed=arguments.seed)

    title = f"sbmtl report: {Path(arguments.files[0]).name}"
    if is_test is None:
        sbmtl.write_report(posterior, arguments.report, title=title)
    else:
        say(f"Fitting again without {is_test.sum():,} rows, to measure accuracy.")
        sbmtl.write_report(
            posterior,
            arguments.report,
            X_test=dataset.X[is_test],
            Y_test=dataset.Y[is_test],
            held_out_fit=fit_as_asked(
                take_rows(dataset, ~is_test), arguments, **_same_method(arguments, posterior)
            ),
            title=title,
        )
    say(f"Wrote the report to {arguments.report}.")


def _columns_of_levels(dataset: Dataset) -> list[str]:
    """List the columns that the random effects read."""
    names = list(dataset.X.columns)
    return [names[grouping.column] for grouping in groupings_of(dataset.random_effects, names)]


def _choose_test_rows(dataset: Dataset, *, proportion: float, seed: int) -> np.ndarray | None:
    """Choose rows to hold out at random, and give their mask, or None if none can be spared.

    A subject's rows stay together. Without random effects, each row is a subject by itself.
    """
    X = dataset.X
    subject_of_row = subjects_of(X, dataset.random_effects)
    if subject_of_row is None:
        subject_of_row = np.arange(len(X))
    n_subjects = subject_of_row.max() + 1
    random_ranks = np.random.default_rng(seed).permutation(n_subjects)
    is_test = random_ranks[subject_of_row] < round(proportion * n_subjects)

    # A task that is left with no observation to train on gets back the subject of its first.
    is_observed = dataset.Y.notna().to_numpy()
    is_untrained_task = ~is_observed[~is_test].any(axis=0)
    first_observed_rows = is_observed.argmax(axis=0)
    needed_subjects = subject_of_row[first_observed_rows[is_untrained_task]]
    is_test &= ~np.isin(subject_of_row, needed_subjects)

    is_training = ~is_test
    has_too_few_levels = any(
        X[name][is_training].nunique() < _MIN_TRAINING_LEVELS
        for name in _columns_of_levels(dataset)
    )
    if has_too_few_levels or is_training.sum() < _MIN_TRAINING_ROWS or not is_test.any():
        return None
    return is_test


def take_rows(dataset: Dataset, is_kept: np.ndarray) -> Dataset:
    """Keep some of a data set's rows."""
    sample_weight = None if dataset.sample_weight is None else dataset.sample_weight[is_kept]
    return dataclasses.replace(
        dataset, X=dataset.X[is_kept], Y=dataset.Y[is_kept], sample_weight=sample_weight
    )


def _same_method(arguments: Namespace, posterior: Posterior) -> dict[str, Any]:
    """Give the options by which fewer rows are fitted as all of them were."""
    was_screened = arguments.method == "auto" and posterior.method == "vi"
    return {"method": "auto", "must_screen": True} if was_screened else {"method": posterior.method}


# Printing.


def _print_signals(posterior: Posterior) -> None:
    signals = posterior.signals()
    print(
        f"{counted(len(signals), 'signal')}: sets of features of which at least one has an effect."
    )
    for signal in signals.head(_MAX_ROWS_PRINTED).itertuples():
        tasks = f"on {listed(signal.tasks)}" if signal.tasks else "with no clear direction"
        locus = f" at {signal.chromosome}:{signal.position}" if "position" in signals else ""
        print(
            f"  {signal.Index}: {listed(signal.features)}{locus}: "
            f"probability {signal.probability:.2f}, {tasks}"
        )
    if len(signals) > _MAX_ROWS_PRINTED:
        print("...")


def _print_comparisons(posterior: Posterior) -> None:
    """Print the contrasts of any categories that were given a reference level."""
    if fit_of(posterior).schema.references:
        table = posterior.summary("weight").dropna(subset="reference")
        shown = table[["feature", "reference", "task", "coef", "lower", "upper"]]
        print(
            shown.to_string(
                index=False, float_format="{:.3g}".format, max_rows=2 * _MAX_ROWS_PRINTED
            )
        )


def _print_selected_features(posterior: Posterior) -> None:
    summary = posterior.summary()
    features = summary[summary["relevance"].notna()]  # a covariate has no relevance
    selected = features[features["selected"]]
    print(f"{len(selected)} of {len(features)} features selected.")
    if len(selected):
        shown = (
            selected[[*_PRINTED_COLUMNS, *selected.filter(["allele", "curved", "interacts"])]]
            .head(_MAX_ROWS_PRINTED)
            .reset_index()
        )
        print(shown.to_string(index=False, float_format="{:.3g}".format))
    if len(selected) > _MAX_ROWS_PRINTED:
        print("...")
