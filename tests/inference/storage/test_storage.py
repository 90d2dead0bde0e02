"""Saving and loading."""

import dataclasses

import arviz as az
import h5py
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import NUTS, fit, small_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions

import sbmtl
from sbmtl import priors
from sbmtl.inference.public import fit_of

X, Y, _ = small_problem()


def reloaded(posterior, path, **options):
    posterior.save(path, **options)
    return sbmtl.load(path)


def assert_same(first, second, features):
    assert_array_equal(first.predict(features, True), second.predict(features, True))
    pd.testing.assert_frame_equal(first.summary("weight"), second.summary("weight"))
    assert (first.model, first.notices, first.classes) == (
        second.model,
        second.notices,
        second.classes,
    )


@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # any draws will do
@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_every_method_comes_back_whole(method, tmp_path):
    options = {"warmup": 10, "draws": 10} if method == "nuts" else {}
    posterior = fit(method, X, Y, options=options, groups=[0, 0, 1, 2, 3, 3], rank=2)
    loaded = reloaded(posterior, tmp_path / "m.nc", row_level=True)
    assert_same(posterior, loaded, X)
    xr.testing.assert_equal(posterior.to_arviz(), loaded.to_arviz())
    opened = az.from_netcdf(tmp_path / "m.nc")["posterior"]
    assert_allclose(opened["W"].mean(("chain", "draw")), posterior.coef, atol=0.03)


names = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(names, min_size=10, max_size=10, unique=True),
    st.sampled_from([(0, 1), (-1.0, 1.0), (False, True), ("<b>", "ü")]),
    st.floats(1e-8, 1e8),
)
def test_any_names_labels_and_units_come_back(tmp_path_factory, texts, pair, unit):
    features = pd.DataFrame(X[:, :5] * unit, columns=texts[:5])
    features[texts[5]] = np.array(texts[8:], object)[(X[:, 5] > 0).astype(int)]
    targets = pd.DataFrame(Y[:, :2] / unit, columns=texts[6:8])
    targets[texts[8]] = np.array(pair)[(Y[:, 2] > 0).astype(int)]
    posterior = fit("ep", features, targets, likelihood=["gaussian", "gaussian", "probit"])
    path = tmp_path_factory.mktemp("m") / "m.nc"
    assert_same(posterior, reloaded(posterior, path, row_level=True), features)
    shared = reloaded(posterior, path)
    pd.testing.assert_frame_equal(shared.summary("weight"), posterior.summary("weight"))


def test_a_users_prior_is_saved_as_a_description(tmp_path):
    posterior = fit("ep", X, Y)
    model = dataclasses.replace(posterior.model, prior=priors.Custom(distributions.HalfCauchy(2.0)))
    loaded = reloaded(
        sbmtl.Posterior(dataclasses.replace(fit_of(posterior), model=model)), tmp_path / "m.nc"
    )
    assert repr(loaded.model.prior) == "Custom(HalfCauchy(scale=2.0))"
    assert_array_equal(loaded.predict(X), posterior.predict(X))
    with pytest.raises(ValueError, match="only a description"):
        sbmtl.fit_ep(loaded.model, X, Y)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "m.nc").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit("ep", X, Y).save(tmp_path / "m.nc")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_damaged_and_newer_files_are_refused(tmp_path):
    path, posterior = tmp_path / "m.nc", fit("ep", X, Y)
    posterior.save(path)
    whole = path.read_bytes()
    mean = np.float64(X[:, 0].mean()).tobytes()[2:]
    assert mean in whole
    for damaged in (b"", b"a,b\n1,2\n", whole[: len(whole) // 2], whole.replace(mean, bytes(6))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            sbmtl.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 5
    with pytest.raises(ValueError, match="version 5, which is newer"):
        sbmtl.load(path)


def test_a_users_likelihood_is_not_taken_for_the_built_in_one_of_its_name(tmp_path):
    class Poisson(sbmtl.likelihoods.Likelihood):
        def distribution(self, f, noise_std):
            return distributions.Poisson(10 * jnp.exp(f))

    counts = np.random.default_rng(0).poisson(10, (len(X), 2))
    posterior = fit("ep", X, counts, likelihood=[Poisson(), sbmtl.likelihoods.Poisson()])
    loaded = reloaded(posterior, tmp_path / "m.nc", row_level=True)
    assert_allclose(loaded.predict(X), posterior.predict(X))
