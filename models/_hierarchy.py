"""A model made specific to its features and tasks, which is what programs and methods read."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arrays import Array, Blocks, Scalar, correlation_of, namespace
from ._constants import DETECTABLE_Z_SQUARED, MOST_NOISE_FACTORS, SLAB_STD, TAU_PRIOR
from ._hyperparameters import (
    DeclaredHyperprior,
    Hyperprior,
    is_traced,
    is_zero,
    learnt_ranges,
    with_values,
)
from ._layout import Layout
from ._likelihoods.tasks import TaskLikelihoods
from ._structure import Annotations
from .priors import (
    ByGroup,
    GigParameters,
    Horseshoe,
    InverseWishart,
    Prior,
    SpikeAndSlab,
    VarianceGamma,
    family_of,
    has_closed_forms,
    parts_of,
)

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


class Groups(NamedTuple):
    """All that a prior may know of each group."""

    n_tasks: int
    sizes: Array
    weights: Array | None = None  # ``Model.prior_weights``
    parts: Array | None = None  # of a ``ByGroup``

    def take(self, groups: np.ndarray) -> "Groups":
        weights, parts = (None if own is None else own[groups] for own in self[2:])
        return Groups(self.n_tasks, self.sizes[groups], weights, parts)


class Classes(NamedTuple):
    """Groups that the prior cannot tell apart make a class."""

    groups: Groups  # one of each
    annotations: Annotations | None  # theirs
    of_group: np.ndarray  # the class of each group, in solver order

    @property
    def n_slopes(self) -> int:
        return 0 if self.annotations is None else len(self.annotations.names)

    def at(self, slopes: np.ndarray) -> Groups:
        """With the prior weights that these slopes of the annotations give."""
        if self.annotations is None:
            return self.groups
        return self.groups._replace(weights=self.annotations.weights(self.groups.weights, slopes))


def gig_parameters(prior: Prior, groups: Groups) -> GigParameters:
    """ω, χ and φ of a prior that has closed forms, or whose parts all have."""
    if isinstance(prior, ByGroup):
        each = [gig_parameters(part, groups) for part in prior.parts]
        omega, chi, phi = (
            np.choose(np.asarray(groups.parts), values) for values in zip(*each, strict=True)
        )
        return omega, chi, phi
    (omega, chi, phi), weights = prior.gig(groups.n_tasks, groups.sizes), groups.weights
    if weights is None:
        return omega, chi, phi
    if isinstance(prior, VarianceGamma):
        return omega * weights, chi, phi
    return omega, chi if is_zero(chi) else chi / weights, phi if is_zero(phi) else phi * weights


def precision(prior: Prior, groups: Groups) -> "Distribution":
    """The distribution of γ, given that the group is not zero. Its shape is () or (groups,)."""
    from ._numpyro.precisions import Selected, divided
    from ._user_priors import precision_of
    from .distributions import GIG

    if has_closed_forms(prior):
        return GIG(*gig_parameters(prior, groups))
    if isinstance(prior, ByGroup):
        return Selected([precision(part, groups) for part in prior.parts], groups.parts)
    weights: Any = None if isinstance(prior, SpikeAndSlab) else groups.weights
    if weights is not None and isinstance(prior, Horseshoe):
        prior, weights = with_values(prior, {"scale": prior.scale * weights}), None
    distribution = precision_of(prior, groups.n_tasks, groups.sizes)
    return distribution if weights is None else divided(distribution, weights)


def inclusion(prior: Prior, groups: Groups) -> Scalar:
    """The probability that a group is not zero."""
    if isinstance(prior, ByGroup):
        each = enumerate(prior.parts)
        return sum((groups.parts == k) * inclusion(part, groups) for k, part in each)
    if not isinstance(prior, SpikeAndSlab):
        return 1.0
    proportion: Any = prior.inclusion
    if groups.weights is None:
        return proportion
    return groups.weights * proportion / (groups.weights * proportion + 1 - proportion)


def can_share_noise(likelihoods: TaskLikelihoods, sample_weight: Any) -> bool:
    """In the program. Unless all tasks are Gaussian, each copy of a row has factors of its own."""
    if sample_weight is None or likelihoods.is_conjugate.all():
        return True
    return not is_traced(sample_weight)


def split_weights(sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split rows into copies whose weights are as near to 1 as possible.

    Returns each copy's row and its weight. Whole numbers give weights of exactly 1.
    """
    n_copies = np.maximum(np.round(sample_weights), sample_weights > 0).astype(int)
    rows = np.repeat(np.arange(len(n_copies)), n_copies)
    return rows, sample_weights[rows] / n_copies[rows]


