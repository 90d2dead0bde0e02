"""The test of ranks keeps its level when weights are dependent, and names what is wrong."""

import numpy as np
import pytest
from scipy import stats

from sbmtl.inference.diagnostics.ranks import judge_ranks, ranks_among


def simulated_ranks(rng, correlation, shift=0.0, spread=1.0):
    """Rank normal truths, (30 simulations, 40 weights), which correlate within a simulation."""
    common = np.sqrt(correlation) * rng.normal(size=(30, 1))
    truth = common + np.sqrt(1 - correlation) * rng.normal(size=(30, 40))
    return rng.binomial(99, stats.norm.cdf(truth, shift, spread))


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_an_exact_method_seldom_fails(correlation):
    rng = np.random.default_rng(0)
    tests = [judge_ranks(simulated_ranks(rng, correlation)) for _ in range(400)]
    assert np.mean([test.verdict != "calibrated" for test in tests]) < 0.04
    coverages, standard_errors = np.transpose([test[:2] for test in tests])
    assert coverages.mean() == pytest.approx(0.9, abs=0.005)
    assert standard_errors.mean() == pytest.approx(coverages.std(), rel=0.15)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({"spread": 0.7}, "overconfident"),
        ({"spread": 1.4}, "underconfident"),
        ({"shift": 0.5}, "biased high"),
        ({"shift": -0.5}, "biased low"),
    ],
)
def test_the_verdict_names_the_fault(fault, verdict):
    assert judge_ranks(simulated_ranks(np.random.default_rng(0), 0.2, **fault)).verdict == verdict


def test_ties_at_zero_leave_the_ranks_uniform():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 5000)) * (rng.random((200, 5000)) < 0.2)
    counts = np.bincount(ranks_among(values[0], values[1:], rng))
    assert len(counts) == 100
    assert stats.chisquare(counts).pvalue > 0.01
