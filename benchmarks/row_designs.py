"""Simulate rows that are unequal or dependent, and rows that only look so.

Each design takes a random generator. Its features and its errors have a variance of about 1, and
are unrelated to each other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

N_TASKS = 4


class Design(NamedTuple):
    """These are some rows, before any feature is given an effect."""

    features: np.ndarray
    errors: np.ndarray
    other_columns: dict[str, np.ndarray] = {}  # noqa: RUF012
    options: dict[str, Any] = {}  # noqa: RUF012
    sample_weight: np.ndarray | None = None

    @property
    def X(self) -> pd.DataFrame:
        return pd.DataFrame(self.features).add_prefix("x").assign(**self.other_columns)

    def targets(self, predictor: np.ndarray, likelihood: str, rng: np.random.Generator) -> Any:
        latent = predictor + self.errors
        if likelihood == "gaussian":
            return latent
        if likelihood == "probit":
            return latent > 0
        return rng.poisson(np.exp(1 + 0.5 * latent.clip(-8, 8)))


def independent(
    rng: np.random.Generator, n_rows: int = 300, n_features: int = 30, n_tasks: int = N_TASKS
) -> Design:
    """Make independent rows, in which neighbouring features have a correlation of 0.5."""
    features = autoregressive(rng, n_features, n_rows, 0.5).T
    return Design(features, rng.normal(size=(n_rows, n_tasks)))


def autoregressive(rng: np.random.Generator, length: int, count: int, rho: float) -> np.ndarray:
    innovations = rng.normal(size=(length, count))
    innovations[1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], innovations, axis=0)


def series(
    rng: np.random.Generator, rho: float = 0.9, n_features: int = 30, n_tasks: int = N_TASKS
) -> Design:
    return Design(autoregressive(rng, 500, n_features, rho), autoregressive(rng, 500, n_tasks, rho))


def one_series_among_the_tasks(rng: np.random.Generator) -> Design:
    design = series(rng, n_tasks=8)
    design.errors[:, 1:] = rng.normal(size=(len(design.errors), 7))
    return design


def random_walks(rng: np.random.Generator) -> Design:
    walks = rng.normal(size=(400, 20 + N_TASKS)).cumsum(0)
    walks = (walks - walks.mean(0)) / walks.std(0)
    return Design(walks[:, N_TASKS:], walks[:, :N_TASKS])


def unequal_sizes(rng: np.random.Generator) -> Design:
    sizes = rng.lognormal(-0.5, 0.7, (300, 1))
    return Design(sizes * rng.normal(size=(300, 100)), sizes * rng.normal(size=(300, N_TASKS)))


def survey_weights(rng: np.random.Generator) -> Design:
    return independent(rng, 2000, 50)._replace(sample_weight=rng.lognormal(size=2000))


def clusters(rng: np.random.Generator, is_shuffled: bool = False, n_clusters: int = 60) -> Design:
    """Make clusters that nobody declares. They hold 80% of the features' variance."""
    cluster = np.arange(600) * n_clusters // 600
    if is_shuffled:
        rng.shuffle(cluster)
    shared, own = rng.normal(size=(2, 600, 30 + N_TASKS))
    features = 0.8**0.5 * shared[cluster, N_TASKS:] + 0.2**0.5 * own[:, N_TASKS:]
    return Design(features, (shared[cluster] + own)[:, :N_TASKS] / 2**0.5)


def spatial_fields(rng: np.random.Generator, has_coordinates: bool = True) -> Design:
    places = rng.uniform(0, 4, (400, 2))
    kernel = np.exp(-np.linalg.norm(places[:, None] - places, axis=2))
    fields = np.linalg.cholesky(kernel) @ rng.normal(size=(400, 12 + N_TASKS))
    errors = 0.8 * fields[:, :N_TASKS] + 0.6 * rng.normal(size=(400, N_TASKS))
    if not has_coordinates:
        return Design(fields[:, N_TASKS:], errors)
    coordinates = {"east": places[:, 0], "north": places[:, 1]}
    return Design(fields[:, N_TASKS:], errors, coordinates, {"covariates": list(coordinates)})


def subjects_own_slopes(rng: np.random.Generator) -> Design:
    """Give each subject a slope on each of the first five features. The slopes average zero."""
    subject = np.repeat(np.arange(30), 20)
    features = rng.normal(size=(len(subject), 10))
    slopes = 0.35 * rng.normal(size=(30, 5, N_TASKS))
    errors = np.einsum("nj,njp->np", features[:, :5], slopes[subject])
    errors += 0.4 * rng.normal(size=(30, N_TASKS))[subject] + 0.5 * rng.normal(size=errors.shape)
    return Design(features, errors, {"subject": subject}, {"random_effects": "subject"})


DEPENDENT: dict[str, Callable[[np.random.Generator], Design]] = {
    "Series, autocorrelation 0.9": series,
    "Series, autocorrelation 0.6": functools.partial(series, rho=0.6),
    "Series, one task": functools.partial(series, n_tasks=1),
    "Series, 300 features": functools.partial(series, n_features=300),
    "One series among eight tasks": one_series_among_the_tasks,
    "Random walks": random_walks,
    "Rows of unequal size": unequal_sizes,
    "Survey weights": survey_weights,
    "Clusters in file order": clusters,
    "Clusters, shuffled": functools.partial(clusters, is_shuffled=True),
    "Twelve clusters, shuffled": functools.partial(clusters, is_shuffled=True, n_clusters=12),
    "Spatial fields, with coordinates": spatial_fields,
    "Spatial fields, without": functools.partial(spatial_fields, has_coordinates=False),
    "Subjects' own slopes": subjects_own_slopes,
}
