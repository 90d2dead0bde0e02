"""This module names variants, and finds those of one file in another.

A table of variants has the columns chromosome, position, id, counted and other, of which the last
two are alleles. A variant's *place* is its chromosome and position. A position of 0 is unknown.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...inference.checks import counted, listed
from ...inference.posterior.schema import Variants

# PLINK writes one of these for an id or an allele that it does not know.
_NO_ID = "."
_UNKNOWN_ALLELES = {"0", "."}
_CHROMOSOME_CODES = {"X": "23", "Y": "24", "XY": "25", "PAR1": "25", "PAR2": "25"}
_CHROMOSOME_CODES |= {"M": "26", "MT": "26"}
_COMPLEMENTS = str.maketrans("ACGT", "TGCA")

# A file is of another build if over this share of the ids that it shares have other places.
_MAX_SHARE_MOVED = 0.2
# A file is on one strand if all but this share of the variants that can show it agree.
_MAX_SHARE_ON_MINOR_STRAND = 0.02
# A file that lacks a greater share of a model's variants is refused, as it would predict badly.
_MAX_SHARE_ABSENT = 0.2

# On one strand, a file's alleles compare with the wanted ones in one of these ways.
_SAME, _SWAPPED, _DIFFERENT = 1, -1, 0


def variant_names(variants: pd.DataFrame) -> pd.Index:
    """Name each variant by its id. If that is a dot or is shared, use its place and its alleles.

    Should names still repeat, the later ones end in _1, _2 and so on.
    """
    names = variants["id"].copy()
    is_unnamed = (names == _NO_ID) | names.duplicated(keep=False)
    if is_unnamed.any():
        unnamed = variants.loc[is_unnamed, ["chromosome", "position", "counted", "other"]]
        names[is_unnamed] = [
            ":".join([chromosome, str(position), *sorted(alleles)])
            for chromosome, position, *alleles in unnamed.to_numpy()
        ]
    if names.duplicated().any():
        n_earlier_copies = names.groupby(names).cumcount()
        names = names.where(n_earlier_copies == 0, names + "_" + n_earlier_copies.astype(str))
    return pd.Index(names.tolist(), dtype=object)


def as_record(variants: pd.DataFrame) -> Variants:
    """Give what a model keeps of its variants."""
    return Variants(
        chromosomes=tuple(variants["chromosome"].tolist()),
        positions=variants["position"].to_numpy(int),
        alleles=tuple((variants["counted"] + " " + variants["other"]).tolist()),
    )


def as_table(record: Variants, names: Sequence[str]) -> pd.DataFrame:
    """Give the table of a model's variants, whose ids are their names."""
    table = record.table().set_axis(["chromosome", "position", "counted", "other"], axis=1)
    return table.assign(id=list(names)).set_axis(pd.Index(names, dtype=object))


def _chromosome_codes(chromosomes: pd.Series) -> np.ndarray:
    """Spell each chromosome as PLINK's number for it, so that chr1 is 1 and X is 23."""
    codes, spellings = pd.factorize(chromosomes)
    bare = (spelling.upper().removeprefix("CHR").lstrip("0") for spelling in spellings)
    return np.array([_CHROMOSOME_CODES.get(name, name) for name in bare], object)[codes]


def _keys(variants: pd.DataFrame) -> pd.DataFrame:
    """Give what a variant is found by, with a null for whatever is unknown."""
    positions = variants["position"].to_numpy()
    places = pd.Series(_chromosome_codes(variants["chromosome"]), dtype="str")
    places = places + ":" + pd.Series(positions).astype("str")
    return pd.DataFrame(
        {
            "row": np.arange(len(variants)),
            "place": places.where(positions > 0),
            "id": variants["id"].mask(variants["id"] == _NO_ID).to_numpy(),
            "name": variants.index.to_numpy(),
            "alleles": (variants["counted"] + " " + variants["other"]).to_numpy(),
        }
    )


def _orientation(wanted: list[str], present: list[str]) -> int:
    """Compare two pairs of alleles. One must agree, and the other agree too or be unknown."""
    for orientation, alleles in ((_SAME, present), (_SWAPPED, present[::-1])):
        pairs = list(zip(wanted, alleles, strict=True))
        known = [pair for pair in pairs if not _UNKNOWN_ALLELES.intersection(pair)]
        if wanted == alleles or (known and all(first == second for first, second in known)):
            return orientation
    return _DIFFERENT


def _orientations_by_strand(both_pairs: str) -> tuple[int, int]:
    """Compare the alleles in text such as "A G T C", on the same strand and on the other."""
    alleles = both_pairs.split(" ")
    wanted, present = alleles[:2], alleles[2:]
    on_other_strand = [allele.translate(_COMPLEMENTS)[::-1] for allele in present]
    return _orientation(wanted, present), _orientation(wanted, on_other_strand)


