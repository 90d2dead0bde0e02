"""A rule that changes a fit's route by a size or a rate gives the same result on both sides."""

import pkgutil

import pytest
import thresholds
from helpers import mostly_full


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    mostly_full(
        thresholds.RULES,
        [name for name in thresholds.RULES if "Gibbs" not in name and "without a" not in name],
    ),
)
def test_a_threshold_chooses_only_the_arithmetic(name):
    assert thresholds.compare(thresholds.RULES[name]).faults == []


def test_every_rule_names_a_threshold_that_exists():
    """The rules name their thresholds in strings, which a renaming can miss."""
    for rule in thresholds.RULES.values():
        pkgutil.resolve_name(f"sbmtl.inference.{rule.attribute}")
