"""fit, transfer, predict, score, signals, summary and demo."""

import contextlib
import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sbmtl

from .._files.dataset import Dataset
from .._files.later import read_new_tasks
from .._files.partitioned import read_partitioned
from .._files.plink import is_bed
from .._files.table import heading, write_csv
from .._files.targets import Choices
from ..inference.checks import listed
from ..inference.data.encoding import subjects_of
from ..inference.data.tables import level_name
from ..inference.methods import options_of
from ..inference.posterior.fit import Schema
from ..inference.public import MEANS_ONLY_NOTICE, Posterior, fit_of
from ..inference.writing import check_destination
from .main import COLUMN_OPTIONS, PRIORS, say

_MOST_ROWS_PRINTED = 15
_NAMING_OPTIONS = tuple(option[2:].replace("-", "_") for option in [*COLUMN_OPTIONS, "--exposure"])
_READING_OPTIONS = (
    "id",
    "sheet",
    "na_values",
    "decimal",
    "encoding",
    "transpose",
    "ignore",
    "targets_file",
)
_SCHEMA_OPTIONS = ("id", "na_values", "not_na", "decimal", "encoding")
_IN_MEMORY_OPTIONS = ("targets_file", "sheet", "transpose", "summary_rows")


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _check_outputs(outputs: list[str | None], inputs: list[str | None]) -> None:
    """Before any work, make sure that the results can be written and destroy no input."""
    taken = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, outputs):
        check_destination(Path(path))
        if Path(path).resolve() in taken:
            raise ValueError(f"{path} is named twice; writing to it would destroy the other file.")
        taken.add(Path(path).resolve())


def _inputs(arguments: Namespace, other: str | None) -> list[str | None]:
    endings = (".bim", ".fam") if is_bed(arguments.file) else ()
    beside = (str(Path(arguments.file).with_suffix(ending)) for ending in endings)
    return [arguments.file, arguments.targets_file, other, *beside]


def _choices(arguments: Namespace) -> Choices:
    likelihood: dict[str, str] = {}
    for name, kind in arguments.likelihood or ():
        if likelihood.setdefault(name, kind) != kind:
            raise ValueError(f"--likelihood gives {name!r} both {likelihood[name]} and {kind}.")
    return Choices(arguments.binary, arguments.continuous, arguments.positive, likelihood)


def _read(arguments: Namespace) -> Dataset:
    schema, in_memory = _given(arguments, _SCHEMA_OPTIONS), _given(arguments, _IN_MEMORY_OPTIONS)
    if not arguments.dask or is_bed(arguments.file):
        options = _given(arguments, (*_NAMING_OPTIONS, "groups")) | _choices(arguments)._asdict()
        dataset = sbmtl.read_dataset(arguments.file, **options, **schema, **in_memory)
        return dataclasses.replace(dataset, X=dataset.X.on_dask()) if arguments.dask else dataset
    if in_memory:
        raise ValueError(f"--{next(iter(in_memory)).replace('_', '-')} cannot be used with --dask.")
    schema = {name: tuple(v) if isinstance(v, list) else v for name, v in schema.items()}
    named = {name: getattr(arguments, name) for name in _NAMING_OPTIONS}
    return read_partitioned(
        arguments.file, Schema(**schema), named, _choices(arguments), arguments.groups
    )


def _smoothed(dataset: Dataset, arguments: Namespace) -> list[str] | bool:
    if arguments.smooth is None or "*" in arguments.smooth:
        return arguments.smooth is not None
    aside = {*dataset.random_effects, dataset.exposure}
    features = heading(arguments.file, [name for name in dataset.X.columns if name not in aside])
    return features.select(arguments.smooth, "--smooth")


def _fit(dataset: Dataset, arguments: Namespace, method: str, **options: Any) -> Posterior:
    if "seed" in options_of(method):
        options["seed"] = arguments.seed
    return sbmtl.fit_dataset(
        dataset,
        method=method,
        prior=None if arguments.prior is None else PRIORS[arguments.prior](),
        rank=arguments.rank,
        noise=arguments.noise,
        task_specific=arguments.task_specific,
        smooth=_smoothed(dataset, arguments),
        progress=True,
        **options,
    )


