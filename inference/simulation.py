"""This module simulates from a model's prior, on the user's features and without any targets.

A prior is a prior of standardised data. So the features are standardised here, and the targets are
simulated on the standardised scale. A fit of ``Study.model`` then has exactly the simulated prior.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..models._arrays import Array
from ..models._model import TERM_OPTIONS, Model, has_terms, likelihoods_of, named_likelihoods
from ..models.likelihoods import Likelihood
from ..models.priors import family_of
from .checks import check_count, listed
from .choose_terms.reading import read_source
from .data.prestandardized import PrestandardizedModel
from .data.problem import Problem, make_problem
from .data.source import with_data_order
from .data.statistics import Statistics
from .data.tables import Table, dense_floats, feature_table
from .numerics.backend import JAX

# With fewer classes than this, a categorical target would be a label.
_MIN_CLASSES = 3
# A data set is drawn again if a target is larger than this, as no real standardised one would be.
MAX_TARGET = 1e6
# Simulation gives up if it draws this many data sets in a row that cannot be fitted.
_MAX_ATTEMPTS = 20_000
# JAX takes seeds below this.
_SEED_LIMIT = 2**31


class Study(NamedTuple):
    """This is a model together with the features on which to simulate from it."""

    model: Model  # with its groups and covariates given by feature, and its noise settled
    X: np.ndarray | pd.DataFrame  # encoded and standardised; a frame if the user's had names
    problem: Problem  # of these two, with stand-in targets, on which its prior does not depend


class Simulation(NamedTuple):
    """This is one simulated data set."""

    weights: np.ndarray  # the true W, P×D
    Y: np.ndarray  # with a column for each target; a categorical one holds the number of its class
    n_attempts: int  # the number of data sets that were drawn to get this one


# Setting up.


def _check_arguments(model: Model, X: Table, n_tasks: int) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as Model(priors.StudentT()); got {model!r}.")
    check_count("n_tasks", n_tasks)
    if isinstance(X, Statistics) or hasattr(X, "to_delayed"):
        raise TypeError("Simulating targets needs the rows of X in memory. Pass a sample of them.")
    table = feature_table(X)
    if np.asarray(pd.isna(table.data if sparse.issparse(table) else table)).any():
        raise ValueError(
            "Simulating targets needs every value of X. Drop or fill the missing ones."
        )
    if family_of(model.prior) == "improper":
        raise ValueError("ARD is improper, so it has no prior draws. Use priors.StudentT().")
    if has_terms(model):
        raise ValueError(
            f"A model with {TERM_OPTIONS} cannot be simulated, as a fit makes their columns from "
            "the data. Leave them out, or put such columns in X as a group."
        )


def _tasks_by_target(model: Model, n_tasks: int) -> list[tuple[Likelihood, int]]:
    """Pair each target's likelihood with its number of tasks.

    The tasks that the other targets leave are divided equally among the categorical ones.
    """
    declared = [likelihood for _, likelihood in named_likelihoods(model)]
    n_categorical = sum(likelihood._is_multinomial for likelihood in declared)
    if not n_categorical:
        return [(likelihood, 1) for likelihood in likelihoods_of(model, n_tasks)]
    n_classes, remainder = divmod(n_tasks - len(declared) + n_categorical, n_categorical)
    if n_classes < _MIN_CLASSES or remainder:
        raise ValueError(
            f"n_tasks counts each class as a task, and {n_tasks} does not give every categorical "
            f"target the same number of classes, of at least {_MIN_CLASSES}."
        )
    return [(likelihood, n_classes if likelihood._is_multinomial else 1) for likelihood in declared]


def _with_numbered_levels(likelihood: Any) -> Likelihood:
    """Replace an ordinal target's levels by their numbers, which are what is simulated."""
    if likelihood._read_as != "ordinal":
        return likelihood
    return likelihood._with_levels(tuple(likelihood._level_numbers))


def _stand_in_target(likelihood: Any, n_tasks: int, n_rows: int) -> np.ndarray:
    """Make a target that this likelihood allows, and that shows all of its levels, (N,)."""
    if likelihood._read_as == "ordinal":
        return np.resize(likelihood.levels, n_rows)
    if likelihood._read_as != "numbers":
        return np.resize(np.arange(max(n_tasks, 2), dtype=float), n_rows)
    starts = [allowed.to_free(allowed.start) for allowed in likelihood._ranges().values()]
    rng = np.random.default_rng(0)
    f, residual = rng.normal(size=(2, n_rows))
    completed = likelihood._with_free_parameters(np.array(starts))
    return np.asarray(completed._simulate(rng, f + 1, residual, np.ones(n_rows)), float)


