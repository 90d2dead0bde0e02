"""These tests check when JAX is loaded, and when programs are compiled and dropped."""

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
from sbmtl.inference.numerics.backend import JAX, NUMPY

X, Y, _ = small_problem()

# This script fits, saves, loads and predicts. It then names JAX or NumPyro if it loaded them.
SCRIPT_THAT_NEEDS_NO_JAX = """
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
    saved_models = [fixtures / f"format1_{name}.nc" for name in ("grouped_vi", "correlated_nuts")]
    command = [sys.executable, "-c", SCRIPT_THAT_NEEDS_NO_JAX, tmp_path / "m.nc", *saved_models]
    assert subprocess.check_output(command).strip() == b""


@pytest.mark.parametrize(("method", "options"), [("vi", {}), ("ep", {"backend": "jax"})])
def test_refitting_compiles_nothing_and_leaves_jax_settings_alone(method, options, caplog):
    JAX.n_programs = 0  # This keeps any program from being dropped between the two fits.
    fit(method, X, Y, options=options)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fit(method, X[::-1], 3 * Y[::-1], options=options)
        assert not caplog.records
        # Check that a compilation would have been logged.
        jax.jit(lambda x: x + 1)(1.0)
        assert caplog.records
    assert not jax.config.jax_enable_x64


def test_excess_programs_are_dropped_between_fits_but_a_users_are_kept(monkeypatch):
    traced = []

    def double(array):
        traced.append(len(array))
        return 2 * array

    monkeypatch.setattr(backend, "_MAX_PROGRAMS", 2)
    monkeypatch.setattr(JAX, "compiled", {})
    users_function = jax.jit(lambda array: traced.append("user"))
    JAX.n_programs = 0
    for size in (1, 2, 1, 3, 1):
        with JAX.running(size):
            JAX.compile(double)(np.ones(size))
        users_function(1.0)
    # Size 1 is reused at first, and is traced again only after size 3 has passed the limit.
    assert traced == [1, "user", 2, 3, 1]


# Each pair of cases puts a threshold just at, and just above, the size of this problem.
@pytest.mark.parametrize(
    ("likelihood", "has_gpu", "min_observations", "min_gpu_work", "expected"),
    [
        ("probit", False, 120, np.inf, JAX),
        ("probit", False, 121, np.inf, NUMPY),
        ("gaussian", False, 1, 1, NUMPY),  # Without a GPU, Gaussian targets are never compiled.
        ("probit", True, 24, np.inf, JAX),
        ("probit", True, 25, np.inf, NUMPY),
        ("gaussian", True, 1, 244, JAX),
        ("gaussian", True, 1, 245, NUMPY),
    ],
)
def test_auto_compiles_for_many_labels_or_a_gpu(
    likelihood, has_gpu, min_observations, min_gpu_work, expected, monkeypatch
):
    monkeypatch.setattr(backend, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(backend, "_MIN_OBSERVATIONS_TO_COMPILE", min_observations)
    monkeypatch.setattr(backend, "_WORK_THAT_REPAYS_A_GPU", min_gpu_work)
    model = Model(priors.ARD(), likelihood=likelihood)
    problem = make_problem(model, read_source(model, X, Y > 0))
    assert choose_backend("auto", problem) is expected


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend must be one of"):
        fit("ep", X, Y, options={"backend": "torch"})


SCRIPT_THAT_IMPORTS_ARVIZ_FIRST = """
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
    command = [sys.executable, "-c", SCRIPT_THAT_IMPORTS_ARVIZ_FIRST.format(imports=imports)]
    assert subprocess.check_output(command).strip() == b"(2, 6)"
