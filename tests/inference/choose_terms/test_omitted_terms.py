"""The check of the residuals names a term that the model lacks, and raises no false alarm."""

import numpy as np
import pytest
from term_examples import simulate_hump, simulate_visits

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor


def notices_of_fit(X, Y, **options):
    return " ".join(Regressor(**options).fit(X, Y).posterior_.notices)


def test_the_check_of_the_residuals_names_what_the_model_lacks():
    X, _, Y = simulate_hump(400)
    rng = np.random.default_rng(1)
    line = X["x1"].to_numpy()
    noise = rng.normal(size=400)
    with pytest.warns(UserWarning, match="'x0' is curved"):
        Regressor().fit(X, Y)
    assert "'x0' is curved" in notices_of_fit(X, X["x0"] ** 2 + 2 * noise > 1, likelihood="probit")
    assert "grows with 'x3'" in notices_of_fit(X, line + noise * np.exp(X["x3"] / 2))
    total = X.sum(axis=1)
    assert "grows with its fitted value" in notices_of_fit(X, total + noise * np.exp(total / 5))
    assert "skewed" in notices_of_fit(X, line + rng.exponential(size=400))
    X, _, Y = simulate_visits()
    assert "random_effects" in notices_of_fit(X.drop(columns=["subject", "dose"]), Y)


def test_smooth_is_advised_only_for_features_that_it_does_not_cover():
    data = sbmtl.datasets.simulate(
        40, 6, 3, 2, feature_correlation=0.5, noise_correlation=0.3, seed=7
    )
    X = data.X
    Y = data.Y + (np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2])[:, None]
    with pytest.warns(UserWarning, match="'x2' is curved"):
        Regressor(smooth=[4]).fit(X, Y)
    assert "smooth=True" not in notices_of_fit(X, Y, smooth=True)


def test_copies_of_rows_are_no_evidence_of_a_curve():
    X, Y = sbmtl.datasets.simulate(40, 20, 2, 3)[:2]
    notices = notices_of_fit(X.repeat(6, 0), Y.repeat(6, 0))
    assert not any(word in notices for word in ("curved", "unequal", "skewed"))
    assert "count as 40 observations" in notices


def test_the_check_is_quiet_on_data_that_the_model_fits():
    alarming_words = ("curved", "unequal", "skewed", "agree")
    n_alarms = 0
    for seed in range(40):
        data = sbmtl.datasets.simulate(80, 12, 3, 3, seed=seed, noise_correlation=0.5)
        X = np.resize(data.X[:20], data.X.shape) if seed % 2 else data.X  # a replicated design
        notices = notices_of_fit(X, X @ data.coef.T + data.Y - data.X @ data.coef.T)
        if any(word in notices for word in alarming_words):
            n_alarms += 1
    assert n_alarms <= 2
