"""The record of a fit, which is all that a posterior's methods read."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...models._model import Model
from ..checks import listed
from ..data.preprocessing import Preprocessing
from ..status import Status
from .factors import Draws
from .groups import GroupFactors
from .scales import Scales
from .weights import Weights


class Variants(NamedTuple):
    """Of the first features, which came from a PLINK file."""

    chromosomes: tuple[str, ...]
    positions: np.ndarray
    alleles: tuple[str, ...]  # the counted one, a space, and the other


class Schema(NamedTuple):
    id: str | None = None
    na_values: tuple[str, ...] = ()  # spellings of a missing value, beyond the usual ones
    not_na: tuple[str, ...] = ()  # usual ones that are categories here
    decimal: str | None = None  # None if no number was written with one, so that it is still open
    other_decimal: tuple[str, ...] = ()  # the columns that have the other mark
    encoding: str | None = None  # only if it was given
    with_minus_nine: tuple[str, ...] | None = None  # the columns where that is no missing value
    annotations: tuple[str, ...] = ()  # the columns of a transposed file that were no samples
    variants: Variants | None = None

    def mark(self, column: str) -> str:
        return "," if (self.decimal == ",") != (column in self.other_decimal) else "."

    def including(self, other: "Schema", columns: Sequence[str]) -> "Schema":
        """With these columns of a second file, whose decimal mark can differ."""
        ordinary = dict.fromkeys([*(self.with_minus_nine or ()), *(other.with_minus_nine or ())])
        both = self._replace(with_minus_nine=tuple(ordinary))
        if self.decimal is None or other.decimal is None:
            return both
        differing = [name for name in columns if other.mark(name) != self.mark(name)]
        return both._replace(other_decimal=(*self.other_decimal, *differing))

    def describe(self) -> list[str]:
        lines = []
        if self.decimal is not None:
            but = f", but the other in {listed(self.other_decimal)}" if self.other_decimal else ""
            lines.append(f"The decimal mark is {self.decimal!r}{but}.")
        if self.na_values:
            lines.append(f"Missing values are also spelled {listed(self.na_values, 20)}.")
        if self.not_na:
            lines.append(f"Among categories, {listed(self.not_na, 20)} is not missing.")
        return lines


SOURCES = "covariates", "selected", "background", "random_effects", "noise"


class Estimates(NamedTuple):
    """The method's own summaries of the fitted tasks, on the standardised scale."""

    std: np.ndarray  # of each weight, (P, D)
    lfsr: np.ndarray
    task_covariance: np.ndarray
    noise: np.ndarray  # Ψ, P×P
    fit_variance: np.ndarray  # Var(Wx + μ) of a typical new row, (P,)
    lfsr_counts_zero: bool = False  # whether it includes the probability that the group is zero
    noise_dof: np.ndarray | None = None  # of each task's predictive Student-t; infinite if normal
    pip: np.ndarray | None = None  # (D,), if the prior has a point mass at zero
    shared_noise: np.ndarray | None = None  # the proportion of Ψ_pp, where the rest is not normal
    annotation_effects: dict[str, float] | None = None
    # For all tasks, if any is a count: see ``prediction.log_expected_counts``.
    count_variance: np.ndarray | None = None
    count_ceiling: np.ndarray | None = None
    # The covariates' weights were the other features unknown, (P, covariates). Only a default file
    # needs them, as it lacks what they are worked out from.
    covariate_weights: np.ndarray | None = None


class InitialValues(NamedTuple):
    """One method's fit, in internal coordinates, for another to start from."""

    weights: np.ndarray  # (P, D + 1)
    noise: np.ndarray  # Ψ
    parameters: np.ndarray  # those of the likelihoods


class Signal(NamedTuple):
    features: np.ndarray  # likeliest first
    probability: float
    purity: float  # the least |correlation| between two of its groups
    tasks: np.ndarray


class NestedSets(NamedTuple):
    """The credible sets of one single effect, from the smallest on."""

    features: np.ndarray  # likeliest first
    ends: np.ndarray  # how many of them each set has
    probabilities: np.ndarray
    purities: np.ndarray
    lfsr: np.ndarray  # of the effect, if it is there, in each fitted task


