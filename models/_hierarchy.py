"""A ``Hierarchy`` is a model made specific to its features and tasks, with its defaults settled.

The NumPyro program and every method of inference read the hierarchy, so that they agree on what the
model is. This module also gives each group's prior, and the rules for noise that tasks share. The
symbols are those of ``_program.py``.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arrays import Array, Blocks, Scalar, correlation_of, namespace
from ._constants import (
    DETECTABLE_Z_SQUARED,
    MAX_NOISE_FACTORS,
    SLAB_LOG_VARIANCE_STD,
    TASK_RATES,
    TASK_SPECIFIC_LOG_ODDS_STD,
    TAU_PRIOR,
)
from ._declared_covariances import LearntCovariance, is_of_correlations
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
from ._structure import Annotations, is_dense_term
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


# --- The prior of each group's γ ---


class Groups(NamedTuple):
    """These are all the facts about each group on which the prior of its γ may depend."""

    n_tasks: int
    sizes: Array  # the number of features in each group
    weights: Array | None = None  # each group's prior weight, as in ``Model.prior_weights``
    parts: Array | None = None  # the index of each group's prior in ``ByGroup.parts``

    def take(self, groups: np.ndarray) -> "Groups":
        """Select the groups with these indices."""
        return Groups(
            n_tasks=self.n_tasks,
            sizes=self.sizes[groups],
            weights=None if self.weights is None else self.weights[groups],
            parts=None if self.parts is None else self.parts[groups],
        )


class Classes(NamedTuple):
    """Groups that have the same prior form a class, so that the prior is evaluated once for all."""

    groups: Groups  # one representative of each class
    annotations: Annotations | None  # the representatives' annotations
    of_group: np.ndarray  # the class of each group, in solver order

    @property
    def n_slopes(self) -> int:
        """Return the number of annotations, each of which has a slope to learn."""
        return 0 if self.annotations is None else len(self.annotations.names)

    def at(self, slopes: np.ndarray) -> Groups:
        """Return the representatives, with the prior weights that these slopes give them."""
        if self.annotations is None:
            return self.groups
        return self.groups._replace(weights=self.annotations.weights(self.groups.weights, slopes))


def gig_parameters(prior: Prior, groups: Groups) -> GigParameters:
    """Return ω, χ and φ for a prior in the GIG family, or for a ``ByGroup`` of such priors.

    A prior weight multiplies the group's variance 1/γ. Under ``VarianceGamma`` it does so through
    the shape ω, which sets how likely the group is to be active. Otherwise it rescales γ.
    """
    if isinstance(prior, ByGroup):
        parameters_by_prior = [gig_parameters(component, groups) for component in prior.parts]
        omegas, chis, phis = zip(*parameters_by_prior, strict=True)
        prior_of_group = np.asarray(groups.parts)
        return (
            np.choose(prior_of_group, omegas),
            np.choose(prior_of_group, chis),
            np.choose(prior_of_group, phis),
        )

    omega, chi, phi = prior.gig(groups.n_tasks, groups.sizes)
    if groups.weights is None:
        return omega, chi, phi
    if isinstance(prior, VarianceGamma):
        return omega * groups.weights, chi, phi
    # A plain zero must stay plain, because it selects the closed forms of the gamma distribution.
    if not is_zero(chi):
        chi = chi / groups.weights
    if not is_zero(phi):
        phi = phi * groups.weights
    return omega, chi, phi


def precision(prior: Prior, groups: Groups) -> "Distribution":
    """Return the distribution of γ, given that the group is not zero.

    Its batch shape is () if all groups have the same distribution, and otherwise (groups,).
    """
    from ._numpyro.precisions import Selected, divided
    from ._user_priors import precision_of
    from .distributions import GIG

    if has_closed_forms(prior):
        return GIG(*gig_parameters(prior, groups))
    if isinstance(prior, ByGroup):
        return Selected([precision(component, groups) for component in prior.parts], groups.parts)

    weights: Any = groups.weights
    if weights is None or isinstance(prior, SpikeAndSlab):
        # A spike and slab applies the prior weights to its odds of inclusion, and not to γ.
        return precision_of(prior, groups.n_tasks, groups.sizes)
    if isinstance(prior, Horseshoe):
        # A horseshoe's scale is what sets how likely a group is to be active.
        weighted_prior = with_values(prior, {"scale": prior.scale * weights})
        return precision_of(weighted_prior, groups.n_tasks, groups.sizes)
    return divided(precision_of(prior, groups.n_tasks, groups.sizes), weights)


def inclusion(prior: Prior, groups: Groups) -> Scalar:
    """Return the prior probability that each group is not zero.

    It is 1 except under a spike and slab, where a group's prior weight multiplies its odds.
    """
    if isinstance(prior, ByGroup):
        # Masks pick out each prior's groups, in the same way for NumPy and for JAX.
        masks = [groups.parts == index for index in range(len(prior.parts))]
        return sum(
            mask * inclusion(component, groups)
            for mask, component in zip(masks, prior.parts, strict=True)
        )
    if not isinstance(prior, SpikeAndSlab):
        return 1.0
    probability: Any = prior.inclusion
    if groups.weights is None:
        return probability
    return groups.weights * probability / (groups.weights * probability + 1 - probability)


# --- Noise that is correlated between tasks ---


def can_share_noise(likelihoods: TaskLikelihoods, sample_weight: Any) -> bool:
    """Tell whether the NumPyro program can have correlated noise, given these sample weights.

    Unless all tasks are Gaussian, a weighted row is split into copies that each have their own
    latent factors. The number of copies sets the shape of a site, so it cannot be traced.
    """
    if sample_weight is None or likelihoods.is_conjugate.all():
        return True
    return not is_traced(sample_weight)


def split_weights(sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split weighted rows into copies whose weights are near 1.

    Return each copy's row and its weight. A whole number gives copies with weights of exactly 1. A
    row has at least one copy, unless its weight is zero.
    """
    min_copies = np.where(sample_weights > 0, 1, 0)
    n_copies = np.maximum(np.round(sample_weights), min_copies).astype(int)
    rows = np.repeat(np.arange(len(n_copies)), n_copies)
    return rows, sample_weights[rows] / n_copies[rows]


