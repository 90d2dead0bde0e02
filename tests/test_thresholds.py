"""Both sides of every rule that changes a fit's route by a size or a rate."""

import pytest
import thresholds


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.xfail(reason=rule.fault, raises=AssertionError, strict=True)
        )
        if rule.fault
        else name
        for name, rule in thresholds.RULES.items()
    ],
)
def test_a_threshold_chooses_only_the_arithmetic(name):
    assert thresholds.compare(thresholds.RULES[name]).faults == []
