"""``calibrate`` passes exact methods, fails wrong ones, and fits the model that it simulated."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import LIKELIHOODS

import sbmtl
from sbmtl import Model, likelihoods, priors
from sbmtl.inference import nuts
from sbmtl.inference.simulation import make_study

# The features have unequal units and means, so that a mistake in scaling would show.
X = np.random.default_rng(0).normal(size=(40, 5)) * [1, 10, 0.1, 1, 1] + 3
MODEL = Model(priors.Laplace(chi=2.0), task_covariance=0.1 * np.eye(2), noise_variance=0.5)


def with_too_little_noise(model, X, Y):
    """This wrong method assumes a quarter of the noise variance, which halves its intervals."""
    return sbmtl.fit_ep(dataclasses.replace(model, noise_variance=model.noise_variance / 4), X, Y)


@pytest.mark.slow
def test_a_right_method_passes_and_a_wrong_one_fails():
    frame = pd.DataFrame(X).add_prefix("f").assign(kind=list("abc") * 13 + ["a"], constant=1.0)
    result = sbmtl.calibrate(
        dataclasses.replace(MODEL, covariates=["f3"], group_covariance=None),
        frame,
        n_tasks=2,
        methods={"ep": "ep", "wrong": with_too_little_noise, "cut short": "ep"},
        n_simulations=15,
        options={"cut short": {"max_iter": 1}},
    )
    table = result.table
    assert table.loc["ep", "verdict"] == "calibrated"
    assert table.loc["ep", "coverage"] == pytest.approx(0.9, abs=0.06)
    assert table.loc["wrong", "verdict"] == "overconfident"
    assert table.loc["wrong", "coverage"] == pytest.approx(0.6, abs=0.1)  # P(|z| < 1.645/2)
    assert table["unconverged"].tolist() == [0, 0, 15]
    assert result.ranks.shape == (3, 15, 2, 8)
    assert result.ranks.feature.values.tolist()[-3:] == ["kind=a", "kind=b", "kind=c"]
    assert "overconfident" in str(result)

    right, wrong, _ = result.plot().axes
    assert (right.get_title(), wrong.get_title()) == ("ep: calibrated", "wrong: overconfident")
    assert right.dataLim.ymax < wrong.dataLim.ymax < wrong.get_ylim()[1]


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({}, {"methods": ["svi"]}, "must be one of"),
        ({}, {"methods": []}, "empty"),
        ({}, {"methods": [lambda *_: 0, lambda *_: 1]}, "same name"),
        ({}, {"options": {"draws": 100}}, "methods are 'vi', 'nuts'"),
        ({}, {"n_simulations": 1}, "at least 2"),
        ({}, {"X": np.where(X > 4, np.nan, X)}, "every value of X"),
        ({}, {"n_tasks": 3}, "3 tasks"),
        ({"prior": priors.ARD()}, {}, "improper"),
        ({"smooth": True}, {}, "smooth"),
        ({"likelihood": "categorical"}, {}, "each class"),
        ({"likelihood": "ordinal"}, {}, "levels"),
        ({"likelihood": likelihoods.Censored(lower=50)}, {}, "standardised scale"),
    ],
)
def test_a_mistake_is_named(changes, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        sbmtl.calibrate(dataclasses.replace(MODEL, **changes), **{"X": X, "n_tasks": 2} | arguments)


NUTS_MODELS = {
    "learnt hyperparameters": Model(priors.Laplace(), rank=1, noise="per_task"),
    "statements and a label": Model(
        priors.R2D2(), hold_scale=True, rank=0, noise="per_task", likelihood=["gaussian", "probit"]
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", NUTS_MODELS)
def test_nuts_passes_and_compiles_once(name, monkeypatch):
    n_traces = 0
    run_chains = nuts._run_chains

    def counted(*arguments, **keywords):
        nonlocal n_traces
        n_traces += 1
        return run_chains(*arguments, **keywords)

    monkeypatch.setattr(nuts, "_run_chains", counted)
    result = sbmtl.calibrate(NUTS_MODELS[name], X, 2, methods=["nuts"], n_simulations=40)
    print(result)
    assert result.table.loc["nuts", "verdict"] == "calibrated"
    assert result.table.loc["nuts", "coverage"] == pytest.approx(0.9, abs=0.05)
    assert n_traces == 1


@pytest.mark.full
def test_nuts_does_not_reuse_the_program_of_another_model():
    def wrong_nuts(model, X, Y):
        wrong_model = dataclasses.replace(model, noise_variance=model.noise_variance / 9)
        return sbmtl.fit_nuts(wrong_model, X, Y, chains=2, warmup=300, draws=300)

    table = sbmtl.calibrate(MODEL, X, 2, methods=["nuts", wrong_nuts], n_simulations=15).table
    assert table["verdict"].to_dict() == {"nuts": "calibrated", "wrong_nuts": "overconfident"}


@pytest.mark.full
@pytest.mark.parametrize("name", [*LIKELIHOODS, "categorical", "ordinal words"])
def test_every_likelihood_is_simulated_as_it_is_fitted(name):
    words = likelihoods.Ordinal(levels=["low", "middle", "high"], thresholds=[-1, 1])
    likelihood = (LIKELIHOODS | {"ordinal words": words}).get(name, name)
    n_tasks = 3 if name == "categorical" else 1
    model = dataclasses.replace(MODEL, likelihood=likelihood, task_covariance=0.1 * np.eye(n_tasks))
    result = sbmtl.calibrate(model, X, n_tasks, methods=["ep"], n_simulations=20)
    print(result)
    assert result.table.loc["ep", "verdict"] == "calibrated"
    assert result.table.loc["ep", "coverage"] == pytest.approx(0.9, abs=0.1)


@pytest.mark.full
def test_the_gibbs_sampler_passes_although_it_draws_negligible_weights_as_zero():
    model = dataclasses.replace(MODEL, prior=priors.VarianceGamma(omega=-0.1, chi=0.1))
    table = sbmtl.calibrate(model, X, 2, methods=["gibbs"], n_simulations=40).table
    assert table.loc["gibbs", "verdict"] == "calibrated", table


def test_the_fitted_hyperpriors_do_not_depend_on_the_simulated_targets():
    study = make_study(Model(priors.SpikeAndSlab()), X, 2)
    Y = 30 * np.random.default_rng(1).normal(size=(len(X), 2))
    assert sbmtl.fit_ep(study.model, study.X, Y)._fit.preprocessing.n_rows == len(X)
