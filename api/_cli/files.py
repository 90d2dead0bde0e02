"""This module reads and checks the files that a command's arguments name."""

import dataclasses
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sbmtl

from .._files.dataset import Dataset
from .._files.later_files import read_new_tasks
from .._files.partitioned import read_partitioned
from .._files.plink import is_bed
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
_IN_MEMORY_OPTIONS = ("targets_file", "sheet", "transpose", "summary_rows")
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
)

# PLINK keeps the variants and the samples of a .bed in two files beside it.
_BED_COMPANION_SUFFIXES = (".bim", ".fam")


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
    paths = [arguments.file, arguments.targets_file]
    if is_bed(arguments.file):
        bed = Path(arguments.file)
        paths += [str(bed.with_suffix(suffix)) for suffix in _BED_COMPANION_SUFFIXES]
    return paths


def load_model(path: str) -> Posterior:
    """Load a saved model, with a warning if its fit did not converge."""
    posterior = sbmtl.load(path)
    if not posterior.converged:
        say(f"Warning: the fit saved in {path} did not converge.")
    return posterior


def read_training_data(arguments: Namespace) -> Dataset:
    """Read the file that ``fit`` learns from, into memory or onto Dask."""
    if arguments.dask and not is_bed(arguments.file):
        return _read_parquet_on_dask(arguments)
    options = _given_options(
        arguments, (*_ROLE_OPTIONS, "groups", *_SCHEMA_OPTIONS, *_IN_MEMORY_OPTIONS)
    )
    dataset = sbmtl.read_dataset(arguments.file, **options, **_target_choices(arguments)._asdict())
    if arguments.dask:
        return dataclasses.replace(dataset, X=dataset.X.on_dask())
    return dataset


def _read_parquet_on_dask(arguments: Namespace) -> Dataset:
    for name in _IN_MEMORY_OPTIONS:
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} cannot be used with --dask.")
    schema_fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in _given_options(arguments, _SCHEMA_OPTIONS).items()
    }
    roles = {name: getattr(arguments, name) for name in _ROLE_OPTIONS}
    return read_partitioned(
        arguments.file, Schema(**schema_fields), roles, _target_choices(arguments), arguments.groups
    )


def read_new_rows(arguments: Namespace, posterior: Posterior, *, with_targets: bool) -> Dataset:
    """Read a saved model's features from a file, and its targets too on request."""
    options = _given_options(arguments, _NEW_FILE_OPTIONS)
    return sbmtl.read_features(arguments.file, posterior, targets=with_targets, **options)


def read_transfer_data(arguments: Namespace, posterior: Posterior) -> Dataset:
    """Read a saved model's features from a file, with targets that the model has not seen."""
    return read_new_tasks(
        arguments.file,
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
