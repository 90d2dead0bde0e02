"""This module gives what a genetic study reports: heritability, genetic correlation and scores.

A row's *genetic value* is what all the features but the covariates add to its linear predictor.
"""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ...models._arrays import correlation_of
from ..checks import check_choice, check_probability
from ..data.blocks import Blocks, column_blocks
from ..data.tables import Table, as_floats
from .fit import SOURCES, Fit, GeneticVariance

_GENETIC_SOURCES = [SOURCES.index("selected"), SOURCES.index("background")]
# This keeps a variance of zero from being divided by.
_TINY = 1e-12


def _genetic_variance(fit: Fit) -> GeneticVariance:
    if fit.selection.genetic is None:
        raise ValueError(
            "This model was saved by an earlier release, or has no task. Fit it again."
        )
    return fit.selection.genetic


def _interval(
    low: np.ndarray, high: np.ndarray, std: np.ndarray, level: float, lowest: float
) -> dict[str, np.ndarray]:
    """Widen the range from ``low`` to ``high`` by a normal interval, and cut it at 1."""
    check_probability("level", level, 0.95)
    half_width = ndtri((1 + level) / 2) * std
    lower, upper = np.clip([low - half_width, high + half_width], lowest, 1)
    return {"lower": lower, "upper": upper}


def heritability_table(fit: Fit, level: float) -> pd.DataFrame:
    """Tabulate the genetic proportion of the variance that the covariates leave.

    The fit's estimate borrows from the other tasks, which can pull a low heritability up. The one
    in ``GeneticVariance`` does not, but it is too low if there are many effects of middle size. The
    interval is therefore laid around both.
    """
    genetic = _genetic_variance(fit)
    preprocessing = fit.preprocessing
    explained = fit.selection.explained
    assert explained is not None
    total = explained[:, SOURCES.index("covariates") + 1 :].sum(1)
    estimate = explained[:, _GENETIC_SOURCES].sum(1) / total
    second_estimate = genetic.covariance.diagonal() / total
    low, high = np.sort([estimate, second_estimate], axis=0)
    # A measurement's total variance is known, but a label's grows with its genetic variance.
    has_noise = preprocessing.likelihoods.has_noise[preprocessing.fitted]
    std = genetic.std / total * np.where(has_noise, 1, 1 - estimate)
    columns = {"estimate": estimate, **_interval(low, high, std, level, lowest=0)}
    return pd.DataFrame(
        {name: preprocessing.all_tasks(values) for name, values in columns.items()},
        pd.Index(preprocessing.encoding.tasks, name="task"),
    )


def genetic_correlation_table(fit: Fit, by: str, level: float) -> pd.DataFrame:
    """Tabulate the correlations r of the genetic values, as a matrix or by pair with intervals.

    If the tasks themselves have the correlation ρ, and their genetic variances have the
    coefficients of variation c₁ and c₂, then r has about the variance
    (c₁² + c₂²)((1 − rρ)² + (r − ρ)²)/4, after Visscher and others (2014). Strong effects keep the
    second bracket from falling below 1 − r².
    """
    check_choice("by", by, ("task", "pair"))
    genetic = _genetic_variance(fit)
    preprocessing = fit.preprocessing
    tasks = pd.Index(preprocessing.encoding.tasks, name="task")
    covariance = genetic.covariance + _TINY * np.eye(len(genetic.std))
    r = np.asarray(correlation_of(preprocessing.task_matrix(covariance)))
    if by == "task":
        return pd.DataFrame(r, tasks, tasks.rename("other_task"))

    rho = correlation_of(preprocessing.task_matrix(covariance + fit.estimates.noise))
    variation = preprocessing.all_tasks(genetic.std / covariance.diagonal(), fill=1 / _TINY)
    bracket = np.maximum((1 - r * rho) ** 2 + (r - rho) ** 2, 1 - r**2)
    std = np.sqrt(np.add.outer(variation**2, variation**2) * bracket / 4)
    first, second = np.triu_indices(len(tasks), 1)
    pairs = pd.MultiIndex.from_arrays([tasks[first], tasks[second]], names=["task", "other_task"])
    r, std = r[first, second], std[first, second]
    return pd.DataFrame({"estimate": r, **_interval(r, r, std, level, lowest=-1)}, pairs)


def genetic_weights(fit: Fit) -> np.ndarray:
    """Give the effect of one copy of each variant's counted allele, (P, variants)."""
    if fit.schema.variants is None:
        raise ValueError("This model has no alleles. Fit it to a PLINK fileset with fit_dataset.")
    return fit.coef[:, : len(fit.schema.variants.positions)]


def genetic_scores(fit: Fit, X: Table) -> np.ndarray:
    """Sum each row's genotypes times their weights, N×P. A missing one has its training mean."""
    weights = genetic_weights(fit)
    names = fit.preprocessing.encoding.columns[: weights.shape[1]]
    if isinstance(X, Blocks) and X.names == names:
        genotypes = X.matrix
    elif hasattr(X, "loc") and set(names) <= set(X.columns):
        genotypes = as_floats(X[list(names)], "X")
    else:
        raise ValueError("X must have the model's variants by name, as read_features gives them.")

    scores = np.zeros((len(X), len(weights)))
    for columns in column_blocks(len(X), len(names)):
        block = np.asarray(genotypes[:, columns], float)
        means = fit.preprocessing.x_mean[columns]
        scores += np.where(np.isnan(block), means, block) @ weights[:, columns].T
    return scores
