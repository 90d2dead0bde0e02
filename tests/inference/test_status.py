"""A fit says truly why it stopped, and how much it ran."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.inference.variational.groups import ascent
from sbmtl.inference.variational.stopping import Stopping


@pytest.fixture
def ascents(monkeypatch):
    """Record the ELBO's sequence in every ascent that a fit makes."""
    histories, iterate = [], Stopping.iterate

    def recording(self, step, state, earlier=()):
        outcome = iterate(self, step, state, earlier)
        histories.append(outcome.history[len(earlier) :])
        return outcome

    monkeypatch.setattr(Stopping, "iterate", recording)
    return histories


def test_sweeps_that_all_fail_are_a_stall_and_not_convergence(monkeypatch):
    def fail(*arguments):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(ascent, "advance", fail)
    with pytest.warns(ConvergenceWarning, match="it stalled"):
        posterior = sbmtl.fit_vi(
            Model(priors.StudentT()), *simulate(60, 20, 3, 3)[:2], guide="groups"
        )
    assert not posterior.converged


def test_vi_counts_the_sweeps_of_every_start_and_guide(ascents):
    posterior = sbmtl.fit_vi(Model(priors.StudentT()), *simulate(60, 20, 3, 3)[:2])
    assert len(ascents) == 4  # The better of two starts goes on, and then the guide "joint" runs.
    assert posterior.n_iter == sum(map(len, ascents))


def test_the_elbo_is_the_real_sequence_even_where_it_falls(monkeypatch):
    """With labels, an ascent goes on from a sweep that is a little worse. The third is made so."""
    advance, n_calls = ascent.advance, []

    def worse_the_third_time(*arguments):
        n_calls.append(1)
        sweep = advance(*arguments)
        return sweep._replace(objective=sweep.objective - 4 * (len(n_calls) == 3))

    monkeypatch.setattr(ascent, "advance", worse_the_third_time)
    X, Y = simulate(60, 10, 2, 2, labels=True)[:2]
    model = Model(priors.StudentT(), likelihood="probit")
    elbo = sbmtl.fit_vi(model, X, Y, guide="groups", start="uniform").elbo
    assert elbo[2] < elbo[1] - 3


def test_ep_says_when_its_restart_was_cut_short():
    """Only the difference of two near copies matters, which the first run misses."""
    rng = np.random.default_rng(42)
    X = rng.normal(size=(100, 30))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    Y = 10 * (X[:, [0]] - X[:, [1]]) + 0.5 * rng.normal(size=(100, 2))
    model = Model(priors.VarianceGamma(), task_specific=True)
    messages = []
    for max_iter in range(4, sbmtl.fit_ep(model, X, Y).n_iter):
        with pytest.warns(ConvergenceWarning) as caught:
            sbmtl.fit_ep(model, X, Y, max_iter=max_iter)
        messages.append(str(caught[0].message))
        if "restart" in messages[-1]:
            break
    assert "the iterate that changed least" in messages[0]
    assert "its restart was cut short" in messages[-1]


def test_no_draw_of_the_gibbs_sampler_is_exported_twice():
    posterior = sbmtl.fit_gibbs(Model(priors.SpikeAndSlab()), *simulate(100, 5, 2, 2)[:2])
    assert posterior.n_iter < 500
    intercepts = posterior.to_arviz()["posterior"]["mu"].values[..., 0]
    assert intercepts.shape == (4, posterior.n_iter)
    assert len(np.unique(intercepts)) == intercepts.size


@pytest.mark.parametrize(
    ("method", "prior", "source"),
    [("ep", priors.VarianceGamma(), "single effects"), ("gibbs", priors.SpikeAndSlab(), "draws")],
)
def test_a_saved_fit_says_what_ran_and_where_its_selection_comes_from(
    method, prior, source, tmp_path
):
    fitted = getattr(sbmtl, f"fit_{method}")(Model(prior), *simulate(100, 5, 2, 2)[:2])
    fitted.save(tmp_path / "model.nc")
    loaded = sbmtl.load(tmp_path / "model.nc")
    assert fitted.status.reason == "converged"
    assert fitted.status.runs[-1].n_iter == fitted.n_iter
    assert loaded.status == fitted.status
    assert loaded.selection_source == fitted.selection_source == source


def test_the_status_lists_the_preliminary_fits_but_does_not_count_them():
    X = np.random.default_rng(0).normal(size=(150, 2))
    y = X[:, 0] ** 2 + 0.3 * np.random.default_rng(1).normal(size=150)
    posterior = sbmtl.fit_vi(Model(priors.StudentT(), smooth=True), X, y, guide="groups")
    names = [run.name for run in posterior.status.runs]
    n_preliminary = names.index("EP, for initial values") + 1
    assert set(names[: n_preliminary - 1]) == {"EP, to choose terms"}
    assert posterior.n_iter == sum(run.n_iter for run in posterior.status.runs[n_preliminary:]) > 0


@pytest.mark.parametrize("fit", [sbmtl.fit_ep, sbmtl.fit_vi])
def test_a_fit_that_runs_out_of_iterations_says_so_once(fit):
    with pytest.warns(ConvergenceWarning) as caught:
        posterior = fit(Model(priors.VarianceGamma()), *simulate(60, 20, 3, 3)[:2], max_iter=2)
    assert posterior.status.reason == "out of iterations"
    assert [str(warning.message) for warning in caught] == [posterior.status.message]
    assert posterior.notices.count(posterior.status.message) == 1
