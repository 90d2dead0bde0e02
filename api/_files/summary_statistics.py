"""This module matches tables of associations to a reference for the variants' correlations."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.statistics import Statistics, in_units
from ..inference.memory import require_memory
from ..inference.posterior.schema import Schema
from ..inference.writing import File
from .dataset import Dataset
from .genetics.associations import Associations, read_associations, trait_names
from .genetics.cohort import Cohort, Files, are_filesets, listed_files, open_cohort
from .genetics.filesets import read_variants
from .genetics.variants import as_record, match_variants, recoding_notices, variant_names


class _Matrix(NamedTuple):
    """This is a matrix of correlations that was read from a file."""

    variants: pd.DataFrame
    values: np.ndarray


def _read_matrix(path: Path, first: Associations, notices: list[str]) -> _Matrix:
    """Read correlations, and find out which variants and alleles they are of."""
    labels = None
    if path.suffix == ".npy":
        values = np.load(path, allow_pickle=False)
    else:
        cells = pd.read_csv(path, sep=r"[\s,]+", header=None, dtype=str, nrows=1, engine="python")
        first_row = cells.iloc[0].dropna()
        has_header = pd.to_numeric(first_row.replace("nan", "0"), errors="coerce").isna().all()
        delimiter = "," if path.name.removesuffix(".gz").endswith(".csv") else r"\s+"
        table = pd.read_csv(path, sep=delimiter, header=0 if has_header else None)
        table = table.iloc[:, -len(table) :] if has_header else table
        values = table.apply(pd.to_numeric, errors="coerce").to_numpy(float)
        labels = table.columns if has_header else None
    if values.ndim != 2 or len(values) != values.shape[1]:
        raise ValueError(f"{path} must be a square matrix, as PLINK's --r square writes it.")

    beside = path.with_name(path.name.removesuffix(".gz")).with_suffix(".bim")
    if labels is None and beside.is_file():
        variants = read_variants(beside)
        variants = variants.set_axis(variant_names(variants))
    else:
        variants = first.variants if labels is None else first.variants.reindex(labels)
        order = "order and " if labels is None else ""
        notices.append(f"{path} is taken to have the {order}effect alleles of {first.path}.")
    if len(variants) != len(values):
        raise ValueError(
            f"{path} has {len(values):,} rows, for {len(variants):,} variants. Give it a header of "
            f"ids, or put its own {beside.name} beside it."
        )
    is_kept = variants["counted"].notna().to_numpy() & np.isfinite(values.diagonal())
    return _Matrix(variants[is_kept].astype({"position": int}), values[np.ix_(is_kept, is_kept)])


def _matched(
    traits: list[Associations], variants: pd.DataFrame, notices: list[str]
) -> tuple[pd.DataFrame, pd.Series]:
    """Give the z-scores and the frequencies of the reference's counted alleles, or else NaN."""
    z = {}
    frequencies = pd.Series(np.nan, variants.index)
    for trait in traits:
        matches = match_variants(variants, trait.variants, trait.path)
        notices += recoding_notices(matches, trait.path)
        rows = trait.variants.iloc[matches.positions].set_axis(variants.index)
        signs = np.select([matches.is_absent, matches.is_swapped], [np.nan, -1], 1)
        z[trait.trait] = signs * rows["z"]
        frequencies = frequencies.fillna(0.5 + signs * (rows["frequency"] - 0.5))
    return pd.DataFrame(z), frequencies


def _sample_sizes(
    traits: list[Associations], given: float | Mapping[str, float] | None
) -> list[float]:
    names = [trait.trait for trait in traits]
    by_trait = given if isinstance(given, Mapping) else dict.fromkeys(names if given else (), given)
    if unknown := [name for name in by_trait if name not in names]:
        raise ValueError(
            f"--sample-size has {listed(unknown)}, but the traits are {listed(names)}."
        )
    sizes = [float(by_trait.get(trait.trait) or trait.n) for trait in traits]
    if lacking := [name for name, size in zip(names, sizes, strict=True) if np.isnan(size)]:
        raise ValueError(f"{listed(lacking)} has no column N. Give its --sample-size.")
    return sizes


