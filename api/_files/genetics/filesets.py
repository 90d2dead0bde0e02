"""This module opens a PLINK fileset: a .bed with its .bim and .fam, or a .pgen with its own two.

A *genotype* is a sample's count of a variant's counted allele, or NaN. In a .bed that is the first
allele, and in a .pgen the alternative allele.
"""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...inference.writing import File

# Both kinds of file start with these two bytes. In a .bed, the third gives the order of genotypes.
_SIGNATURE = b"\x6c\x1b"
_BED_HEADER_BYTES = 3
_BY_SAMPLE = 0
_GENOTYPES_PER_BYTE = 4

# These are the endings of the files of variants and of samples, by that of the genotypes.
COMPANIONS = {".bed": (".bim", ".fam"), ".pgen": (".pvar", ".psam")}
_FAM_FIELDS = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_BIM_FIELDS = ["CHROM", "ID", "CM", "POS", "ALT", "REF"]
_PGEN_MISSING = -9


def is_fileset(path: File) -> bool:
    """Say whether a file holds genotypes. A BED file of intervals has that ending, but is text."""
    if Path(path).suffix.lower() not in COMPANIONS or not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


class GenotypeFile(NamedTuple):
    """This reads genotypes from one file."""

    path: str
    n_samples: int
    n_variants: int
    # In a .pgen, the number of alleles before each variant and after the last. A .bed has None.
    allele_offsets: np.ndarray | None = None

    def read(self, samples: np.ndarray, variants: np.ndarray) -> np.ndarray:
        """Read the genotypes at these positions in the file, (samples, variants)."""
        if self.allele_offsets is None:
            from bed_reader import open_bed

            bed = open_bed(self.path, self.n_samples, self.n_variants, skip_format_check=True)
            return bed.read((samples, variants))

        from pgenlib import PgenReader  # an optional dependency

        distinct, row_of_sample = np.unique(samples, return_inverse=True)
        dosages = np.empty((len(variants), len(distinct)), np.float32)
        with PgenReader(
            self.path.encode(),
            raw_sample_ct=self.n_samples,
            variant_ct=self.n_variants,
            sample_subset=distinct.astype(np.uint32),
            allele_idx_offsets=self.allele_offsets,
        ) as reader:
            reader.read_dosages_list(variants.astype(np.uint32), dosages, allele_idx=0)
        # Of a variant with several alternative alleles, the reference allele is counted.
        is_biallelic = np.diff(self.allele_offsets)[variants, None] == 2
        counts = np.where(is_biallelic, 2 - dosages, dosages)
        return np.where(dosages == _PGEN_MISSING, np.nan, counts).T[row_of_sample]


class Fileset(NamedTuple):
    """This is a file of genotypes, and the text of the two tables beside it."""

    genotypes: GenotypeFile
    variants: pd.DataFrame  # as ``read_variants`` gives them
    samples: pd.DataFrame  # with the columns FID and IID, and then any others


def _read_fields(path: Path, fields: list[str], first_headings: tuple[str, ...]) -> pd.DataFrame:
    """Read a table whose fields are parted by white space, as text.

    It has the given ``fields``, unless it has a header as PLINK 2 writes it. Any other line that
    starts with # is a comment. As in PLINK, further fields are ignored, and a table of variants
    can lack its centimorgans.
    """
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    headers = [line for line in lines if line.startswith(first_headings)]
    rows = [line for line in lines if not line.startswith("#")]
    if not rows:
        raise ValueError(f"{path} has no rows.")
    if headers:
        fields = headers[0].removeprefix("#").split()
        fields = fields[: fields.index("QUAL")] if "QUAL" in fields else fields
    elif len(rows[0].split()) == len(fields) - 1:
        fields = [field for field in fields if field != "CM"]

    problem = f"{path} must have {len(fields)} fields in each row: {', '.join(fields)}."
    if len(rows[0].split()) < len(fields):
        raise ValueError(problem)
    table = pd.read_csv(
        io.StringIO("\n".join(rows)),
        sep=r"\s+",
        header=None,
        usecols=range(len(fields)),
        dtype=str,
        na_filter=False,
        quoting=3,  # none
    )
    if (table.iloc[:, -1] == "").any():
        raise ValueError(problem)
    return table.set_axis(fields, axis=1)


def read_variants(path: Path) -> pd.DataFrame:
    """Read a .bim or a .pvar into the columns chromosome, position, id, counted and other."""
    table = _read_fields(path, _BIM_FIELDS, first_headings=("#CHROM",))
    positions = pd.to_numeric(table["POS"], errors="coerce")
    if positions.isna().any():
        row = positions.isna().idxmax() + 1
        raise ValueError(f"{path}, row {row}: the position is not a number.")
    alternative, reference = table["ALT"].str.upper(), table["REF"].str.upper()
    is_biallelic = ~alternative.str.contains(",") | (path.suffix != ".pvar")
    return pd.DataFrame(
        {
            "chromosome": table["CHROM"],
            "position": positions.astype(int),
            "id": table["ID"],
            "counted": alternative.where(is_biallelic, reference),
            "other": reference.where(is_biallelic, alternative),
        }
    )


def _check_bed_size(path: Path, n_samples: int, n_variants: int) -> None:
    with open(path, "rb") as file:
        is_by_sample = file.read(_BED_HEADER_BYTES)[-1] == _BY_SAMPLE
    n_lines, length = (n_samples, n_variants) if is_by_sample else (n_variants, n_samples)
    if path.stat().st_size != _BED_HEADER_BYTES + n_lines * math.ceil(length / _GENOTYPES_PER_BYTE):
        raise ValueError(
            f"{path} does not hold the {n_samples:,} samples and {n_variants:,} variants that "
            "its .fam and .bim list. It is cut short, or they are another file's."
        )


def open_fileset(file: File) -> Fileset:
    """Read the two tables of a fileset, and check that they belong with its genotypes."""
    path = Path(file)
    variants_path, samples_path = map(path.with_suffix, COMPANIONS[path.suffix.lower()])
    for companion in (samples_path, variants_path):
        if not companion.is_file():
            raise FileNotFoundError(f"{path} needs {companion.name} beside it, uncompressed.")
    variants = read_variants(variants_path)
    samples = _read_fields(samples_path, _FAM_FIELDS, first_headings=("#FID", "#IID"))
    if "FID" not in samples:
        samples.insert(0, "FID", "0")

    genotypes = GenotypeFile(str(path.resolve()), len(samples), len(variants))
    if path.suffix.lower() == ".bed":
        _check_bed_size(path, len(samples), len(variants))
        return Fileset(genotypes, variants, samples)

    n_alleles = 2 + variants["other"].str.count(",").to_numpy(int)
    genotypes = genotypes._replace(allele_offsets=np.append(0, n_alleles.cumsum()).astype(np.uintp))
    try:
        genotypes.read(np.array([0]), np.array([len(variants) - 1]))
    except RuntimeError as error:
        raise ValueError(f"{path} does not go with its .pvar and .psam. {error}") from None
    return Fileset(genotypes, variants, samples)
