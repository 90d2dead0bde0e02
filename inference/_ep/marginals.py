"""What the tilted distribution says of each weight in the user's own features, on the host."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ...models._arrays import Array
from .._data.problem import Problem
from .._numerics.solver import TaskRotation
from .one_task import components
from .state import Settings
from .tilted import Tilted

_NEGLIGIBLE_PROBABILITY = 1e-9


class Marginals(NamedTuple):
    """Expectations, (D, P) in solver order. Those of several iterates can be averaged."""

    first: np.ndarray  # of w
    second: np.ndarray  # of w²
    negative: np.ndarray  # the probability that w < 0
    zero: np.ndarray
    included: np.ndarray  # the probability that the group is not zero, (D, 1)

    def std_and_lfsr(self) -> tuple[np.ndarray, np.ndarray]:
        """P×D each."""
        lfsr = np.clip(np.minimum(self.zero + self.negative, 1 - self.negative), 0, 1)
        return np.sqrt(np.maximum(self.second - self.first**2, 0)).T, lfsr.T


def tilted_marginals(
    tilted: Tilted, tasks: TaskRotation, within_groups: sparse.csr_array, settings: Settings
) -> Marginals:
    """A weight is a mixture of normals, with an atom at zero.

    ``within_groups`` maps the internal weights to the standardised ones.
    """
    k, e = settings.class_of_task, tasks.variances[: settings.n_classes]
    c, h = tilted.cavity.precision.T, tilted.cavity.linear.T
    class_shares = settings.class_sums(tasks.backward.T**2)
    first, second, negative, zero = np.zeros((4, *h.shape))
    included = (1 - np.asarray(tilted.probabilities[0])[:, None]).clip(0)
    sums, squared_map = Marginals(first, second, negative, zero, included), within_groups**2

    def add(rows: np.ndarray | slice, p: Array, mean: Array, variance: Array) -> None:
        sums.first[rows] += p * mean
        sums.second[rows] += p * (mean**2 + variance)
        sums.negative[rows] += p * ndtr(-mean / np.sqrt(variance + 1e-300))

    for v, probabilities in zip(tilted.grid, tilted.probabilities[1:], strict=True):
        if len(likely := np.flatnonzero(probabilities > _NEGLIGIBLE_PROBABILITY)):
            s = 1 / (1 / (v * e) + c)
            mean = (within_groups @ (h * s[:, k]))[likely] @ tasks.backward.T
            add(likely, probabilities[likely, None], mean, (squared_map @ s)[likely] @ class_shares)
    zero = sums.zero + tilted.probabilities[0][:, None]
    if tilted.one_task is not None:
        zero += settings.by_feature(tilted.one_task.probabilities).sum(0)[:, None]
        for p, variance in components(tilted.one_task, settings):
            mean = tilted.one_task.cavity.linear * variance
            add(slice(None), p.T, within_groups @ mean.T, squared_map @ variance.T)
            zero -= p.T
    return sums._replace(zero=zero)


def feature_marginals(
    problem: Problem, tilted: Tilted, tasks: TaskRotation, settings: Settings
) -> Marginals:
    """Each of m copies has the chance 1/m of being the one that has their weight."""
    shrunk, copies = problem.layout.order, problem.copies
    feature_map = problem.preprocessing.feature_map[shrunk][:, : len(shrunk)]
    found = tilted_marginals(tilted, tasks, feature_map, settings)
    first = np.argsort(problem.layout.column_order)[copies.first[shrunk]]
    m, sign = copies.counts[shrunk, None], copies.sign[shrunk, None]
    # These are of a weight's m-th part.
    mean, second, negative, zero, included = (part[first] for part in found)
    negative = np.where(sign > 0, negative, 1 - zero - negative)
    return Marginals(sign * mean, m * second, negative / m, (zero + (m - 1)) / m, included / m)
