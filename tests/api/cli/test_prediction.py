"""Prediction given some targets, intervals, and scoring a file."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import NUTS, fit
from numpy.testing import assert_allclose
from scipy import stats

import sbmtl
from sbmtl._cli.main import main
from sbmtl.datasets import simulate
from sbmtl.inference.public import fit_of

TRUTH = simulate(60, 8, 3, 3, noise_correlation=0.8, n_test=400)


@pytest.mark.parametrize("method", ["ep", NUTS])
def test_given_targets_are_conditioned_on_as_joint_draws_are(method):
    posterior = fit(method, TRUTH.X, TRUTH.Y * [1, 10, 0.1], noise="correlated")
    X, known = 3 * TRUTH.X_test[:3], TRUTH.Y_test[:3] * [1, 10, 0.1]
    known[:, 0] = known[1, 1] = known[2] = np.nan
    mean, std = posterior.predict(X, return_std=True, given=known)
    draws = posterior.to_arviz(draws=20_000)["posterior"].dataset.stack(s=["chain", "draw"])
    for n, seen in enumerate(~np.isnan(known)):
        f = np.einsum("pds,d->ps", draws["W"].values, X[n]) + draws["mu"].values
        total = np.cov(f) + posterior.noise_covariance
        gain = np.linalg.solve(total[np.ix_(seen, seen)], total[seen, 0])
        expected = f[0].mean() + gain @ (known[n] - f.mean(1))[seen]
        assert mean[n, 0] == pytest.approx(expected, abs=0.06 * std[n, 0] + 0.02 * abs(expected))
        assert std[n, 0] == pytest.approx(np.sqrt(total[0, 0] - gain @ total[seen, 0]), rel=0.03)
        assert_allclose([mean[n, seen], std[n, seen]], [known[n, seen], 0 * known[n, seen]])


def test_given_is_matched_by_name_and_keeps_intervals_honest():
    Y = pd.DataFrame(TRUTH.Y, columns=list("abc"))
    fitted = sbmtl.SparseMultiTaskRegressor().fit(TRUTH.X, Y)
    known = pd.DataFrame(TRUTH.Y_test, columns=list("abc")).assign(a=np.nan)[list("cab")]
    truth, widths = TRUTH.Y_test[:, 0], []
    for given in (None, known):
        lower, upper = (
            end[:, 0] for end in fitted.predict_interval(TRUTH.X_test, 0.9, given=given)
        )
        assert 0.83 < np.mean((lower < truth) & (truth < upper)) < 0.96
        assert_allclose((lower + upper) / 2, fitted.predict(TRUTH.X_test, given=given)[:, 0])
        widths.append(np.mean(upper - lower))
    assert widths[1] < 0.7 * widths[0]
    with pytest.raises(ValueError, match="400 rows, but Y has 5"):
        fitted.predict(TRUTH.X_test, given=known[:5])
    with pytest.raises(ValueError, match=r"such as 0\.95; got 95"):
        fitted.predict_interval(TRUTH.X_test, 95)


@pytest.mark.slow
def test_intervals_from_few_rows_are_those_of_a_student_t():
    posterior = fit("ep", TRUTH.X[:9, :2], TRUTH.Y[:9, 0])
    X, record = TRUTH.X_test[:5, :2], fit_of(posterior)
    (dof,) = record.estimates.noise_dof
    assert 5 < dof < 8
    variance = record.weights.variance(record.preprocessing.internal_features(X))[:, 0]
    scale = np.sqrt(variance * record.preprocessing.y_scale**2 + posterior.noise_variance)
    lower, upper = posterior.predict_interval(X)
    assert_allclose((upper - lower) / 2, stats.t(dof).ppf(0.975) * scale, rtol=0.01)


def test_a_labels_interval_is_that_of_its_probability():
    fitted = sbmtl.SparseMultiTaskClassifier().fit(TRUTH.X, TRUTH.Y > 0)
    draws = fitted.posterior_.to_arviz(draws=8000)["posterior"]
    f = np.einsum("cspd,nd->csnp", draws["W"], TRUTH.X_test[:4]) + draws["mu"].values[:, :, None]
    expected = np.quantile(stats.norm.cdf(f), [0.1, 0.9], axis=(0, 1))
    assert_allclose(fitted.predict_interval(TRUTH.X_test[:4], 0.8), expected, atol=0.015)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A command's table, beside a model of two levels and a label, and a file of new rows."""
    monkeypatch.chdir(tmp_path)
    for name, X, Y in [("old", TRUTH.X, TRUTH.Y), ("new", TRUTH.X_test, TRUTH.Y_test)]:
        targets = {"a": Y[:, 0], "b": Y[:, 1], "ill": np.where(Y[:, 2] > 0, "yes", "no")}
        pd.DataFrame(X).add_prefix("x").assign(**targets).to_csv(f"{name}.csv", index=False)
    assert main(["fit", "old.csv", "--targets=a,b,ill", "--out=m.nc"]) == 0

    def table(line):
        capsys.readouterr()
        status, printed = main(line.split()), capsys.readouterr()
        return printed.err if status else pd.read_csv(io.StringIO(printed.out))

    return table


def test_predict_uses_the_targets_that_a_file_has(run):
    new = pd.read_csv("new.csv")
    new.drop(columns="a").assign(ill=new["ill"].str.upper()).to_csv("part.csv", index=False)
    plain, informed = run("predict m.nc part.csv"), run("predict m.nc part.csv --given --interval")
    assert list(plain) == ["a", "a_sd", "b", "b_sd", "ill"]
    assert np.std(informed["a"] - new["a"]) < 0.8 * np.std(plain["a"] - new["a"])
    assert_allclose(informed[["b", "ill"]], np.column_stack([new["b"], new["ill"] == "yes"]), 1e-5)
    assert_allclose(informed["a_upper"] - informed["a_lower"], 3.92 * informed["a_sd"], 1e-3)
    new.filter(like="x").to_csv("none.csv", index=False)
    assert "none of the model's targets" in run("predict m.nc none.csv --given")


def test_score_measures_what_predict_says(run):
    new = pd.read_csv("new.csv")
    new.loc[:9, ["a", "ill"]] = np.nan
    new.to_csv("new.csv", index=False)
    scores, guess = run("score m.nc new.csv").set_index("task"), run("predict m.nc new.csv")
    assert list(scores["count"]) == [390, 400, 390]
    assert scores["rmse"]["a"] == pytest.approx(((guess["a"] - new["a"]) ** 2).mean() ** 0.5, 1e-4)
    chance = guess["ill"].where(new["ill"] == "yes", 1 - guess["ill"])[10:]
    assert scores["log_loss"]["ill"] == pytest.approx(-np.log(chance).mean(), 1e-4)
    new.assign(ill="maybe").to_csv("new.csv", index=False)
    assert "'maybe'" in run("score m.nc new.csv")
