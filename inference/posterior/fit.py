"""This module defines ``Fit``, which is all that the methods of a ``Posterior`` read.

A *default file* is what ``Posterior.save`` writes without ``row_level=True``. It leaves out
whatever could give a training row away, so a fit that was loaded from one lacks some parts.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...models._model import Model
from ..data.preprocessing import Preprocessing
from ..numerics.grid import StatementGuide
from ..status import Status
from .factors import Draws
from .groups import GroupFactors
from .scales import Scales
from .schema import Schema
from .weights import Weights

# The sources of a task's variance, in the order of the columns of ``Selection.explained``. Only a
# model with random effects has a column for them.
SOURCES = "covariates", "selected", "background", "random_effects", "noise"


class Estimates(NamedTuple):
    """These are the method's summaries of the fitted tasks, on the standardised scale."""

    std: np.ndarray  # of each weight, (P, D)
    lfsr: np.ndarray  # (P, D)
    task_covariance: np.ndarray  # Σ, P×P
    noise: np.ndarray  # Ψ, P×P
    fit_variance: np.ndarray  # Var(Wx + μ) of a typical new row, (P,)
    lfsr_counts_zero: bool = False  # whether lfsr includes the probability that the group is zero
    noise_dof: np.ndarray | None = None  # of each task's predictive Student-t; infinite if normal
    pip: np.ndarray | None = None  # (D,), if the prior has a point mass at zero

    # The proportion of Ψ_pp that is shared between tasks, where the remainder is not normal.
    shared_noise: np.ndarray | None = None

    # The slope of the log prior weight in each annotation, by its name.
    annotation_effects: dict[str, float] | None = None

    # These two cover all tasks, and are set if any task is a count. See ``counts.py``.
    count_variance: np.ndarray | None = None  # of a typical row's log rate
    count_ceiling: np.ndarray | None = None  # on the expected count, per unit of exposure
    count_factor: np.ndarray | None = None  # multiplies the expected count under its ceiling

    # The weights that the covariates would have if the other features were unknown,
    # (P, covariates). Only a default file needs them, as it lacks what they are worked out from.
    covariate_weights: np.ndarray | None = None

    # The total weight of the rows in which each task is observed, (P,). Older files lack it.
    n_observations: np.ndarray | None = None

    # EP's or VI's posterior of the prior's own sites, if it is written as statements.
    statement_guide: StatementGuide | None = None


class InitialValues(NamedTuple):
    """This is one method's fit, in internal coordinates, for another method to start from."""

    weights: np.ndarray  # (P, D + 1)
    noise: np.ndarray  # Ψ
    parameters: np.ndarray  # of the likelihoods
    noise_loadings: np.ndarray | None = None  # L, if the rows have latent factors


class Signal(NamedTuple):
    """This is a credible set: a few correlated features, of which at least one has an effect."""

    features: np.ndarray  # likeliest first
    probability: float  # that the set holds an effect
    purity: float  # the smallest |correlation| between two of its groups
    tasks: np.ndarray  # in which the sign of the effect is clear


class NestedSets(NamedTuple):
    """These are the credible sets of one single effect, from the smallest to the largest."""

    features: np.ndarray  # likeliest first
    ends: np.ndarray  # set k is features[: ends[k]]
    probabilities: np.ndarray  # of each set
    purities: np.ndarray  # of each set
    lfsr: np.ndarray  # of the effect in each fitted task, given that the effect exists


class Chains(NamedTuple):
    """This is what a sampler leaves beside its draws of the weights and the scales."""

    statistics: Draws  # the sampler's diagnostics, which are ArviZ's ``sample_stats``
    noise_roots: np.ndarray  # Cholesky factors of Ψ, (chain, draw, P, P), or their diagonals
    is_diagonal: bool  # whether ``noise_roots`` holds only the diagonals
    chose_length: bool = False  # whether the sampler decided how many draws to make

    def noise_variances(self) -> np.ndarray:
        """Give the draws of the diagonal of Ψ, (chain, draw, P)."""
        squares = self.noise_roots**2
        return squares if self.is_diagonal else squares.sum(-1)

    def full_noise_roots(self) -> np.ndarray:
        """Give the draws of Ψ's Cholesky factor as matrices, (chain, draw, P, P)."""
        if self.is_diagonal:
            return self.noise_roots[..., None] * np.eye(self.noise_roots.shape[-1])
        return self.noise_roots


