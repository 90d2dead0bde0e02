"""This module has the work that ``features.py`` times: one use of each of the package's features.

A workload takes a shape and makes its data. It returns the call to time, with that of a peer if
one exists. It uses only public names, so that it can also run under an earlier release.
"""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from problems import log_loss, real_splits, relative_signal_error, scaled_error
from scipy import sparse
from scipy.special import expit

import sbmtl
from sbmtl import SparseMultiTaskClassifier as Classifier
from sbmtl import SparseMultiTaskRegressor as Regressor

N_ACTIVE = 6
N_FOLDS = 5
ROWS_PER_SUBJECT = 5


class Shape(NamedTuple):
    n_rows: int
    n_features: int
    n_tasks: int

    def __str__(self) -> str:
        return "×".join(f"{size:,}" for size in self)


class Work(NamedTuple):
    run: Callable[[], Any]
    # This turns the result of ``run`` into a figure of quality, to show that speed has cost none.
    score: Callable[[Any], float] | None = None
    peer_name: str = ""
    run_peer: Callable[[], Any] | None = None
    # This counts the effective draws in the result of ``run``, if that comes from a sampler.
    count_draws: Callable[[Any], float] | None = None


type Workload = Callable[[Shape], Work]


def simulated(shape: Shape, **options: Any) -> Any:
    """Simulate correlated features, and tasks that share some of their noise."""
    options = {"feature_correlation": 0.5, "noise_correlation": 0.3, "seed": 7, **options}
    return sbmtl.datasets.simulate(*shape, min(N_ACTIVE, shape.n_features // 3), **options)


def targets_of(likelihood: str, data: Any) -> np.ndarray:
    """Turn a simulation's normal targets into those of this likelihood."""
    rng = np.random.default_rng(0)
    Y = data.Y
    rates = np.exp(0.5 + Y / 2)
    match likelihood:
        case "student_t":
            return Y + rng.standard_t(2, Y.shape) / 2
        case "lognormal":
            return rates
        case "poisson":
            return rng.poisson(np.exp(0.5 + data.X @ data.coef.T / 2))
        case "negative_binomial":
            return rng.poisson(rates)
        case "zero_inflated":
            return rng.poisson(3 * rates) * (rng.random(Y.shape) > 0.3)
        case "binomial":
            return rng.binomial(10, expit(data.X @ data.coef.T))
        case "probit":
            return (Y > 0.5).astype(float)
        case "ordinal":
            return np.digitize(Y, [-1, 0, 1.5])
        case "categorical":
            return Y.argmax(1)
        case "censored":
            return Y.clip(-1)
    return Y


def _error_of_weights(data: Any) -> Callable[[Any], float]:
    """Score a fit by the sine² of the angle between its fitted values and the true ones."""

    def score(estimator: Any) -> float:
        truth = (data.X_test @ data.coef.T).ravel()
        coef = estimator.posterior_.coef[:, : data.coef.shape[1]]
        return 1 - np.corrcoef((data.X_test @ coef.T).ravel(), truth)[0, 1] ** 2

    return score


# --- Peers. Each is tuned as its users would tune it. ---


def lasso(X: Any, Y: np.ndarray) -> Any:
    from sklearn.linear_model import MultiTaskLassoCV

    return MultiTaskLassoCV(cv=N_FOLDS).fit(X, Y)


def logistic(X: np.ndarray, Y: np.ndarray) -> list[Any]:
    """Cross-validate a logistic regression for each label that has enough of both values."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.preprocessing import scale

    X = scale(X)
    options = {"cv": N_FOLDS, "scoring": "neg_log_loss"}
    columns = [y for y in np.atleast_2d(Y.T) if np.bincount(y.astype(int)).min() >= N_FOLDS]
    return [LogisticRegressionCV(**options).fit(X, y) for y in columns]


def poisson_ridge(X: np.ndarray, Y: np.ndarray) -> list[Any]:
    from sklearn.linear_model import PoissonRegressor
    from sklearn.model_selection import GridSearchCV

    grid = {"alpha": np.logspace(-3, 1, 5)}
    return [GridSearchCV(PoissonRegressor(), grid, cv=N_FOLDS).fit(X, y) for y in Y.T]


def huber_ridge(X: np.ndarray, Y: np.ndarray) -> list[Any]:
    from sklearn.linear_model import HuberRegressor
    from sklearn.model_selection import GridSearchCV

    grid = {"alpha": np.logspace(-1, 3, 5)}
    return [GridSearchCV(HuberRegressor(), grid, cv=N_FOLDS).fit(X, y) for y in Y.T]


def mixed_models(X: np.ndarray, Y: np.ndarray, subjects: np.ndarray) -> list[Any]:
    from statsmodels.regression.mixed_linear_model import MixedLM

    design = np.column_stack([X, np.ones(len(X))])
    return [MixedLM(y, design, subjects).fit() for y in Y.T]


def boosted_trees(X: np.ndarray, Y: np.ndarray) -> list[Any]:
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.model_selection import GridSearchCV

    grid = {"max_leaf_nodes": [4, 12, 31]}
    return [GridSearchCV(HistGradientBoostingRegressor(), grid, cv=N_FOLDS).fit(X, y) for y in Y.T]


_PEERS_BY_LIKELIHOOD = {
    "gaussian": ("MultiTaskLassoCV", lasso),
    "student_t": ("HuberRegressor, tuned", huber_ridge),
    "poisson": ("PoissonRegressor, tuned", poisson_ridge),
    "negative_binomial": ("PoissonRegressor, tuned", poisson_ridge),
    "probit": ("LogisticRegressionCV", logistic),
    "categorical": ("LogisticRegressionCV", logistic),
}


# --- Fits ---


def _estimator(likelihood: str, **options: Any) -> Any:
    if likelihood in ("probit", "categorical"):
        return Classifier(**options)
    if likelihood == "censored":
        return Regressor(likelihood=sbmtl.likelihoods.Censored(lower=-1), **options)
    if likelihood == "binomial":
        return Regressor(likelihood=sbmtl.likelihoods.Binomial(trials=10), **options)
    return Regressor(likelihood=likelihood, **options)


def fit(shape: Shape, likelihood: str = "gaussian", **options: Any) -> Work:
    """Fit a likelihood, with these options of the estimator."""
    data = simulated(shape)
    Y = targets_of(likelihood, data)
    score = None if likelihood == "categorical" else _error_of_weights(data)
    work = Work(lambda: _estimator(likelihood, **options).fit(data.X, Y), score)
    if options or likelihood not in _PEERS_BY_LIKELIHOOD:
        return work
    name, peer = _PEERS_BY_LIKELIHOOD[likelihood]
    return work._replace(peer_name=name, run_peer=lambda: peer(data.X, Y))


def fit_groups(shape: Shape) -> Work:
    data = simulated(shape, group_size=3)
    return Work(lambda: Regressor(groups=data.groups).fit(data.X, data.Y), _error_of_weights(data))


def fit_missing_targets(shape: Shape) -> Work:
    data = simulated(shape, missing=0.3)
    return Work(lambda: Regressor().fit(data.X, data.Y), _error_of_weights(data))


def fit_missing_features(shape: Shape) -> Work:
    data = simulated(shape)
    X = np.where(np.random.default_rng(0).random(data.X.shape) < 0.1, np.nan, data.X)
    return Work(lambda: Regressor(impute=True).fit(X, data.Y), _error_of_weights(data))


def fit_sparse_features(shape: Shape) -> Work:
    data = simulated(shape)
    X = sparse.csr_array(data.X * (data.X > 1.5))
    return Work(lambda: Regressor().fit(X, data.Y))


def fit_weighted_rows(shape: Shape) -> Work:
    data = simulated(shape)
    weights = np.random.default_rng(0).lognormal(0, 0.5, shape.n_rows)
    return Work(lambda: Regressor().fit(data.X, data.Y, weights), _error_of_weights(data))


def fit_subjects(shape: Shape, likelihood: str = "gaussian") -> Work:
    data = simulated(shape)
    subjects = np.arange(shape.n_rows) // ROWS_PER_SUBJECT
    effects = np.random.default_rng(1).normal(0, 0.7, (subjects[-1] + 1, shape.n_tasks))
    Y = targets_of(likelihood, data._replace(Y=data.Y + effects[subjects]))
    X = pd.DataFrame(data.X).add_prefix("x").assign(subject=[f"s{each}" for each in subjects])
    estimator = _estimator(likelihood, random_effects=["subject"])
    work = Work(lambda: estimator.fit(X, Y), _error_of_weights(data))
    if likelihood != "gaussian":
        return work
    return work._replace(peer_name="MixedLM", run_peer=lambda: mixed_models(data.X, Y, subjects))


def fit_curves(shape: Shape) -> Work:
    data = simulated(shape)

    def curved(X: np.ndarray) -> np.ndarray:
        return X @ data.coef.T + (np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2])[:, None]

    Y = data.Y - data.X @ data.coef.T + curved(data.X)
    return Work(
        lambda: Regressor(smooth=True).fit(data.X, Y),
        lambda fitted: relative_signal_error(fitted.predict(data.X_test), curved(data.X_test)),
        "Boosted trees, tuned",
        lambda: boosted_trees(data.X, Y),
    )


def fit_time_series(shape: Shape) -> Work:
    data = simulated(shape)
    time = np.linspace(0, 1, shape.n_rows)
    X = pd.DataFrame(data.X).add_prefix("x").assign(time=time)
    Y = data.Y + np.sin(np.outer(time, 10 + np.arange(shape.n_tasks)))
    return Work(lambda: Regressor(dependence=["time"]).fit(X, Y), _error_of_weights(data))


def sample(shape: Shape, likelihood: str = "gaussian") -> Work:
    """Run the Gibbs sampler with its defaults, which stop when the chains agree."""
    is_active = simulated(shape).coef.any(0)

    def count_draws(estimator: Any) -> float:
        """Give the median effective sample size of the weights of the active features."""
        from arviz_stats.base import array_stats

        draws = estimator.posterior_.to_arviz()["posterior"]["W"].to_numpy()[..., is_active]
        return np.median(array_stats.ess(draws, chain_axis=0, draw_axis=1))

    return fit(shape, likelihood, method="gibbs")._replace(count_draws=count_draws)


def fit_real_data(name: str, **options: Any) -> Work:
    split = next(real_splits(name))
    if name == "mice_hs":
        return Work(
            lambda: Regressor().fit(split.X, split.Y),
            lambda fitted: scaled_error(split, fitted.predict(split.X_test)),
        )
    return Work(
        lambda: Classifier(**options).fit(split.X, split.Y),
        lambda fitted: log_loss(split, fitted.posterior_.predict(split.X_test)),
        "" if options else "LogisticRegressionCV",
        None if options else lambda: logistic(split.X, split.Y),
    )


# --- Uses of a fitted model ---


def use(action: Callable[[Any, Any], Any], likelihood: str = "gaussian") -> Workload:
    """Make the workload that applies an action to a fitted posterior and its simulation."""

    def workload(shape: Shape) -> Work:
        data = simulated(shape, n_test=10 * shape.n_rows)
        Y = targets_of(likelihood, data)
        Y_test = targets_of(likelihood, data._replace(X=data.X_test, Y=data.Y_test))
        posterior = _estimator(likelihood).fit(data.X, Y).posterior_
        return Work(lambda: action(posterior, data._replace(Y=Y, Y_test=Y_test)))

    return workload


def _predict_given(posterior: Any, data: Any) -> Any:
    is_hidden = np.arange(data.Y.shape[1]) % 2 == 0
    return posterior.predict(data.X_test, given=np.where(is_hidden, np.nan, data.Y_test))


def _save_and_load(posterior: Any, data: Any) -> Any:
    posterior.save("model.nc")
    return sbmtl.load("model.nc")


def _draw_plots(posterior: Any, data: Any) -> None:
    import matplotlib.pyplot as plt

    for plot in ["plot_gamma", "plot_weights", "plot_hinton", "plot_task_correlation"]:
        getattr(sbmtl.plots, plot)(posterior)
        plt.savefig("plot.png")
        plt.close("all")


def _write_report(posterior: Any, data: Any) -> None:
    n_rows = len(data.X)
    sbmtl.write_report(posterior, "report.html", data.X_test[:n_rows], data.Y_test[:n_rows])


# --- The command line ---


def _sbmtl(arguments: str) -> None:
    program = "import sys; from sbmtl._cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, *arguments.split()]
    subprocess.run(command, check=True, capture_output=True)


def command(arguments: str) -> Workload:
    """Make the workload that runs a command beside data.csv and the model.nc of that file."""

    def workload(shape: Shape) -> Work:
        data = simulated(shape)
        tables = [pd.DataFrame(data.X).add_prefix("x"), pd.DataFrame(data.Y).add_prefix("y")]
        pd.concat(tables, axis=1).round(4).to_csv("data.csv", index=False)
        if arguments.split()[1] == "model.nc":
            _sbmtl("fit data.csv --targets y* --out model.nc")
        return Work(lambda: _sbmtl(arguments))

    return workload


def _fit_with(likelihood: str = "gaussian", **options: Any) -> Workload:
    return functools.partial(fit, likelihood=likelihood, **options)


_LIKELIHOODS = [
    *("gaussian", "student_t", "lognormal", "censored", "poisson", "negative_binomial"),
    *("zero_inflated", "binomial", "probit", "ordinal", "categorical"),
]

# Each of these is timed at every shape.
FEATURES: dict[str, Workload] = {
    **{likelihood: _fit_with(likelihood) for likelihood in _LIKELIHOODS},
    "groups": fit_groups,
    "missing targets": fit_missing_targets,
    "missing features": fit_missing_features,
    "sparse features": fit_sparse_features,
    "weights": fit_weighted_rows,
    "covariates": _fit_with(covariates=[0, 1]),
    "random effects": fit_subjects,
    "smooth": fit_curves,
    "dependence": fit_time_series,
    "interactions": _fit_with(interactions=[(0, 1), (2, 3)]),
    "VI": _fit_with(method="vi"),
    "VI, labels": _fit_with("probit", method="vi"),
    "Gibbs": sample,
    "predict": use(lambda posterior, data: posterior.predict(data.X_test)),
    "predict labels": use(lambda posterior, data: posterior.predict(data.X_test), "probit"),
    "intervals": use(lambda posterior, data: posterior.predict_interval(data.X_test)),
    "intervals of counts": use(
        lambda posterior, data: posterior.predict_interval(data.X_test), "negative_binomial"
    ),
    "given": use(_predict_given),
    "given labels": use(_predict_given, "probit"),
    "transfer": use(lambda posterior, data: posterior.transfer(data.X[:30], data.Y[:30, 0])),
    "summary": use(lambda posterior, data: (posterior.summary(), posterior.signals())),
    "to_arviz": use(lambda posterior, data: posterior.to_arviz(data.X, data.Y)),
    "save and load": use(_save_and_load),
    "plots": use(_draw_plots),
    "report": use(_write_report),
    "sbmtl fit": command("fit data.csv --targets y* --out model.nc"),
    "sbmtl predict": command("predict model.nc data.csv --out predictions.csv"),
    "sbmtl cv": command("cv data.csv --targets y*"),
}


def _real(name: str, **options: Any) -> tuple[Workload, None]:
    return lambda shape: fit_real_data(name, **options), None


# Each of these is timed at its own shape, or on real data.
DEMANDING: dict[str, tuple[Workload, Shape | None]] = {
    **{name: _real(name) for name in ["emotions", "scene", "yeast", "enron", "corel5k"]},
    "delicious": _real("delicious"),
    "mice_hs": _real("mice_hs"),
    "Counts": (_fit_with("negative_binomial"), Shape(400, 60, 80)),
    "Student-t": (_fit_with("student_t"), Shape(1200, 80, 15)),
    "Subjects, counts": (
        functools.partial(fit_subjects, likelihood="negative_binomial"),
        Shape(2000, 20, 6),
    ),
    "Subjects, labels": (functools.partial(fit_subjects, likelihood="probit"), Shape(4000, 20, 6)),
    "Gibbs, wide": (sample, Shape(200, 300, 8)),
    "Gibbs, labels": (functools.partial(sample, likelihood="probit"), Shape(200, 60, 5)),
    "Wide": (fit, Shape(1500, 2500, 10)),
    "Very wide": (fit, Shape(450, 6000, 15)),
    "Tiny": (fit, Shape(70, 15, 3)),
    "sbmtl fit --report": (
        command("fit data.csv --targets y* --out model.nc --report report.html"),
        Shape(1500, 60, 8),
    ),
    "VI, enron": _real("enron", method="vi"),
    "VI, corel5k": _real("corel5k", method="vi"),
}
