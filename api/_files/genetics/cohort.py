"""This module joins PLINK filesets of the same samples. Genotypes stay on disk until needed."""

import dataclasses
import glob
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...inference.checks import counted, listed
from ...inference.data.blocks import Blocks
from ...inference.writing import File
from .filesets import Fileset, GenotypeFile, is_fileset, open_fileset
from .variants import Matches, variant_names

type Files = File | Sequence[File]


def _with_numbers_in_order(name: str) -> list[object]:
    """Give a key by which chr2 sorts before chr10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def listed_files(files: Files) -> list[File]:
    """List one file or several. A name that is no file is tried as a glob."""
    paths: list[File] = []
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        matches = [] if os.path.exists(file) else glob.glob(os.fspath(file))
        paths += sorted(matches, key=_with_numbers_in_order) or [file]
    if not paths:
        raise ValueError("No file was given.")
    return paths


def are_filesets(paths: Sequence[File]) -> bool:
    """Say whether these are files of genotypes, which are the only kind that can be several."""
    others = [path for path in paths if not is_fileset(path)]
    if others and len(paths) > 1:
        raise ValueError(
            f"Several files must all be PLINK's .bed or .pgen, which {others[0]} is not. For "
            "tables, see --targets-file and --covariates-file, or --ld for summary statistics."
        )
    return not others


@dataclasses.dataclass(frozen=True, eq=False)
class Genotypes:
    """This stands for a matrix of some samples' genotypes at some variants.

    Indexing it by rows alone reads nothing. Indexing it by rows and columns reads an array.
    """

    files: tuple[GenotypeFile, ...]
    samples: np.ndarray  # the position of each row in each file, (rows, files)
    variants: np.ndarray  # of each column, counted through all the files; −1 if they lack it
    is_swapped: np.ndarray  # for each column, whether its file counts the other allele

    ndim = 2
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.samples), len(self.variants)

    def take_columns(self, columns: Any) -> "Genotypes":
        """Keep only these columns, without reading them."""
        return dataclasses.replace(
            self, variants=self.variants[columns], is_swapped=self.is_swapped[columns]
        )

    def _read(self) -> np.ndarray:
        genotypes = np.full(self.shape, np.nan, self.dtype, order="F")
        start = 0
        for file, samples in zip(self.files, self.samples.T, strict=True):
            is_in_file = (start <= self.variants) & (self.variants < start + file.n_variants)
            if is_in_file.any():
                columns = slice(None) if is_in_file.all() else is_in_file
                genotypes[:, columns] = file.read(samples.copy(), self.variants[columns] - start)
            start += file.n_variants
        genotypes[:, self.is_swapped] = 2 - genotypes[:, self.is_swapped]
        return genotypes

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return dataclasses.replace(self, samples=self.samples[key])
        rows, columns = key
        return self[rows].take_columns(columns)._read()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(), dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Cohort:
    """A cohort is the contents of one or more filesets."""

    path: str  # as messages name it
    genotypes: Genotypes
    samples: pd.DataFrame  # of the first fileset, as text
    variants: pd.DataFrame  # as ``read_variants`` gives them, indexed by their names
    notices: tuple[str, ...] = ()

    @property
    def variant_names(self) -> tuple[str, ...]:
        return tuple(self.variants.index.tolist())

    def features(self, rows: pd.Index, covariates: pd.DataFrame) -> Blocks:
        """Give the genotypes and then the covariates of these samples, counted from 1."""
        if clash := [name for name in covariates.columns if name in self.variants.index]:
            raise ValueError(f"{listed(clash)} is both a variant and a covariate.")
        return Blocks(self.genotypes[rows.to_numpy() - 1], self.variant_names, covariates)

    def as_matched(self, wanted: pd.DataFrame, matches: Matches) -> "Cohort":
        """Give the cohort with the wanted variants as its columns."""
        in_files = np.where(matches.is_absent, -1, self.genotypes.variants[matches.positions])
        genotypes = dataclasses.replace(
            self.genotypes, variants=in_files, is_swapped=matches.is_swapped
        )
        return dataclasses.replace(self, genotypes=genotypes, variants=wanted)


def _sample_positions(first: Fileset, other: Fileset) -> np.ndarray:
    """Find the first fileset's samples in another, which must have the same ones in any order."""
    wanted, present = (pd.MultiIndex.from_frame(f.samples[["FID", "IID"]]) for f in (first, other))
    if wanted.equals(present):
        return np.arange(len(wanted))
    unshared = wanted.symmetric_difference(present)
    if len(unshared) or wanted.has_duplicates or present.has_duplicates:
        example = f", such as {unshared[0][1]!r}" if len(unshared) else ""
        raise ValueError(
            f"{first.genotypes.path} and {other.genotypes.path} differ in their samples{example}. "
            "Filesets are joined by their variants, and must have the same samples."
        )
    return present.get_indexer(wanted)


def open_cohort(paths: Sequence[File]) -> Cohort:
    """Open some filesets. As in PLINK, a variant with a negative position is left out."""
    filesets = [open_fileset(path) for path in paths]
    files = tuple(fileset.genotypes for fileset in filesets)
    if len({file.path for file in files}) < len(files):
        raise ValueError(f"A fileset is named twice among {listed(map(str, paths))}.")
    samples = np.column_stack([_sample_positions(filesets[0], fileset) for fileset in filesets])
    variants = pd.concat([fileset.variants for fileset in filesets], ignore_index=True)

    is_kept = (variants["position"] >= 0).to_numpy()
    notices = []
    if not is_kept.all():
        n_left_out = counted((~is_kept).sum(), "variant")
        notices.append(f"Left out {n_left_out} with a negative position, as PLINK does.")
    variants = variants[is_kept]
    return Cohort(
        path=str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else ""),
        genotypes=Genotypes(files, samples, np.flatnonzero(is_kept), np.zeros(len(variants), bool)),
        samples=filesets[0].samples,
        variants=variants.set_axis(variant_names(variants)),
        notices=tuple(notices),
    )
