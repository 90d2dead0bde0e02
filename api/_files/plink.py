"""This module reads PLINK 1 files: a .bed of genotypes, a .bim of variants and a .fam of samples.

A *genotype* is a sample's count of a variant's first allele: 0, 1, 2 or NaN. The genotypes stay on
disk until they are needed.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..inference.checks import counted, listed
from ..inference.data.blocks import Blocks
from ..inference.posterior.schema import Variants
from ..inference.writing import File
from .table import Table, number_rows

# A .bed starts with these two bytes, and a third that gives the order of its genotypes.
_BED_SIGNATURE = b"\x6c\x1b"
_BED_HEADER_BYTES = 3
_GENOTYPES_PER_BYTE = 4
_FAM_FIELDS = ("FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE")
_BIM_FIELDS = ("chromosome", "id", "cM", "position", "allele 1", "allele 2")
# A phenotype with only these values is a status: 1 for a control, 2 for a case, or else missing.
_STATUS_CODES = ["0", "1", "2", "-9"]
# PLINK writes one of these for an allele that no sample has.
_UNSEEN_ALLELES = {"0", "."}
_TO_OTHER_STRAND = str.maketrans("ACGT", "TGCA")
# A file that lacks a greater share of a model's variants is refused, as it would predict badly.
_MAX_SHARE_OF_ABSENT_VARIANTS = 0.2

# A file's alleles of a variant compare with a model's in one of these ways.
_SAME_ALLELES = 1
_SWAPPED_ALLELES = -1
_DIFFERENT_ALLELES = 0


def is_bed(path: File) -> bool:
    """Say whether a file is PLINK's .bed. A BED file of intervals has that ending, but is text."""
    if Path(path).suffix.lower() != ".bed" or not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_BED_SIGNATURE)) == _BED_SIGNATURE


@dataclasses.dataclass(frozen=True, eq=False)
class Genotypes:
    """This stands for a matrix of some samples' genotypes at some variants.

    Indexing it by rows alone reads nothing. Indexing it by rows and columns reads an array.
    """

    path: str
    shape_of_file: tuple[int, int]  # its numbers of samples and variants
    samples: np.ndarray  # the position in the file of each row
    variants: np.ndarray  # the position in the file of each column, or −1 if the file lacks it
    is_swapped: np.ndarray  # for each column, whether the file counts the other allele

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

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return dataclasses.replace(self, samples=self.samples[key])
        from bed_reader import open_bed

        rows, columns = key
        variants = self.variants[columns]
        is_swapped = self.is_swapped[columns]
        bed = open_bed(self.path, *self.shape_of_file, skip_format_check=True)
        genotypes = bed.read((self.samples[rows], variants.clip(0)))
        genotypes[:, is_swapped] = 2 - genotypes[:, is_swapped]
        genotypes[:, variants < 0] = np.nan
        return genotypes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Cohort:
    """A cohort is the contents of a .bed, and of the .bim and the .fam beside it."""

    genotypes: Genotypes
    samples: pd.DataFrame  # the .fam, as text
    variant_names: tuple[str, ...]
    variants: Variants

    def features(self, rows: pd.Index, covariates: pd.DataFrame) -> Blocks:
        """Give the genotypes and then the covariates of these rows of the .fam, counted from 1."""
        if clash := set(covariates.columns).intersection(self.variant_names):
            raise ValueError(f"{listed(clash)} is both a variant and a covariate.")
        return Blocks(self.genotypes[rows.to_numpy() - 1], self.variant_names, covariates)


def _read_beside(bed_path: Path, ending: str, fields: tuple[str, ...]) -> pd.DataFrame:
    """Read the .bim or the .fam as text."""
    path = bed_path.with_suffix(ending)
    if not path.is_file():
        raise FileNotFoundError(f"{bed_path} needs {path.name} beside it.")
    try:
        table = pd.read_csv(path, sep=r"\s+", header=None, dtype=str, na_filter=False)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if table.shape[1] != len(fields) or (table.iloc[:, -1] == "").any():
        raise ValueError(f"{path} must have {len(fields)} fields in each row: {', '.join(fields)}.")
    return table.set_axis(list(fields), axis=1)


