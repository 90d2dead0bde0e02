"""The tree of ``to_arviz`` holds the right numbers, and ArviZ's checks and plots run on it."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sbmtl
from sbmtl import priors

N_ROWS = 60
X, Y, _ = small_problem(N_ROWS, 4)

# One label and two continuous targets. Every seventh observation is missing, as is all of row 3.
IS_ILL = Y[:, 0] + 3 * np.sin(np.arange(N_ROWS)) > 0
MIXED = pd.DataFrame({"ill": IS_ILL, "a": Y[:, 1], "b": Y[:, 2]}).astype(float)
MIXED = MIXED.mask(np.arange(MIXED.size).reshape(MIXED.shape) % 7 == 0)
MIXED.iloc[3] = np.nan
LIKELIHOOD = ["probit", "gaussian", "gaussian"]

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def observations_of(tree, task):
    return tree.isel(cell=tree["observed_data"].task == task)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
def test_every_check_runs_with_labels_and_missing_targets(method):
    options = {"guide": "paper"} if method == "vi" else None
    posterior = fit(method, X, MIXED, likelihood=LIKELIHOOD, options=options)
    tree = posterior.to_arviz(X, MIXED, prior=True, draws=200)

    # Leave-one-out counts only what is observed, and scores a little below the training rows.
    n_observations = MIXED.count().sum()
    loo = az.loo(tree)
    assert loo.n_data_points == n_observations
    assert 0 < posterior.log_predictive(X, MIXED) - loo.elpd / n_observations < 0.15
    tree_by_row = posterior.to_arviz(X, MIXED, draws=200, by="row")
    assert az.loo(tree_by_row).n_data_points == N_ROWS - 1

    # Its predictions are calibrated, and about as accurate as the fit's.
    assert stats.kstest(az.loo_pit(tree)["Y"], "uniform").pvalue > 0.01
    continuous = observations_of(tree, "a")
    assert az.loo_metrics(continuous).mean == pytest.approx(0.5, rel=0.2)
    is_correct = (posterior.predict(X)[:, 0] > 0.5) == MIXED["ill"]
    accuracy = is_correct[MIXED["ill"].notna()].mean()
    loo_accuracy = az.loo_metrics(observations_of(tree, "ill"), kind="acc").mean
    assert loo_accuracy == pytest.approx(accuracy, abs=0.15)

    # A model that lacks an active feature ranks lower.
    reduced_posterior = fit("ep", X[:, 1:], MIXED, likelihood=LIKELIHOOD)
    reduced_tree = reduced_posterior.to_arviz(X[:, 1:], MIXED, by="cell")
    ranking = az.compare({"reduced": reduced_tree, "full": tree})
    assert list(ranking.index) == ["full", "reduced"]

    # The prior has the posterior's variables, and matters less than the likelihood.
    sensitivity = az.psense_summary(tree, var_names=["W"])
    assert sensitivity["prior"].median() < sensitivity["likelihood"].median()
    assert set(tree["prior"].data_vars) == set(tree["posterior"].data_vars)

    plots = [
        az.plot_loo_pit(tree),
        az.plot_ppc_dist(tree, cols=["task"], kind="ecdf", num_samples=5),
        az.plot_ppc_dist(continuous, group="prior_predictive", kind="ecdf", num_samples=5),
        az.plot_prior_posterior(tree, var_names=["W"], coords={"task": "a"}),
    ]
    for plot in plots:
        assert any(ax.lines or ax.collections for ax in plot.viz["figure"].item().axes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trees_with_and_without_the_prior_overlay():
    posterior = fit("ep", X, Y)
    trees = {
        "plain": posterior.to_arviz(draws=40),
        "both": posterior.to_arviz(draws=40, prior=True),
    }
    shown = {"feature_group": ["x0", "x2"]}
    plot = az.plot_forest(trees, var_names=["shrinkage"], coords=shown, combined=True)
    assert plot.viz["trunk"]["shrinkage"].size == 4
    assert trees["plain"]["posterior"]["scale"].sel(feature_group=["x0", "x2"]).shape[-1] == 2
    az.plot_prior_posterior(trees["both"], var_names=["shrinkage"], kind="ecdf")
    assert len(az.summary(trees["plain"], var_names=["shrinkage"], kind="stats")) == X.shape[1]


def test_a_tree_of_observations_keeps_their_rows_and_tasks_when_saved(tmp_path):
    tree = fit("ep", X, MIXED, likelihood=LIKELIHOOD).to_arviz(X, MIXED, by="cell", draws=8)
    tree.to_netcdf(tmp_path / "tree.nc")

    observed = az.from_netcdf(tmp_path / "tree.nc")["observed_data"]["Y"]
    expected = [MIXED.loc[int(value.row), value.task.item()] for value in observed]
    assert_array_equal(observed, expected)


def test_correlated_observations_are_scored_given_the_others_in_their_row():
    correlated = Y + np.cos(np.arange(N_ROWS))[:, None]
    posterior = fit("vi", X, correlated, noise="correlated", options={"guide": "groups"})
    incomplete = correlated.copy()
    incomplete[0, 1] = np.nan
    by_row = posterior.to_arviz(X, incomplete, draws=4, by="row")
    by_cell = posterior.to_arviz(X, incomplete, draws=4, by="cell")

    draw = by_row["posterior"].to_dataset().isel(chain=1, draw=0)
    residuals = incomplete - X @ draw["W"].values.T - draw["mu"].values

    def log_joint(row, tasks):
        covariance = posterior.noise_covariance[np.ix_(tasks, tasks)]
        return stats.multivariate_normal(cov=covariance).logpdf(residuals[row, tasks])

    assert_allclose(by_row["log_likelihood"]["Y"][1, 0, 0], log_joint(0, [0, 2]))

    # Observation 0 is task 0 of row 0, and observation 3 is task 1 of row 1.
    expected = [
        log_joint(0, [0, 2]) - log_joint(0, [2]),
        log_joint(1, [0, 1, 2]) - log_joint(1, [0, 2]),
    ]
    assert_allclose(by_cell["log_likelihood"]["Y"][1, 0, [0, 3]], expected)


@pytest.mark.slow
def test_prior_draws_and_density_are_those_of_the_multivariate_t():
    task_covariance = np.array([[2.0, 0.5], [0.5, 1.0]])
    posterior = fit(
        "vi",
        X,
        Y[:, :2],
        options={"guide": "groups"},
        prior=priors.StudentT(omega=4.0, phi=3.0),
        standardize=False,
        task_covariance=task_covariance,
        groups=[0, 1, 0, 2],
        group_covariance=None,
    )
    tree = posterior.to_arviz(X, draws=4000, prior=True)

    # The t has 2ω = 8 degrees of freedom and the shape Σφ/(2ω), so its covariance is Σ/2.
    prior_draws = tree["prior"]["W"].values.reshape(-1, 2, 4)
    draws_by_task = prior_draws.transpose(1, 0, 2).reshape(2, -1)
    assert_allclose(np.cov(draws_by_task), task_covariance / 2, atol=0.04)

    weights = tree["posterior"]["W"].values[2, 7]
    expected = 0
    for group in ([0, 2], [1], [3]):
        shape = np.kron(task_covariance, np.eye(len(group))) * 3 / 8
        expected += stats.multivariate_t(shape=shape, df=8).logpdf(weights[:, group].ravel())
    assert tree["log_prior"]["W"][2, 7] == pytest.approx(expected)


@pytest.mark.slow
def test_an_improper_prior_has_no_draws():
    with pytest.raises(ValueError, match="improper"):
        fit("ep", X, Y, prior=priors.ARD()).to_arviz(prior=True)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_default_trees_of_all_methods_overlay_and_hold_log_gamma():
    X, Y, _ = small_problem()
    model = sbmtl.Model(priors.Laplace(), rank=0, noise="per_task")
    posteriors = {
        "vi": sbmtl.fit_vi(model, X, Y),
        "ep": sbmtl.fit_ep(model, X, Y),
        "gibbs": sbmtl.fit_gibbs(model, X, Y, draws=500),
    }
    posteriors["nuts"] = sbmtl.fit_nuts(posteriors["vi"].model, X, Y, warmup=100)
    trees = {method: posterior.to_arviz() for method, posterior in posteriors.items()}
    for tree in trees.values():
        assert np.allclose(tree["posterior"]["log_gamma"], np.log(tree["posterior"]["gamma"]))

    plot = az.plot_forest(trees, var_names=["log_gamma"], combined=True, backend="matplotlib")
    intervals = plot.viz["trunk"]["log_gamma"].values.ravel()
    n_drawn = sum(np.isfinite(interval.get_xdata()).all() for interval in intervals)
    assert n_drawn == len(trees) * X.shape[1]
