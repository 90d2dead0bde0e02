"""The Monte Carlo errors of a comparison match the spread of its figures over repeated runs."""

import numpy as np
import pytest
from scipy.signal import lfilter

from sbmtl.inference.diagnostics.monte_carlo import Difference, Moments, find_differences


def sticky_chains(rng, n_entries=8):
    """Make two chains of standard normals, which correlate over time and between the entries."""
    noise = rng.normal(size=(2, 500, n_entries)) + rng.normal(size=(2, 500, 1))
    return lfilter([np.sqrt((1 - 0.7**2) / 2)], [1, -0.7], noise, axis=1)


def difference_of(first, second):
    return Difference.between(
        *(Moments.of_draws(draws, are_independent=False) for draws in (first, second))
    )


def test_the_errors_are_the_spread_of_repeated_runs():
    rng = np.random.default_rng(0)
    runs = [difference_of(sticky_chains(rng), sticky_chains(rng)) for _ in range(80)]
    rows = [run.table_row() for run in runs]
    pairs = [
        ([row["mcse_difference"] for row in rows], [run.shifts for run in runs]),
        ([row["mcse_std_ratio"] for row in rows], [row["std_ratio"] for row in rows]),
        ([run.ratio_errors for run in runs], [run.ratios for run in runs]),
    ]
    for errors, figures in pairs:
        assert np.mean(errors) == pytest.approx(np.std(figures), rel=0.2)
    assert sum(not find_differences(run, n_quantities=1).is_empty for run in runs) <= 2


def test_a_shift_and_a_common_narrowing_are_found():
    rng = np.random.default_rng(0)
    reference = sticky_chains(rng)
    shifted = find_differences(difference_of(sticky_chains(rng) + np.eye(8)[3], reference), 1)
    assert shifted.shift == pytest.approx(1, abs=0.3)
    assert not shifted.ratios
    narrowed = find_differences(difference_of(0.7 * sticky_chains(rng), reference), 1)
    assert narrowed.median_ratio == pytest.approx(0.7, abs=0.08)
    assert not narrowed.is_small
