"""PLINK 1 files: the calls of a .bed, the variants of its .bim and the samples of its .fam."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..inference.checks import listed
from ..inference.data.blocks import Blocks
from ..inference.posterior.fit import Variants
from ..inference.writing import File
from .table import Table, numbered

_MAGIC = b"\x6c\x1b\x01"
_SAMPLE_FIELDS = "FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"
_MOST_ABSENT = 0.2
_OTHER_STRAND = str.maketrans("ACGT", "TGCA")


def is_bed(path: File) -> bool:
    """A BED file of intervals has the same ending, but is text."""
    if Path(path).suffix.lower() != ".bed" or not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(2) == _MAGIC[:2]


@dataclasses.dataclass(frozen=True, eq=False)
class Calls:
    """Some samples' counts of some variants' first allele. Slicing columns reads them."""

    path: str
    stored: tuple[int, int]  # the numbers of samples and variants in the file
    samples: np.ndarray
    variants: np.ndarray  # −1 for one that the file lacks
    is_swapped: np.ndarray

    ndim, dtype = 2, np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.samples), len(self.variants)

    def of_columns(self, columns: Any) -> "Calls":
        return dataclasses.replace(
            self, variants=self.variants[columns], is_swapped=self.is_swapped[columns]
        )

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return dataclasses.replace(self, samples=self.samples[key])
        from bed_reader import open_bed

        rows, columns = key
        variants, is_swapped = self.variants[columns], self.is_swapped[columns]
        file = open_bed(self.path, *self.stored, skip_format_check=True)
        calls = file.read((self.samples[rows], variants.clip(0)))
        calls[:, is_swapped], calls[:, variants < 0] = 2 - calls[:, is_swapped], np.nan
        return calls

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)


def _read_beside(path: Path, ending: str, names: tuple[str, ...]) -> pd.DataFrame:
    if not (own := path.with_suffix(ending)).is_file():
        raise FileNotFoundError(f"{path} needs {own.name} beside it.")
    try:
        table = pd.read_csv(own, sep=r"\s+", header=None, dtype=str, na_filter=False)
    except ValueError as error:
        raise ValueError(f"{own} cannot be read: {error}") from None
    if table.shape[1] != len(names) or (table.iloc[:, -1] == "").any():
        raise ValueError(f"{own} must have {len(names)} fields in each row: {', '.join(names)}.")
    return table.set_axis(list(names), axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Cohort:
    calls: Calls
    samples: pd.DataFrame  # the .fam, as text
    names: tuple[str, ...]  # of the variants
    variants: Variants

    @classmethod
    def open(cls, file: File) -> "Cohort":
        """A variant whose id is a dot, or is not its own, is named by its place and alleles."""
        path, fields = Path(file), ("chromosome", "id", "cM", "position", "allele 1", "allele 2")
        samples = _read_beside(path, ".fam", _SAMPLE_FIELDS)
        bim = _read_beside(path, ".bim", fields)
        n_samples, n_variants = len(samples), len(bim)
        if path.stat().st_size != len(_MAGIC) + n_variants * -(-n_samples // 4):
            raise ValueError(
                f"{path} does not hold the {n_samples:,} samples and {n_variants:,} variants that "
                "its .fam and .bim list. It is cut short, or they are another file's."
            )
        names, is_unnamed = bim["id"].copy(), (bim["id"] == ".") | bim["id"].duplicated(keep=False)
        for row, (chromosome, _, _, position, *alleles) in (
            bim[is_unnamed].T.to_dict("list").items()
        ):
            names[row] = ":".join([chromosome, position, *sorted(alleles)])
        copies = names.groupby(names).cumcount() if names[is_unnamed].duplicated().any() else None
        names = (
            names if copies is None else names.where(copies == 0, names + "_" + copies.astype(str))
        )
        positions = pd.to_numeric(bim["position"], errors="coerce")
        for row in positions.index[positions.isna()][:1]:
            raise ValueError(
                f"{path.with_suffix('.bim')}, row {row + 1}: the position is no number."
            )
        alleles = bim["allele 1"].str.upper() + " " + bim["allele 2"].str.upper()
        variants = Variants(
            tuple(bim["chromosome"].tolist()), positions.to_numpy(int), tuple(alleles.tolist())
        )
        every = np.arange(n_samples), np.arange(n_variants), np.zeros(n_variants, bool)
        calls = Calls(str(path.resolve()), (n_samples, n_variants), *every)
        return cls(calls, samples, tuple(names.tolist()), variants)

    def features(self, rows: pd.Index, frame: pd.DataFrame) -> Blocks:
        """``rows`` are those of the table of samples, which count from 1, and the frame has their
        covariates.
        """
        if clash := set(frame.columns).intersection(self.names):
            raise ValueError(f"{listed(clash)} is both a variant and a covariate.")
        return Blocks(self.calls[rows.to_numpy() - 1], self.names, frame)

    def matched(
        self, path: File, names: tuple[str, ...], wanted: Variants
    ) -> tuple["Cohort", list[str]]:
        """With a model's variants, by id and allele, and notices of what that took.

        PLINK writes 0 for an allele that no sample has.
        """
        places = pd.Index(self.names).get_indexer(pd.Index(names))
        pairs = zip(wanted.alleles, np.array(self.variants.alleles, object)[places], strict=True)
        signs = np.array(
            [1 if ours == theirs else _orientation(ours, theirs) for ours, theirs in pairs]
        )
        is_absent, notices = (places < 0) | (signs == 0), []
        if is_absent.any():
            count = f"{is_absent.sum():,} of the model's {len(names):,} variants"
            some = listed(names[j] for j in np.flatnonzero(is_absent))
            notices.append(f"{path} lacks {count}, or has them with other alleles: {some}.")
            if is_absent.mean() > _MOST_ABSENT:
                raise ValueError(
                    f"{notices[0]} Over {_MOST_ABSENT:.0%} is too many to predict from."
                )
            notices[0] += " They get their training means."
        if n_swapped := np.count_nonzero(signs[~is_absent] < 0):
            notices.append(
                f"{path} has the alleles of {n_swapped:,} variant(s) swapped; that was undone."
            )
        calls = dataclasses.replace(
            self.calls, variants=np.where(is_absent, -1, places), is_swapped=signs < 0
        )
        return dataclasses.replace(self, calls=calls, names=names), notices


def _orientation(wanted: str, found: str) -> int:
    """1 if the first alleles are the same, on either strand; −1 if they are swapped; or else 0."""
    for own in (found, found.translate(_OTHER_STRAND)):
        for sign in (1, -1):
            pairs = list(zip(wanted.split(), own.split()[::sign], strict=True))
            if any(a == b for a, b in pairs) and all(
                a == b or {a, b} & {"0", "."} for a, b in pairs
            ):
                return sign
    return 0


def sample_tables(
    path: File, cohort: Cohort, second: Table | None, id: str | None, wanted: Sequence[str]
) -> tuple[Table, Table | None, str]:
    """The .fam as a table, the targets' table, and the id that joins them.

    The first has the id, the phenotype if there is no second, and any ``wanted`` field that the
    second lacks. Where an IID is unique only within its family, both get FID_IID for it.
    """
    if second is not None and not (id := second.find(id or "IID")):
        raise ValueError(f"{second.path} has no column IID. Name the samples' ids with --id.")
    samples, id = cohort.samples, id or "IID"
    if samples["IID"].duplicated().any():
        samples = samples.assign(IID=samples["FID"] + "_" + samples["IID"])
        if second is not None and (family := second.find("FID")):
            ids = second.texts(family) + "_" + second.texts(id)
            second = dataclasses.replace(second, cells=second.cells.assign(**{id: ids}))
    # In the .fam, 0 is missing for a sex, and for a phenotype of cases and controls.
    coded = ["SEX", *["PHENOTYPE"] * bool(samples["PHENOTYPE"].isin(["0", "1", "2", "-9"]).all())]
    samples = samples.replace({name: {"0": ""} for name in coded})
    names = [*map(str.upper, wanted), *["PHENOTYPE"] * (second is None)]
    fields = [f for f in samples if f in names and f != "IID" and not (second and second.find(f))]
    cells = samples[["IID", *fields]].astype(object).rename(columns={"IID": id})
    return Table(str(Path(path).with_suffix(".fam")), numbered(cells)), second, id
