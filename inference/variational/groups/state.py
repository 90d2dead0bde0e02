"""What the ascent carries between sweeps."""

from typing import NamedTuple

import numpy as np

from ....models._arrays import Blocks
from ...conditionals import background
from ...conditionals.hyperparameter_search import HyperparameterSearch, SearchState
from ...data.batches import open_batches
from ...data.problem import Problem
from ...data.regression import Fits, Intercepts, Response
from ...numerics.backend import NUMPY
from ...numerics.grid import Grid
from ...numerics.solver import TaskRotation, rotate_tasks
from ...posterior.factors import GroupCovariances
from ...posterior.fit import InitialValues
from ...posterior.groups import Cavities
from . import targets
from .weights import Bucket, Moments, Tilted

_COARSEST, _FINEST = 0.4, 0.1
"""The grid's spacing in ln v lies between these, and resolves what a group's weights say of v."""


class Point(NamedTuple):
    """All that a sweep holds fixed."""

    search: SearchState
    noise: np.ndarray  # Ψ
    shape: np.ndarray  # C, or all of Σ if it has no V; S = τ(shape + UUᵀ)
    loadings: np.ndarray  # U
    background: float  # v₀
    roots: Blocks  # of ⟨Ω_i⁻¹⟩⁻¹
    group_covariances: GroupCovariances
    wishart_point: np.ndarray
    parameters: np.ndarray  # the likelihoods' own
    response: Response  # of Y, or of its pseudo-observations
    site_noise: np.ndarray  # their covariance
    lasso_strength: float = 1.0  # the proportion of a graphical lasso's penalty that is in force


class Sweep(NamedTuple):
    """q after a sweep. Tuples are by bucket, and P×D and P×r arrays are rotated."""

    point: Point
    tasks: TaskRotation
    precisions: np.ndarray  # λ
    grid: Grid
    cavities: tuple[Cavities, ...]
    tilted: tuple[Tilted, ...]
    moments: tuple[Moments, ...]
    weights: np.ndarray  # the mean of the sparse part
    residuals: np.ndarray  # R
    variances: np.ndarray  # V, of the sparse part's fit
    intercepts: Intercepts
    cells: targets.CellSums | None = None
    elbo: float = -np.inf
    objective: float = -np.inf  # with the penalties of the hyperparameters


def evidence_of(tilted: list[Tilted] | tuple[Tilted, ...]) -> np.ndarray:
    logs = np.hstack([own.log_evidence for own in tilted])
    return np.exp(logs - logs.max(0))


class Setup:
    """What no sweep changes."""

    def __init__(self, problem: Problem, guess: InitialValues):
        hierarchy, layout = problem.hierarchy, problem.layout
        self.problem = problem
        self.hierarchy = hierarchy
        self.data = problem.data
        self.guess = guess
        self.hyperparameter_search = HyperparameterSearch(problem)
        self.axes = (
            background.Axes.of(problem.data.design, np.asarray(hierarchy.background_weights))
            if problem.excluded is None
            else background.Axes(*problem.excluded.axes)
        )
        self.batches = None if problem.is_complete else open_batches(problem, NUMPY)
        ends = np.cumsum([0, *(count for count, _ in layout.shapes)]).tolist()
        places = zip(layout.shapes, map(slice, ends, ends[1:]), layout.column_slices, strict=True)
        self.buckets = [
            Bucket(self.axes.features[j].reshape(*shape, len(self.axes.spectrum)), groups, j)
            for shape, groups, j in places
        ]
        is_joint = hierarchy.likelihoods.is_conjugate & (hierarchy.noise == "correlated")
        self.joint = np.flatnonzero(is_joint)  # the tasks whose noise is correlated
        self.tau = hierarchy.fixed_tau or 1.0
        self.n_columns = (len(layout.order) + problem.n_excluded) * (1 + hierarchy.has_background)
        self.gain = 10 * float(np.max(self.data.target_variance / np.diag(guess.noise)))
        fixed = hierarchy.task_covariance
        self.task_variance = self.tau if fixed is None else float(np.diag(fixed).mean())
        spacing = np.clip(2 / np.sqrt(problem.n_tasks * layout.sizes.max()), _FINEST, _COARSEST)
        self.n_points = int(np.ptp(problem.log_variances(2, 1.0, 1 / self.gain, None)) / spacing)

    def background_variances(self, point: Point, tasks: TaskRotation) -> np.ndarray:
        return np.asarray(point.background * tasks.variances)

    def mean(self, q: Sweep) -> np.ndarray:
        """Of W, background included."""
        dense = self.axes.mean(self.background_variances(q.point, q.tasks), q.residuals)
        return np.asarray(q.tasks.backward @ (q.weights + dense))

    def fits(self, q: Sweep) -> Fits:
        """Those of the mean, and of the background of any features outside the problem."""
        if self.problem.excluded is None:
            return self.data.fits(self.mean(q), q.intercepts.mean)
        rotated = q.weights @ self.axes.features + (1 - q.precisions) * q.residuals
        response = q.tasks.backward @ rotated @ self.axes.of_response.T
        return self.data.fits(self.mean(q), q.intercepts.mean, response)

    def rotation(self, point: Point) -> TaskRotation:
        covariance = self.tau * (point.shape + point.loadings @ point.loadings.T)
        return rotate_tasks(np.linalg.cholesky(point.site_noise), covariance)

    def residuals(self, point: Point, tasks: TaskRotation, weights: np.ndarray) -> np.ndarray:
        response = point.response.of_features @ self.axes.of_response
        return np.asarray(tasks.forward @ (response - weights @ self.axes.features))
