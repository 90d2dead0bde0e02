"""PLINK 1.9 itself agrees with what is read and written. These tests skip if it is absent."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from genetics_helpers import CAUSES, N_SAMPLES, rewrite_lines, run
from numpy.testing import assert_allclose, assert_array_equal

import sbmtl

PLINK = shutil.which("plink1.9")
pytestmark = pytest.mark.skipif(PLINK is None, reason="needs the program plink1.9")


def plink(options):
    command = [PLINK, "--bfile", "cohort", "--keep-allele-order", *options.split()]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture
def with_missing_calls(cohort):
    is_missing = np.random.default_rng(0).random(cohort.genotypes.shape) < 0.03
    cohort = dataclasses.replace(cohort, genotypes=np.where(is_missing, np.nan, cohort.genotypes))
    cohort.write()
    return cohort


def test_plink_reads_the_same_genotypes_and_phenotypes(with_missing_calls, traits):
    positions = with_missing_calls.bim["position"].replace(4000, -4000)
    with_missing_calls.with_bim(position=positions).write()
    rewrite_lines("cohort.bim", lambda fields: " ".join(fields[:2] + fields[3:]))
    rewrite_lines("cohort.fam", lambda fields: "\t".join([*fields, "further"]))
    traits = traits[["FID", "IID"]].assign(ill=np.resize([1, 2, 2, 0, 1, -9], N_SAMPLES))
    traits.loc[1, "FID"] = "strangers"
    traits[::-1].to_csv("ill.txt", sep=" ", header=False, index=False)

    plink("--pheno ill.txt --recode A")
    by_plink = pd.read_csv("plink.raw", sep=" ", index_col="IID").query("PHENOTYPE != -9")
    dataset = sbmtl.read_dataset("cohort.bed", targets_file="ill.txt")
    status = dataset.Y["PHENO1"].dropna()
    assert (status.cat.codes + 1).to_dict() == by_plink["PHENOTYPE"].to_dict()
    assert_array_equal(dataset.X.to_pandas().loc[by_plink.index], by_plink.filter(like="rs"))


@pytest.mark.usefixtures("with_missing_calls", "model")
def test_plink_reproduces_the_genetic_score():
    run("summary model.nc --score-file weights.txt")
    run("predict model.nc cohort.bed --genetic-score --out scores.csv")
    scores = pd.read_csv("scores.csv")
    for column, trait in [(3, "hdl"), (4, "ldl")]:
        plink(f"--score weights.txt 1 2 {column} header sum")
        by_plink = pd.read_csv("plink.profile", sep=r"\s+")["SCORESUM"]
        assert_allclose(scores[trait], by_plink, atol=2e-5)


def test_plinks_own_associations_and_correlations_are_read():
    plink("--pheno traits.tsv --pheno-name ldl --linear --out ldl")
    plink("--r square --out cohort")
    from_rows = sbmtl.fit_dataset(
        sbmtl.read_dataset("cohort.bed", "ldl", targets_file="traits.tsv")
    )
    signs = np.sign(from_rows.summary().query("selected")["coef"])
    for reference in ("cohort.bed", "cohort.ld"):
        run(f"fit ldl.assoc.linear --ld {reference} --out model.nc")
        weights = sbmtl.load("model.nc").summary().query("selected")["coef"]
        assert set(CAUSES) <= set(weights.index) <= set(signs.index)
        assert np.sign(weights).equals(signs[weights.index])