def has_correlated_noise(noise_covariance: Array) -> np.ndarray:
    """Tell for each task whether Ψ correlates its noise with that of another task, (P,)."""
    n_nonzero_in_row = (np.asarray(noise_covariance) != 0).sum(1)
    return np.asarray(n_nonzero_in_row > 1)


def loadings_of(noise_covariance: np.ndarray) -> np.ndarray:
    """Find loadings L for which Ψ − LLᵀ is diagonal and positive. A diagonal Ψ gives no columns.

    If the correlation matrix is U diag(e) Uᵀ, and its smallest eigenvalue is e₀, then its loadings
    are U √(e − e₀), which leave e₀I. The column for e₀ itself is zero, and is dropped.
    """
    n_tasks = len(noise_covariance)
    is_correlated = has_correlated_noise(noise_covariance)
    if not is_correlated.any():
        return np.zeros((n_tasks, 0))
    correlation = correlation_of(noise_covariance[np.ix_(is_correlated, is_correlated)])
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    loadings = np.zeros((n_tasks, len(eigenvalues) - 1))
    loadings[is_correlated] = (eigenvectors * np.sqrt(eigenvalues - eigenvalues[0]))[:, 1:]
    return loadings * np.sqrt(np.diag(noise_covariance))[:, None]


# --- The hierarchy ---


