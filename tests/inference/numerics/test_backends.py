"""What is loaded and compiled, and when."""

import logging
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import fit, small_problem

from sbmtl import Model, priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.ep.fit import choose_backend
from sbmtl.inference.numerics import backend
from sbmtl.inference.numerics import backend as backends
from sbmtl.inference.numerics.backend import JAX, NUMPY

X, Y, _ = small_problem()

WITHOUT_JAX = """
import sys
import sbmtl

X, Y = sbmtl.datasets.simulate(60, 20, 3, 3)[:2]
sbmtl.SparseMultiTaskClassifier().fit(X, Y > 0).predict_proba(X)
sbmtl.SparseMultiTaskRegressor().fit(X, Y).posterior_.save(sys.argv[1])
for path in sys.argv[1:]:
    posterior = sbmtl.load(path)
    posterior.predict(X[:, : len(posterior.feature_names)], return_std=True)
    posterior.summary()
print(*sorted({"jax", "numpyro"} & set(sys.modules)))
"""


def test_ep_prediction_and_saved_models_load_no_jax(tmp_path, request):
    fixtures = request.config.rootpath / "tests" / "fixtures"
    files = [fixtures / f"format1_{name}.nc" for name in ("grouped_vi", "correlated_nuts")]
    command = [sys.executable, "-c", WITHOUT_JAX, tmp_path / "m.nc", *files]
    assert subprocess.check_output(command).strip() == b""


@pytest.mark.parametrize(("method", "options"), [("vi", {}), ("ep", {"backend": "jax"})])
def test_refitting_compiles_nothing_and_leaves_jax_alone(method, options, caplog):
    JAX.n_programs = 0  # so that nothing is dropped between the fits
    fit(method, X, Y, options=options)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fit(method, X[::-1], 3 * Y[::-1], options=options)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1.0)
        assert caplog.records
    assert not jax.config.jax_enable_x64


def test_compiled_programs_are_dropped_between_fits(monkeypatch):
    """A shape that was dropped is traced again; one that was kept is not, nor is a user's."""
    traced = []

    def double(array):
        traced.append(len(array))
        return 2 * array

    monkeypatch.setattr(backend, "_MOST_PROGRAMS", 2)
    monkeypatch.setattr(JAX, "compiled", {})
    theirs = jax.jit(lambda array: traced.append("theirs"))
    JAX.n_programs = 0
    for size in (1, 2, 1, 3, 1):
        with JAX.running(size):
            JAX.compile(double)(np.ones(size))
        theirs(1.0)
    assert traced == [1, "theirs", 2, 3, 1]


@pytest.mark.parametrize(
    ("likelihood", "has_gpu", "cells", "work", "expected"),
    [
        ("probit", False, 120, np.inf, JAX),
        ("probit", False, 121, np.inf, NUMPY),
        ("gaussian", False, 1, 1, NUMPY),
        ("probit", True, 24, np.inf, JAX),
        ("probit", True, 25, np.inf, NUMPY),
        ("gaussian", True, 1, 244, JAX),
        ("gaussian", True, 1, 245, NUMPY),
    ],
)
def test_auto_compiles_for_many_labels_or_a_gpu(
    likelihood, has_gpu, cells, work, expected, monkeypatch
):
    monkeypatch.setattr(backends, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(backends, "_CELLS_THAT_REPAY_COMPILING", cells)
    monkeypatch.setattr(backends, "_WORK_THAT_REPAYS_A_GPU", work)
    model = Model(priors.ARD(), likelihood=likelihood)
    problem = make_problem(model, read_source(model, X, Y > 0))
    assert choose_backend("auto", problem) is expected


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend must be one of"):
        fit("ep", X, Y, options={"backend": "torch"})


AFTER_ARVIZ = """
import arviz
{imports}
import sbmtl

X, Y = sbmtl.datasets.simulate(40, 6, 2, 2)[:2]
vi = sbmtl.fit_vi(sbmtl.Model(sbmtl.priors.StudentT(), rank=1), X, Y)
print(sbmtl.fit_nuts(vi.model, X, Y, chains=1, warmup=20, draws=20).coef.shape)
"""


@pytest.mark.full
@pytest.mark.parametrize("imports", ["", "from numpyro.distributions import LogNormal"])
def test_nuts_runs_when_arviz_was_imported_first(imports):
    command = [sys.executable, "-c", AFTER_ARVIZ.format(imports=imports)]
    assert subprocess.check_output(command).strip() == b"(2, 6)"
