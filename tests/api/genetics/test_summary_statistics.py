"""Tables of associations and a reference give nearly the fit of the rows themselves."""

import numpy as np
import pandas as pd
import pytest
from genetics_helpers import CAUSES, N_SAMPLES, N_VARIANTS, run
from numpy.testing import assert_allclose
from scipy.stats import linregress

import sbmtl

TRAITS = ("hdl", "ldl")


def regenie_table(cohort, y):
    """Regress a trait on each variant in turn, over the samples that have it."""
    is_observed = ~np.isnan(y)
    results = [linregress(column[is_observed], y[is_observed]) for column in cohort.genotypes.T]
    names = {"chromosome": "CHROM", "position": "GENPOS", "id": "ID"}
    names |= {"second": "ALLELE0", "first": "ALLELE1"}
    return (
        cohort.bim[list(names)]
        .rename(columns=names)
        .assign(A1FREQ=cohort.genotypes.mean(0) / 2, N=is_observed.sum(), TEST="ADD")
        .assign(BETA=[each.slope for each in results], SE=[each.stderr for each in results])
    )


def as_plink_2(table):
    """Rewrite a table of regenie's as PLINK 2 would, with the reference allele tested."""
    names = {"CHROM": "#CHROM", "GENPOS": "POS", "ALLELE0": "REF", "ALLELE1": "ALT", "N": "OBS_CT"}
    table = table.rename(columns=names).drop(columns="A1FREQ")
    table = table.assign(A1=table["REF"], BETA=-table["BETA"])
    return pd.concat([table, table.assign(TEST="age", BETA=5.0)])


@pytest.fixture
def tables(cohort, traits):
    """Write study_hdl.regenie and study_ldl.regenie."""
    tables = {trait: regenie_table(cohort, traits[trait].to_numpy()) for trait in TRAITS}
    for trait, table in tables.items():
        table.to_csv(f"study_{trait}.regenie", sep=" ", index=False)
    return tables


def fit_statistics(files="study_*.regenie", ld="cohort.bed", **options):
    return sbmtl.fit_dataset(sbmtl.read_summary_statistics(files, ld, **options), progress=False)


def test_the_command_finds_the_causes_and_scores_a_cohort_as_the_rows_do(tables):
    run("fit study_hdl.regenie study_ldl.regenie --ld cohort.bed --out model.nc --report r.html")
    model = sbmtl.load("model.nc")
    assert model.task_names == list(TRAITS)
    assert sorted(model.signals()["features"]) == [[cause] for cause in sorted(CAUSES)]

    rows = sbmtl.read_dataset("cohort.bed", targets_file="traits.tsv", ignore="age")
    from_rows = sbmtl.fit_dataset(rows, progress=False).genetic_score(rows.X) / rows.Y.std().values
    run("predict model.nc cohort.bed --genetic-score --out scores.csv")
    errors = pd.read_csv("scores.csv", index_col="IID") - from_rows
    assert (errors.std() < 0.1 * from_rows.std(0)).all()


def test_each_program_and_each_reference_gives_one_fit(cohort, tables):
    expected = fit_statistics().coef
    for trait, table in tables.items():
        as_plink_2(table)[::-1].to_csv(f"study.{trait}.glm.linear", sep="\t", index=False)
    assert_allclose(fit_statistics("study.*.glm.linear").coef, expected, atol=1e-6)

    of_swapped = fit_statistics(ld=cohort.swapped().write("reference"))
    assert_allclose(of_swapped.coef, -expected, atol=1e-6)

    np.savetxt("cohort.ld", np.corrcoef(cohort.genotypes.T), delimiter="\t")
    of_matrix = fit_statistics(ld="cohort.ld", reference_size=N_SAMPLES)
    # A matrix has no variances, so those of Hardy-Weinberg equilibrium stand in for them.
    frequencies = cohort.genotypes.mean(0) / 2
    std_ratios = cohort.genotypes.std(0) / np.sqrt(2 * frequencies * (1 - frequencies))
    assert_allclose(of_matrix.coef, expected * std_ratios, atol=1e-4)


def test_each_trait_has_its_own_sample_size(cohort, traits, tables):
    same_sizes = fit_statistics().coef_std[:, 7]
    fewer = traits["ldl"].mask(traits.index >= N_SAMPLES // 4).to_numpy()
    table = regenie_table(cohort, fewer)
    table.to_csv("study_ldl.regenie", sep=" ", index=False)
    from_column = fit_statistics()
    assert_allclose(from_column.coef_std[:, 7] / same_sizes, [1, 2], rtol=0.25)

    table.drop(columns="N").to_csv("study_ldl.regenie", sep=" ", index=False)
    with pytest.raises(ValueError, match="'ldl' has no column N"):
        fit_statistics()
    run(f"fit study_*.regenie --ld cohort.bed --sample-size ldl={N_SAMPLES // 4} --out model.nc")
    assert_allclose(sbmtl.load("model.nc").coef, from_column.coef, atol=1e-6)


def test_a_variant_without_a_result_is_left_out(tables):
    tables["hdl"].loc[2, "BETA"] = np.nan
    tables["hdl"].to_csv("study_hdl.regenie", sep=" ", index=False, na_rep="NA")
    model = fit_statistics()
    assert len(model.feature_names) == N_VARIANTS - 1
    assert any("left out 1 variant with no result" in notice for notice in model.notices)


@pytest.mark.parametrize(("column", "message"), [("ALLELE1", "effect allele"), ("SE", "z-scores")])
def test_a_table_that_lacks_a_needed_column_is_refused(tables, column, message):
    tables["hdl"].drop(columns=column).to_csv("study_hdl.regenie", sep=" ", index=False)
    with pytest.raises(ValueError, match=rf"study_hdl\.regenie must have.*{message}"):
        fit_statistics()