def _held_out(dataset: Dataset, arguments: Namespace, method: str) -> dict[str, Any]:
    """Refit without a seeded proportion of the rows, or subjects. A task's first observation always
    trains.
    """
    if arguments.dask:
        say("The report has no held-out accuracy with --dask.")
        return {}
    X, Y = dataset.X, dataset.Y
    subjects = subjects_of(X, dataset.random_effects)
    subjects = np.arange(len(X)) if subjects is None else subjects
    places = np.random.default_rng(arguments.seed).permutation(subjects.max() + 1)
    is_test = places[subjects] < round(arguments.holdout * len(places))
    observed = Y.notna().to_numpy()
    is_test &= ~np.isin(subjects, subjects[observed.argmax(0)[~observed[~is_test].any(0)]])
    if any(X[name][~is_test].nunique() < 2 for name in dataset.random_effects):
        return {}
    if not is_test.any() or (~is_test).sum() < 3:
        return {}
    say(f"Fitting again without {is_test.sum():,} rows, to measure accuracy.")
    sample_weights = None if dataset.sample_weight is None else dataset.sample_weight[~is_test]
    training = dataclasses.replace(
        dataset, X=X[~is_test], Y=Y[~is_test], sample_weight=sample_weights
    )
    if (arguments.method, method) == ("auto", "vi"):  # the whole fit was screened
        refit = _fit(training, arguments, "auto", must_screen=True)
    else:
        refit = _fit(training, arguments, method)
    return {"X_test": X[is_test], "Y_test": Y[is_test], "held_out_fit": refit}


def _print_signals(posterior: Posterior) -> None:
    table = posterior.signals()
    print(f"{len(table)} signal(s): sets of features of which at least one has an effect.")
    for row in table.head(_MOST_ROWS_PRINTED).itertuples():
        tasks = f"on {listed(row.tasks)}" if row.tasks else "with no clear direction"
        place = f" at {row.chromosome}:{row.position}" if "position" in table else ""
        print(
            f"  {row.Index}: {listed(row.features)}{place}: probability {row.probability:.2f}, "
            f"{tasks}"
        )
    if len(table) > _MOST_ROWS_PRINTED:
        print("...")


def _print_selection(posterior: Posterior) -> None:
    _print_signals(posterior)
    table = posterior.summary()
    table = table[table["relevance"].notna()]  # without the covariates
    selected = table[table["selected"]]
    print(f"{len(selected)} of {len(table)} features selected.")
    if len(selected):
        columns = ["task", "coef", "lower", "upper", "lfsr", "n_tasks", "signal"]
        shown = selected[columns].head(_MOST_ROWS_PRINTED).reset_index()
        print(shown.to_string(index=False, float_format="{:.3g}".format))
    if len(selected) > _MOST_ROWS_PRINTED:
        print("...")


def _say_new(notices: tuple[str, ...], arguments: Namespace) -> None:
    """A notice can have been said already, as a warning."""
    for notice in notices:
        if notice not in arguments.said:
            arguments.said.add(notice)
            say(notice)


def _cluster(arguments: Namespace) -> Any:
    if arguments.scheduler is None:
        return contextlib.nullcontext()
    if not arguments.dask:
        raise ValueError("--scheduler needs --dask.")
    from distributed import Client

    return Client(arguments.scheduler)


def _save(posterior: Posterior, arguments: Namespace) -> None:
    posterior.save(arguments.out, row_level=arguments.row_level, means_only=arguments.means_only)
    say(f"Saved the model to {arguments.out}.")
    if arguments.row_level:
        say("The file can give training rows away: share it only as you would share them.")


def fit(arguments: Namespace) -> None:
    if not 0 <= arguments.holdout < 1:
        raise ValueError(f"--holdout must be at least 0 and below 1; got {arguments.holdout:g}.")
    if arguments.seed < 0:
        raise ValueError(f"--seed must not be negative; got {arguments.seed}.")
    if arguments.no_random_effects:
        if arguments.random_effects:
            raise ValueError("Give --random-effects or --no-random-effects, not both.")
        arguments.random_effects = ()
    _check_outputs([arguments.out, arguments.report], _inputs(arguments, arguments.groups))
    with _cluster(arguments):
        dataset = _read(arguments)
        _say_new(dataset.notices, arguments)
        posterior = _fit(dataset, arguments, arguments.method)
    _say_new(posterior.notices, arguments)
    _save(posterior, arguments)
    if arguments.report:
        title = f"sbmtl report: {Path(arguments.file).name}"
        sbmtl.write_report(
            posterior,
            arguments.report,
            title=title,
            **_held_out(dataset, arguments, posterior.method),
        )
        say(f"Wrote the report to {arguments.report}.")
    arguments.is_done = True
    _print_selection(posterior)


def _load(path: str) -> Posterior:
    posterior = sbmtl.load(path)
    if not posterior.converged:
        say(f"Warning: the fit saved in {path} did not converge.")
    return posterior


def transfer(arguments: Namespace) -> None:
    _check_outputs([arguments.out], _inputs(arguments, arguments.model))
    old, options = _load(arguments.model), _given(arguments, _READING_OPTIONS)
    dataset = read_new_tasks(
        arguments.file,
        old,
        arguments.targets,
        _choices(arguments),
        arguments.summary_rows,
        **options,
    )
    _say_new(dataset.notices, arguments)
    posterior = old.transfer(dataset.X, dataset.Y, likelihood=dataset.likelihood)
    _save(posterior, arguments)


