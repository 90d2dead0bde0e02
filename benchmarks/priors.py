"""The figures of docs/priors.md.

python benchmarks/priors.py [weights] [kernel] [methods] [predictive] [annotations] [network]
"""

import itertools
import sys
import warnings

import jax
import numpy as np
import pandas as pd
from numpyro.infer import Predictive
from tables import Table

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate
from sbmtl.models.priors import BUILT_IN

SEEDS = range(10)


def error(model, data, fit=sbmtl.fit_ep):
    posterior = fit(model, data.X, data.Y, progress=False)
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
    """Against NUTS on 60×12×3: the mean distance of the weights' means, in its standard deviations,
    and the median ratio of the standard deviations.
    """
    model, rows = Model(priors.Horseshoe()), {}
    for seed in SEEDS:
        X, Y = simulate(60, 12, 3, 3, seed=seed)[:2]
        nuts = sbmtl.fit_nuts(model, X, Y, chains=2, target_accept=0.95)
        guides = "paper", "joint", "groups"
        fits = {f"VI, {guide}": sbmtl.fit_vi(model, X, Y, guide=guide) for guide in guides}
        for name, fit in (fits | {"EP": sbmtl.fit_ep(model, X, Y)}).items():
            found = {
                "distance of means": (np.abs(fit.coef - nuts.coef) / nuts.coef_std).mean(),
                "ratio of standard deviations": np.median(fit.coef_std / nuts.coef_std),
            }
            rows.setdefault(name, []).append(found)
    return pd.DataFrame({name: averaged(own) for name, own in rows.items()}).T


def annotations():
    """Five annotations are noise. An informative one marks the active features and a tenth of the
    rest, and stands beside four that are noise.
    """

    def errors(fit, prior, seed):
        data, rng = simulate(80, 400, 4, 12, seed=seed), np.random.default_rng([seed, 1])
        useless = rng.normal(size=(400, 5))
        informative = np.column_stack([data.active | (rng.random(400) < 0.1), useless[:, 1:]])
        tables = {"none": None, "informative": informative, "useless": useless}
        return {name: error(Model(prior, annotations=t), data, fit) for name, t in tables.items()}

    return pd.DataFrame(
        {
            f"{name}, {prior!r}": averaged([errors(fit, prior, seed) for seed in SEEDS])
            for name, fit in {"EP": sbmtl.fit_ep, "VI": sbmtl.fit_vi}.items()
            for prior in (priors.VarianceGamma(), priors.SpikeAndSlab())
        }
    ).T


def chain(n_rows, correlation, seed, n_features=300, n_active=200, n_tasks=10):
    """X and Y. Each task's weights are directly linked to its two neighbours' alone."""
    rng, steps = np.random.default_rng(seed), np.subtract.outer(*[np.arange(n_tasks)] * 2)
    coef = rng.multivariate_normal(np.zeros(n_tasks), correlation ** np.abs(steps), n_features)
    coef[n_active:] = 0
    X = rng.normal(size=(n_rows, n_features))
    return X, 2 * X @ coef / np.sqrt(n_active) + rng.normal(size=(n_rows, n_tasks))


def network():
    """The proportion of the nine links that are found, and of those found that are false."""
    model, rows = Model(priors.VarianceGamma(), task_covariance=priors.GraphicalLasso()), {}
    for correlation, seed in itertools.product((0.4, 0.6, 0.8), SEEDS):
        X, Y = chain(600, correlation, seed)
        for name, fit in {"EP": sbmtl.fit_ep, "VI": sbmtl.fit_vi}.items():
            links = np.triu(fit(model, X, Y).network() != 0, 1)
            true = np.diag(links, 1).sum()
            found = {
                "true links found": true / 9,
                "false links": (links.sum() - true) / max(links.sum(), 1),
            }
            rows.setdefault(f"{name}, correlation {correlation}", []).append(found)
    return pd.DataFrame({name: averaged(own) for name, own in rows.items()}).T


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
    for name in sys.argv[1:] or [
        "weights",
        "kernel",
        "methods",
        "predictive",
        "annotations",
        "network",
    ]:
        found = globals()[name]()
        table = Table(
            f"priors-{name}",
            "Prior" if name in ("weights", "kernel", "predictive") else "Fit",
            *map(str, found.columns),
        )
        for row in found.itertuples():
            table.add(*row)
