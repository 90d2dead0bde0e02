"""This module reads tables of associations, as regenie, PLINK and the GWAS Catalog write them."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...inference.checks import counted, listed
from ...inference.writing import File
from ..table import MAX_COLUMNS_LISTED, fold_heading
from .variants import variant_names

# Each quantity is in the first of its columns that a table has.
_HEADINGS = {
    "chromosome": ("chrom", "chr", "chromosome"),
    "position": ("genpos", "pos", "bp", "position", "base_pair_location"),
    "id": ("id", "snp", "rsid", "variant_id", "markername"),
    "counted": ("effect_allele", "allele1", "a1", "ea", "alt"),
    "other": ("other_allele", "allele0", "a2", "allele2", "omitted", "nea", "ref"),
    "frequency": ("effect_allele_frequency", "a1freq", "a1_freq", "eaf"),
    "n": ("n", "obs_ct", "nmiss"),
    "z": ("z", "z_stat", "t_stat", "stat", "zscore"),
    "effect": ("beta", "effect"),
    "odds_ratio": ("or", "odds_ratio"),
    "standard_error": ("se", "standard_error", "stderr", "log(or)_se"),
    "chi_squared": ("chisq",),
}
# These are the endings that the programs add to a trait's name.
_ENDINGS = re.compile(r"(\.(gz|txt|tsv|csv|regenie|glm|assoc|linear|logistic|hybrid|firth))+$")
# A variant is left out if it has under this proportion of the usual number of samples.
_MIN_PROPORTION_OF_SAMPLES = 2 / 3


class Associations(NamedTuple):
    """These are one trait's results."""

    trait: str
    path: str
    variants: pd.DataFrame  # as ``read_variants`` gives them, with the columns z and frequency too
    n: float  # NaN if the table does not say


def _read_rows(path: File) -> pd.DataFrame:
    """Read a table with folded headings, and keep its rows of additive tests."""
    try:
        first_line = pd.read_csv(path, sep="\0", header=None, nrows=1).iloc[0, 0]
        delimiter = next((mark for mark in "\t," if mark in first_line), r"\s+")
        table = pd.read_csv(path, sep=delimiter, dtype=str, index_col=False)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as summary statistics: {error}") from None
    table = table.rename(columns=fold_heading)
    return (
        table[table["test"].str.startswith("ADD") & ~table["test"].str.contains("x|INT")]
        if "test" in table
        else table
    )


def _column(table: pd.DataFrame, quantity: str, suffix: str = "") -> pd.Series | None:
    headings = (heading + suffix for heading in _HEADINGS[quantity])
    return next((table[heading] for heading in headings if heading in table), None)


def _numbers(table: pd.DataFrame, quantity: str, suffix: str = "") -> pd.Series:
    """Give a quantity's numbers, which are NaN if the table lacks it."""
    column = _column(table, quantity, suffix)
    if column is None:
        return pd.Series(np.nan, table.index)
    return pd.to_numeric(column, errors="coerce")


def _z_scores(table: pd.DataFrame, suffix: str) -> pd.Series:
    """Give each z-score, or work it out from the effect and its standard error or its χ²."""
    odds_ratios = _numbers(table, "odds_ratio", suffix)
    effects = _numbers(table, "effect", suffix).fillna(np.log(odds_ratios.where(odds_ratios > 0)))
    z = _numbers(table, "z", suffix).fillna(effects / _numbers(table, "standard_error", suffix))
    return z.fillna(np.sign(effects) * _numbers(table, "chi_squared", suffix) ** 0.5)


def _variants_of(table: pd.DataFrame, path: File) -> pd.DataFrame:
    counted_allele = _column(table, "counted")
    ids = _column(table, "id")
    positions = _numbers(table, "position")
    chromosomes = _column(table, "chromosome")
    if counted_allele is None or (ids is None and (chromosomes is None or positions.isna().all())):
        raise ValueError(
            f"{path} must have each variant's effect allele, such as A1, and its ID or its CHR and "
            f"POS. Its columns are {listed(table.columns, MAX_COLUMNS_LISTED)}."
        )
    other = _column(table, "other")
    if "ref" in table and "alt" in table:  # PLINK 2 can test either of them.
        other = table["ref"].mask(table["ref"] == counted_allele, table["alt"])
    variants = pd.DataFrame(
        {
            "chromosome": "0" if chromosomes is None else chromosomes.fillna("0"),
            "position": positions.fillna(0).astype(int) * (chromosomes is not None),
            "id": "." if ids is None else ids.fillna("."),
            "counted": counted_allele.fillna("0").str.upper(),
            "other": "0" if other is None else other.fillna("0").str.upper(),
            "frequency": _numbers(table, "frequency"),
        }
    )
    return variants.set_axis(variant_names(variants))


def trait_names(paths: Sequence[File]) -> list[str]:
    """Name each file's trait by its name, without the endings and any words that all start with."""
    stems = [_ENDINGS.sub("", Path(path).name) for path in paths]
    words = re.findall(r"[^._]*[._]", stems[0]) if len(stems) > 1 else []
    starts = itertools.accumulate(words, initial="")
    shared = [start for start in starts if all(stem.startswith(start) for stem in stems)][-1]
    names = [stem.removeprefix(shared) for stem in stems]
    if len(set(names)) < len(names):
        raise ValueError(
            f"The files must have different names, one for each trait: {listed(stems)}."
        )
    return names


def read_associations(path: File, name: str, notices: list[str]) -> list[Associations]:
    """Read a file of one trait, or of several with headings such as BETA.Y1 and SE.Y1."""
    table = _read_rows(path)
    variants = _variants_of(table, path)
    suffixes = [
        heading[heading.index(".") :] for heading in table if re.match(r"(beta|z)\.", heading)
    ]

    traits = []
    for suffix in dict.fromkeys(suffixes or [""]):
        z = _z_scores(table, suffix).to_numpy()
        if not np.isfinite(z).any():
            raise ValueError(
                f"{path} must have z-scores, such as Z, or effects with standard errors, such as "
                f"BETA and SE. Its columns are {listed(table.columns, MAX_COLUMNS_LISTED)}."
            )
        sizes = _numbers(table, "n", suffix).fillna(_numbers(table, "n"))
        is_small = (sizes < _MIN_PROPORTION_OF_SAMPLES * sizes.quantile(0.9)).to_numpy()
        is_kept = np.isfinite(z) & ~is_small
        if not is_kept.all():
            notices.append(
                f"{path}: left out {counted((~is_kept).sum(), 'variant')} with no result, or with "
                "far fewer samples than the others."
            )
        trait = suffix[1:].upper() or name
        n = sizes[is_kept].dropna().median()
        traits.append(Associations(trait, str(path), variants.assign(z=z)[is_kept], n))
    return traits
