"""Unequal sample weights do not pass for a background, and weights that mean something are kept."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sbmtl
from sbmtl.inference import choose_method
from sbmtl.inference.data.trimming import trim_weights

N_ROWS = 200


def survey_weights(rng):
    weights = rng.lognormal(0, 1, N_ROWS)
    return weights / weights.mean()


@pytest.mark.parametrize("min_work_for_screening", [np.inf, 0], ids=["ep", "screened"])
def test_survey_weights_leave_the_noise_of_wide_data_as_noise(min_work_for_screening, monkeypatch):
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", min_work_for_screening)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 260))
    Y = X[:, :1] + rng.normal(size=(N_ROWS, 4))
    posterior = sbmtl.SparseMultiTaskRegressor().fit(X, Y, survey_weights(rng)).posterior_
    assert_allclose(posterior.explained_variance()["noise"].mean(), 0.5, atol=0.1)
    assert any("were trimmed" in notice for notice in posterior.notices)


@pytest.mark.parametrize("kind", ["few features", "precisions", "class weights", "frequencies"])
def test_other_weights_are_kept(kind):
    rng = np.random.default_rng(0)
    weights = survey_weights(rng)
    targets = rng.normal(size=(N_ROWS, 3))
    if kind == "precisions":
        targets /= np.sqrt(weights)[:, None]
    elif kind == "class weights":
        targets = (targets[:, :1] > 1).astype(float)
        weights = np.where(targets[:, 0], 0.5 / targets.mean(), 0.5 / (1 - targets.mean()))
    elif kind == "frequencies":
        weights = np.ceil(3 * weights)
    n_features = 2 if kind == "few features" else 500
    is_label = np.full(targets.shape[1], kind == "class weights")
    trimmed, notices = trim_weights(weights, targets, n_features, is_label)
    assert_allclose(trimmed, weights)
    assert notices == []


def test_labels_and_missing_targets_are_trimmed_as_fewer_rows_would_be():
    rng = np.random.default_rng(0)
    weights = survey_weights(rng)
    targets = rng.normal(size=(N_ROWS, 1))
    half_missing = np.where(np.arange(N_ROWS)[:, None] % 2, targets, np.nan)
    of_numbers, _ = trim_weights(weights, targets, 40, is_label=np.array([False]))
    of_half, _ = trim_weights(weights, half_missing, 40, is_label=np.array([False]))
    of_labels, _ = trim_weights(weights, 1.0 * (targets > 0), 40, is_label=np.array([True]))
    assert_allclose(of_half.var() / of_numbers.var(), 1 / 2, rtol=0.1)
    assert_allclose(of_labels.var() / of_numbers.var(), 2 / np.pi, rtol=0.1)


def test_rows_of_negligible_weight_stay_negligible():
    rng = np.random.default_rng(0)
    weights = survey_weights(rng) * np.resize([1, 1e-8], N_ROWS)
    targets = rng.normal(size=(N_ROWS, 3))
    trimmed, notices = trim_weights(weights / weights.mean(), targets, 500, np.zeros(3, bool))
    assert notices
    assert trimmed[1::2].max() < 1e-5
