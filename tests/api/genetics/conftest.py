"""Each test runs in a temporary folder that holds cohort.bed and traits.tsv."""

import pytest
from genetics_helpers import simulate_cohort, simulate_traits

import sbmtl


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort = simulate_cohort()
    cohort.write()
    simulate_traits(cohort).to_csv("traits.tsv", sep="\t", index=False)
    return cohort


@pytest.fixture
def traits(cohort):
    return simulate_traits(cohort)


@pytest.fixture
def model():
    """Fit both traits, adjusted for age, and save the model as model.nc."""
    dataset = sbmtl.read_dataset("cohort.bed", targets_file="traits.tsv", covariates="age")
    sbmtl.fit_dataset(dataset, progress=False).save("model.nc")
    return sbmtl.load("model.nc")
