"""What a release did, recorded so that later ones can be held to it.

    python tests/released/recording.py [surface] [fits] [files]

``surface`` and ``files`` are promises: write them only with a released commit, and only add to
them. ``fits`` is written again when a change is meant to move the results.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import sbmtl
from sbmtl import Model, priors
from sbmtl._cli.main import _parser, main
from sbmtl.datasets import paper_simulation, simulate

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLIC_MODULES = ["", ".datasets", ".plots", ".priors", ".models.distributions"]


def parameters(function):
    """Name, kind and default of each public argument."""
    return [
        [name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for name, p in inspect.signature(function).parameters.items()
        if not name.startswith("_")
    ]


def members(cls):
    """The public attributes that sbmtl's own classes give to ``cls``."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sbmtl")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def public_names():
    for suffix in PUBLIC_MODULES:
        module = importlib.import_module(f"sbmtl{suffix}")
        for name in module.__all__:
            yield f"sbmtl{suffix}.{name}", getattr(module, name)


def surface():
    """The arguments of every public name, and the choices of every flag."""
    names = {}
    for name, value in public_names():
        names[name] = parameters(value) if callable(value) else []
        for member in members(value) if inspect.isclass(value) else ():
            method = getattr(value, member, None)
            names[f"{name}.{member}"] = parameters(method) if inspect.isfunction(method) else []
    commands = next(a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    flags = {
        f"{command} {flag}".strip(): sorted(action.choices or [])
        for command, parser in [("", _parser()), *commands.choices.items()]
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }
    return {"names": names, "flags": flags}


class SizeAware(priors.Prior):
    shape: float | None = priors.learnt(0.3, low=1e-4, high=10)
    chi: float | None = priors.learnt(1.0)

    def gig(self, n_tasks, group_size):
        return -self.shape * group_size, self.chi, 0


def half_cauchy():
    from numpyro.distributions import HalfCauchy

    return priors.Custom(HalfCauchy(2.0))


def tall(**options):
    return simulate(60, 12, 3, 3, n_test=6, **options)


def wide(**options):
    return simulate(30, 60, 4, 3, r_squared=0.8, n_test=6, **options)


def mixed(truth):
    """The first task as a label, and gaps in the second."""
    Y = truth.Y.copy()
    Y[:, 0], Y[::4, 1] = Y[:, 0] > 0, np.nan
    return truth._replace(Y=Y)


def with_copy(truth):
    X = truth.X.copy()
    X[:, -1] = -2 * X[:, np.argmax(truth.active)]
    return truth._replace(X=X)


def with_constant(truth):
    return truth._replace(Y=np.column_stack([truth.Y, np.full(len(truth.Y), 7.0)]))


MIXED = {"likelihood": ["probit", "gaussian", "gaussian"], "noise": "per_task"}
GROUPS = [0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 6, 6]
SPARSE = priors.VarianceGamma()
COUNTS = np.random.default_rng(0).integers(0, 3, 60)

# name: the simulation, the model, and the options of the fit
EP_FITS = {
    "tall": (tall(), Model(SPARSE), {}),
    "wide": (wide(), Model(SPARSE, noise="per_task"), {}),
    "pooled tasks": (simulate(50, 20, 15, 4, n_test=6), Model(SPARSE, rank=2), {}),
    "rank 0": (tall(), Model(priors.Laplace(), rank=0), {}),
    "one task": (simulate(40, 8, 1, 2, n_test=6), Model(SPARSE), {}),
    "groups and covariates": (tall(), Model(SPARSE, groups=GROUPS, covariates=[9]), {}),
    "frequencies": (tall(), Model(priors.StudentT()), {"sample_weight": COUNTS}),
    "copies": (with_copy(tall()), Model(SPARSE), {}),
    "constant task": (with_constant(tall()), Model(SPARSE), {}),
    "collinear": (wide(feature_correlation=0.9), Model(SPARSE), {}),
    "correlated noise": (tall(noise_correlation=0.6), Model(SPARSE, noise="correlated"), {}),
    "chosen noise": (wide(noise_correlation=0.7), Model(SPARSE), {"choose_noise": True}),
    "chosen noise with gaps": (
        simulate(60, 200, 5, 5, noise_correlation=0.7, missing=0.2, n_test=6),
        Model(SPARSE),
        {"choose_noise": True},
    ),
    "gaps": (tall(missing=0.3), Model(SPARSE), {}),
    "labels": (tall(labels=True), Model(SPARSE, likelihood="probit"), {}),
    "wide labels": (wide(labels=True), Model(SPARSE, likelihood="probit"), {}),
    "mixed": (mixed(tall()), Model(SPARSE, **MIXED), {}),
    "fixed prior": (tall(), Model(priors.StudentT(omega=1.0, phi=0.1)), {}),
    "fixed noise and tau": (tall(), Model(SPARSE, noise_variance=0.5, tau=0.3), {}),
    "fixed task covariance": (tall(), Model(SPARSE, task_covariance=np.eye(3) + 0.5), {}),
    "fixed unequal tasks": (tall(), Model(SPARSE, task_covariance=np.diag([1, 2, 3]) + 0.5), {}),
    "ARD": (tall(), Model(priors.ARD()), {}),
    "GIG": (tall(), Model(priors.GIG()), {}),
    "group lasso": (tall(), Model(priors.GroupLasso(), groups=GROUPS), {}),
    "own prior": (tall(), Model(SizeAware(), groups=GROUPS), {}),
    "custom": (tall(), Model(half_cauchy()), {}),
}
VI_FITS = {
    "paper": (paper_simulation(60, noise=1.0, n_test=6), Model(priors.StudentT(), rank=1), {}),
    "joint, grouped": (
        tall(),
        Model(priors.Laplace(), groups=GROUPS, covariates=[9], rank=2),
        {"guide": "joint"},
    ),
    "mixed": (mixed(tall()), Model(priors.StudentT(), rank=1, **MIXED), {"guide": "joint"}),
    "wide, plain, sparse start": (
        wide(),
        Model(priors.StudentT(omega=1.0), task_covariance=np.eye(4) + 0.5, noise_variance=0.2),
        {"accelerate": False, "start": "ard"},
    ),
}
FITS = {
    **{f"ep: {name}": (sbmtl.fit_ep, *case) for name, case in EP_FITS.items()},
    **{f"vi: {name}": (sbmtl.fit_vi, *case) for name, case in VI_FITS.items()},
}


def fit_results(name, **more_options):
    fit, truth, model, options = FITS[name]
    posterior = fit(model, truth.X, truth.Y, progress=False, **options, **more_options)
    mean, std = posterior.predict(truth.X_test, return_std=True)
    names = "coef", "coef_std", "lfsr", "intercept", "noise_variance", "task_correlation"
    results = {name: getattr(posterior, name) for name in names} | {"mean": mean, "std": std}
    results |= {"n_iter": posterior.n_iter, "noise": posterior.model.noise}
    results |= {"notices": np.array(posterior.notices, str)}
    return results | ({"bound": posterior.elbo[-1]} if posterior.method == "vi" else {})


def study():
    """A table with an id, a category, gaps, a continuous target and a label."""
    truth = simulate(40, 4, 2, 2, r_squared=0.8)
    frame = pd.DataFrame(truth.X.round(3), columns=list("abcd"))
    frame.insert(0, "id", [f"s{row:02}" for row in range(40)])
    frame["site"], frame["level"] = np.resize(list("xyz"), 40), truth.Y[:, 0].round(3)
    frame["ill"] = np.where(truth.Y[:, 1] > 0, "Yes", "No")
    frame.loc[:2, "c"] = frame.loc[5:8, "level"] = -999
    return frame


def saved_fits():
    """The name, posterior, new rows and saving options of each fixture."""

    def fit(name):
        function, truth, model, options = FITS[name]
        return function(model, truth.X, truth.Y, **options), truth.X_test

    small = simulate(30, 4, 2, 2, noise_correlation=0.5, n_test=6)
    with warnings.catch_warnings(action="ignore"):
        model = Model(priors.StudentT(), noise="correlated", groups=[0, 0, 1, 2])
        sampled = sbmtl.fit_nuts(model, small.X, small.Y, chains=2, draws=10, warmup=50)
    narrow = simulate(10, 14, 2, 2, r_squared=0.9, n_test=6)
    short = sbmtl.fit_ep(Model(SPARSE), narrow.X, narrow.Y)
    yield "wide", short, narrow.X_test, {}
    yield "means_only", *fit("ep: mixed"), {"means_only": True}
    yield "correlated", *fit("ep: correlated noise"), {}
    yield "grouped_vi", *fit("vi: joint, grouped"), {}
    yield "own_prior", sbmtl.fit_ep(Model(SizeAware()), *with_constant(small)[:2]), small.X_test, {}
    yield "correlated_nuts", sampled, small.X_test, {}
    yield "means_only_nuts", sampled, small.X_test, {"means_only": True}
    yield "offsets_only", sbmtl.fit_vi(Model(SPARSE), small.X, np.ones(30)), small.X_test, {}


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
    results["description"] = np.array([repr(np.asarray(v, object).tolist()) for v in described])
    with contextlib.suppress(AttributeError):
        results["elbo"] = posterior.elbo
    with contextlib.suppress(ValueError):  # means alone have no draws
        for name, draws in posterior.to_arviz(draws=8)["posterior"].items():
            results[f"draws of {name}"] = draws.values[:, :2]
    return results


def flatten(results):
    return {f"{name}/{key}": value for name, row in results.items() for key, value in row.items()}


def recorded(file, name):
    with np.load(FIXTURES / file) as arrays:
        return {k.split("/")[1]: arrays[k] for k in arrays if k.startswith(f"{name}/")}


def write_files():
    results = {}
    for name, posterior, X, options in saved_fits():
        posterior.save(path := FIXTURES / f"format1_{name}.nc", **options)
        results[name] = file_results(sbmtl.load(path), X) | {"X": X}
    np.savez_compressed(FIXTURES / "format1.npz", **flatten(results))
    study().to_csv(FIXTURES / "study.csv", index=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(FIXTURES):
        model = "format1_command_line.nc"
        options = ["--targets=level,ill", "--id=id", "--na-values=-999", "--covariates=d"]
        main(["fit", "study.csv", "--out", model, *options, f"--report={folder}/report.html"])
        main(["predict", model, "study.csv", "--out", "format1_command_line_predict.csv"])
        main(["summary", model, "--out", "format1_command_line_summary.csv"])


if __name__ == "__main__":
    if "surface" in sys.argv:
        lines = [
            f' "{part}": {{\n'
            + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
            + "\n }"
            for part, entries in surface().items()
        ]
        (FIXTURES / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if "fits" in sys.argv:
        np.savez_compressed(FIXTURES / "fits.npz", **flatten({n: fit_results(n) for n in FITS}))
    if "files" in sys.argv:
        write_files()
