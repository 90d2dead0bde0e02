"""These tests check the tail correction against exact tails, and on features with no effect."""

import itertools

import numpy as np
import pytest
from scipy import sparse, stats

from sbmtl import SparseMultiTaskClassifier, SparseMultiTaskRegressor
from sbmtl.inference.selection import select
from sbmtl.inference.selection.saddlepoint import Binned, calibrated_z_scores, z_scores


def normal_and_calibrated_tails(feature, scores):
    x, g = (Binned.of(stats.zscore(v)[:, None], np.ones(len(v))) for v in (feature, scores))
    z = z_scores(x.values.T @ g.values[:, 0], x.counts, g.counts)
    return stats.norm.sf(np.abs([z[0], calibrated_z_scores(z, x.counts, g.counts)[0]]))


def variants(rng, n_rows, n_features, n_carriers):
    return (rng.random((n_rows, n_features)) < n_carriers / n_rows).astype(float)


def features_in_signals(estimator):
    sets = estimator.posterior_.signals()["features"]
    return {int(name[1:]) for features in sets for name in features}


def exact_test_finds(X, Y):
    tails = stats.hypergeom.sf(X.T @ Y - 1, len(Y), Y.sum(0), X.sum(0)[:, None])
    return set(np.flatnonzero(tails.min(1) < 0.05 / tails.size).tolist())


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr("sbmtl.inference.choose_method.MIN_WORK_FOR_SCREENING", 0)


@pytest.fixture
def corrections(monkeypatch):
    """Record the factors of each fit's tail correction."""
    recorded = []
    tail_corrections = select.tail_corrections

    def record(*arguments):
        recorded.append(tail_corrections(*arguments))
        return recorded[-1]

    monkeypatch.setattr(select, "tail_corrections", record)
    return recorded


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("n_cases", "n_carriers", "n_both"),
    [(10, 6, 2), (10, 100, 7), (70, 3, 3), (70, 6, 4), (70, 6, 6), (70, 30, 12), (200, 12, 9)],
)
def test_the_calibrated_tail_is_near_the_hypergeometric_one(n_cases, n_carriers, n_both, sign):
    is_case = np.arange(1000) < n_cases
    is_carrier = np.roll(np.arange(1000) < n_carriers, n_both - n_carriers)
    exact = stats.hypergeom(1000, n_cases, n_carriers)
    mid_p = exact.sf(n_both) + exact.pmf(n_both) / 2

    normal, calibrated = normal_and_calibrated_tails(is_carrier * 1.0, sign * is_case * 1.0)
    assert mid_p / 2.5 < calibrated < 2.5 * mid_p
    assert normal < mid_p / 20


def test_the_calibrated_tail_is_near_the_enumerated_one():
    scores = np.exp(np.random.default_rng(0).normal(size=100))
    triples = np.array(list(itertools.combinations(range(100), 3)))
    ranking = np.argsort(-scores[triples].sum(1))
    carriers = triples[ranking[len(triples) // 1000]]

    normal, calibrated = normal_and_calibrated_tails(np.isin(range(100), carriers) * 1.0, scores)
    assert calibrated == pytest.approx(0.001, rel=0.7)
    assert normal < 0.0001


def test_a_normal_feature_has_a_normal_tail_whatever_the_scores():
    rng = np.random.default_rng(0)
    feature = stats.norm.ppf((np.arange(500) + 0.5) / 500)
    scores = np.exp(0.3 * feature + 1.2 * rng.normal(size=500))
    normal, calibrated = normal_and_calibrated_tails(feature, scores)
    assert normal < 0.001
    assert calibrated == pytest.approx(normal, rel=0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("screened")
@pytest.mark.parametrize(("rate", "layout"), [(0.06, sparse.csr_array), (0.09, np.asarray)])
def test_rare_variants_are_found_as_by_an_exact_test(rate, layout):
    rng = np.random.default_rng(1)
    X = variants(rng, 600, 1500, n_carriers=5)
    Y = rng.random((600, 3)) < rate
    X[:, :2] = 0
    X[:16, 0] = X[16:32, 1] = 1
    Y[:12, 0] = Y[16:28, 1] = True
    fit = SparseMultiTaskClassifier().fit(layout(X), Y)
    assert features_in_signals(fit) == exact_test_finds(X, Y) == {0, 1}


@pytest.mark.usefixtures("screened")
def test_the_features_that_screening_excludes_count_as_chances_of_a_match(corrections):
    rng = np.random.default_rng(0)
    X = variants(rng, 400, 3000, n_carriers=100)
    Y = (rng.random((400, 2)) < 0.05).astype(float)
    X[:, 0] = np.isin(range(400), np.flatnonzero(Y[:, 0])[:3])
    fit = SparseMultiTaskRegressor().fit(X, Y)

    expected_matches = 3000 * 2 * stats.hypergeom.pmf(3, 400, Y[:, 0].sum(), 3)
    assert len(corrections[0]) < 1000
    assert 1 / fit.pip_[0] - 1 == pytest.approx(expected_matches, rel=0.5)


def test_a_strong_effect_hides_neither_a_weaker_effect_nor_a_heavy_tail():
    rng = np.random.default_rng(0)
    X = variants(rng, 300, 150, n_carriers=2)
    X[:, 0] = rng.normal(size=300)
    X[:, 1] = np.arange(300) < 10
    Y = 30 * X[:, [0]] + 7 * X[:, [1]] + np.exp(rng.normal(size=(300, 3)))
    assert features_in_signals(SparseMultiTaskRegressor().fit(X, Y)) == {0, 1}


def test_evidence_from_many_tasks_counts_for_an_effect_and_not_for_an_outlying_row():
    rng = np.random.default_rng(0)
    X = variants(rng, 300, 150, n_carriers=2)
    X[:, 0] = np.arange(300) < 15
    row_scales = np.sqrt(10 / rng.chisquare(10, size=(300, 1)))
    Y = X[:, [0]] * rng.choice([-1, 1], 25) + row_scales * rng.normal(size=(300, 25))
    assert features_in_signals(SparseMultiTaskRegressor().fit(X, Y)) == {0}


def test_common_features_lose_nothing(corrections):
    rng = np.random.default_rng(0)
    X = rng.binomial(2, rng.uniform(0.2, 0.5, 40), size=(300, 40))
    Y = X[:, :20] @ rng.normal(scale=0.25, size=(20, 3)) + rng.normal(size=(300, 3))
    Y[rng.random(Y.shape) < 0.05] = np.nan  # With missing targets, every candidate is tested.
    fit = SparseMultiTaskRegressor().fit(X, Y)
    assert fit.support_.sum() >= 8
    assert corrections[0].min() > 0.99
