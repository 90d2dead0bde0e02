"""Saving and loading."""

import dataclasses
import json
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import NUTS, SLOW_VI, fit, small_problem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions

import sbmtl
from sbmtl import priors
from sbmtl.inference._store.document import pack
from sbmtl.inference._store.file import read
from sbmtl.inference._store.writer import to_record

FIXTURES = Path(__file__).parents[1] / "fixtures"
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
@pytest.mark.parametrize("method", [SLOW_VI, "ep", NUTS])
def test_every_method_comes_back_whole(method, tmp_path):
    options = {"warmup": 10, "draws": 10} if method == "nuts" else {}
    posterior = fit(method, X, Y, options=options, groups=[0, 0, 1, 2, 3, 3], rank=2)
    loaded = reloaded(posterior, tmp_path / "m.nc")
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
    assert_same(posterior, reloaded(posterior, tmp_path_factory.mktemp("m") / "m.nc"), features)


def test_wide_files_stay_small_and_means_only_drops_the_rows(tmp_path):
    features, targets, _ = small_problem(20, 3000)
    posterior = fit("ep", features, targets)
    posterior.save(tmp_path / "whole.nc")
    shared = reloaded(posterior, tmp_path / "means.nc", means_only=True)
    assert (tmp_path / "whole.nc").stat().st_size < 3000**2
    assert_array_equal(shared.predict(features), posterior.predict(features))
    variances = [(p.predict(features, True)[1] ** 2).mean(0) for p in (shared, posterior)]
    assert_allclose(*variances, rtol=1e-6)
    with h5py.File(tmp_path / "means.nc") as file:
        assert max(a.size for name, a in file["sbmtl"].items() if "array" in name) < 20 * 3000


def test_a_users_prior_is_saved_as_a_description(tmp_path):
    posterior = fit("ep", X, Y)
    model = dataclasses.replace(posterior.model, prior=priors.Custom(distributions.HalfCauchy(2.0)))
    loaded = reloaded(dataclasses.replace(posterior, model=model), tmp_path / "m.nc")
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
        file.attrs["format_version"] = 3
    with pytest.raises(ValueError, match="version 3, which is newer"):
        sbmtl.load(path)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format1_*.nc")), ids=lambda path: path.stem)
def test_format_2_keeps_every_field_of_format_1(path):
    def names(node):
        if isinstance(node, list):
            return set().union(*map(names, node))
        if not isinstance(node, dict) or "fields" not in node:
            return set()
        own = {(node["type"], name) for name in node["fields"]}
        return own | names(list(node["fields"].values()))

    def stored(arrays):
        return names(json.loads(arrays["document"][()].tobytes()))

    with h5py.File(path) as file:
        new, old = stored(pack(to_record(read(path)))), stored(file["sbmtl"])
    assert old - new == {("posterior", "_reading")}
    added = {name for tag, name in new - old if tag not in ("schema", "likelihood")}
    assert added - {"correction"} == {  # only Gaussian weights have one
        *("schema", "feature_model", "prior_weights", "hold_scale", "task_specific"),
        *("noise_dof", "n_copies", "near_copies", "pip", "correlations", "likelihoods"),
    }
