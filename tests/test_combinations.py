"""Every pair of options against a simulated truth, by ``benchmarks/combinations.py``."""

import itertools

import combinations
import pytest
from scenarios import Scenario, simulate

import sbmtl

SEED = 0
SCENARIOS = combinations.all_scenarios()

# The combinations that fail with this seed, and why.
EXPECTED_FAILURES = {}

# Between them, these hold every value of every option.
QUICK = ()


def as_parameter(scenario):
    marks = [] if scenario.name in QUICK else [pytest.mark.full]
    if cause := EXPECTED_FAILURES.get(scenario.name):
        marks.append(pytest.mark.xfail(reason=cause, raises=AssertionError, strict=True))
    return pytest.param(scenario, marks=marks, id=scenario.name)


@pytest.mark.parametrize("scenario", map(as_parameter, SCENARIOS))
def test_a_combination_gives_what_a_user_expects(scenario):
    assert combinations.judge(scenario, SEED).faults == []


def test_the_combinations_hold_every_possible_pair():
    every_row = itertools.product(*combinations.OPTIONS.values())
    possible = map(combinations.pairs_of, filter(combinations.is_possible, every_row))
    assert set().union(*map(combinations.pairs_of, SCENARIOS)) == set().union(*possible)
    assert {*EXPECTED_FAILURES, *QUICK} <= {scenario.name for scenario in SCENARIOS}


def test_the_quick_combinations_hold_every_value():
    for position, values in enumerate(combinations.OPTIONS.values()):
        assert {name.split("-")[position] for name in QUICK} == set(values)


@pytest.mark.parametrize("method", ["vi", "gibbs"])
@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "negative_binomial"])
def test_a_method_refuses_a_likelihood_in_words(method, likelihood):
    scenario = Scenario(likelihood=likelihood, method=method)
    assert not combinations.is_possible(scenario)
    with pytest.raises(ValueError, match=r"does not support likelihood.*fit_ep or fit_nuts can"):
        combinations.fit(scenario, simulate(scenario, SEED))


def test_an_exposure_without_counts_is_refused_in_words():
    scenario = Scenario(extra="exposure")
    with pytest.raises(ValueError, match="exposure needs a target with the likelihood poisson"):
        combinations.fit(scenario, simulate(scenario, SEED))


def test_the_check_for_leaks_finds_the_rows_in_a_row_level_file(tmp_path):
    data = simulate(Scenario(shape="wide"), SEED)
    posterior = sbmtl.SparseMultiTaskRegressor(impute=True).fit(data.X, data.Y).posterior_
    posterior.save(tmp_path / "model.nc", row_level=True)
    assert combinations.leaked_correlation(tmp_path / "model.nc", data.features) > 0.9
