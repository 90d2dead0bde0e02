"""Saved models that a release wrote, and all that it read back from them.

    python tests/released/recording.py

Run it once for each format, with the commit that releases it. Its files are never rewritten.
"""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from bed_reader import to_bed

import sbmtl
from sbmtl import Model, likelihoods, priors
from sbmtl._cli.main import main
from sbmtl.datasets import simulate
from sbmtl.inference import choose_method
from sbmtl.inference.storage.writer import FORMAT_VERSION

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
    yield from fits_of_each_method()
    for name, posterior, X in [*fits_with_structure(), *fits_with_terms(), *screened_fits()]:
        yield name, posterior, X, {}
        yield f"{name}_row_level", posterior, X, {"row_level": True}


def fits_of_each_method():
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


def fits_with_structure():
    """Backgrounds, structured priors, and noise that counts share."""
    data = simulate(30, 6, 3, 2, r_squared=0.8, noise_correlation=0.5, n_test=6)
    X, Y, new = data.X.copy(), data.Y, data.X_test
    X[:, -1] = np.arange(30) == 0  # a feature of one row, so that a default file holds less
    groups = [0, 0, 1, 1, 2, 3]
    model = Model(SPARSE, background=True, groups=groups, covariates=[4], rank=1)
    yield "groups_guide", sbmtl.fit_vi(model, X, Y, guide="groups"), new
    model = Model(priors.SpikeAndSlab(), background=True, task_specific=True, rank=1)
    yield "gibbs_background", sbmtl.fit_gibbs(model, X, Y, draws=10), new
    annotations = pd.DataFrame({"coding": [1.0, 0, 1, 0, 0, 1]})
    yield "annotations", sbmtl.fit_ep(Model(SPARSE, annotations=annotations), X, Y), new
    by_group = priors.ByGroup({0: priors.Laplace()}, SPARSE)
    model = Model(by_group, groups=groups, task_covariance=priors.GraphicalLasso())
    yield "by_group_network", sbmtl.fit_ep(model, X, Y), new
    yield "coupled", sbmtl.fit_vi(Model(priors.R2D2(), rank=0), X[:, :3], Y[:, :1]), new[:, :3]
    counts = np.random.default_rng(0).poisson(np.exp(1 + Y / Y.std()))
    yield "shared_counts", sbmtl.fit_ep(Model(SPARSE, likelihood="poisson"), X, counts), new


def fits_with_terms():
    """Curves, interactions, a category, subjects and exposure."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(90, 2)), columns=["heat", "rain"])
    signal = X["heat"] ** 2 + 2 * X["heat"] * X["rain"]
    y = signal + 0.2 * rng.normal(size=90)
    yield "smooth", sbmtl.fit_ep(Model(SPARSE, smooth=True), X, y), X[:6]

    subject = np.repeat(np.arange(18), 5)
    X = X.assign(site=np.resize(list("abc"), 90), subject=subject, days=rng.uniform(1, 9, 90))
    linear = X["heat"] / 2 + rng.normal(size=18)[subject] / 2
    Y = np.column_stack([linear + rng.normal(size=90), rng.poisson(X["days"] * np.exp(linear))])
    terms = {"random_effects": "subject", "exposure": "days", "covariates": ["rain"]}
    model = Model(SPARSE, likelihood=["gaussian", "poisson"], **terms)
    yield "subjects", sbmtl.fit_ep(model, X, Y), X[::15]

    subject = np.repeat(np.arange(1010), 2)
    X = pd.DataFrame({"dose": rng.normal(size=2020), "subject": subject})
    y = X["dose"] + rng.normal(size=1010)[subject] + rng.normal(size=2020)
    yield "many_subjects", sbmtl.fit_ep(Model(SPARSE, random_effects="subject"), X, y), X[:6]


def screened_fits():
    """A PLINK file with a covariate, which is screened although it is small."""
    rng = np.random.default_rng(0)
    calls, sex = rng.binomial(2, 0.3, (60, 100)).astype(float), rng.integers(1, 3, 60)
    trait = 1.5 * calls[:, 7] + sex + rng.normal(size=60)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(choose_method, "MIN_WORK_FOR_SCREENING", 1),
    ):
        properties = {"sex": sex, "pheno": trait.round(3).astype(str), "bp_position": range(1, 101)}
        to_bed(path := Path(folder) / "cohort.bed", calls, properties)
        dataset = sbmtl.read_dataset(path, covariates="SEX")
        yield "screened", sbmtl.fit_dataset(dataset), dataset.X.to_pandas()[:6]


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
        values = column.fillna(-1) if name == "signal" else column
        results[f"summary's {name}"] = np.array(values.tolist())
    with contextlib.suppress(ValueError):  # not every fit has them
        results["signals"] = np.array(posterior.signals().round(9).to_csv())
    later = [getattr(posterior.model, n) for n in ("prior_weights", "hold_scale", "task_specific")]
    results["declared"] = np.array(repr([*later, posterior.likelihoods, posterior.levels]))
    return results | later_results(posterior)


def later_results(posterior):
    """What a user could first read from a file of format 3."""
    results = {}
    with contextlib.suppress(AttributeError):
        results["pip"] = posterior.pip
    with contextlib.suppress(AttributeError):
        results["annotation effects"] = posterior.annotation_effects.to_numpy()
    with contextlib.suppress(ValueError):
        results["explained"] = posterior.explained_variance().to_numpy()
    results["network"] = posterior.network().to_numpy()
    model = posterior.model
    for column in [posterior.feature_names[0], *(model.random_effects or ())]:
        with contextlib.suppress(ValueError):  # a category's level is no column
            effect = posterior.effect(column)
            results[f"effect of {column}"] = effect[["effect", "lower", "upper"]].to_numpy()
    terms = [model.smooth, model.random_effects, model.exposure]
    results["terms"] = np.array(repr([*terms, model.background, model.background_variance]))
    return results


def new_rows(recording):
    """The rows that a recording predicted, which it holds as an array or as a frame's text."""
    X = recording.pop("X")
    return pd.read_csv(io.StringIO(X.item())) if X.ndim == 0 else X


def recorded(file, name):
    with np.load(FIXTURES / file) as arrays:
        return {k.split("/")[1]: arrays[k] for k in arrays if k.startswith(f"{name}/")}


def write_files(prefix):
    results = {}
    for name, posterior, X, options in saved_fits():
        posterior.save(path := FIXTURES / f"{prefix}_{name}.nc", **options)
        rows = X.to_csv(index=False) if isinstance(X, pd.DataFrame) else X
        found = file_results(sbmtl.load(path), X) | {"X": rows}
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
