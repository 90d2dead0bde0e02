"""The figures of docs/priors.md.

python benchmarks/priors.py [weights] [kernel] [methods] [predictive]
"""

import sys
import warnings

import jax
import numpy as np
import pandas as pd
from numpyro import distributions
from numpyro.infer import Predictive
from tables import Table

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.models.priors import BUILT_IN

SEEDS = range(10)


class LogNormal(priors.Prior):
    location: float | None = priors.learnt(1.0, low=-30, high=30)

    def precision(self, n_tasks, group_size):
        return distributions.LogNormal(self.location, 2.0)


def error(model, data):
    posterior = sbmtl.fit_ep(model, data.X, data.Y, progress=False)
    return data.signal_error(posterior.predict(data.X_test))


def averaged(rows):
    table = pd.DataFrame(rows)
    return table.mean().map("{:.3f} ± ".format) + table.sem().map("{:.3f}".format)


def weights():
    """A hint marks the active features and every tenth of the others."""

    def errors(prior, data):
        hinted = data.active | (np.arange(200) % 10 == 0)
        return {
            name: error(Model(prior, prior_weights=np.where(hinted, weight, 1)), data)
            for name, weight in {"none": 1, "right": 10, "wrong": 0.1}.items()
        }

    sets = [simulate(50, 200, 3, 6, seed=seed) for seed in SEEDS]
    return pd.DataFrame(
        {
            repr(prior): averaged([errors(prior, data) for data in sets])
            for prior in (priors.VarianceGamma(), priors.Horseshoe(), priors.SpikeAndSlab())
        }
    ).T


def kernel():
    """Two of ten bands of 20 channels have weights that vary smoothly along the band."""
    smooth = np.exp(-(np.subtract.outer(np.arange(20), np.arange(20)) ** 2) / (2 * 4**2))
    rows = []
    for seed in SEEDS:
        data = simulate(80, 200, 3, 2, group_size=20, seed=seed)
        coef = data.coef @ np.kron(np.eye(10), np.linalg.cholesky(smooth + 1e-9 * np.eye(20))).T
        data = data._replace(Y=data.Y + data.X @ (coef - data.coef).T, coef=coef)
        choices = {"none": None, "right": dict.fromkeys(range(10), smooth)}
        rows.append(
            {
                name: error(
                    Model(priors.VarianceGamma(), groups=data.groups, group_covariance=known), data
                )
                for name, known in choices.items()
            }
        )
    return pd.DataFrame({"VarianceGamma()": averaged(rows)}).T


def methods():
    """How far the weights' means lie from NUTS's, in its standard deviations, on 60×12×3."""

    def distances(model, seed):
        X, Y = simulate(60, 12, 3, 3, seed=seed)[:2]
        nuts = sbmtl.fit_nuts(model, X, Y, chains=2, target_accept=0.95)
        fits = (fit(model, X, Y, progress=False) for fit in (sbmtl.fit_vi, sbmtl.fit_ep))
        return {fit.method: (np.abs(fit.coef - nuts.coef) / nuts.coef_std).mean() for fit in fits}

    return pd.DataFrame(
        {
            repr(prior): averaged([distances(Model(prior), seed) for seed in SEEDS])
            for prior in (priors.Horseshoe(), LogNormal())
        }
    ).T


def predictive():
    """Quantiles of the standard deviation of a simulated target, with 12 standardised features."""
    X, rows = simulate(60, 12, 3, 3).X, {}
    for family in BUILT_IN.values():
        if family is not priors.ARD:
            with jax.enable_x64(True):
                draws = Predictive(Model(family()), num_samples=2000)(
                    jax.random.key(0), X, n_tasks=3
                )
            rows[family.__name__] = pd.Series(np.ravel(np.asarray(draws["Y"]).std(1)))
    return pd.DataFrame(rows).quantile([0.05, 0.5, 0.95, 0.99]).T.round(1)


if __name__ == "__main__":
    warnings.simplefilter("once")
    for name in sys.argv[1:] or ["weights", "kernel", "methods", "predictive"]:
        found = globals()[name]()
        table = Table(f"priors-{name}", "Prior", *map(str, found.columns))
        for row in found.itertuples():
            table.add(*row)
