"""A notice suggests another likelihood only where that would plausibly fit better."""

import numpy as np
import pytest

from sbmtl.inference.data.hints import likelihood_hints

N_ROWS = 500


def hint_for(make_values):
    """Give the text of the notices for a target that is rounded to whole numbers."""
    values = np.round(make_values(np.random.default_rng(0))).astype(float)
    return " ".join(likelihood_hints([("y", values)], "{likelihood}"))


SYMMETRIC_MEASUREMENTS = {
    "blood pressure": lambda rng: rng.normal(120, 13, N_ROWS),
    "pulse": lambda rng: rng.normal(70, 9, N_ROWS),
    "zero for a missing value": lambda rng: np.append(rng.normal(120, 30, N_ROWS), np.zeros(5)),
}

COUNTS = {
    "rare events": lambda rng: rng.poisson(0.5, N_ROWS),
    "without zeros": lambda rng: rng.poisson(6, N_ROWS).clip(2),
    "overdispersed": lambda rng: rng.negative_binomial(1, 0.01, N_ROWS),
    "zero-inflated": lambda rng: np.where(rng.random(N_ROWS) < 0.4, 0, rng.poisson(30, N_ROWS)),
}


@pytest.mark.parametrize("name", SYMMETRIC_MEASUREMENTS)
def test_a_rounded_measurement_far_from_zero_gets_no_hint(name):
    assert hint_for(SYMMETRIC_MEASUREMENTS[name]) == ""


def test_skewed_blood_glucose_is_called_a_positive_quantity_and_not_counts():
    hint = hint_for(lambda rng: 70 + rng.gamma(1.5, 20, N_ROWS))
    assert "counts" not in hint
    assert "lognormal" in hint


@pytest.mark.parametrize("name", COUNTS)
def test_counts_that_come_near_zero_get_the_hint_of_a_count_model(name):
    hint = hint_for(COUNTS[name])
    assert "looks like counts" in hint
    assert ("zero_inflated" if name == "zero-inflated" else "negative_binomial") in hint