@dataclasses.dataclass(frozen=True, eq=False)
class Hierarchy:
    """This is the model of eq. 6 for particular groups and tasks, with every default settled.

    ``_model.resolve`` builds it from a ``Model``.
    """

    # The prior of each γ_i.
    prior: Prior
    # The prior of Ω_i, for the groups whose size is in ``sizes_with_covariance``.
    wishart: InverseWishart
    # Groups of any other size have Ω_i = I, unless ``known_roots`` or ``group_penalty`` is given.
    sizes_with_covariance: tuple[int, ...]
    # The Cholesky factors of the Ω_i that the user gave, with I for the other groups.
    known_roots: Blocks | None
    # How likely each group is to matter, relative to the other groups, (Q,).
    prior_weights: Array | None
    # Whether Σ is rescaled to a mean diagonal of 1.
    holds_scale: bool
    # Whether the user allowed groups to act on only some of the tasks.
    task_specific: bool
    layout: Layout
    likelihoods: TaskLikelihoods
    # K, the number of columns of V. It is 0 if the model has any ``task_covariance``.
    rank: int
    # The structure of Ψ, which is one of ``NOISES``.
    noise: str
    # Ψ as a P×P matrix, or None if it is learnt.
    noise_covariance: np.ndarray | None
    # τ if the user fixed it. See also ``fixed_tau``.
    tau: float | None
    # Σ, or None if it is learnt.
    task_covariance: np.ndarray | None
    # The user's own declarations of Σ and of some Ω_i, if they have anything to learn.
    learnt_task_covariance: LearntCovariance | None
    learnt_group_covariances: tuple[LearntCovariance, ...]
    # The user's NumPyro distributions of the noise's standard deviation and of μ, if any.
    noise_prior: Any
    intercept_prior: Any
    # The penalty of a graphical lasso prior on Σ, if it has one.
    task_penalty: float | None
    # The penalty of a graphical lasso prior on each Ω_i, if they have one.
    group_penalty: float | None
    # The index of each group's prior in ``ByGroup.parts``, (Q,), if the prior is a ``ByGroup``.
    parts: np.ndarray | None
    annotations: Annotations | None
    # Whether W has a dense background added to it.
    has_background: bool
    # The background's variance v₀, or None if it is learnt.
    background_variance: float | None
    # Each shrunk feature's relative variance a_j in the background, in solver order.
    background_weights: Array
    # The mean of 1/ℓ_j, which is the number of independent features over that of all features.
    independent_proportion: Scalar
    # The number of rows of standardised data that the hyperpriors of the slabs expect.
    n_rows: float

    @property
    def n_tasks(self) -> int:
        return len(self.likelihoods)

    @property
    def learns_noise(self) -> bool:
        """Tell whether any task has a noise variance to learn."""
        return self.noise_covariance is None and bool(self.likelihoods.has_noise.any())

    @property
    def n_noise_factors(self) -> int:
        """Return the number of latent factors in a learnt Ψ. Those not needed shrink away."""
        if self.noise != "correlated" or self.noise_covariance is not None:
            return 0
        return min(self.n_tasks - 1, MAX_NOISE_FACTORS)

    @property
    def _has_free_tau(self) -> bool:
        """Tell whether nothing that the user declared sets the size of Σ."""
        learnt = self.learnt_task_covariance
        has_declared_size = learnt is not None and not is_of_correlations(learnt.declaration)
        is_fixed = self.tau is not None or self.task_covariance is not None
        return not (is_fixed or has_declared_size or self.holds_scale)

    @property
    def learns_tau(self) -> bool:
        """Tell whether τ, and so the overall size of Σ, is learnt."""
        return self.fixed_tau is None and self._has_free_tau

    @property
    def _spike_and_slab_priors(self) -> dict[str, SpikeAndSlab]:
        """Return each spike and slab in the prior, by the prefix of its hyperparameters' names."""
        return {
            prefix: component
            for prefix, component in parts_of(self.prior).items()
            if isinstance(component, SpikeAndSlab)
        }

    @property
    def fixed_tau(self) -> float | None:
        """Return τ if it is fixed, either by the user or because a slab's scale is learnt.

        A learnt τ would duplicate the slab's scale, and so undo its lower bound. In that case τ is
        1/(1 + K), which gives Σ an expected mean diagonal of 1.
        """
        has_learnt_slab = any(prior.scale is None for prior in self._spike_and_slab_priors.values())
        if self._has_free_tau and has_learnt_slab:
            return 1 / (1 + self.rank)
        return self.tau

    @property
    def task_variance(self) -> Any:
        """Return the mean diagonal that the prior expects of Σ = VVᵀ + τI, which is τ(1 + K)."""
        if self.task_covariance is not None:
            return self.task_covariance.diagonal().mean()
        if self.tau is None and not self._has_free_tau:
            return 1.0
        tau = np.exp(TAU_PRIOR.centre) if self.fixed_tau is None else self.fixed_tau
        return tau * (1 + self.rank)

    @property
    def follows_noise(self) -> bool:
        """Tell whether C, in Σ = VVᵀ + τC and V ~ MN(0, τC, I), is the noise's correlation matrix.

        Otherwise C = I, as in the paper. Along a contrast of the tasks that has no noise, such as
        the difference of two replicates, I would expect effects that dwarf the noise. Finding
        none, the model would judge that no feature is worth keeping.
        """
        return self.noise == "correlated" and self.rank > 0

    @property
    def _log_expected_proportion(self) -> float:
        """Return ln(1/(Q + 1)), for a prior that expects about one group of Q to be active."""
        return -np.log(len(self.layout.sizes) + 1)

    def _slab_hyperprior(self, variance_unit: Any) -> Hyperprior:
        """Return the prior of the log of a slab's median variance, as a multiple of this unit.

        The variance is bounded below by the smallest that N rows can detect. Without the bound,
        many undetectable effects would look like none, and a probability of inclusion would mean
        nothing.
        """
        min_variance = min(DETECTABLE_Z_SQUARED / self.n_rows, 1)
        low = namespace(variance_unit).log(min_variance / variance_unit)
        return Hyperprior(centre=low + SLAB_LOG_VARIANCE_STD, std=SLAB_LOG_VARIANCE_STD, low=low)

    @property
    def hyperpriors(self) -> dict[str, Hyperprior | DeclaredHyperprior]:
        """Return the prior of each learnt hyperparameter of γ's prior, on its free scale.

        Each comes from the hyperparameter's ``Range``, except for those of a spike and slab, which
        depend on the size of the problem.
        """
        hyperpriors = {
            name: value_range.hyperprior for name, value_range in learnt_ranges(self.prior).items()
        }
        for prefix, prior in self._spike_and_slab_priors.items():
            if prior.inclusion is None:
                name = prefix + "inclusion"
                hyperpriors[name] = hyperpriors[name]._replace(centre=self._log_expected_proportion)
            if prior.scale is None:
                # Σ multiplies the variance, and P tasks together can detect one √P times smaller.
                log_variance_prior = self._slab_hyperprior(self.task_variance * self.n_tasks**0.5)
                # The scale is a standard deviation, so its logarithm is half that of the variance.
                halved_fields = (field / 2 for field in log_variance_prior)
                hyperpriors[prefix + "scale"] = Hyperprior(*halved_fields)
        return hyperpriors

    @property
    def task_specific_hyperpriors(self) -> tuple[Hyperprior, Hyperprior]:
        """Return the priors of the two hyperparameters of task-specific effects.

        They are the log odds that a group has such an effect, and the log of the median
        variance of its weights if it does. The odds are at most 1. So is the variance, which would
        then explain a whole target, unless few rows put its lower bound close to that.
        """
        log_odds_prior = Hyperprior(
            self._log_expected_proportion, TASK_SPECIFIC_LOG_ODDS_STD, high=0.0
        )
        slab_prior = self._slab_hyperprior(1.0)
        log_variance_prior = slab_prior._replace(high=max(0.0, slab_prior.low + 1))
        return log_odds_prior, log_variance_prior

    @property
    def task_rates(self) -> np.ndarray:
        """Return the rates ρ at which tasks can take part in a task-specific effect, increasing.

        Each task takes part with the probability ρ, given that at least one does.
        """
        return np.unique([1 / self.n_tasks, *TASK_RATES])

    def with_background_weights(self, inverse_ld_scores: Array) -> "Hierarchy":
        """Set the relative variances a_j in proportion to 1/ℓ_j, with a mean of 1."""
        mean = inverse_ld_scores.mean()
        return dataclasses.replace(
            self, background_weights=inverse_ld_scores / mean, independent_proportion=mean
        )

    def max_background_variance(self, task_variance: Scalar) -> Scalar:
        """Return the upper bound of a learnt v₀, for a Σ with this mean diagonal.

        With its neighbours, a typical feature has the background variance v₀ over the proportion of
        the features that are independent. The bound keeps that too small to detect. Without it, a
        few tightly linked features could hide a strong effect in their background.
        """
        return DETECTABLE_Z_SQUARED * self.independent_proportion / self.n_rows / task_variance

    @property
    def has_point_mass(self) -> bool:
        """Tell whether a group can be exactly zero, and so has a probability of inclusion."""
        return family_of(self.prior) == "point_mass"

    @property
    def has_task_specific_effects(self) -> bool:
        """Tell whether a group can act on only some tasks. With a single task it cannot."""
        return self.task_specific and self.n_tasks > 1

    @property
    def needs_weight_information(self) -> bool:
        """Say whether task-specific effects meet targets that are not Gaussian."""
        return self.has_task_specific_effects and not self.likelihoods.is_conjugate.all()

    @functools.cached_property
    def is_dense_term(self) -> np.ndarray:
        """Tell whether each group is a random effect or a kernel, (Q,) in model order."""
        return np.array([is_dense_term(name) for name in self.layout.names], bool)

    @property
    def can_be_task_specific(self) -> np.ndarray:
        """Tell whether each group can have such an effect, (Q,) in model order.

        A dense term cannot. Its covariance is vΣ, so that each task has a variance of its own.
        """
        return ~self.is_dense_term

    @property
    def groups(self) -> Groups:
        """Return what the prior may know about each group, in model order."""
        return Groups(self.n_tasks, self.layout.sizes, self.prior_weights, self.parts)

    def classes(self) -> Classes:
        """Sort the groups into classes of equal size, prior weight, prior and annotations."""
        group_order = self.layout.group_order
        annotations = self.annotations
        annotation_values = None if annotations is None else annotations.values
        attributes = [self.layout.sizes, self.prior_weights, self.parts, annotation_values]
        attributes.append(self.can_be_task_specific)
        table = np.column_stack([values for values in attributes if values is not None])
        _, first_in_class, class_of_group = np.unique(
            table[group_order], axis=0, return_index=True, return_inverse=True
        )
        representatives = group_order[first_in_class]
        if annotations is not None:
            annotations = annotations._replace(values=annotations.values[representatives])
        return Classes(self.groups.take(representatives), annotations, class_of_group)

    def take_tasks(self, tasks: np.ndarray) -> "Hierarchy":
        """Restrict the hierarchy to the tasks with these indices."""

        def restrict(matrix: np.ndarray | None) -> np.ndarray | None:
            return None if matrix is None else matrix[np.ix_(tasks, tasks)]

        learnt = self.learnt_task_covariance
        if learnt is not None:
            learnt = learnt._replace(indices=learnt.indices[tasks])

        # A rank above P must have been asked for, so it is not lowered.
        rank = self.rank if self.rank > self.n_tasks else min(self.rank, len(tasks))
        return dataclasses.replace(
            self,
            likelihoods=self.likelihoods.take(tasks),
            rank=rank,
            noise_covariance=restrict(self.noise_covariance),
            task_covariance=restrict(self.task_covariance),
            learnt_task_covariance=learnt,
            task_penalty=self.task_penalty if len(tasks) > 1 else None,
        )
