"""``compare`` takes several kinds of reference."""

import arviz as az
import jax
import numpy as np
import pytest
from helpers import small_problem
from numpyro import handlers, infer
from numpyro.infer.reparam import TransformReparam

import sbmtl


@pytest.mark.full
@pytest.mark.usefixtures("float64")
def test_compare_takes_a_users_numpyro_run_or_its_tree():
    # The columns have very different units, so a mistake in scaling would show.
    X, Y, _ = small_problem()
    X = X * [1, 10, 100, 1, 1, 1] + 5
    Y = Y * [1, 30, 0.1]
    model = sbmtl.Model(
        sbmtl.priors.Laplace(),
        rank=0,
        covariates=[5],
        groups=[0, 0, 1, 2, 3, 4],
        group_covariance={0: [[2, 1], [1, 1]]},
    )
    vi = sbmtl.fit_vi(model, X, Y)
    program = handlers.reparam(vi.model, config={"W": TransformReparam()})
    run = infer.MCMC(infer.NUTS(program), num_warmup=300, num_samples=600, progress_bar=False)
    run.run(jax.random.key(0), *vi.standardize(X, Y))

    table = sbmtl.compare(vi, run).table
    assert (table.loc[["W", "mu"], "mean_difference"] < 0.2).all()
    typical_std_error = abs(np.log(table.loc["W", "std_ratio"]))
    worst_std_error = abs(np.log(table.loc["W", "worst_std_ratio"]))
    assert typical_std_error < worst_std_error < 0.5

    assert np.allclose(sbmtl.compare(vi, az.from_numpyro(run)).table, table)
    assert sbmtl.compare(vi, vi.to_arviz(seed=1)).table.loc["W", "mean_difference"] < 0.05
    with pytest.raises(TypeError, match="ArviZ tree"):
        sbmtl.compare(vi, run.get_samples())
