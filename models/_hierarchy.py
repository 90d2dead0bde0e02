"""A model made specific to its features and tasks, which is what programs and methods read."""

import dataclasses

import numpy as np

from ._arrays import Array
from ._blocks import Blocks
from ._hyperparameters import is_traced
from ._layout import Layout
from ._likelihoods.tasks import TaskLikelihoods
from ._mixing import Groups
from .priors import InverseWishart, Prior, family_of


def correlates_labels(is_gaussian: np.ndarray, fixed: Array | None) -> bool:
    """Whether a correlated Ψ must reach the other tasks: it is fixed so, or none is Gaussian."""
    if fixed is None or np.ndim(fixed) < 2 or is_traced(fixed):
        return not is_gaussian.any()
    is_linked = (np.asarray(fixed) != 0).sum(1) > 1
    return bool((is_linked & ~np.resize(is_gaussian, len(fixed))).any())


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

    @property
    def n_tasks(self) -> int:
        return len(self.likelihoods)

    @property
    def learns_noise(self) -> bool:
        return self.noise_covariance is None and bool(self.likelihoods.has_noise.any())

    @property
    def learns_tau(self) -> bool:
        return self.tau is None and self.task_covariance is None and not self.holds_scale

    @property
    def has_atom(self) -> bool:
        """Whether a group can be exactly zero, and so has a probability of inclusion."""
        return family_of(self.prior) == "atom"

    @property
    def has_one_task_effects(self) -> bool:
        """With a single task, the shared prior says all there is to say."""
        return self.task_specific and self.n_tasks > 1

    @property
    def groups(self) -> Groups:
        """In model order."""
        return Groups(self.n_tasks, self.layout.sizes, self.prior_weights)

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
        )