def _read_new_rows(arguments: Namespace, targets: bool) -> tuple[Posterior, Dataset]:
    _check_outputs([arguments.out], _inputs(arguments, arguments.model))
    posterior = _load(arguments.model)
    options = _given(arguments, _READING_OPTIONS)
    dataset = sbmtl.read_features(arguments.file, posterior, targets=targets, **options)
    for notice in dataset.notices:
        say(notice)
    if MEANS_ONLY_NOTICE in posterior.notices:
        say(MEANS_ONLY_NOTICE)
    return posterior, dataset


def predict(arguments: Namespace) -> None:
    posterior, dataset = _read_new_rows(arguments, targets=arguments.given)
    X, labels, given = dataset.X, posterior.classes, dataset.Y if arguments.given else None
    for positive in dict.fromkeys(pair[1] for pair in labels.values()):
        tasks = [task for task, pair in labels.items() if pair[1] == positive]
        say(f"{listed(tasks)}: the probability of {positive!r}.")
    if arguments.given and posterior.model.noise != "correlated":
        say("The model's noise is not correlated, so the given targets change the others little.")
    mean, std = posterior.predict(X, return_std=True, given=given)
    extras = {"sd": std}
    if arguments.interval is not None:
        extras["lower"], extras["upper"] = posterior.predict_interval(
            X, arguments.interval, given=given
        )
    table: dict[str, Any] = {X.index.name: X.index.to_numpy()} if X.index.name else {}
    tasks, is_label = posterior.task_names, fit_of(posterior).preprocessing.likelihoods.is_label

    def add(name: str, values: np.ndarray) -> None:
        while name in tasks or name in table:
            name += "_"
        table[name] = values

    for p, task in enumerate(tasks):
        table[task] = mean.reshape(len(X), -1)[:, p]
        for ending, values in extras.items():
            if not (ending == "sd" and is_label[p]):
                add(f"{task}_{ending}", values.reshape(len(X), -1)[:, p])
    if several := [target for target in posterior.levels if target not in labels]:
        probabilities = posterior.predict_levels(X, given=given)
        for target in several:
            levels = np.array(list(map(level_name, posterior.levels[target])), object)
            likeliest = levels[probabilities[target].argmax(1)]
            add(f"{target}_likeliest" if target in tasks else target, likeliest)
    write_csv(pd.DataFrame(table), arguments.out)


def score(arguments: Namespace) -> None:
    from .._report.scores import score_held_out  # loads scikit-learn

    posterior, dataset = _read_new_rows(arguments, targets=True)
    scores = score_held_out(posterior, dataset.X, dataset.Y)
    by_measure = {"rmse": scores.continuous, "log_loss": scores.binary}
    tables = [
        pd.DataFrame(rows).rename(
            columns={"error": measure} | {n: f"{n}_{measure}" for n in ("baseline", "covariates")}
        )
        for measure, rows in by_measure.items()
        if rows
    ]
    if not tables:
        raise ValueError(f"{arguments.file} has no value of any target to score.")
    write_csv(pd.concat(tables).drop(columns="is_better"), arguments.out)


def signals(arguments: Namespace) -> None:
    _check_outputs([arguments.out], [arguments.model])
    table = _load(arguments.model).signals(arguments.coverage)
    names = {column: table[column].map("; ".join) for column in ("features", "tasks")}
    write_csv(table.assign(**names).reset_index(), arguments.out)


def summary(arguments: Namespace) -> None:
    _check_outputs([arguments.out], [arguments.model])
    write_csv(_load(arguments.model).summary("weight"), arguments.out)


def demo(arguments: Namespace) -> None:
    folder = Path(arguments.out)
    folder.mkdir(parents=True, exist_ok=True)
    truth = sbmtl.datasets.paper_simulation(60, n_active=15)
    say("Fitting the paper's simulation: 60 rows, 50 features of which 15 matter, 5 tasks.")
    model = sbmtl.Model(sbmtl.priors.StudentT(), rank=1, noise="shared")
    posterior = sbmtl.fit_vi(model, truth.X, truth.Y, guide="paper")
    least_squares = np.linalg.lstsq(truth.X, truth.Y)[0]
    selected = posterior.support()
    n_true = (selected & truth.active).sum()
    print(f"Selected {selected.sum()} features, {n_true} of them among the 15 true ones.")
    print(
        f"Error against the true signal: {truth.signal_error(posterior.predict(truth.X_test)):.4f} "
        f"(least squares: {truth.signal_error(truth.X_test @ least_squares):.4f})."
    )
    posterior.save(folder / "model.nc")
    title = "sbmtl demo: the paper's simulation"
    sbmtl.write_report(posterior, folder / "report.html", truth.X_test, truth.Y_test, title=title)
    print(f"Open {folder / 'report.html'} to see the fit.")
