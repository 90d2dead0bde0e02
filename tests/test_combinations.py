"""Every pair of options works together, as ``benchmarks/combinations.py`` judges it."""

import combinations
import pytest
from leaks import leaked_correlation
from scenarios import Scenario, simulate

import sbmtl

SEED = 0
SCENARIOS = combinations.covering_scenarios()

# These combinations fail with this seed, for these reasons.
EXPECTED_FAILURES = {
    "categorical-wide-binary-missing-independent-subjects-none-gibbs": (
        "The Gibbs sampler mixes slowly on wide data with latent targets, and warns."
    ),
}

# CI runs only these combinations. Between them, they hold every value of every option.
IN_CI = (
    "categorical-screened-correlated-complete-independent-plain-covariates-auto",
    "negative_binomial-tall-independent-missing-independent-bootstrap-exposure-auto",
    "student_t-tall-category-missing-independent-weights-none-auto",
    "lognormal-tall-binary-complete-independent-subjects-smooth-vi",
    "poisson-tall-groups-missing-independent-plain-missing_features-auto",
    "probit-wide-correlated-missing-shared-weights-covariates-auto",
    "gaussian-tall-sparse-complete-independent-nested-none-vi",
    "mixture-tall-rare-complete-independent-plain-none-auto",
    "ordinal-tall-binary-complete-independent-nested-none-auto",
    "censored-tall-sparse-complete-independent-bootstrap-covariates-gibbs",
    "negative_binomial-tall-groups-complete-independent-slopes-product-auto",
    "ordinal-tall-sparse-complete-independent-kinship-dependence-auto",
    "censored-tall-independent-complete-independent-series-interacting-auto",
    "zero_inflated-tall-independent-complete-independent-plain-none-auto",
    "binomial-tall-category-complete-independent-nested-exposure-auto",
    "ordinal-tall-groups-complete-independent-nested-auto_likelihood-auto",
    "gaussian-tall-independent-complete-independent-plain-statement_prior-auto",
)


def as_parameter(scenario):
    """Mark a scenario with its tier, and as an expected failure if it is known to fail."""
    marks = [pytest.mark.slow if scenario.name in IN_CI else pytest.mark.full]
    if reason := EXPECTED_FAILURES.get(scenario.name):
        marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    return pytest.param(scenario, marks=marks, id=scenario.name)


@pytest.mark.parametrize("scenario", [as_parameter(scenario) for scenario in SCENARIOS])
def test_a_combination_gives_what_a_user_expects(scenario):
    assert combinations.judge(scenario, SEED).faults == []


def pairs_in(scenarios):
    return set().union(*map(combinations.pairs_of, scenarios))


def test_the_combinations_hold_every_possible_pair():
    assert pairs_in(SCENARIOS) == pairs_in(combinations.possible_scenarios())


def test_every_combination_that_is_named_here_exists():
    assert {*EXPECTED_FAILURES, *IN_CI} <= {scenario.name for scenario in SCENARIOS}


def test_the_combinations_in_ci_hold_every_value():
    for position, values in enumerate(combinations.OPTIONS.values()):
        assert {name.split("-")[position] for name in IN_CI} == set(values)


@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "negative_binomial"])
def test_the_sampler_refuses_a_likelihood_with_advice(likelihood):
    scenario = Scenario(likelihood=likelihood, method="gibbs")
    assert not combinations.is_possible(scenario)
    with pytest.raises(
        ValueError, match=r"does not support likelihood.*fit_ep or fit_vi or fit_nuts can"
    ):
        combinations.fit(scenario, simulate(scenario, SEED))


def test_an_exposure_without_counts_is_refused_with_advice():
    scenario = Scenario(extra="exposure")
    with pytest.raises(ValueError, match="exposure needs a target with the likelihood poisson"):
        combinations.fit(scenario, simulate(scenario, SEED))


def test_the_check_for_leaks_finds_the_rows_in_a_row_level_file(tmp_path):
    data = simulate(Scenario(shape="wide"), SEED)
    posterior = sbmtl.SparseMultiTaskRegressor(impute=True).fit(data.X, data.Y).posterior_
    posterior.save(tmp_path / "model.nc", row_level=True)
    assert leaked_correlation(tmp_path / "model.nc", data.features) > 0.9