def _name_variants(bim: pd.DataFrame) -> tuple[str, ...]:
    """Name each variant by its id. If that is a dot or is shared, use its place and its alleles.

    Should names still repeat, the later ones end in _1, _2 and so on.
    """
    names = bim["id"].copy()
    is_unnamed = (names == ".") | names.duplicated(keep=False)
    if is_unnamed.any():
        unnamed = bim.loc[is_unnamed, ["chromosome", "position", "allele 1", "allele 2"]]
        names[is_unnamed] = [
            ":".join([chromosome, position, *sorted(alleles)])
            for chromosome, position, *alleles in unnamed.to_numpy()
        ]
    if names[is_unnamed].duplicated().any():
        n_earlier_copies = names.groupby(names).cumcount()
        names = names.where(n_earlier_copies == 0, names + "_" + n_earlier_copies.astype(str))
    return tuple(names.tolist())


def _describe_variants(bim_path: Path, bim: pd.DataFrame) -> Variants:
    """Give the chromosomes, positions and alleles that a model keeps of its variants."""
    positions = pd.to_numeric(bim["position"], errors="coerce")
    if positions.isna().any():
        row = positions.isna().idxmax() + 1
        raise ValueError(f"{bim_path}, row {row}: the position is not a number.")
    alleles = bim["allele 1"].str.upper() + " " + bim["allele 2"].str.upper()
    return Variants(
        chromosomes=tuple(bim["chromosome"].tolist()),
        positions=positions.to_numpy(int),
        alleles=tuple(alleles.tolist()),
    )


def open_cohort(file: File) -> Cohort:
    """Read the .bim and the .fam of a .bed, and check that the three belong together."""
    path = Path(file)
    fam = _read_beside(path, ".fam", _FAM_FIELDS)
    bim = _read_beside(path, ".bim", _BIM_FIELDS)
    n_samples = len(fam)
    n_variants = len(bim)
    bytes_per_variant = math.ceil(n_samples / _GENOTYPES_PER_BYTE)
    if path.stat().st_size != _BED_HEADER_BYTES + n_variants * bytes_per_variant:
        raise ValueError(
            f"{path} does not hold the {n_samples:,} samples and {n_variants:,} variants that "
            "its .fam and .bim list. It is cut short, or they are another file's."
        )
    genotypes = Genotypes(
        path=str(path.resolve()),
        shape_of_file=(n_samples, n_variants),
        samples=np.arange(n_samples),
        variants=np.arange(n_variants),
        is_swapped=np.zeros(n_variants, dtype=bool),
    )
    variants = _describe_variants(path.with_suffix(".bim"), bim)
    return Cohort(genotypes, fam, _name_variants(bim), variants)


def _alleles_agree(model_alleles: list[str], file_alleles: list[str]) -> bool:
    """Say whether one allele is the same in both, and the other is too or was never seen."""
    pairs = list(zip(model_alleles, file_alleles, strict=True))
    differing_pairs = [pair for pair in pairs if pair[0] != pair[1]]
    if len(differing_pairs) == len(pairs):
        return False
    return all(_UNSEEN_ALLELES.intersection(pair) for pair in differing_pairs)


def _compare_alleles(model_alleles: str, file_alleles: str) -> int:
    """Say whether two pairs such as "A G" are the same, swapped or different, on either strand."""
    if model_alleles == file_alleles:
        return _SAME_ALLELES
    for on_strand in (file_alleles, file_alleles.translate(_TO_OTHER_STRAND)):
        if _alleles_agree(model_alleles.split(), on_strand.split()):
            return _SAME_ALLELES
        if _alleles_agree(model_alleles.split(), on_strand.split()[::-1]):
            return _SWAPPED_ALLELES
    return _DIFFERENT_ALLELES


