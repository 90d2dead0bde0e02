"""The fits that a release saves as fixtures. Between them, they use every part of a saved file.

Each function yields a ``Fixture`` for each of its fits.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from bed_reader import to_bed

import sbmtl
from sbmtl import Model, likelihoods, priors
from sbmtl.datasets import simulate
from sbmtl.inference import choose_method

SPARSE = priors.VarianceGamma()
# Each fixture predicts this many rows.
N_NEW_ROWS = 6
# VI and the Gibbs sampler fit only this many of the targets of ``target_of_each_likelihood``.
N_LIKELIHOODS_OF_EVERY_METHOD = 6


class Fixture(NamedTuple):
    """A posterior to be saved, and the rows that it must predict when it is opened."""

    name: str
    posterior: sbmtl.Posterior
    X_new: np.ndarray | pd.DataFrame
    means_only: bool = False
    row_level: bool = False


class Exponential(likelihoods.Likelihood):
    """A likelihood that a user might define."""

    def distribution(self, f, noise_std):
        import jax.numpy as jnp
        from numpyro import distributions

        return distributions.Exponential(jnp.exp(-f))


def target_of_each_likelihood(X):
    """Simulate a frame with a target for each likelihood, and give it with those likelihoods."""
    rng = np.random.default_rng(0)
    latent = X[:, 0] + rng.normal(size=(10, len(X)))
    columns = {
        "gaussian": np.where(rng.random(len(X)) < 0.2, np.nan, latent[0]),
        "lognormal": np.exp(latent[1]),
        "probit": np.where(latent[2] > 0, "yes", "no"),
        "ordinal": np.digitize(latent[3], [-1, 0, 1]),
        "categorical": np.array(["a", "b", "c"])[np.digitize(latent[4], [-0.5, 0.5])],
        "censored": latent[5].clip(-0.5),
        "student_t": latent[6],
        "poisson": rng.poisson(np.exp(X[:, 0] / 2)),
        "negative_binomial": rng.poisson(np.exp(latent[8] / 2)),
        "own": rng.exponential(np.exp(X[:, 0] / 2)),
    }
    # The other likelihoods are declared by their names.
    instances = {"censored": likelihoods.Censored(lower=-0.5), "own": Exponential()}
    return pd.DataFrame(columns), [instances.get(name, name) for name in columns]


def tall_simulation():
    return simulate(40, 4, 2, 2, r_squared=0.8, noise_correlation=0.5, n_test=N_NEW_ROWS)


def fits_of_each_method():
    """Fit every likelihood by each method that can, and transfer EP's fit to a new task."""
    data = tall_simulation()
    X = data.X
    X_new = data.X_test
    all_targets, all_likelihoods = target_of_each_likelihood(X)
    common_targets = all_targets.iloc[:, :N_LIKELIHOODS_OF_EVERY_METHOD]
    common_likelihoods = all_likelihoods[:N_LIKELIHOODS_OF_EVERY_METHOD]
    per_task = {"noise": "per_task", "rank": 1}

    ep = sbmtl.fit_ep(Model(SPARSE, likelihood=all_likelihoods, **per_task), X, all_targets)
    yield Fixture("ep", ep, X_new)
    yield Fixture("means_only", ep, X_new, means_only=True)

    groups = [0, 0, 1, 2]
    model = Model(priors.Horseshoe(), likelihood=common_likelihoods, groups=groups, **per_task)
    yield Fixture("vi", sbmtl.fit_vi(model, X, common_targets, guide="joint"), X_new)

    model = Model(priors.SpikeAndSlab(), likelihood=common_likelihoods, noise="correlated", rank=1)
    yield Fixture("gibbs", sbmtl.fit_gibbs(model, X, common_targets, draws=8), X_new)

    model = Model(priors.Laplace(), likelihood=all_likelihoods, task_specific=True, **per_task)
    nuts = sbmtl.fit_nuts(model, X, all_targets, chains=2, draws=6, warmup=30)
    yield Fixture("nuts", nuts, X_new)

    yield Fixture("transfer", ep.transfer(X[:12], data.Y[:12, 0]), X_new)


def wide_fit():
    """Fit more features than rows, with a duplicate, a covariate and missing values."""
    data = simulate(20, 24, 4, 2, r_squared=0.9, missing=0.15, n_test=N_NEW_ROWS)
    X = data.X.copy()
    X[:, -1] = -X[:, data.active.argmax()]
    X[0, 0] = np.nan
    X_new = data.X_test.copy()
    X_new[::2, :2] = np.nan
    model = Model(SPARSE, noise="correlated", task_specific=True, covariates=[1])
    yield Fixture("wide", sbmtl.fit_ep(model, X, data.Y, impute=True), X_new)


def fit_with_signals():
    """Sample with a near copy of each active feature, so that a credible set has several."""
    data = tall_simulation()
    near_copies = data.X[:, data.active] + 0.05 * data.X[::-1, :2]
    X = np.column_stack([data.X, near_copies])
    model = Model(priors.SpikeAndSlab(), noise="correlated", task_specific=True)
    yield Fixture("signals", sbmtl.fit_gibbs(model, X, data.Y, draws=30), X[:N_NEW_ROWS])


