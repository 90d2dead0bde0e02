"""This module reads the tables of a cohort's samples, such as PLINK's --pheno and --covar files."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ...inference.writing import File
from ..layout import Layout
from ..readers import is_text_file, read_table
from ..table import Table, fold_heading, number_rows
from ..text import read_text
from .cohort import Cohort

# A phenotype with only these numbers is a status: 1 for a control, 2 for a case, or else missing.
_STATUS_CODES = [0, 1, 2, -9]
_PEDIGREE_FIELDS = ("FID", "IID", "SID", "PAT", "MAT", "SEX")


def _split_at_white_space(path: Path, layout: Layout, cohort: Cohort, prefix: str) -> Table | None:
    """Read a table as PLINK does, unless it is in another style.

    It can lack a header, and its columns after FID and IID are then numbered from ``prefix``.
    """
    text, notices = read_text(path, layout)
    lines = {n: line for n, line in enumerate(text.splitlines(), 1) if line.strip()}
    rows = {number: line.split() for number, line in lines.items()}
    if len({len(row) for row in rows.values()}) != 1:
        return None
    first_number, first_row = next(iter(rows.items()))
    if fold_heading(first_row[0]) in ("fid", "iid"):
        is_parted_by_tabs = all(line.count("\t") == len(first_row) - 1 for line in lines.values())
        if is_parted_by_tabs:
            return None  # The usual reader keeps any cells that are empty or have spaces.
        names = rows.pop(first_number)
    else:
        iids = pd.Series([row[1] for row in rows.values()] if len(first_row) > 2 else [], dtype=str)
        is_header = layout.id is not None and layout.id in first_row
        if is_header or not iids.isin(cohort.samples["IID"]).any() or _has_names(first_row, cohort):
            return None
        names = ["FID", "IID", *(f"{prefix}{k}" for k in range(1, len(first_row) - 1))]
        notices.append(
            f"{path} has no header, so its columns are named FID, IID, {prefix}1 and on."
        )
    cells = pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)
    return Table(str(path), cells, delimiter=" ", notices=tuple(notices))


def _has_names(row: list[str], cohort: Cohort) -> bool:
    """Say whether a first row is a header: it is no sample's, and has no number after two ids."""
    values = pd.to_numeric(pd.Series(row[2:]).replace("NA", "0"), errors="coerce")
    return values.isna().all() and not (cohort.samples["IID"] == row[1]).any()


def read_sample_table(file: File, layout: Layout, cohort: Cohort, prefix: str) -> Table:
    """Read a table in any format, and give its column of ids the values that ``sample_ids`` has."""
    path = Path(file)
    prefix = "PC" if path.suffix == ".eigenvec" else prefix
    table = _split_at_white_space(path, layout, cohort, prefix) if is_text_file(path) else None
    table = table or read_table(file, layout)
    id = table.find(layout.id or layout.training_id) or (not layout.id and table.find("IID"))
    if not id:
        wanted = layout.id or "IID"
        raise ValueError(f"{table.path} has no column {wanted}. Name the samples' ids with --id.")

    family = table.find("FID")
    if not family or family == id:
        return table
    samples = cohort.samples
    iids = table.texts(id)
    with_family = table.texts(family) + "_" + iids
    is_match = with_family.isin(samples["FID"] + "_" + samples["IID"])
    if samples["IID"].duplicated().any():
        iids = with_family
    elif is_match.sum() > iids.isin(samples["IID"]).sum() / 2:
        # The families agree, so someone with a sample's IID in another family is someone else.
        iids = iids.mask(~is_match & iids.isin(samples["IID"]), with_family)
    return dataclasses.replace(table, cells=table.cells.assign(**{id: iids}))


def sample_ids(cohort: Cohort) -> pd.Series:
    """Give each sample's IID, or FID_IID if an IID is unique only within its family."""
    samples = cohort.samples
    return (
        samples["FID"] + "_" + samples["IID"]
        if samples["IID"].duplicated().any()
        else samples["IID"]
    )


def phenotype_names(cohort: Cohort) -> list[str]:
    """Name the phenotypes that the .fam or the .psam has."""
    return [name for name in cohort.samples if name not in _PEDIGREE_FIELDS]


def _with_missing_codes_blank(cohort: Cohort) -> pd.DataFrame:
    """Empty each cell that PLINK takes for missing.

    Those are a sex other than 1 or 2, and a 0 among cases and controls. But a phenotype that has 0
    and 1 and no 2 has its controls as 0, as with PLINK's --1.
    """
    samples = cohort.samples.copy()
    if "SEX" in samples:
        sexes = {"1": "1", "M": "1", "2": "2", "F": "2"}
        samples["SEX"] = samples["SEX"].str.upper().map(sexes).fillna("")
    for name in phenotype_names(cohort):
        numbers = pd.to_numeric(samples[name], errors="coerce")
        if name == "PHENOTYPE":
            samples[name] = samples[name].mask(numbers.isna(), "")
        if numbers.dropna().isin(_STATUS_CODES).all() and (numbers == 2).any():
            samples[name] = samples[name].mask(numbers == 0, "")
    return samples


def fileset_table(cohort: Cohort, id: str, needed: Sequence[str], others: Sequence[Table]) -> Table:
    """Make a table of the samples, with the ``needed`` columns that the other tables lack."""
    folded = set(map(fold_heading, needed)) - {"iid"}
    fields = [
        field
        for field in cohort.samples
        if fold_heading(field) in folded and not any(table.find(field) for table in others)
    ]
    cells = _with_missing_codes_blank(cohort)[fields]
    cells.insert(0, id, sample_ids(cohort))
    path = Path(cohort.genotypes.files[0].path)
    name = path.with_suffix(".psam" if path.suffix.lower() == ".pgen" else ".fam").name
    return Table(name, number_rows(cells.astype(object)), notices=cohort.notices)


def with_id_named(tables: Sequence[Table], layout: Layout) -> tuple[list[Table], str]:
    """Give the tables' columns of ids one name, which is that of the first, and give that name."""
    columns = [table.find(layout.id or layout.training_id) or table.find("IID") for table in tables]
    id = next(iter(columns), None) or layout.id or layout.training_id or "IID"
    renamed = [
        dataclasses.replace(table, cells=table.cells.rename(columns={column: id}))
        for table, column in zip(tables, columns, strict=True)
    ]
    return renamed, id
