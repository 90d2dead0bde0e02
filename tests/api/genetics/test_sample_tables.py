"""The tables of a cohort's traits and covariates mean what they mean to PLINK."""

import numpy as np
import pandas as pd
import pytest
from genetics_helpers import N_SAMPLES, rewrite_lines
from numpy.testing import assert_array_equal

import sbmtl


def test_a_table_can_lack_its_header_and_mix_its_white_space(traits):
    traits[::-1].to_csv("bare.txt", sep=" ", header=False, index=False)
    rewrite_lines("bare.txt", lambda fields: f" {fields[0]}\t" + "   ".join(fields[1:]))
    Y = sbmtl.read_dataset("cohort.bed", targets_file="bare.txt").Y
    assert list(Y) == ["PHENO1", "PHENO2", "PHENO3"]
    assert_array_equal(Y, traits[["hdl", "ldl", "age"]])


def test_an_iid_in_another_family_is_someone_else(traits):
    traits.loc[3, "FID"] = "strangers"
    traits.to_csv("traits.tsv", sep="\t", index=False)
    Y = sbmtl.read_dataset("cohort.bed", targets_file="traits.tsv").Y
    assert list(Y.index) == list(traits["IID"].drop(3))


@pytest.mark.parametrize(
    ("codes", "expected"), [([0, 1, -9, 1], [0, 1, -1, 1]), ([1, 2, 0, -9], [0, 1, -1, -1])]
)
def test_a_status_is_coded_0_and_1_or_else_1_and_2(cohort, codes, expected):
    cohort.with_fam(PHENOTYPE=np.resize(codes, N_SAMPLES)).write()
    status = sbmtl.read_dataset("cohort.bed").Y["PHENOTYPE"]
    assert_array_equal(status.cat.codes, np.resize(expected, N_SAMPLES))


def test_a_zero_in_a_later_table_is_an_unknown_status_too(traits):
    traits = traits[["FID", "IID"]].assign(ill=1 + (traits["hdl"] > 2))
    traits.to_csv("ill.txt", sep=" ", index=False)
    model = sbmtl.fit_dataset(sbmtl.read_dataset("cohort.bed", targets_file="ill.txt"))
    traits.loc[:9, "ill"] = 0
    traits.to_csv("ill.txt", sep=" ", index=False)
    later = sbmtl.read_features("cohort.bed", model, targets_file="ill.txt", targets=True)
    assert_array_equal(later.Y["ill"].isna(), traits["ill"] == 0)


def test_a_file_of_covariates_goes_beside_the_phenotype_of_the_fam(cohort, traits):
    cohort.with_fam(PHENOTYPE=traits["hdl"]).write()
    traits[["FID", "IID", "age", "ldl"]].to_csv("pcs.eigenvec", sep=" ", header=False, index=False)
    dataset = sbmtl.read_dataset("cohort.bed", covariates_file="pcs.eigenvec")
    assert dataset.covariates == ("PC1", "PC2")
    assert_array_equal(dataset.X["PC1"], traits["age"])
    assert_array_equal(dataset.Y["PHENOTYPE"], traits["hdl"])


def test_a_samples_genotypes_are_repeated_for_its_visits(cohort, traits):
    visits = pd.concat([traits, traits.assign(hdl=traits["hdl"] + 1)[:100]])
    visits.to_csv("visits.tsv", sep="\t", index=False)
    dataset = sbmtl.read_dataset("cohort.bed", "hdl", targets_file="visits.tsv")
    assert dataset.random_effects == ("IID",)
    assert_array_equal(dataset.X.to_pandas()["rs7"], cohort.genotypes[visits.index, 7])
    assert_array_equal(dataset.Y["hdl"], visits["hdl"])
