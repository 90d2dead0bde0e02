"""This module reads and checks the files that a command's arguments name."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sbmtl

from .._files.dataset import Dataset
from .._files.genetics.cohort import are_filesets, listed_files
from .._files.genetics.filesets import COMPANIONS, is_fileset
from .._files.later_files import read_new_tasks
from .._files.partitioned import read_partitioned
from .._files.table import table_of_names
from .._files.targets import TargetOptions
from ..inference.posterior.schema import Schema
from ..inference.public import Posterior
from ..inference.writing import check_destination
from .console import say
from .parser import COLUMN_OPTIONS

# Options are listed by their names in the parsed arguments, which the readers take as keywords.

# These options of ``fit`` give columns a role.
_ROLE_OPTIONS = tuple(
    option.removeprefix("--").replace("-", "_") for option in [*COLUMN_OPTIONS, "--exposure"]
)
# These options of ``fit`` are saved in the model's schema, so that later files are read alike.
_SCHEMA_OPTIONS = ("id", "na_values", "not_na", "decimal", "encoding")
# These options of ``fit`` need the whole table in memory.
_IN_MEMORY_OPTIONS = (
    "targets_file",
    "covariates_file",
    "sheet",
    "transpose",
    "summary_rows",
    "pivot",
    "absent",
)
# These options say how to read a file for a model that exists already.
_NEW_FILE_OPTIONS = (
    "id",
    "sheet",
    "na_values",
    "decimal",
    "encoding",
    "transpose",
    "ignore",
    "targets_file",
    "covariates_file",
)

# These options of ``fit`` go with summary statistics.
_STATISTICS_OPTIONS = ("sample_size", "reference_size", "target_correlation")


def check_outputs(*, outputs: Sequence[str | None], inputs: Sequence[str | None]) -> None:
    """Make sure, before any work, that the results can be written and will destroy no input."""
    paths_in_use = {Path(path).resolve() for path in inputs if path}
    for path in outputs:
        if not path:
            continue
        check_destination(Path(path))
        resolved = Path(path).resolve()
        if resolved in paths_in_use:
            raise ValueError(
                f"{path} is named twice; writing to it would destroy the other file. "
                "Give the output another name."
            )
        paths_in_use.add(resolved)


def data_paths(arguments: Namespace) -> list[str | None]:
    """List the files that hold a command's features and targets."""
    named = [*arguments.files, *(getattr(arguments, "ld", None) or ())]
    paths = [str(path) for path in (listed_files(named) if named else ())]
    for path in filter(is_fileset, list(paths)):
        paths += [str(Path(path).with_suffix(end)) for end in COMPANIONS[Path(path).suffix.lower()]]
    correlations = getattr(arguments, "target_correlation", None)
    return [*paths, arguments.targets_file, arguments.covariates_file, correlations]


def load_model(path: str) -> Posterior:
    """Load a saved model, with a warning if its fit did not converge."""
    posterior = sbmtl.load(path)
    if not posterior.converged:
        say(f"Warning: the fit saved in {path} did not converge.")
    return posterior


def read_training_data(arguments: Namespace) -> Dataset:
    """Read the file that ``fit`` learns from, into memory or onto Dask."""
    if arguments.no_random_effects and arguments.random_effects:
        raise ValueError("Give --random-effects or --no-random-effects, not both.")
    if arguments.no_random_effects:
        arguments.random_effects = ()
    if getattr(arguments, "ld", None):
        return _read_summary_statistics(arguments)
    _refuse_options(arguments, _STATISTICS_OPTIONS, "needs --ld")
    if arguments.dask and not are_filesets(listed_files(arguments.files)):
        return _read_parquet_on_dask(arguments)
    options = _given_options(
        arguments, (*_ROLE_OPTIONS, "groups", *_SCHEMA_OPTIONS, *_IN_MEMORY_OPTIONS)
    )
    dataset = sbmtl.read_dataset(arguments.files, **options, **_target_choices(arguments)._asdict())
    if arguments.dask:
        return dataclasses.replace(dataset, X=dataset.X.on_dask())
    return dataset


def _refuse_options(arguments: Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(arguments, name, None) not in (None, False):
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _parse_sample_sizes(entries: list[str]) -> float | dict[str, float]:
    """Read one number, or TRAIT=N for each of some traits."""
    try:
        if len(entries) == 1 and "=" not in entries[0]:
            return float(entries[0])
        return {name: float(size) for name, size in (entry.rsplit("=", 1) for entry in entries)}
    except ValueError:
        raise ValueError(
            f"--sample-size takes N, or TRAIT=N for each; got {','.join(entries)}."
        ) from None


def _read_summary_statistics(arguments: Namespace) -> Dataset:
    of_rows = (*_ROLE_OPTIONS, *_SCHEMA_OPTIONS, *_IN_MEMORY_OPTIONS, *TargetOptions._fields)
    _refuse_options(
        arguments, (*of_rows, "groups", "dask"), "is for rows, so it cannot go with --ld"
    )
    options = _given_options(arguments, _STATISTICS_OPTIONS)
    if arguments.sample_size:
        options["sample_size"] = _parse_sample_sizes(arguments.sample_size)
    return sbmtl.read_summary_statistics(arguments.files, arguments.ld, **options)


def _read_parquet_on_dask(arguments: Namespace) -> Dataset:
    _refuse_options(arguments, _IN_MEMORY_OPTIONS, "cannot be used with --dask")
    schema_fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in _given_options(arguments, _SCHEMA_OPTIONS).items()
    }
    roles = {name: getattr(arguments, name) for name in _ROLE_OPTIONS}
    return read_partitioned(
        arguments.files[0],
        Schema(**schema_fields),
        roles,
        _target_choices(arguments),
        arguments.groups,
    )


def read_new_rows(arguments: Namespace, posterior: Posterior, *, with_targets: bool) -> Dataset:
    """Read a saved model's features from a file, and its targets too on request."""
    options = _given_options(arguments, _NEW_FILE_OPTIONS)
    options["genotypes_only"] = getattr(arguments, "genetic_score", False)
    return sbmtl.read_features(arguments.files, posterior, targets=with_targets, **options)


def read_transfer_data(arguments: Namespace, posterior: Posterior) -> Dataset:
    """Read a saved model's features from a file, with targets that the model has not seen."""
    return read_new_tasks(
        arguments.files,
        posterior,
        arguments.targets,
        _target_choices(arguments),
        arguments.summary_rows,
        **_given_options(arguments, _NEW_FILE_OPTIONS),
    )


def _given_options(arguments: Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Give the values of those of the named options that the user has set."""
    values = {name: getattr(arguments, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _target_choices(arguments: Namespace) -> TargetOptions:
    """Gather the options that say what kind of target each column is."""
    likelihood_of_target: dict[str, str] = {}
    for target, likelihood in arguments.likelihood or ():
        first_likelihood = likelihood_of_target.setdefault(target, likelihood)
        if first_likelihood != likelihood:
            raise ValueError(
                f"--likelihood gives {target!r} both {first_likelihood} and {likelihood}."
            )
    return TargetOptions(
        binary=arguments.binary,
        continuous=arguments.continuous,
        positive=arguments.positive,
        likelihood=likelihood_of_target,
    )


def references_asked_for(arguments: Namespace, columns: Iterable[str]) -> dict[str, str]:
    """Give the levels of --reference by column. As in other options, a name's case is free."""
    if not arguments.reference:
        return {}
    table = table_of_names("The features", dict.fromkeys(columns))
    return {table.find(name) or name: level for name, level in arguments.reference}
