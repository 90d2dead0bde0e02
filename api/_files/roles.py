"""This module gives each column of a training file its role: target, feature, covariate or other.

The targets and the covariates can come from further files, which can hold random effects too.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..inference.checks import listed
from ..inference.data.tables import level_name
from ..inference.writing import File
from ..models._random_effects import NESTING, RandomEffect, as_random_effect, groupings_of
from .features import identifiers_by_name
from .layout import Layout
from .readers import read_table
from .table import (
    MAX_COLUMNS_LISTED,
    MAX_NAMES_LISTED,
    Table,
    split_at_commas,
    table_of_names,
    tidy,
)

# These are the options of ``read_dataset`` that give columns their roles, keyed by their names.
type RoleOptions = Mapping[str, Any]

# An id is a random effect if over this share of the rows repeat one. Fewer hardly affect a fit.
_MIN_SHARE_OF_REPEATED_IDS = 0.05


class Roles(NamedTuple):
    """This lists the columns that have each role."""

    targets: list[str]
    covariates: list[str]
    features: list[str]  # with the covariates, and in the order of the files
    random_effects: list[Any]  # as ``Model`` takes them
    columns_of_levels: list[str]  # those that the random effects read
    exposure: list[str]  # one column at most
    dependence: list[str]


class Tables(NamedTuple):
    """These are the tables of a training set."""

    main: Table
    targets: Table | None = None
    covariates: Table | None = None

    @property
    def given(self) -> list[Table]:
        return [table for table in self if table is not None]

    def all_columns(self) -> Table:
        """Give a table to select from that has the names of all the files."""
        if len(self.given) == 1:
            return self.main
        names = dict.fromkeys(name for table in self.given for name in table.names)
        return table_of_names(self.main.path, names)


def listed_random_effects(entries: Any) -> tuple[str | RandomEffect, ...]:
    """List what the option ``random_effects`` holds, which can be a single entry."""
    return (entries,) if isinstance(entries, str | RandomEffect) else tuple(entries)


def columns_named_by(entries: Iterable[str | RandomEffect]) -> list[str]:
    """List the names in these random effects, both whole and split where they may be nested."""
    names = [str(as_random_effect(entry).column) for entry in entries]
    return names + [part for name in names for part in name.split(NESTING)]


def _select_random_effects(table: Table, entries: Iterable[str | RandomEffect]) -> list[Any]:
    """Expand the names and globs among these entries. A nested name stays in one piece."""
    selected: list[str | RandomEffect] = []
    for entry in entries:
        if isinstance(entry, RandomEffect):
            selected.append(entry)
        elif NESTING not in entry or table.find(entry):
            selected += table.select(entry, "--random-effects")
        else:
            for name in split_at_commas(entry):
                parts = table.select(
                    name if table.find(name) else name.split(NESTING), "--random-effects"
                )
                selected.append(NESTING.join(parts))
    return list(dict.fromkeys(selected))


def assign_roles(
    tables: Tables,
    id: str | None,
    options: RoleOptions,
    notices: list[str],
) -> Roles:
    """Give each column the role that the options name. Any other of the main table is a feature.

    If no targets are named, they are those that the file declares, or else the columns of
    the table of targets that have no other role. A table of covariates gives all its other columns
    that role, unless the option names some of them.
    """
    table, targets_table, covariates_table = tables
    both = tables.all_columns()
    target_source = targets_table or table
    ids = [name for each in tables.given for name in each.select(id, "--id")]
    ignorable = table_of_names(both.path, dict.fromkeys([*both.names, *table.annotations]))
    ignored = ignorable.select(options["ignore"], "--ignore")
    covariates = both.select(options["covariates"], "--covariates")
    targets = target_source.select(options["targets"] or target_source.default_targets, "--targets")
    random_effects = _select_random_effects(both, options["random_effects"] or ())
    groupings = groupings_of(random_effects, both.names)
    columns_of_levels = [both.names[grouping.column] for grouping in groupings]
    exposure = both.select(options["exposure"], "--exposure")
    if len(exposure) > 1:
        raise ValueError(f"--exposure takes one column; got {listed(exposure)}.")

    dependence = both.select(options["dependence"], "--dependence")
    not_features = {*ids, *ignored, *columns_of_levels, *exposure, *dependence}
    if covariates_table is not None and not set(covariates) & set(covariates_table.names):
        not_covariates = {*not_features, *targets, *identifiers_by_name(covariates_table)}
        covariates += [name for name in covariates_table.names if name not in not_covariates]
    if targets_table is not None and not targets:
        not_targets = {*not_features, *covariates, *identifiers_by_name(targets_table)}
        targets = [name for name in targets_table.names if name not in not_targets]
    if not targets:
        choices = listed(table.names, MAX_COLUMNS_LISTED)
        raise ValueError(f"Say with --targets which columns of {table.path} to predict: {choices}.")
    not_features.update(targets)

    if clash := [name for name in targets if name in columns_of_levels + exposure + dependence]:
        raise ValueError(
            f"{listed(clash)} in --targets is also a random effect, the exposure or a coordinate."
        )
    not_covariates = not_features.union(table.default_targets).difference(dependence)
    if clash := [name for name in covariates if name in not_covariates]:
        raise ValueError(f"{listed(clash)} in --covariates is also a target, the id, or ignored.")

    # A column that is stored with the targets may be an outcome, so it is no feature by default.
    stored_with_targets = [*table.default_targets, *both.names[len(table.names) :]]
    for other_table in filter(None, [targets_table, covariates_table]):
        not_features.update(set(identifiers_by_name(other_table)).difference(covariates))
    with_role = not_features.union(covariates)
    if unused := [name for name in stored_with_targets if name not in with_role]:
        notices.append(
            f"Left out {listed(unused, MAX_NAMES_LISTED)}, named in neither --targets nor "
            "--covariates."
        )
        not_features.update(unused)
    features = [name for name in both.names if name not in not_features]
    return Roles(
        targets, covariates, features, random_effects, columns_of_levels, exposure, dependence
    )


def id_as_random_effect(ids: pd.Index, notices: list[str]) -> list[str]:
    """List the id column if it repeats often enough for the agreement of its rows to matter."""
    given_ids = ids[ids != ""]
    n_levels = given_ids.nunique()
    if n_levels < 2 or n_levels >= (1 - _MIN_SHARE_OF_REPEATED_IDS) * len(given_ids):
        return []
    notices.append(
        f"The id {ids.name!r} repeats, so it is a random effect. Use --no-random-effects if rows "
        "with one id are unrelated."
    )
    return [str(ids.name)]


def read_groups(
    file: File, columns: Table, features: Sequence[str], encoding: str | None
) -> tuple[str, ...]:
    """Give each feature's group, from a file with a feature and its group in each row.

    The file has names or globs of ``columns``. A feature that it lacks is a group by itself.
    """
    groups_table = read_table(file, Layout(["feature", "group"], encoding=encoding))
    if len(groups_table.names) != 2:
        raise ValueError(f"{groups_table.path} must have two columns, feature and group.")
    rows = [[tidy(level_name(cell)) for cell in row] for row in groups_table.cells.to_numpy()]
    if columns.find(groups_table.names[0]):  # the first row names a feature, so it is no header
        rows.append(groups_table.names)

    group_by_feature: dict[str, str] = {}
    for pattern, group in rows:
        if not group:
            continue
        for name in columns.select(pattern, groups_table.path):
            if group_by_feature.setdefault(name, group) != group:
                raise ValueError(f"{groups_table.path} puts {name!r} in two groups.")
    return tuple(group_by_feature.get(name, name) for name in features)