class GeneticVariance(NamedTuple):
    """This describes what all the features but the covariates add to the fitted tasks."""

    covariance: np.ndarray  # over the rows, P×P
    std: np.ndarray  # the standard error of each variance, (P,)


class SelectionSource(enum.StrEnum):
    """This says where the numbers of a selection come from."""

    DRAWS = "draws"  # of the Gibbs sampler, under a prior that can switch groups off
    SINGLE_EFFECTS = "single effects"  # a second model, which is fitted after the first
    METHOD = "method"  # the method's estimates, with no credible sets


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """This says which features matter, as a posterior reports it. Arrays cover the fitted tasks.

    It starts from the method's estimates. Where features are correlated or rare, the package
    ``selection`` then makes it more cautious.
    """

    source: SelectionSource
    lfsr: np.ndarray  # (P, D)
    std: np.ndarray  # (P, D), widened to agree with ``lfsr``
    pip: np.ndarray | None = None  # (D,)
    explained: np.ndarray | None = None  # the variance due to each of ``SOURCES``, (P, 4 or 5)
    sets: tuple[NestedSets, ...] | None = None  # of each single effect
    correlations: sparse.csr_array | None = None  # between features, to find sets among draws
    # Whether a set of one group names its tasks by ``lfsr``. In an older file, it has its own.
    names_tasks_by_lfsr: bool = False
    design_effects: np.ndarray | None = None  # by which the evidence was divided, (D,), if it was
    genetic: GeneticVariance | None = None

    # A default file has no draws. It has these two summaries of them instead.
    signals: dict[float, list[Signal]] | None = None  # by coverage
    interval: np.ndarray | None = None  # the ends of each weight's 95% interval, (2, P, D)

    def lfsr_for_support(self, min_lfsr: np.ndarray) -> np.ndarray:
        """Give the lfsr by which each feature is selected, from its minimum over the tasks.

        This method and the next are overridden for the selections of an old file format.
        """
        return min_lfsr

    def extra_columns(self, feature_names: Sequence[str]) -> dict[str, list[str]]:
        """Give any further columns of the summary, with a value for each feature."""
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """This is all that a posterior knows. ``building.build_fit`` makes it, and it never changes."""

    method: str
    model: Model  # as it was fitted
    status: Status
    notices: tuple[str, ...]
    preprocessing: Preprocessing
    weights: Weights
    estimates: Estimates
    selection: Selection
    scales: Scales | GroupFactors | None = None  # None where only means are held
    chains: Chains | None = None  # only from a sampler
    elbo: np.ndarray | None = None  # only from VI
    schema: Schema = Schema()  # noqa: RUF009

    @property
    def standardized(self) -> np.ndarray:
        """Give the mean of W on the standardised scale, (fitted tasks, D)."""
        return (self.preprocessing.feature_map @ self.weights.mean[:, :-1].T).T

    @property
    def coef(self) -> np.ndarray:
        """Give the mean of W in the user's units, P×D, including the columns of any terms."""
        return self.preprocessing.user_scale(self.standardized)

    @property
    def leaves_out_rows(self) -> bool:
        """Say whether this is what a default file holds, from which no training row can be read."""
        return self.estimates.covariate_weights is not None

    def with_preprocessing(self, **changes: Any) -> "Fit":
        """Give a copy in which these fields of ``preprocessing`` are replaced."""
        preprocessing = dataclasses.replace(self.preprocessing, **changes)
        return dataclasses.replace(self, preprocessing=preprocessing)

    def with_estimates(self, **changes: Any) -> "Fit":
        """Give a copy in which these fields of ``estimates`` are replaced."""
        return dataclasses.replace(self, estimates=self.estimates._replace(**changes))

    def with_selection(self, **changes: Any) -> "Fit":
        """Give a copy in which these fields of ``selection`` are replaced."""
        return dataclasses.replace(self, selection=dataclasses.replace(self.selection, **changes))