def fit_with_known_groups():
    """Fit groups that have a known covariance, or a prior weight."""
    data = tall_simulation()
    model = Model(
        priors.Laplace(),
        groups=[0, 0, 1, 2],
        rank=0,
        hold_scale=True,
        group_covariance={0: np.eye(2) + 0.5},
        prior_weights={1: 3.0},
    )
    yield Fixture("known_groups", sbmtl.fit_vi(model, data.X, data.Y), data.X_test)


def fits_with_structure():
    """Fit backgrounds, structured priors, and counts that share their noise."""
    data = simulate(30, 6, 3, 2, r_squared=0.8, noise_correlation=0.5, n_test=N_NEW_ROWS)
    X = data.X.copy()
    X[:, -1] = np.arange(len(X)) == 0  # A feature of one row makes a default file hold less.
    Y = data.Y
    X_new = data.X_test
    groups = [0, 0, 1, 1, 2, 3]

    model = Model(SPARSE, background=True, groups=groups, covariates=[4], rank=1)
    yield Fixture("groups_guide", sbmtl.fit_vi(model, X, Y, guide="groups"), X_new)

    model = Model(priors.SpikeAndSlab(), background=True, task_specific=True, rank=1)
    yield Fixture("gibbs_background", sbmtl.fit_gibbs(model, X, Y, draws=10), X_new)

    model = Model(SPARSE, annotations=pd.DataFrame({"coding": [1.0, 0, 1, 0, 0, 1]}))
    yield Fixture("annotations", sbmtl.fit_ep(model, X, Y), X_new)

    by_group = priors.ByGroup({0: priors.Laplace()}, SPARSE)
    model = Model(by_group, groups=groups, task_covariance=priors.GraphicalLasso())
    yield Fixture("by_group_network", sbmtl.fit_ep(model, X, Y), X_new)

    model = Model(priors.R2D2(), rank=0)
    yield Fixture("coupled", sbmtl.fit_vi(model, X[:, :3], Y[:, :1]), X_new[:, :3])

    counts = np.random.default_rng(0).poisson(np.exp(1 + Y / Y.std()))
    model = Model(SPARSE, likelihood="poisson")
    yield Fixture("shared_counts", sbmtl.fit_ep(model, X, counts), X_new)


def fits_with_terms():
    """Fit curves and an interaction; a category, subjects and an exposure; and many subjects."""
    rng = np.random.default_rng(0)
    n_rows = 90
    X = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["heat", "rain"])
    signal = X["heat"] ** 2 + 2 * X["heat"] * X["rain"]
    y = signal + 0.2 * rng.normal(size=n_rows)
    yield Fixture("smooth", sbmtl.fit_ep(Model(SPARSE, smooth=True), X, y), X[:N_NEW_ROWS])

    n_subjects = 18
    subject = np.repeat(np.arange(n_subjects), n_rows // n_subjects)
    site = np.resize(["a", "b", "c"], n_rows)
    X = X.assign(site=site, subject=subject, days=rng.uniform(1, 9, n_rows))
    predictor = X["heat"] / 2 + rng.normal(size=n_subjects)[subject] / 2
    measurements = predictor + rng.normal(size=n_rows)
    counts = rng.poisson(X["days"] * np.exp(predictor))
    model = Model(
        SPARSE,
        likelihood=["gaussian", "poisson"],
        random_effects="subject",
        exposure="days",
        covariates=["rain"],
    )
    posterior = sbmtl.fit_ep(model, X, np.column_stack([measurements, counts]))
    yield Fixture("subjects", posterior, X[:: n_rows // N_NEW_ROWS])

    n_subjects = 1010  # too many for each to have an indicator
    subject = np.repeat(np.arange(n_subjects), 2)
    X = pd.DataFrame({"dose": rng.normal(size=len(subject)), "subject": subject})
    y = X["dose"] + rng.normal(size=n_subjects)[subject] + rng.normal(size=len(subject))
    model = Model(SPARSE, random_effects="subject")
    yield Fixture("many_subjects", sbmtl.fit_ep(model, X, y), X[:N_NEW_ROWS])


def screened_fit():
    """Fit a PLINK file with a covariate, and screen it although it is small."""
    rng = np.random.default_rng(0)
    n_people = 60
    n_variants = 100
    genotypes = rng.binomial(2, 0.3, (n_people, n_variants)).astype(float)
    sex = rng.integers(1, 3, n_people)
    trait = 1.5 * genotypes[:, 7] + sex + rng.normal(size=n_people)
    properties = {
        "sex": sex,
        "pheno": trait.round(3).astype(str),
        "bp_position": range(1, n_variants + 1),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(choose_method, "MIN_WORK_FOR_SCREENING", 1),
    ):
        path = Path(folder) / "cohort.bed"
        to_bed(path, genotypes, properties)
        dataset = sbmtl.read_dataset(path, covariates="SEX")
        yield Fixture("screened", sbmtl.fit_dataset(dataset), dataset.X.to_pandas()[:N_NEW_ROWS])


def all_fixtures():
    """Yield every fixture. Some fits are saved twice: by default, and with ``row_level=True``."""
    yield from fits_of_each_method()
    yield from wide_fit()
    yield from fit_with_signals()
    yield from fit_with_known_groups()
    for fixture in [*fits_with_structure(), *fits_with_terms(), *screened_fit()]:
        yield fixture
        yield fixture._replace(name=f"{fixture.name}_row_level", row_level=True)
