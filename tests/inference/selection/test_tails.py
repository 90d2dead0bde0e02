"""These tests check the saddlepoint approximation behind the tail correction."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from sbmtl.inference.selection.tails import Histograms, log_tail_probability


def binned_distribution(values):
    return Histograms.of(values[:, None], np.ones(len(values))).distribution(0)


def test_the_saddlepoint_tail_is_near_the_enumerated_one():
    scores = stats.zscore(np.exp(np.random.default_rng(0).normal(size=60)))
    feature = np.where(np.arange(60) < 3, 1.0, 0.0)
    sums_of_three = [sum(three) for three in itertools.product(scores, repeat=3)]
    statistic = np.quantile(sums_of_three, 0.998)

    log_tail = log_tail_probability(
        statistic / feature.std(),
        feature=binned_distribution(stats.zscore(feature)),
        scores=binned_distribution(scores),
    )
    assert log_tail == pytest.approx(np.log(0.002), abs=0.7)
    normal_log_tail = special.log_ndtr(-statistic / 3**0.5)
    assert normal_log_tail < np.log(0.002) - 3
