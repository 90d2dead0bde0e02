"""A rule that changes a fit's route by a size or a rate gives the same result on both sides."""

import pkgutil

import pytest
import thresholds


def as_parameter(name):
    """Expect a rule to fail if its two sides are known to differ."""
    reason = thresholds.RULES[name].known_difference
    if not reason:
        return name
    expected_failure = pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
    return pytest.param(name, marks=expected_failure)


@pytest.mark.slow
@pytest.mark.parametrize("name", [as_parameter(name) for name in thresholds.RULES])
def test_a_threshold_chooses_only_the_arithmetic(name):
    assert thresholds.compare(thresholds.RULES[name]).faults == []


def test_every_rule_names_a_threshold_that_exists():
    """The rules name their thresholds in strings, which a renaming can miss."""
    for rule in thresholds.RULES.values():
        pkgutil.resolve_name(f"sbmtl.inference.{rule.attribute}")
