"""ArviZ's checks and cross-validation, with gaps and labels."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, fit, small_problem
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, infer
from numpyro.infer.reparam import TransformReparam
from scipy import stats
from sklearn.model_selection import LeaveOneOut

import sbmtl
from sbmtl import Model, plots, priors

X, Y, W = small_problem(60, 4)
MIXED = pd.DataFrame({"ill": Y[:, 0] + 3 * np.sin(np.arange(60)) > 0, "a": Y[:, 1], "b": Y[:, 2]})
MIXED = MIXED.astype(float).mask(np.arange(180).reshape(60, 3) % 7 == 0)
MIXED.iloc[3] = np.nan
LIKELIHOOD = ["probit", "gaussian", "gaussian"]

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ep", "vi", NUTS])
def test_every_check_runs_with_gaps_and_labels(method):
    options = {"guide": "paper"} if method == "vi" else None
    posterior = fit(method, X, MIXED, likelihood=LIKELIHOOD, options=options)
    tree, n_cells = posterior.to_arviz(X, MIXED, prior=True, draws=200), MIXED.count().sum()
    loo = az.loo(tree)
    assert loo.n_data_points == n_cells
    assert 0 < posterior.log_predictive(X, MIXED) - loo.elpd / n_cells < 0.15
    assert az.loo(posterior.to_arviz(X, MIXED, draws=200, by="row")).n_data_points == 59
    assert stats.kstest(az.loo_pit(tree)["Y"], "uniform").pvalue > 0.01
    task_specific, label = (
        tree.isel(cell=tree["observed_data"].task == name) for name in ("a", "ill")
    )
    assert az.loo_metrics(task_specific).mean == pytest.approx(0.5, rel=0.2)
    is_right = ((posterior.predict(X)[:, 0] > 0.5) == MIXED["ill"])[MIXED["ill"].notna()]
    assert az.loo_metrics(label, kind="acc").mean == pytest.approx(is_right.mean(), abs=0.15)
    worse = fit("ep", X[:, 1:], MIXED, likelihood=LIKELIHOOD).to_arviz(X[:, 1:], MIXED, by="cell")
    assert list(az.compare({"worse": worse, "whole": tree}).index) == ["whole", "worse"]
    sensitivity = az.psense_summary(tree, var_names=["W"])
    assert sensitivity["prior"].median() < sensitivity["likelihood"].median()
    assert set(tree["prior"].data_vars) == set(tree["posterior"].data_vars)
    for plot in (
        az.plot_loo_pit(tree),
        az.plot_ppc_dist(tree, cols=["task"], kind="ecdf", num_samples=5),
        az.plot_ppc_dist(task_specific, group="prior_predictive", kind="ecdf", num_samples=5),
        az.plot_prior_posterior(tree, var_names=["W"], coords={"task": "a"}),
    ):
        assert any(ax.lines or ax.collections for ax in plot.viz["figure"].item().axes)


def test_the_tree_of_cells_can_be_saved(tmp_path):
    tree = fit("ep", X, MIXED, likelihood=LIKELIHOOD).to_arviz(X, MIXED, by="cell", draws=8)
    tree.to_netcdf(tmp_path / "tree.nc")
    cells = az.from_netcdf(tmp_path / "tree.nc")["observed_data"]["Y"]
    assert_array_equal(cells, [MIXED.loc[int(c.row), c.task.item()] for c in cells])


def test_correlated_cells_are_scored_given_the_rest_of_their_row():
    shared = Y + np.cos(np.arange(60))[:, None]
    posterior, gappy = fit("ep", X, shared, noise="correlated"), shared.copy()
    gappy[0, 1] = np.nan
    by_row, by_cell = (posterior.to_arviz(X, gappy, draws=4, by=by) for by in ("row", "cell"))
    draw = by_row["posterior"].to_dataset().isel(chain=1, draw=0)
    residuals = gappy - X @ draw["W"].values.T - draw["mu"].values

    def joint(row, tasks):
        block = posterior.noise_covariance[np.ix_(tasks, tasks)]
        return stats.multivariate_normal(cov=block).logpdf(residuals[row, tasks])

    assert_allclose(by_row["log_likelihood"]["Y"][1, 0, 0], joint(0, [0, 2]))
    expected = [joint(0, [0, 2]) - joint(0, [2]), joint(1, [0, 1, 2]) - joint(1, [0, 2])]
    assert_allclose(by_cell["log_likelihood"]["Y"][1, 0, [0, 3]], expected)


@pytest.mark.slow
def test_prior_draws_and_density_are_those_of_the_multivariate_t():
    covariance, groups = np.array([[2.0, 0.5], [0.5, 1.0]]), [0, 1, 0, 2]
    declaration = {"task_covariance": covariance, "groups": groups, "group_covariance": None}
    prior = priors.StudentT(omega=4.0, phi=3.0)
    posterior = fit("ep", X, Y[:, :2], prior=prior, standardize=False, **declaration)
    tree = posterior.to_arviz(X, draws=4000, prior=True)
    drawn = tree["prior"]["W"].values.reshape(-1, 2, 4)
    assert_allclose(np.cov(drawn.transpose(1, 0, 2).reshape(2, -1)), covariance / 2, atol=0.04)
    weights, expected = tree["posterior"]["W"].values[2, 7], 0
    for columns in ([0, 2], [1], [3]):
        shape = np.kron(covariance, np.eye(len(columns))) * 3 / 8
        expected += stats.multivariate_t(shape=shape, df=8).logpdf(weights[:, columns].ravel())
    assert tree["log_prior"]["W"][2, 7] == pytest.approx(expected)
    with pytest.raises(ValueError, match="improper"):
        fit("ep", X, Y, prior=priors.ARD()).to_arviz(prior=True)


@pytest.mark.slow
def test_cross_validation_is_the_mean_of_held_out_scores():
    models = {"loose": Model(priors.Laplace(), noise_variance=1.0), "fit": Model(priors.Laplace())}
    features, targets = X[:12], Y[:12].copy()
    targets[0, 0] = np.nan
    table = sbmtl.cross_validate(models, features, targets, folds=LeaveOneOut())
    counts, scores = np.isfinite(targets).sum(1), {name: [] for name in models}
    for name, model in models.items():
        for rest, row in LeaveOneOut().split(features):
            posterior = sbmtl.fit_ep(model, features[rest], targets[rest])
            scores[name].append(posterior.log_predictive(features[row], targets[row]))
    means = [np.average(scores[name], weights=counts) for name in ("fit", "loose")]
    assert list(table.index) == ["fit", "loose"]
    assert_allclose(table["log_predictive"], means)
    assert_allclose(table["difference"], [0, means[1] - means[0]])
    paired = stats.sem(np.subtract(scores["fit"], scores["loose"]))
    assert_allclose(table["standard_error"], [0, paired], rtol=0.05)


def test_cross_validation_takes_frames_and_names_mistakes():
    frame, model = pd.DataFrame(X), {"m": Model(priors.Laplace(), likelihood=LIKELIHOOD)}
    pd.testing.assert_frame_equal(
        sbmtl.cross_validate(model, frame, MIXED, folds=2),
        sbmtl.cross_validate(model, X.tolist(), MIXED.to_numpy(), folds=2),
    )
    for arguments, options, cause in [
        ((model["m"], X, MIXED), {}, "dict"),
        ((model, frame, MIXED[::-1]), {}, "another order"),
        ((model, X[1:], MIXED), {}, "59 rows"),
        ((model, X, MIXED), {"folds": 1}, "at least 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            sbmtl.cross_validate(*arguments, **options)


def marks(figure, marker):
    (line,) = (line for line in figure.axes[0].lines if line.get_marker() == marker)
    names = {
        label.get_position()[1]: label.get_text() for label in figure.axes[0].get_yticklabels()
    }
    return {names[y]: x for x, y in line.get_xydata()}


def test_true_values_are_marked_in_their_own_rows():
    posterior = fit("ep", X, Y)
    truth = pd.DataFrame(W, posterior.task_names, posterior.feature_names).iloc[::-1, ::-1]
    assert marks(plots.plot_weights(posterior, truth=truth), "x")["x1 → y2"] == W[2, 1]
    figure = plots.plot_gamma(posterior, truth=W)
    scale = np.mean((W[:, 1] * X[:, 1].std() / Y.std(0)) ** 2)
    assert marks(figure, "x")["x1"] == pytest.approx(scale)
    assert set(marks(figure, "<")) == {"x2", "x3"}
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().width > 0.85
    with pytest.raises(ValueError, match="each of 4 groups"):
        plots.plot_gamma(posterior, truth=[1, 2])


def test_the_comparison_draws_the_first_against_the_reference():
    first, reference = fit("ep", X, Y), fit("ep", X, Y, prior=priors.Laplace())
    for ax, name in zip(
        plots.plot_comparison(first, reference).axes, ["coef", "coef_std"], strict=True
    ):
        expected = [getattr(posterior, name).ravel() for posterior in (reference, first)]
        assert_allclose(ax.collections[0].get_offsets().T, expected)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_default_exports_of_all_methods_overlay_and_hold_log_gamma():
    X, Y, _ = small_problem()
    model = sbmtl.Model(sbmtl.priors.Laplace(), rank=0, noise="per_task")
    fits = {name: getattr(sbmtl, f"fit_{name}")(model, X, Y) for name in ("vi", "ep")}
    fits["gibbs"] = sbmtl.fit_gibbs(model, X, Y, draws=500)
    fits["nuts"] = sbmtl.fit_nuts(fits["vi"].model, X, Y, warmup=100)
    trees = {name: found.to_arviz() for name, found in fits.items()}
    for tree in trees.values():
        assert np.allclose(tree["posterior"]["log_gamma"], np.log(tree["posterior"]["gamma"]))
    plot = az.plot_forest(trees, var_names=["log_gamma"], combined=True, backend="matplotlib")
    lines = plot.viz["trunk"]["log_gamma"].values.ravel()
    assert sum(np.isfinite(line.get_xdata()).all() for line in lines) == 4 * 6


@pytest.mark.full
@pytest.mark.usefixtures("float64")
def test_compare_takes_a_users_own_run_or_its_tree():
    X, Y, _ = small_problem()
    X, Y = X * [1, 10, 100, 1, 1, 1] + 5, Y * [1, 30, 0.1]
    known = {"groups": [0, 0, 1, 2, 3, 4], "group_covariance": {0: [[2, 1], [1, 1]]}}
    vi = sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.Laplace(), rank=0, covariates=[5], **known), X, Y)
    program = handlers.reparam(vi.model, config={"W": TransformReparam()})
    run = infer.MCMC(infer.NUTS(program), num_warmup=300, num_samples=600, progress_bar=False)
    run.run(jax.random.key(0), *vi.standardize(X, Y))
    table = sbmtl.compare(vi, run).table
    assert (table.loc[["W", "mu"], "mean_difference"] < 0.2).all()
    assert (
        abs(np.log(table.loc["W", "std_ratio"]))
        < abs(np.log(table.loc["W", "worst_std_ratio"]))
        < 0.5
    )
    assert np.allclose(sbmtl.compare(vi, az.from_numpyro(run)).table, table)
    assert sbmtl.compare(vi, vi.to_arviz(seed=1)).table.loc["W", "mean_difference"] < 0.05
    with pytest.raises(TypeError, match="ArviZ tree"):
        sbmtl.compare(vi, run.get_samples())