class _Reference(NamedTuple):
    """This describes the genotypes of some variants. Any unknown moments are NaN."""

    correlation: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def _describe_genotypes(cohort: Cohort, columns: np.ndarray) -> _Reference:
    genotypes = np.ma.masked_invalid(cohort.genotypes[:, columns].astype(float))
    mean = genotypes.mean(0).filled(0)
    centred = (genotypes - mean).filled(0)
    std = centred.std(0)
    standardized = centred / np.where(std > 0, std, np.inf)
    return _Reference(standardized.T @ standardized / len(centred), mean, std)


def read_summary_statistics(
    path: Files,
    ld: Files,
    *,
    sample_size: float | Mapping[str, float] | None = None,
    reference_size: float | None = None,
    target_correlation: File | None = None,
) -> Dataset:
    """Read the results of association studies, as ``sbmtl fit --ld`` does.

    Parameters
    ----------
    path
        A table for each trait, of z-scores or of effects and standard errors.
    ld
        The reference for the correlations between the variants: PLINK filesets, or a matrix.
    sample_size
        The number of samples, or a dict of those by trait. By default it is in the tables.
    reference_size
        The number of samples behind a matrix, if they are not the study's own.
    target_correlation
        A CSV file of the correlations between traits that were measured on the same samples, with
        the traits' names as its header and its first column.

    Returns
    -------
    Dataset
        Its ``X`` is the :class:`Statistics` of the variants that all the files have.
    """
    notices: list[str] = []
    paths = listed_files(path)
    traits = [
        trait
        for file, name in zip(paths, trait_names(paths), strict=True)
        for trait in read_associations(file, name, notices)
    ]
    sizes = _sample_sizes(traits, sample_size)
    ld_paths = listed_files(ld)
    source = (
        open_cohort(ld_paths)
        if are_filesets(ld_paths)
        else _read_matrix(Path(ld_paths[0]), traits[0], notices)
    )

    z, frequencies = _matched(traits, source.variants, notices)
    columns = np.flatnonzero(z.notna().all(axis=1))
    if not len(columns):
        raise ValueError(
            f"No variant of {ld_paths[0]} is in every table, by its alleles and place or id."
        )
    require_memory(
        8 * len(columns) ** 2,
        f"Correlations of {len(columns):,} variants",
        "Give --ld one region at a time.",
    )
    if isinstance(source, Cohort):
        reference = _describe_genotypes(source, columns)
        reference_size = reference_size or len(source.samples)
    else:
        p = frequencies.to_numpy()[columns]
        reference = _Reference(
            source.values[np.ix_(columns, columns)], 2 * p, np.sqrt(2 * p * (1 - p))
        )

    varies = reference.std != 0
    kept = columns[varies]
    between_traits = None
    if target_correlation is not None:
        between_traits = pd.read_csv(target_correlation, index_col=0)
    statistics = Statistics.from_summary(
        z.iloc[kept],
        reference.correlation[np.ix_(varies, varies)],
        sizes,
        target_correlation=between_traits,
        reference_size=reference_size,
    )
    schema = Schema()
    if np.isfinite(reference.std).all():
        statistics = in_units(statistics, reference.mean[varies], reference.std[varies])
        schema = Schema(variants=as_record(source.variants.iloc[kept]))
    else:
        notices.append(
            "The alleles' frequencies are unknown, so weights are for one standard deviation of a "
            "genotype, and the model cannot score a PLINK file."
        )
    by_trait = ", ".join(
        f"{name!r} ({size:,.0f} samples)" for name, size in zip(z, sizes, strict=True)
    )
    contents = f"Matched {len(kept):,} of the reference's {len(z):,} variants, for {by_trait}."
    notices = [contents, *dict.fromkeys(notices)]
    return Dataset(
        statistics, None, ("gaussian",) * len(traits), notices=tuple(notices), _schema=schema
    )
