"""A model names its alleles, and scores any later cohort that has its variants."""

import numpy as np
import pandas as pd
import pytest
from genetics_helpers import CAUSES, N_VARIANTS, run
from numpy.testing import assert_allclose

import sbmtl


def genetic_scores(model, cohort):
    dataset = sbmtl.read_features(cohort.write("later"), model, genotypes_only=True)
    return model.genetic_score(dataset.X)


def test_weights_and_sets_come_with_their_alleles_and_places(cohort, model):
    row = model.summary("weight").set_index(["feature", "task"]).loc["rs28", "ldl"]
    assert list(row[["chromosome", "position", "allele"]]) == ["2", 29_000, "G"]
    assert row["lower"] < 0.9 < row["upper"]

    run("signals model.nc --out signals.csv")
    signals = pd.read_csv("signals.csv", index_col="features").loc[CAUSES]
    assert list(signals["places"]) == ["1:8000", "2:29000"]
    assert (signals["pips"] > 0.95).all()


def test_the_genetic_score_needs_no_covariate_and_is_that_of_the_score_file(cohort, model):
    run("predict model.nc cohort.bed --genetic-score --out scores.csv")
    run("summary model.nc --score-file weights.txt")
    weights = pd.read_csv("weights.txt", sep="\t")
    assert list(weights["A1"]) == list(cohort.bim["first"])
    scores = pd.read_csv("scores.csv", index_col="IID")
    assert_allclose(scores, cohort.genotypes @ weights[["hdl", "ldl"]], atol=1e-5)
    assert np.corrcoef(scores["hdl"], cohort.genotypes[:, 7])[0, 1] > 0.95


CHANGES = {
    "no ids": lambda cohort: cohort.with_bim(id="."),
    "other ids": lambda cohort: cohort.with_bim(id=cohort.bim["id"].to_numpy()[::-1] + "x"),
    "no places": lambda cohort: cohort.with_bim(chromosome=0, position=0),
    "chr": lambda cohort: cohort.with_bim(id=".", chromosome="chr" + cohort.bim["chromosome"]),
    "swapped": lambda cohort: cohort.swapped(),
    "other strand": lambda cohort: cohort.with_bim(id=".").on_other_strand(),
    "swapped and other strand": lambda cohort: cohort.swapped().on_other_strand(),
    "twice over": lambda cohort: cohort.take(variants=np.tile(np.arange(N_VARIANTS)[::-1], 2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_file_can_write_the_same_calls_in_another_way(cohort, model, change):
    assert_allclose(genetic_scores(model, CHANGES[change](cohort)), genetic_scores(model, cohort))


def test_among_mixed_strands_an_a_t_variant_gets_its_mean(cohort, model):
    mixed = cohort.on_other_strand(np.arange(N_VARIANTS) % 2 == 0)
    dataset = sbmtl.read_features(mixed.write("later"), model, genotypes_only=True)
    assert any("8 A/T or C/G variants cannot be told" in notice for notice in dataset.notices)
    genotypes = cohort.genotypes.copy()
    genotypes[:, 4::5] = genotypes[:, 4::5].mean(0)
    expected = genotypes @ model.coef[:, :N_VARIANTS].T
    assert_allclose(model.genetic_score(dataset.X), expected, atol=1e-5)


def test_another_build_or_panel_is_refused(cohort, model):
    with pytest.raises(ValueError, match="another genome build"):
        genetic_scores(model, cohort.with_bim(position=cohort.bim["position"] + 137))
    with pytest.raises(ValueError, match="another panel or build"):
        genetic_scores(model, cohort.with_bim(id=".", chromosome="9"))


def test_the_report_speaks_of_alleles_and_heritability(model, tmp_path):
    run("report model.nc")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "allele" in page
    assert "eritability" in page
    assert "Model(" not in page

    run("heritability model.nc --out heritability.csv")
    assert_allclose(pd.read_csv("heritability.csv", index_col="task"), model.heritability(), 1e-5)
    run("heritability model.nc --correlations --out correlations.csv")
    (pair,) = pd.read_csv("correlations.csv").itertuples()
    assert pair.lower < pair.estimate < pair.upper < 0