class Chains(NamedTuple):
    """What a sampler leaves beside the weights and the scales."""

    statistics: Draws
    noise_roots: np.ndarray  # Cholesky factors of Ψ, (chain, draw, P, P), or their diagonals
    is_diagonal: bool
    chose_length: bool = False  # whether the sampler decided how many draws to make

    def noise_variances(self) -> np.ndarray:
        squares = self.noise_roots**2
        return squares if self.is_diagonal else squares.sum(-1)

    def full_noise_roots(self) -> np.ndarray:
        roots = self.noise_roots
        return roots[..., None] * np.eye(roots.shape[-1]) if self.is_diagonal else roots


class SelectionSource(enum.StrEnum):
    """Where a selection's numbers come from."""

    DRAWS = "draws"  # of the Gibbs sampler, under a prior that can switch groups off
    SINGLE_EFFECTS = "single effects"  # a second model, which is fitted after the first
    METHOD = "method"  # the method's own estimates, with no credible sets


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Which features matter, as a posterior reports it. Arrays are for the fitted tasks.

    It starts from the method's own estimates. Where features are correlated or rare, it is then
    made more cautious: see the package ``selection``.
    """

    source: SelectionSource
    lfsr: np.ndarray  # (P, D)
    std: np.ndarray  # widened to agree with ``lfsr``
    pip: np.ndarray | None = None  # (D,)
    explained: np.ndarray | None = None  # the variance of each of ``SOURCES`` that the model has
    sets: tuple[NestedSets, ...] | None = None  # from single effects
    correlations: sparse.csr_array | None = None  # to find sets among draws, D×D
    # A default file has no draws. It has these two in their place.
    signals: dict[float, list[Signal]] | None = None  # by coverage
    interval: np.ndarray | None = None  # each weight's usual one, (2, P, D)

    def rates_for_support(self, least_lfsr: np.ndarray) -> np.ndarray:
        """Give the lfsr by which each feature is selected, from its least over the tasks."""
        return least_lfsr

    def extra_columns(self, feature_names: Sequence[str]) -> dict[str, list[str]]:
        """Give any further columns of the summary, with a value for each feature."""
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """All that a posterior knows. ``building.build_fit`` makes it, and it is never changed."""

    method: str
    model: Model  # as it was fitted
    status: Status
    notices: tuple[str, ...]
    preprocessing: Preprocessing
    weights: Weights
    estimates: Estimates
    selection: Selection
    scales: Scales | GroupFactors | None = None  # None where only means are held
    chains: Chains | None = None
    elbo: np.ndarray | None = None
    schema: Schema = Schema()  # noqa: RUF009

    @property
    def standardized(self) -> np.ndarray:
        """The mean of W on the standardised scale, (fitted tasks, D)."""
        return self.weights.mean @ self.preprocessing.weight_functionals().T

    @property
    def coef(self) -> np.ndarray:
        """That in the user's units, P×D, with the terms' columns."""
        return self.preprocessing.user_scale(self.standardized)

    @property
    def leaves_out_rows(self) -> bool:
        """Whether this is what a default file holds, from which no training row can be read."""
        return self.estimates.covariate_weights is not None

    def with_record(self, **changes: Any) -> "Fit":
        return dataclasses.replace(
            self, preprocessing=dataclasses.replace(self.preprocessing, **changes)
        )

    def with_estimates(self, **changes: Any) -> "Fit":
        return dataclasses.replace(self, estimates=self.estimates._replace(**changes))

    def with_selection(self, **changes: Any) -> "Fit":
        return dataclasses.replace(self, selection=dataclasses.replace(self.selection, **changes))


def largest_r_hat(draws: np.ndarray) -> float:
    """ArviZ's split R-hat, over the quantities in (chain, draw, ...) that vary."""
    from arviz_stats.base import array_stats

    flat = draws.reshape(*draws.shape[:2], -1)
    flat = np.moveaxis(flat[..., np.ptp(flat, axis=(0, 1)) > 0], -1, 0)
    halves = np.concatenate(np.split(flat[..., : flat.shape[-1] // 2 * 2], 2, axis=-1), axis=1)
    with np.errstate(divide="ignore"):
        return (
            float(array_stats.rhat(halves, method="identity").max(initial=1)) if len(flat) else 1.0
        )