def _problem_of(model: Model, X: Table, Y: np.ndarray) -> Problem:
    return make_problem(model, read_source(model, X, Y, hints=False))


def make_study(model: Model, X: Table, n_tasks: int) -> Study:
    """Encode and standardise the features as a fit would, and restate the model for them."""
    _check_arguments(model, X, n_tasks)
    model = with_data_order(model, X, None)
    n_rows = feature_table(X).shape[0]
    targets = [
        (_with_numbered_levels(likelihood), count)
        for likelihood, count in _tasks_by_target(model, n_tasks)
    ]
    if any(likelihood._read_as == "ordinal" for likelihood, _ in targets):
        model = dataclasses.replace(model, likelihood=[likelihood for likelihood, _ in targets])
    Y = np.column_stack([_stand_in_target(*target, n_rows) for target in targets])

    as_given = _problem_of(model, X, Y)
    preprocessing = as_given.preprocessing
    encoding = preprocessing.encoding
    if as_given.n_tasks < n_tasks:
        constant = np.delete(encoding.tasks, preprocessing.fitted).tolist()
        raise ValueError(
            f"Simulated targets would be constant in {listed(constant)}. They are on the "
            "standardised scale, so give any limits of a likelihood on that scale too."
        )
    features = dense_floats(encoding.encode_features(X))
    standardized: Any = (features - preprocessing.x_mean) * preprocessing.x_factor
    if encoding.columns_named:
        standardized = pd.DataFrame(standardized, columns=encoding.features)
    restated = PrestandardizedModel.of(as_given.declared)
    return Study(restated, standardized, _problem_of(restated, standardized, Y))


# Drawing.


def seeded_draws[T](draw: Callable[[], T], rng: np.random.Generator) -> Iterator[T]:
    """Compile some NumPyro statements once, and yield their result for one seed after another."""
    import jax
    from numpyro import handlers

    compiled = jax.jit(lambda seed: handlers.seed(draw, jax.random.key(seed))())
    while True:
        with JAX.float64():
            result = jax.device_get(compiled(rng.integers(_SEED_LIMIT)))
        yield result


def _can_be_fitted(targets: np.ndarray) -> bool:
    """Say whether a fit would learn weights for every task of these encoded targets, N×P."""
    return bool((np.abs(targets) <= MAX_TARGET).all() and np.ptp(targets, axis=0).all())


def _next_that_can_be_fitted(
    draws: Iterator[tuple[Any, Any]],
) -> tuple[np.ndarray, np.ndarray, int]:
    """Give the next weights and targets that can be fitted, and the number of draws it took."""
    for n_attempts in range(1, _MAX_ATTEMPTS + 1):
        weights, targets = next(draws)
        if _can_be_fitted(targets):
            return weights, targets, n_attempts
    raise ValueError(
        f"Each of {_MAX_ATTEMPTS:,} data sets drawn from the prior had a target that was constant, "
        f"or larger than {MAX_TARGET:g}. The wide prior of the intercepts often makes a label "
        "constant, so simulate fewer labels. To see how large the weights are, use check_prior."
    )


def simulations(study: Study, rng: np.random.Generator) -> Iterator[Simulation]:
    """Yield data sets from the whole prior, hyperparameters included.

    A data set that cannot be fitted is passed over. That choice depends on Y alone, so the true
    weights are still a draw from their posterior given Y.
    """
    import jax.numpy as jnp
    from numpyro import handlers

    from ..models._program import sample_targets  # loads JAX

    preprocessing = study.problem.preprocessing
    # The problem's own likelihoods are of working targets, such as the logarithm of a log-normal.
    hierarchy = dataclasses.replace(study.problem.hierarchy, likelihoods=preprocessing.likelihoods)
    features = preprocessing.model_features(np.asarray(study.X))

    def draw() -> tuple[Array, Array]:
        with handlers.trace() as sites:
            targets = sample_targets(hierarchy, features, Y=None, sample_weight=None)
        weights = sites["W"]["value"][:, hierarchy.layout.column_order]
        return jnp.column_stack([weights, sites["mu"]["value"]]), targets.astype(float)

    draws = seeded_draws(draw, rng)
    while True:
        internal_weights, targets, n_attempts = _next_that_can_be_fitted(draws)
        columns = [
            targets[:, tasks.start] if len(tasks) == 1 else targets[:, tasks].argmax(1)
            for tasks in preprocessing.encoding.tasks_of_target
        ]
        weights, _ = preprocessing.user_weights(internal_weights)
        yield Simulation(weights, np.column_stack(columns).astype(float), n_attempts)
