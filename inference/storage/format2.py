"""The reader of format 2. The stored names are those in quotes here, and they never change.

To format 1 it adds:

- the schema of the training file, and a model of its features;
- what is needed by priors outside the GIG family, and by likelihoods with parameters;
- EP's corrections for missing values and for few rows, and its lists of duplicate features;
- the Gibbs sampler's sparse draws.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...models import likelihoods
from ...models._likelihoods.base import USER_DEFINED, Likelihood, Undefined
from ..data.imputation import FeatureModel, Imputer
from ..posterior.factors import QGammaTable
from ..posterior.fit import Chains, Fit, Selection, SelectionSource
from ..posterior.scales import MAX_TASKS_FOR_PAIRS, SparseScales
from ..posterior.schema import Schema
from ..posterior.weights import Correction, SparseWeights
from . import format1
from .records import RecordFormat


@dataclasses.dataclass(frozen=True, eq=False)
class SelectionWithCopies(Selection):
    """What EP said of collinear features in this format, before it had credible sets."""

    n_copies: np.ndarray | None = None  # (D,): how many features, itself included, were one column
    near_copies: np.ndarray | None = None  # (n, 2): a feature, and one that could stand in for it

    def lfsr_for_support(self, least_lfsr: np.ndarray) -> np.ndarray:
        """Select duplicates together, by the lfsr of their set."""
        if self.n_copies is None:
            return least_lfsr
        return np.where(self.n_copies > 1, 1 - self.n_copies * (1 - least_lfsr), least_lfsr)

    def extra_columns(self, feature_names: Sequence[str]) -> dict[str, list[str]]:
        if self.near_copies is None:
            return {}
        copies: list[list[str]] = [[] for _ in feature_names]
        for feature, copy in self.near_copies:
            copies[feature].append(feature_names[copy])
        return {"near_copies": ["; ".join(names) for names in copies]}


def selection_of(
    n_copies: np.ndarray | None, near_copies: np.ndarray | None, **fields: Any
) -> Selection:
    """Make a selection from the fields of format 2 or 3, which do not name its source."""
    if fields.get("sets") is not None:
        source = SelectionSource.SINGLE_EFFECTS
    elif fields["correlations"] is not None or fields.get("signals") is not None:
        source = SelectionSource.DRAWS
    else:
        source = SelectionSource.METHOD
    if n_copies is None and near_copies is None:
        return Selection(source, **fields)
    return SelectionWithCopies(source, **fields, n_copies=n_copies, near_copies=near_copies)


def read_posterior(**stored: Any) -> Fit:
    """Read the part that format 1 has too, and add the remainder."""
    n_copies = stored["_estimates"].pop("n_copies")
    near_copies = stored["_estimates"].pop("near_copies")
    fit = format1.read_posterior(**stored, _reading={})
    if stored["feature_model"] is not None:
        fit = fit.with_preprocessing(feature_model=stored["feature_model"])
    fit = fit.with_estimates(lfsr_counts_zero=fit.method in ("ep", "gibbs"))
    selection = selection_of(
        n_copies,
        near_copies,
        lfsr=fit.estimates.lfsr,
        std=fit.estimates.std,
        pip=fit.estimates.pip,
        correlations=stored["correlations"],
    )
    return dataclasses.replace(fit, schema=stored["schema"], selection=selection)


def read_user_likelihood(name: str, values: dict[str, Any], description: str) -> Likelihood:
    """Restore a user's likelihood if a class of its name is defined. Nothing is imported."""
    if name not in USER_DEFINED:
        return Undefined(description=description)
    return USER_DEFINED[name](**values)


def read_likelihood(name: str, values: dict[str, Any], description: str) -> Likelihood:
    """This format has one tag for built-in likelihoods and users' own."""
    if name in likelihoods.__all__:
        return getattr(likelihoods, name)(**values)
    return read_user_likelihood(name, values, description)


def _sparse_scales(**stored: Any) -> tuple[object, Chains]:
    """This format leaves the draws of Σ = VVᵀ + τI to be worked out."""
    sites = stored["sites"]
    loadings = sites.get("V")
    if loadings is not None and "task_covariance" not in sites:
        n_tasks = loadings.shape[2]
        if n_tasks <= MAX_TASKS_FOR_PAIRS:
            tau = stored["task_variances"] - (loadings**2).sum(-1).mean(-1)
            residual = tau[..., None, None] * np.eye(n_tasks)
            sites["task_covariance"] = loadings @ loadings.mT + residual
    scales = RecordFormat(SparseScales, "variances cells task_variances sites").read(**stored)
    return scales, stored["chains"]


READERS: dict[str, Callable[..., object]] = format1.READERS | {
    "posterior": read_posterior,
    "schema": RecordFormat(Schema, "id na_values not_na decimal other_decimal encoding").read,
    "feature_model": RecordFormat(FeatureModel, "mean std span imputer").read,
    "imputer": RecordFormat(Imputer, "factor n_rows").read,
    "known_covariances": lambda items: dict(items),
    "estimates": RecordFormat(
        dict, "std lfsr task_covariance noise fit_variance noise_dof n_copies near_copies pip"
    ).read,
    "correction": RecordFormat(Correction, "axes tasks ratios directions").read,
    "sparse_weights": RecordFormat(SparseWeights, "matrix n_chains n_draws").read,
    "sparse_scales": _sparse_scales,
    "likelihood": read_likelihood,
    "chains": RecordFormat(Chains, "statistics noise_roots is_diagonal").read,
    "q_gamma_table": RecordFormat(QGammaTable, "edges masses").read,
}
