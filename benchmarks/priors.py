"""Measure the options that docs/priors.md describes.

    python benchmarks/priors.py [weights] [kernel] [methods] [predictive] [annotations] [network]

An *error* is the mean squared error of a fit's predictions against the true signal.
"""

import itertools
import sys
import warnings
from collections.abc import Callable

import jax
import numpy as np
import pandas as pd
from numpyro.infer import Predictive
from standard_errors import mean_and_error
from tables import Table

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import Simulation, simulate
from sbmtl.models.priors import BUILT_IN

type FitFunction = Callable[..., sbmtl.Posterior]
# The figures of one fit to one seed, by the headings of their columns.
type Figures = dict[str, float]

SEEDS = range(10)
APPROXIMATIONS = {"EP": sbmtl.fit_ep, "VI": sbmtl.fit_vi}

# Each column gives the hinted features this prior weight.
HINT_WEIGHTS = {"none": 1, "right": 10, "wrong": 0.1}

N_BANDS = 10
CHANNELS_PER_BAND = 20
# The weights within a band have a squared exponential kernel, with this length in channels.
KERNEL_LENGTH = 4
# The kernel is nearly singular, so this is added to its diagonal before it is factorised.
KERNEL_JITTER = 1e-9

N_ANNOTATIONS = 5
# The informative annotation also marks this proportion of the features that are not active.
FALSE_MARK_PROPORTION = 0.1

NEIGHBOR_CORRELATIONS = (0.4, 0.6, 0.8)

N_PRIOR_DRAWS = 2000
PREDICTIVE_QUANTILES = [0.05, 0.5, 0.95, 0.99]


def fit_error(model: Model, data: Simulation, fit: FitFunction = sbmtl.fit_ep) -> float:
    """Fit a model to a simulation, and give its error."""
    posterior = fit(model, data.X, data.Y, progress=False)
    return data.signal_error(posterior.predict(data.X_test))


def tabulate_means(name: str, first_column: str, rows: dict[str, list[Figures]]) -> None:
    """Save a table of means with their standard errors. Each row has the figures of every seed."""
    columns = list(next(iter(rows.values()))[0])
    table = Table(name, first_column, *columns)
    for row_name, figures_by_seed in rows.items():
        figures = pd.DataFrame(figures_by_seed)
        table.add(row_name, *(mean_and_error(figures[column]) for column in columns))


def errors_by_hint(prior: priors.Prior, seed: int) -> Figures:
    """Give the errors when the active features, and every tenth feature, get each prior weight."""
    n_features = 200
    data = simulate(50, n_features, 3, n_active=6, seed=seed)
    is_hinted = data.active | (np.arange(n_features) % 10 == 0)
    return {
        column: fit_error(Model(prior, prior_weights=np.where(is_hinted, weight, 1)), data)
        for column, weight in HINT_WEIGHTS.items()
    }


def prior_weights() -> None:
    """Compare right and wrong prior weights with none."""
    rows = {
        repr(prior): [errors_by_hint(prior, seed) for seed in SEEDS]
        for prior in (priors.VarianceGamma(), priors.Horseshoe(), priors.SpikeAndSlab())
    }
    tabulate_means("priors-weights", "Prior", rows)


def smooth_bands(kernel: np.ndarray, seed: int) -> Simulation:
    """Simulate bands of channels, of which two have weights that follow this kernel."""
    n_features = N_BANDS * CHANNELS_PER_BAND
    data = simulate(80, n_features, 3, n_active=2, group_size=CHANNELS_PER_BAND, seed=seed)
    root = np.linalg.cholesky(kernel + KERNEL_JITTER * np.eye(CHANNELS_PER_BAND))
    smooth_coef = data.coef @ np.kron(np.eye(N_BANDS), root).T
    return data._replace(Y=data.Y + data.X @ (smooth_coef - data.coef).T, coef=smooth_coef)


def known_kernel() -> None:
    """Compare a fit that is given the true covariance within each band with one that is not."""
    channels = np.arange(CHANNELS_PER_BAND)
    distances = np.subtract.outer(channels, channels)
    kernel = np.exp(-(distances**2) / (2 * KERNEL_LENGTH**2))
    covariances = {"none": None, "right": dict.fromkeys(range(N_BANDS), kernel)}

    errors_by_seed = []
    for seed in SEEDS:
        data = smooth_bands(kernel, seed)
        errors = {}
        for column, covariance in covariances.items():
            model = Model(priors.VarianceGamma(), groups=data.groups, group_covariance=covariance)
            errors[column] = fit_error(model, data)
        errors_by_seed.append(errors)
    tabulate_means("priors-kernel", "Prior", {"VarianceGamma()": errors_by_seed})


