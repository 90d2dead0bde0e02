"""Saved models that a release wrote, and all that it read back from them.

    python tests/released/recording.py

Run it once for each format, with the commit that releases it. Its files are never rewritten.
"""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import sbmtl
from sbmtl import Model, likelihoods, priors
from sbmtl._cli.main import main
from sbmtl.datasets import simulate
from sbmtl.inference._store.writer import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPARSE = priors.VarianceGamma()


class Exponential(likelihoods.Likelihood):
    """A user's own."""

    def distribution(self, f, noise_std):
        import jax.numpy as jnp
        from numpyro import distributions

        return distributions.Exponential(jnp.exp(-f))


def every_likelihood(X):
    """A target for each, and the likelihoods. Every method fits the first six."""
    rng = np.random.default_rng(0)
    latent = X[:, 0] + rng.normal(size=(10, len(X)))
    columns = {
        "gaussian": np.where(rng.random(len(X)) < 0.2, np.nan, latent[0]),
        "lognormal": np.exp(latent[1]),
        "probit": np.where(latent[2] > 0, "yes", "no"),
        "ordinal": np.digitize(latent[3], [-1, 0, 1]),
        "categorical": np.array(list("abc"))[np.digitize(latent[4], [-0.5, 0.5])],
        "censored": latent[5].clip(-0.5),
        "student_t": latent[6],
        "poisson": rng.poisson(np.exp(X[:, 0] / 2)),
        "negative_binomial": rng.poisson(np.exp(latent[8] / 2)),
        "own": rng.exponential(np.exp(X[:, 0] / 2)),
    }
    objects = {"censored": likelihoods.Censored(lower=-0.5), "own": Exponential()}
    return pd.DataFrame(columns), [objects.get(name, name) for name in columns]


def saved_fits():
    """The name, posterior, new rows and saving options of each fixture."""
    tall = simulate(40, 4, 2, 2, r_squared=0.8, noise_correlation=0.5, n_test=6)
    Y, each = every_likelihood(tall.X)
    per_task = {"noise": "per_task", "rank": 1}
    every = sbmtl.fit_ep(Model(SPARSE, likelihood=each, **per_task), tall.X, Y)
    yield "ep", every, tall.X_test, {}
    yield "means_only", every, tall.X_test, {"means_only": True}
    model = Model(priors.Horseshoe(), likelihood=each[:6], groups=[0, 0, 1, 2], **per_task)
    yield "vi", sbmtl.fit_vi(model, tall.X, Y.iloc[:, :6], guide="joint"), tall.X_test, {}
    model = Model(priors.SpikeAndSlab(), likelihood=each[:6], noise="correlated", rank=1)
    yield "gibbs", sbmtl.fit_gibbs(model, tall.X, Y.iloc[:, :6], draws=8), tall.X_test, {}
    model = Model(priors.Laplace(), likelihood=each, task_specific=True, **per_task)
    nuts = sbmtl.fit_nuts(model, tall.X, Y, chains=2, draws=6, warmup=30)
    yield "nuts", nuts, tall.X_test, {}
    yield "transfer", every.transfer(tall.X[:12], tall.Y[:12, 0]), tall.X_test, {}

    wide = simulate(20, 24, 4, 2, r_squared=0.9, missing=0.15, n_test=6)
    X, new = wide.X.copy(), wide.X_test.copy()
    X[:, -1], X[0, 0], new[::2, :2] = -X[:, wide.active.argmax()], np.nan, np.nan
    model = Model(SPARSE, noise="correlated", task_specific=True, covariates=[1])
    yield "wide", sbmtl.fit_ep(model, X, wide.Y, impute=True), new, {}
    X = np.column_stack([tall.X, tall.X[:, tall.active] + 0.05 * tall.X[::-1, :2]])
    model = Model(priors.SpikeAndSlab(), noise="correlated", task_specific=True)
    yield "signals", sbmtl.fit_gibbs(model, X, tall.Y, draws=30), X[:6], {}
    known = {"group_covariance": {0: np.eye(2) + 0.5}, "prior_weights": {1: 3.0}}
    model = Model(priors.Laplace(), groups=[0, 0, 1, 2], rank=0, hold_scale=True, **known)
    yield "known_groups", sbmtl.fit_vi(model, tall.X, tall.Y), tall.X_test, {}


FORMAT_1_FIELDS = [
    *("prior", "rank", "groups", "covariates", "group_covariance", "likelihood", "noise"),
    *("noise_variance", "tau", "task_covariance", "standardize"),
]


def file_results(posterior, X):
    """All that a user reads from an opened model."""
    mean, std = posterior.predict(X, return_std=True)
    names = "coef", "coef_std", "lfsr", "intercept", "relevance", "task_covariance"
    results = {name: getattr(posterior, name) for name in (*names, "noise_covariance")}
    results |= {"mean": mean, "std": std, "support": posterior.support()}
    described = [getattr(posterior.model, name) for name in FORMAT_1_FIELDS]
    described += [posterior, posterior.notices, posterior.classes]
    described += [posterior.feature_names, posterior.task_names, posterior.group_names]
    results["description"] = np.array(
        [repr(np.asarray(v, object).tolist()).split("\n  Notice")[0] for v in described]
    )
    with contextlib.suppress(AttributeError):
        results["elbo"] = posterior.elbo
    with contextlib.suppress(ValueError):  # means alone have no draws
        for name, draws in posterior.to_arviz(draws=8)["posterior"].items():
            results[f"draws of {name}"] = draws.values[:, :2]
    results["interval"] = np.array(posterior.predict_interval(X, 0.8))
    for target, probabilities in posterior.predict_levels(X).items():
        results[f"levels of {target}"] = probabilities
    for name, column in posterior.summary("weight").items():
        results[f"summary's {name}"] = np.array(column.tolist())
    with contextlib.suppress(ValueError):  # not every fit has them
        results["signals"] = np.array(posterior.signals().round(9).to_csv())
    later = [getattr(posterior.model, n) for n in ("prior_weights", "hold_scale", "task_specific")]
    results["declared"] = np.array(repr([*later, posterior.likelihoods, posterior.levels]))
    return results


def recorded(file, name):
    with np.load(FIXTURES / file) as arrays:
        return {k.split("/")[1]: arrays[k] for k in arrays if k.startswith(f"{name}/")}


def write_files(prefix):
    results = {}
    for name, posterior, X, options in saved_fits():
        posterior.save(path := FIXTURES / f"{prefix}_{name}.nc", **options)
        found = file_results(sbmtl.load(path), X) | {"X": X}
        results |= {f"{name}/{key}": value for key, value in found.items()}
    np.savez_compressed(FIXTURES / f"{prefix}.npz", **results)
    with contextlib.chdir(FIXTURES):
        model = f"{prefix}_command_line.nc"
        options = ["--targets=level,ill", "--id=id", "--na-values=-999", "--not-na=NA"]
        main(["fit", "study_de.csv", "--out", model, *options, "--covariates=d", "--method=ep"])
        main(["predict", model, "study_de.csv", "--out", f"{prefix}_command_line_predict.csv"])
        main(["summary", model, "--out", f"{prefix}_command_line_summary.csv"])


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):  # a few draws will do
        write_files(f"format{FORMAT_VERSION}")
