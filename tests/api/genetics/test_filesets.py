"""Genotypes are read alike from every form of fileset that PLINK reads."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from genetics_helpers import N_SAMPLES, N_VARIANTS, rewrite_lines
from numpy.testing import assert_allclose, assert_array_equal
from pgenlib import PgenWriter
from sklearn.model_selection import cross_val_score, train_test_split

import sbmtl


def read_genotypes(files="cohort.bed"):
    return sbmtl.read_dataset(files, targets_file="traits.tsv").X.to_pandas()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cohort.bim", lambda fields: " ".join(fields[:2] + fields[3:])),
        ("cohort.bim", lambda fields: "  " + " \t ".join(fields) + " \r"),
        ("cohort.bim", lambda fields: "\t".join(fields).lower()),
        ("cohort.fam", lambda fields: "\t".join([*fields, "further"])),
        ("cohort.fam", lambda fields: " ".join(fields) + "\n"),
    ],
    ids=["five columns", "white space", "lower case", "seven columns", "blank lines"],
)
def test_a_variation_of_the_tables_gives_the_same_genotypes(cohort, name, change):
    rewrite_lines(name, change)
    expected = pd.DataFrame(cohort.genotypes, cohort.fam["IID"], cohort.bim["id"])
    pd.testing.assert_frame_equal(
        read_genotypes(), expected, check_dtype=False, check_names=False, check_column_type=False
    )


def test_a_bed_can_be_in_the_order_of_its_samples(cohort):
    some = cohort.take(slice(397), slice(38))
    some.write()
    to_bed(
        "cohort.bed",
        some.genotypes.copy(),
        major="individual",
        bim_filepath="unused.bim",
        fam_filepath="unused.fam",
    )
    assert_array_equal(read_genotypes(), some.genotypes)


def test_a_variant_with_a_negative_position_is_left_out(cohort):
    cohort.with_bim(position=cohort.bim["position"].mask(cohort.bim["id"] == "rs3", -4000)).write()
    assert_array_equal(read_genotypes(), np.delete(cohort.genotypes, 3, axis=1))


def test_several_filesets_are_one_cohort_whatever_the_order_of_their_samples(cohort):
    cohort.take(variants=slice(15)).write("chr2")
    cohort.take(slice(None, None, -1), slice(15, None)).write("chr10")
    for files in ("chr*.bed", ["chr2.bed", "chr10.bed"]):
        assert_array_equal(read_genotypes(files), cohort.genotypes)

    cohort.take(slice(1, None), slice(15, None)).write("chr10")
    with pytest.raises(ValueError, match=r"chr10\.bed.*samples"):
        read_genotypes("chr*.bed")
    with pytest.raises(ValueError, match=r"which traits\.tsv is not"):
        read_genotypes(["chr2.bed", "traits.tsv"])


def test_a_pgen_is_read_with_its_dosages_and_missing_calls(cohort):
    dosages = cohort.genotypes.copy()
    dosages[:, 1] = np.linspace(0, 2, N_SAMPLES)
    dosages[5, 2] = np.nan
    with PgenWriter(b"two.pgen", N_SAMPLES, N_VARIANTS, False, dosage_present=True) as writer:
        writer.append_dosages_batch(np.nan_to_num(dosages.T, nan=-9).copy())
    variants = cohort.bim[["chromosome", "position", "id", "second", "first"]]
    text = variants.to_csv(sep="\t", index=False, header=["#CHROM", "POS", "ID", "REF", "ALT"])
    Path("two.pvar").write_text("##fileformat=VCFv4.3\n" + text)
    cohort.fam[["IID", "SEX"]].to_csv("two.psam", sep="\t", index=False, header=["#IID", "SEX"])
    assert_allclose(read_genotypes("two.pgen"), dosages, atol=1e-4)

    Path("two.pvar").write_text(text[: text.rindex("\n", 0, -1)])
    with pytest.raises(ValueError, match=r"does not go with its \.pvar"):
        read_genotypes("two.pgen")


def test_a_genome_works_with_the_splitters_of_scikit_learn(cohort):
    dataset = sbmtl.read_dataset("cohort.bed", targets_file="traits.tsv", ignore="age")
    first_rows, _ = train_test_split(dataset.X, shuffle=False)
    assert_array_equal(first_rows.to_pandas(), cohort.genotypes[:300])
    regressor = sbmtl.SparseMultiTaskRegressor()
    assert_allclose(
        cross_val_score(regressor, dataset.X, dataset.Y, cv=2),
        cross_val_score(regressor, cohort.genotypes, dataset.Y, cv=2),
        atol=1e-3,
    )
    assert list(regressor.fit(dataset.X, dataset.Y).feature_names_in_) == list(cohort.bim["id"])