def linked_tasks(noise: Array) -> np.ndarray:
    """Those whose noise, under this Ψ, is correlated with another's."""
    return np.asarray((np.asarray(noise) != 0).sum(1) > 1)


def loadings_of(noise: np.ndarray) -> np.ndarray:
    """An L that leaves Ψ − LLᵀ diagonal and positive, with no column if Ψ is diagonal."""
    if not (is_linked := linked_tasks(noise)).any():
        return np.zeros((len(noise), 0))
    values, vectors = np.linalg.eigh(correlation_of(noise[np.ix_(is_linked, is_linked)]))
    loadings = np.zeros((len(noise), len(values) - 1))
    loadings[is_linked] = (vectors * np.sqrt(values - values[0]))[:, 1:]
    return loadings * np.sqrt(np.diag(noise))[:, None]


@dataclasses.dataclass(frozen=True, eq=False)
class Hierarchy:
    """Eq. 6 with every default settled. A ``None`` below stands for a value to be learnt."""

    prior: Prior
    wishart: InverseWishart
    sizes_with_covariance: tuple[int, ...]  # groups of any other size have Ω_i = I, unless known
    known_roots: Blocks | None  # Cholesky factors of known Ω_i, with I for the other groups
    prior_weights: Array | None  # (Q,)
    holds_scale: bool  # whether Σ is rescaled to a mean diagonal of 1
    task_specific: bool
    layout: Layout
    likelihoods: TaskLikelihoods
    rank: int  # the columns of V; a fixed Σ has none
    noise: str  # one of NOISES
    noise_covariance: np.ndarray | None  # Ψ
    tau: float | None
    task_covariance: np.ndarray | None  # Σ
    task_penalty: float | None  # of a graphical lasso on Σ, which then has no V
    group_penalty: float | None  # of one on the Ω_i
    parts: np.ndarray | None  # of a ``ByGroup``, (Q,)
    annotations: Annotations | None
    has_background: bool
    background_variance: float | None  # v₀
    background_weights: Array  # a_j, in solver order
    n_rows: float  # that the hyperpriors of the slabs expect, of standardised data

    @property
    def n_tasks(self) -> int:
        return len(self.likelihoods)

    @property
    def learns_noise(self) -> bool:
        return self.noise_covariance is None and bool(self.likelihoods.has_noise.any())

    @property
    def n_noise_factors(self) -> int:
        """The most that are learnt."""
        is_learnt = self.noise == "correlated" and self.noise_covariance is None
        return is_learnt * min(self.n_tasks - 1, MOST_NOISE_FACTORS)

    @property
    def learns_tau(self) -> bool:
        return self.fixed_tau is None and self.task_covariance is None and not self.holds_scale

    @property
    def _slabs(self) -> dict[str, SpikeAndSlab]:
        parts = parts_of(self.prior).items()
        return {prefix: part for prefix, part in parts if isinstance(part, SpikeAndSlab)}

    @property
    def fixed_tau(self) -> float | None:
        """Beside a learnt slab, τ would repeat its scale and undo its bound."""
        is_free = self.tau is None and self.task_covariance is None and not self.holds_scale
        has_learnt_slab = any(slab.scale is None for slab in self._slabs.values())
        return 1 / (1 + self.rank) if is_free and has_learnt_slab else self.tau

    @property
    def task_variance(self) -> Any:
        """The mean diagonal that the prior of Σ expects."""
        if self.task_covariance is not None:
            return self.task_covariance.diagonal().mean()
        tau = np.exp(TAU_PRIOR.centre) if self.fixed_tau is None else self.fixed_tau
        return 1.0 if self.holds_scale else tau * (1 + self.rank)

    @property
    def follows_noise(self) -> bool:
        """Whether Σ = VVᵀ + τC and V ~ MN(0, τC, I) have the noise correlations for C, and not I.

        Along a contrast of the tasks that has no noise, as between replicates, I would expect
        enormous effects, and so find no feature worth keeping.
        """
        return self.noise == "correlated" and self.rank > 0

    def _slab_hyperprior(self, unit: Any) -> Hyperprior:
        """Of ln of a slab's median variance. Without the bound, many undetectable effects would
        look like none, and an inclusion probability would mean nothing.
        """
        least = namespace(unit).log(min(DETECTABLE_Z_SQUARED / self.n_rows, 1) / unit)
        return Hyperprior(least + SLAB_STD, SLAB_STD, least)

    @property
    def hyperpriors(self) -> dict[str, Hyperprior | DeclaredHyperprior]:
        """Of the prior's learnt hyperparameters. A spike and slab expects about one active group.
        P tasks together detect a variance that is √P times smaller.
        """
        found = {name: span.hyperprior for name, span in learnt_ranges(self.prior).items()}
        for prefix, slab in self._slabs.items():
            if slab.inclusion is None:
                few = -np.log(len(self.layout.sizes) + 1)
                found[prefix + "inclusion"] = found[prefix + "inclusion"]._replace(centre=few)
            if slab.scale is None:
                of_variance = self._slab_hyperprior(self.task_variance * self.n_tasks**0.5)
                found[prefix + "scale"] = Hyperprior(*(part / 2 for part in of_variance))
        return found

    @property
    def task_specific_hyperpriors(self) -> tuple[Hyperprior, Hyperprior]:
        """Of ln of the odds that a group acts on one task, and of ln of the median variance of its
        weights if so, which is at most what would explain a whole target.
        """
        odds = Hyperprior(-np.log(len(self.layout.sizes) + 1), SLAB_STD, high=0.0)
        slab = self._slab_hyperprior(1.0)
        return odds, slab._replace(high=max(0.0, slab.low + 1))

    @property
    def has_point_mass(self) -> bool:
        """Whether a group can be exactly zero, and so has a probability of inclusion."""
        return family_of(self.prior) == "point_mass"

    @property
    def has_task_specific_effects(self) -> bool:
        """With a single task, the shared prior says all there is to say."""
        return self.task_specific and self.n_tasks > 1

    @property
    def groups(self) -> Groups:
        """In model order."""
        return Groups(self.n_tasks, self.layout.sizes, self.prior_weights, self.parts)

    def classes(self) -> Classes:
        order, annotations = self.layout.group_order, self.annotations
        known = [*self.groups[1:], annotations and annotations.values]
        keys = np.column_stack([own for own in known if own is not None])[order]
        _, firsts, of_group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        annotations = annotations and annotations._replace(values=annotations.values[order[firsts]])
        return Classes(self.groups.take(order[firsts]), annotations, of_group)

    def take_tasks(self, tasks: np.ndarray) -> "Hierarchy":
        """The hierarchy of some of the tasks."""

        def restrict(matrix: np.ndarray | None) -> np.ndarray | None:
            return None if matrix is None else matrix[np.ix_(tasks, tasks)]

        return dataclasses.replace(
            self,
            likelihoods=self.likelihoods.take(tasks),
            rank=self.rank if self.rank > self.n_tasks else min(self.rank, len(tasks)),
            noise_covariance=restrict(self.noise_covariance),
            task_covariance=restrict(self.task_covariance),
            task_penalty=self.task_penalty if len(tasks) > 1 else None,
        )