def approximations_against_nuts() -> None:
    """Compare the weights' means and standard deviations under each approximation with NUTS's.

    The distance between the means is averaged in units of NUTS's standard deviations. The ratio of
    the standard deviations is the median over the weights.
    """
    model = Model(priors.Horseshoe())
    rows = {}
    for seed in SEEDS:
        data = simulate(60, 12, 3, n_active=3, seed=seed)
        nuts = sbmtl.fit_nuts(model, data.X, data.Y, chains=2, target_accept=0.95)
        posteriors = {
            f"VI, {guide}": sbmtl.fit_vi(model, data.X, data.Y, guide=guide)
            for guide in ("paper", "joint", "groups")
        }
        posteriors["EP"] = sbmtl.fit_ep(model, data.X, data.Y)
        for name, posterior in posteriors.items():
            figures = {
                "distance of means": (np.abs(posterior.coef - nuts.coef) / nuts.coef_std).mean(),
                "ratio of standard deviations": np.median(posterior.coef_std / nuts.coef_std),
            }
            rows.setdefault(name, []).append(figures)
    tabulate_means("priors-methods", "Fit", rows)


def errors_by_annotations(fit: FitFunction, prior: priors.Prior, seed: int) -> Figures:
    """Give the errors with no annotations, with an informative one, and with only noise.

    The informative annotation marks the active features, and takes the place of one that is noise.
    """
    n_features = 400
    data = simulate(80, n_features, 4, n_active=12, seed=seed)
    rng = np.random.default_rng([seed, 1])
    useless = rng.normal(size=(n_features, N_ANNOTATIONS))
    is_marked = data.active | (rng.random(n_features) < FALSE_MARK_PROPORTION)
    informative = np.column_stack([is_marked, useless[:, 1:]])
    choices = {"none": None, "informative": informative, "useless": useless}
    return {
        column: fit_error(Model(prior, annotations=annotations), data, fit)
        for column, annotations in choices.items()
    }


def annotated_features() -> None:
    """Compare informative and useless annotations with none."""
    rows = {
        f"{method}, {prior!r}": [errors_by_annotations(fit, prior, seed) for seed in SEEDS]
        for method, fit in APPROXIMATIONS.items()
        for prior in (priors.VarianceGamma(), priors.SpikeAndSlab())
    }
    tabulate_means("priors-annotations", "Fit", rows)


def simulate_chain(
    n_rows: int,
    correlation: float,
    seed: int,
    n_features: int = 300,
    n_active: int = 200,
    n_tasks: int = 10,
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate X and Y, where each task's weights are directly linked only to its neighbours'."""
    rng = np.random.default_rng(seed)
    tasks = np.arange(n_tasks)
    task_covariance = correlation ** np.abs(np.subtract.outer(tasks, tasks))
    weights = rng.multivariate_normal(np.zeros(n_tasks), task_covariance, n_features)
    weights[n_active:] = 0
    X = rng.normal(size=(n_rows, n_features))
    # The signal has twice the standard deviation of the noise.
    signal = 2 * X @ weights / np.sqrt(n_active)
    return X, signal + rng.normal(size=(n_rows, n_tasks))


def score_links(posterior: sbmtl.Posterior) -> Figures:
    """Give the proportion of a chain's links that are found, and of found links that are false."""
    is_linked = np.triu(posterior.network() != 0, 1)
    links_of_chain = np.diag(is_linked, 1)
    n_found = is_linked.sum()
    n_false = n_found - links_of_chain.sum()
    return {"true links found": links_of_chain.mean(), "false links": n_false / max(n_found, 1)}


def network_of_tasks() -> None:
    """Check the links that the graphical lasso finds in a chain of tasks."""
    model = Model(priors.VarianceGamma(), task_covariance=priors.GraphicalLasso())
    rows = {}
    for correlation, seed in itertools.product(NEIGHBOR_CORRELATIONS, SEEDS):
        X, Y = simulate_chain(600, correlation, seed)
        for method, fit in APPROXIMATIONS.items():
            figures = score_links(fit(model, X, Y))
            rows.setdefault(f"{method}, correlation {correlation}", []).append(figures)
    tabulate_means("priors-network", "Fit", rows)


def prior_predictive_spread() -> None:
    """Tabulate quantiles of the standard deviation of a target that each prior simulates."""
    X = simulate(60, 12, 3, n_active=3).X
    table = Table("priors-predictive", "Prior", *map(str, PREDICTIVE_QUANTILES))
    for family in BUILT_IN.values():
        if family is priors.ARD:  # It is improper, and so has no draws.
            continue
        with jax.enable_x64(True):
            predictive = Predictive(Model(family()), num_samples=N_PRIOR_DRAWS)
            draws = predictive(jax.random.key(0), X, n_tasks=3)
        target_stds = pd.Series(np.asarray(draws["Y"]).std(1).ravel())
        table.add(family.__name__, *target_stds.quantile(PREDICTIVE_QUANTILES).round(1))


PARTS = {
    "weights": prior_weights,
    "kernel": known_kernel,
    "methods": approximations_against_nuts,
    "predictive": prior_predictive_spread,
    "annotations": annotated_features,
    "network": network_of_tasks,
}

if __name__ == "__main__":
    warnings.simplefilter("once")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