def match_variants(
    path: File, cohort: Cohort, names: tuple[str, ...], variants: Variants, notices: list[str]
) -> Cohort:
    """Give the cohort with a model's variants as its columns, matched by name and by alleles."""
    positions = pd.Index(cohort.variant_names).get_indexer(pd.Index(names))
    file_alleles = np.array(cohort.variants.alleles, dtype=object)[positions]
    comparisons = np.array(list(map(_compare_alleles, variants.alleles, file_alleles)))
    is_absent = (positions < 0) | (comparisons == _DIFFERENT_ALLELES)
    is_swapped = (comparisons == _SWAPPED_ALLELES) & ~is_absent

    if is_absent.any():
        absent_names = listed(names[column] for column in np.flatnonzero(is_absent))
        problem = (
            f"{path} lacks {is_absent.sum():,} of the model's {len(names):,} variants, or has them "
            f"with other alleles: {absent_names}."
        )
        if is_absent.mean() > _MAX_SHARE_OF_ABSENT_VARIANTS:
            raise ValueError(
                f"{problem} Over {_MAX_SHARE_OF_ABSENT_VARIANTS:.0%} is too many to predict from."
            )
        notices.append(f"{problem} They get their training means.")
    if is_swapped.any():
        notices.append(
            f"{path} has the alleles of {counted(is_swapped.sum(), 'variant')} swapped; that was "
            "undone."
        )
    genotypes = dataclasses.replace(
        cohort.genotypes, variants=np.where(is_absent, -1, positions), is_swapped=is_swapped
    )
    return dataclasses.replace(cohort, genotypes=genotypes, variant_names=names)


class SampleTables(NamedTuple):
    """These are the tables that describe a cohort's samples."""

    fam_table: Table
    targets_table: Table | None
    id: str  # the column that joins them


def _with_family_in_id(table: Table, id: str) -> Table:
    """Replace each id by FID_IID, if the table has a column FID."""
    family = table.find("FID")
    if not family:
        return table
    ids = table.texts(family) + "_" + table.texts(id)
    return dataclasses.replace(table, cells=table.cells.assign(**{id: ids}))


def _blank_missing_codes(fam: pd.DataFrame) -> pd.DataFrame:
    """Empty each 0 that means missing: for a sex, and for a phenotype of cases and controls."""
    fields = ["SEX"]
    if fam["PHENOTYPE"].isin(_STATUS_CODES).all():
        fields.append("PHENOTYPE")
    return fam.replace({field: {"0": ""} for field in fields})


def sample_tables(
    path: File,
    cohort: Cohort,
    targets_table: Table | None,
    id: str | None,
    needed_columns: Sequence[str],
) -> SampleTables:
    """Make a table of the .fam, which can be joined to the table of targets if there is one.

    It has the id, the phenotype if there is no table of targets, and any of the needed columns that
    the table of targets lacks. If an IID is unique only within its family, both tables get FID_IID.
    """
    id = id or "IID"
    if targets_table is not None:
        id = targets_table.find(id)
        if not id:
            raise ValueError(
                f"{targets_table.path} has no column IID. Name the samples' ids with --id."
            )
    fam = cohort.samples
    if fam["IID"].duplicated().any():
        fam = fam.assign(IID=fam["FID"] + "_" + fam["IID"])
        if targets_table is not None:
            targets_table = _with_family_in_id(targets_table, id)

    needed = {name.upper() for name in needed_columns} - {"IID"}
    if targets_table is None:
        fields = [field for field in fam if field in needed or field == "PHENOTYPE"]
    else:
        fields = [field for field in fam if field in needed and not targets_table.find(field)]
    cells = _blank_missing_codes(fam)[["IID", *fields]].astype(object).rename(columns={"IID": id})
    fam_table = Table(str(Path(path).with_suffix(".fam")), number_rows(cells))
    return SampleTables(fam_table, targets_table, id)
