"""A model comes back whole from its file, and a file that cannot be trusted is refused."""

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
from storage_helpers import assert_same_predictions, reloaded, saved

import sbmtl
from sbmtl import priors
from sbmtl.inference.public import fit_of

X, Y, _ = small_problem()

# A name may have any characters but surrogates, which no encoding can write.
NAMES = st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8)


def assert_same_posterior(first, second, features):
    assert_same_predictions(first, second, features)
    pd.testing.assert_frame_equal(first.summary("weight"), second.summary("weight"))
    assert first.model == second.model
    assert first.notices == second.notices
    assert first.classes == second.classes


@pytest.mark.filterwarnings("ignore:NUTS did not converge")  # any draws will do
@pytest.mark.parametrize("method", ["vi", "ep", NUTS])
def test_every_method_comes_back_whole(method, tmp_path):
    options = {"warmup": 10, "draws": 10} if method == "nuts" else {}
    posterior = fit(method, X, Y, options=options, groups=[0, 0, 1, 2, 3, 3], rank=2)
    path = saved(posterior, tmp_path, row_level=True)
    loaded = sbmtl.load(path)
    assert_same_posterior(posterior, loaded, X)
    xr.testing.assert_equal(posterior.to_arviz(), loaded.to_arviz())
    draws_read_by_arviz = az.from_netcdf(path)["posterior"]["W"]
    assert_allclose(draws_read_by_arviz.mean(("chain", "draw")), posterior.coef, atol=0.03)


@pytest.mark.full
@settings(max_examples=12)
@given(
    names=st.lists(NAMES, min_size=10, max_size=10, unique=True),
    label_values=st.sampled_from([(0, 1), (-1.0, 1.0), (False, True), ("<b>", "ü")]),
    unit=st.floats(1e-8, 1e8),
)
def test_any_names_labels_and_units_come_back(tmp_path_factory, names, label_values, unit):
    features = pd.DataFrame(X[:, :5] * unit, columns=names[:5])
    category_levels = np.array(names[8:], object)
    features[names[5]] = category_levels[(X[:, 5] > 0).astype(int)]
    targets = pd.DataFrame(Y[:, :2] / unit, columns=names[6:8])
    targets[names[8]] = np.array(label_values)[(Y[:, 2] > 0).astype(int)]
    posterior = fit("ep", features, targets, likelihood=["gaussian", "gaussian", "probit"])

    folder = tmp_path_factory.mktemp("saved")
    assert_same_posterior(posterior, reloaded(posterior, folder, row_level=True), features)
    default = reloaded(posterior, folder)
    pd.testing.assert_frame_equal(default.summary("weight"), posterior.summary("weight"))


def test_a_users_prior_is_saved_as_a_description(tmp_path):
    posterior = fit("ep", X, Y)
    # Putting the prior into a finished fit saves the time of fitting with it.
    model = dataclasses.replace(posterior.model, prior=priors.Custom(distributions.HalfCauchy(2.0)))
    with_custom_prior = sbmtl.Posterior(dataclasses.replace(fit_of(posterior), model=model))
    loaded = reloaded(with_custom_prior, tmp_path)
    assert repr(loaded.model.prior) == "Custom(HalfCauchy(scale=2.0))"
    assert_array_equal(loaded.predict(X), posterior.predict(X))
    with pytest.raises(ValueError, match="only a description"):
        sbmtl.fit_ep(loaded.model, X, Y)


def test_a_users_likelihood_is_not_taken_for_the_built_in_one_of_its_name(tmp_path):
    class Poisson(sbmtl.likelihoods.Likelihood):
        def distribution(self, f, noise_std):
            return distributions.Poisson(10 * jnp.exp(f))

    counts = np.random.default_rng(0).poisson(10, (len(X), 2))
    posterior = fit("ep", X, counts, likelihood=[Poisson(), sbmtl.likelihoods.Poisson()])
    loaded = reloaded(posterior, tmp_path, row_level=True)
    assert_allclose(loaded.predict(X), posterior.predict(X))


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path = tmp_path / "model.nc"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit("ep", X, Y).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_damaged_file_is_refused(tmp_path):
    path = saved(fit("ep", X, Y), tmp_path)
    intact = path.read_bytes()
    # Rounding can change the two lowest bytes of the saved mean, so only the others are sought.
    bytes_of_a_mean = np.float64(X[:, 0].mean()).tobytes()[2:]
    assert bytes_of_a_mean in intact

    empty = b""
    spreadsheet = b"a,b\n1,2\n"
    truncated = intact[: len(intact) // 2]
    altered = intact.replace(bytes_of_a_mean, bytes(len(bytes_of_a_mean)))
    for contents in (empty, spreadsheet, truncated, altered):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="damaged"):
            sbmtl.load(path)


def test_a_file_of_a_newer_format_is_refused(tmp_path):
    path = saved(fit("ep", X, Y), tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 5
    with pytest.raises(ValueError, match="version 5, which is newer"):
        sbmtl.load(path)
