"""Published z-scores and correlations give the fit of their rows, or say why they cannot."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import linked_problem, tasks_by_credible_set
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl
from sbmtl import Statistics, priors
from sbmtl.datasets import simulate

MODEL = sbmtl.Model(priors.SpikeAndSlab(), task_specific=True, noise="per_task")
X, Y = linked_problem()


def z_scores(features, targets):
    """Regress each target on each feature, and give a frame of the z-scores."""

    def z_score(x, y):
        line = stats.linregress(x, y)
        return line.slope / line.stderr

    return targets.apply(lambda y: features.apply(z_score, args=(y,)))


Z = z_scores(X, Y)


def test_z_scores_give_the_statistics_of_standardised_rows():
    shuffled = X.corr().iloc[::-1, ::-1]
    from_summary = Statistics.from_summary(Z, shuffled, len(X), target_correlation=Y.corr())
    from_rows = Statistics.from_data(stats.zscore(X), stats.zscore(Y))
    assert_allclose(from_summary.cross_products, from_rows.cross_products, atol=1e-8)

    without_target_correlation = Statistics.from_summary(Z, shuffled, len(X))
    fit = sbmtl.fit_ep(dataclasses.replace(MODEL, noise="auto"), without_target_correlation)
    assert tasks_by_credible_set(fit) == tasks_by_credible_set(sbmtl.fit_ep(MODEL, X, Y))
    assert fit.model.noise == "per_task"
    with pytest.raises(ValueError, match="needs the target_correlation"):
        sbmtl.fit_ep(dataclasses.replace(MODEL, noise="correlated"), without_target_correlation)


def test_summaries_that_do_not_belong_together_never_fit_silently():
    R = X.corr()
    n = len(X)
    broken = R.copy()
    broken.iloc[0, 2] = broken.iloc[2, 0] = 0.9
    flipped = Z.copy()
    flipped.loc["f2"] *= -1
    for arguments, message in [
        ((Z, broken, n), "not positive semidefinite"),
        ((flipped, R, n), "does not match.*sign of 'f2'"),
        ((Z, R.iloc[1:, 1:], n), "lacks 'f0'"),
        ((Z.to_numpy(), np.eye(39), n), "must be 40×40"),
        ((Z, X.cov(), n), "ones on its diagonal"),
        ((Z.where(Z < 5), R, n), "missing or infinite"),
        ((Z, R, 2), "number of rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            Statistics.from_summary(*arguments)
    with pytest.raises(ValueError, match="not of their noise"):
        Statistics.from_summary(Z, R, n, target_correlation=np.where(np.eye(3), 1, 0.9))
    with pytest.warns(UserWarning, match="contradict.*'f2'"):
        Statistics.from_summary(flipped, R, 10**7)
    with pytest.warns(UserWarning, match="Rounding"):
        rounded = Statistics.from_summary(Z.round(2), R.round(2), n)
    assert "Rounding" in sbmtl.fit_ep(MODEL, rounded).notices[0]


@pytest.mark.full
def test_the_sets_of_n3finemapping_hold_true_variants_from_rows_and_from_z_scores(data_folder):
    data = np.load(data_folder / "n3finemapping.npz")
    features = pd.DataFrame(data["X"].astype(float))
    targets = pd.DataFrame(data["Y"].astype(float))
    true_variants = set(map(str, np.flatnonzero(data["true_coef"].any(1))))

    def true_variants_by_set(posterior):
        return sorted(
            sorted(credible_set & true_variants)
            for credible_set in tasks_by_credible_set(posterior)
        )

    estimator = sbmtl.SparseMultiTaskRegressor(method="auto", random_state=0).fit(features, targets)
    z = z_scores(features, targets).rename(index=str)
    statistics = Statistics.from_summary(z, features.corr(), len(features))
    from_rows = true_variants_by_set(estimator.posterior_)
    assert from_rows == true_variants_by_set(sbmtl.fit_gibbs(MODEL, statistics))
    assert len(from_rows) >= 4
    assert all(from_rows)


def quick_z_scores(features, targets):
    """Give the same z-scores for arrays, from their correlations."""
    r = stats.zscore(features).T @ stats.zscore(targets) / len(features)
    return r * np.sqrt((len(features) - 2) / (1 - r**2))


def variants(n_rows, seed, n_features=120):
    """Simulate linked genotypes, cut from two haplotypes whose neighbours correlate 0.97."""
    latent = simulate(2 * n_rows, n_features, 1, 0, feature_correlation=0.97, seed=seed).X
    return (latent > 0.5).reshape(2, n_rows, -1).sum(0, dtype=float)


@pytest.mark.parametrize(("n_rows", "effect"), [(60, 0.5), (60, 2), (2000, 1), (2000, 5)])
def test_exact_summaries_get_no_warning_however_wide_or_strong(n_rows, effect):
    features = variants(n_rows, 0)
    targets = effect * features[:, [50]] + np.random.default_rng(0).normal(size=(n_rows, 2))
    z = quick_z_scores(features, targets)
    correlation = np.corrcoef(features.T)
    assert Statistics.from_summary(z, correlation, n_rows).n == n_rows


@pytest.mark.parametrize("seed", range(3))
def test_correlations_from_another_sample_give_no_false_signal(seed):
    features, reference = np.split(variants(20_300, seed), [20_000])
    signal = features[:, [20, 90]] @ [[0.4, 0.3], [0.3, -0.4]]
    z = quick_z_scores(features, signal + np.random.default_rng(seed).normal(size=signal.shape))
    correlation = np.corrcoef(reference.T)
    with pytest.warns(UserWarning, match=r"not from the same rows.*reference_size") as warnings:
        undeclared = Statistics.from_summary(z, correlation, 20_000)
    assert "sign" not in str(warnings[0].message)

    declared = Statistics.from_summary(z, correlation, 20_000, reference_size=300)
    for statistics in (declared, undeclared):
        fit = sbmtl.fit_ep(sbmtl.Model(priors.VarianceGamma()), statistics)
        causes_by_set = [
            sorted(credible_set & {"x20", "x90"}) for credible_set in tasks_by_credible_set(fit)
        ]
        assert sorted(causes_by_set) == [["x20"], ["x90"]]
        assert "count as" in fit.notices[0]


def test_z_scores_adjusted_for_a_covariate_that_the_correlations_ignore():
    rng = np.random.default_rng(0)
    features = variants(3000, 0)
    covariate = stats.zscore(features.mean(1, keepdims=True) + 0.2 * rng.normal(size=(3000, 1)))
    targets = 0.4 * features[:, [60]] + covariate + rng.normal(size=(3000, 2))

    def adjusted(columns):
        return columns - covariate @ (covariate.T @ columns) / 3000

    z = quick_z_scores(adjusted(features), adjusted(targets))
    statistics = Statistics.from_summary(z, np.corrcoef(features.T), 3000, reference_size=3000)
    fit = sbmtl.fit_ep(sbmtl.Model(priors.VarianceGamma()), statistics)
    assert ["x60" in credible_set for credible_set in tasks_by_credible_set(fit)] == [True]


def test_errors_name_the_variant():
    z = Z.copy()
    correlation = X.corr()
    z.loc["f7", "b"] = np.nan
    with pytest.raises(ValueError, match="'f7', 'b'"):
        Statistics.from_summary(z, correlation, len(X))
    correlation.loc["f3", "f8"] = 0.9
    with pytest.raises(ValueError, match=r"not symmetric: see 'f3'.*'f8'"):
        Statistics.from_summary(Z, correlation, len(X))
    with pytest.raises(ValueError, match="reference_size must be"):
        Statistics.from_summary(Z, X.corr(), len(X), reference_size=0)


def test_summaries_are_added_only_to_standardised_statistics():
    published = Statistics.from_summary(Z, X.corr(), len(X), target_correlation=Y.corr())
    standardized = Statistics.from_data((X - X.mean()) / X.std(), (Y - Y.mean()) / Y.std())
    assert (published + standardized + published).n == 3 * len(X)
    for with_z_scores in (published, standardized + published):
        with pytest.raises(ValueError, match=r"'f1'.*unit of its own"):
            Statistics.from_data(X, Y) + with_z_scores