def _candidates(wanted: pd.DataFrame, present: pd.DataFrame) -> pd.DataFrame:
    """Pair the variants that share a place, an id or a name, and compare them."""
    wanted, present = _keys(wanted), _keys(present)
    pairs = pd.concat(
        wanted[["row", key]]
        .dropna()
        .merge(present[["row", key]].dropna(), on=key)
        .drop(columns=key)
        for key in ("place", "id", "name")
    ).drop_duplicates(ignore_index=True)
    first = wanted.iloc[pairs["row_x"]].reset_index(drop=True)
    second = present.iloc[pairs["row_y"]].reset_index(drop=True)

    codes, distinct = pd.factorize(first["alleles"] + " " + second["alleles"])
    orientations = np.array(list(map(_orientations_by_strand, distinct)), int).reshape(-1, 2)[codes]
    has_places = first["place"].notna() & second["place"].notna()
    return pd.DataFrame(
        {
            "wanted": pairs["row_x"],
            "present": pairs["row_y"],
            "same_strand": orientations[:, 0],
            "other_strand": orientations[:, 1],
            "has_moved": has_places & (first["place"] != second["place"]),
            "has_other_name": first["name"] != second["name"],
        }
    )


class Matches(NamedTuple):
    """This says where a file has each wanted variant."""

    positions: np.ndarray  # −1 if the file lacks it, or if its strand cannot be told
    is_swapped: np.ndarray  # whether the file counts the other allele
    n_on_other_strand: int
    n_of_unknown_strand: int

    @property
    def is_absent(self) -> np.ndarray:
        return self.positions < 0


def match_variants(wanted: pd.DataFrame, present: pd.DataFrame, path: str) -> Matches:
    """Find the wanted variants in the file at ``path``, by their alleles and their place or id.

    The strand of an A/T or a C/G variant is taken to be that of the variants that show theirs. If
    those disagree, it is unknown.
    """
    pairs = _candidates(wanted, present)
    has_only_moved = pairs.groupby("wanted")["has_moved"].all()
    if has_only_moved.mean() > _MAX_SHARE_MOVED:
        moved = listed(wanted.index[has_only_moved.index[has_only_moved]])
        raise ValueError(
            f"{path} has {has_only_moved.sum():,} variants at other places: {moved}. It is of "
            "another genome build or panel. Lift it over to the same build first."
        )

    pairs = pairs.assign(is_flipped=pairs["same_strand"] == _DIFFERENT)
    pairs = pairs[~pairs["is_flipped"] | (pairs["other_strand"] != _DIFFERENT)]
    best = pairs.sort_values(["has_moved", "is_flipped", "has_other_name"], kind="stable")
    best = best.drop_duplicates("wanted")

    is_ambiguous = best["same_strand"] * best["other_strand"] == _SWAPPED
    shows_strand = best["same_strand"] * best["other_strand"] == _DIFFERENT
    share_flipped = best["is_flipped"].sum() / max(shows_strand.sum(), 1)
    is_flipped = best["is_flipped"] | (is_ambiguous & (share_flipped > 0.5))
    is_mixed = min(share_flipped, 1 - share_flipped) > _MAX_SHARE_ON_MINOR_STRAND
    is_known = ~(is_ambiguous & is_mixed)
    orientation = best["other_strand"].where(is_flipped, best["same_strand"])

    positions = np.full(len(wanted), -1)
    is_swapped = np.zeros(len(wanted), bool)
    positions[best["wanted"][is_known]] = best["present"][is_known]
    is_swapped[best["wanted"][is_known]] = orientation[is_known] == _SWAPPED
    return Matches(
        positions, is_swapped, int((is_flipped & is_known).sum()), int((~is_known).sum())
    )


def recoding_notices(matches: Matches, path: str) -> list[str]:
    """Say what was undone, and what could not be."""
    notices = []
    if matches.is_swapped.any():
        n_swapped = counted(matches.is_swapped.sum(), "variant")
        notices.append(f"{path} has the alleles of {n_swapped} swapped; that was undone.")
    if matches.n_on_other_strand:
        n_flipped = counted(matches.n_on_other_strand, "variant")
        notices.append(f"{path} has {n_flipped} on the other strand; that was undone.")
    if matches.n_of_unknown_strand:
        notices.append(
            f"{path} mixes the two strands, so the strand of "
            f"{counted(matches.n_of_unknown_strand, 'A/T or C/G variant')} cannot be told."
        )
    return notices


def check_enough_matched(matches: Matches, names: pd.Index, path: str) -> list[str]:
    """Refuse a file that lacks too many of a model's variants, and otherwise give its notices."""
    notices = recoding_notices(matches, path)
    if not matches.is_absent.any():
        return notices
    problem = (
        f"{path} lacks {matches.is_absent.sum():,} of the model's {len(names):,} variants, or has "
        f"them with other alleles: {listed(names[matches.is_absent])}."
    )
    if matches.is_absent.mean() > _MAX_SHARE_ABSENT:
        cause = notices[-1] if matches.n_of_unknown_strand else "Is it of another panel or build?"
        raise ValueError(
            f"{problem} Over {_MAX_SHARE_ABSENT:.0%} is too many to predict from. {cause}"
        )
    return [*notices, f"{problem} They get their training means."]
