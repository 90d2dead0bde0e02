"""The likelihoods of all the tasks, and the parameters that they learn."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from .._arrays import Array, namespace
from .._hyperparameters import Hyperprior, Range
from .base import Likelihood

_UNUSED = Range(start=0.0, low=-1.0, high=1.0, spread=1.0)
_DIFFERENCE_STEP, _RELATIVE_STEP, _LONGEST_STEP = 1e-5, 0.1, 0.7


class ScoreSums(NamedTuple):
    """Of the slopes of the cells' log densities in the parameters, and of their products."""

    first: Array  # (K, P)
    products: Array  # (P, K, K)

    @classmethod
    def of(cls, scores: Array, sample_weights: Array) -> "ScoreSums":
        by_task = scores.transpose(2, 0, 1)
        return cls(sample_weights @ scores, by_task * sample_weights @ by_task.mT)


@dataclasses.dataclass(frozen=True)
class TaskLikelihoods:
    """Tasks of one kind are gathered and handled at once."""

    of_task: tuple[Likelihood, ...]

    def __len__(self) -> int:
        return len(self.of_task)

    def take(self, tasks: Sequence[int] | np.ndarray) -> "TaskLikelihoods":
        return TaskLikelihoods(tuple(self.of_task[p] for p in tasks))

    @functools.cached_property
    def tasks_by_likelihood(self) -> dict[Likelihood, np.ndarray]:
        tasks: dict[Likelihood, list[int]] = {}
        for p, likelihood in enumerate(self.of_task):
            tasks.setdefault(likelihood, []).append(p)
        return {likelihood: np.array(own) for likelihood, own in tasks.items()}

    @functools.cached_property
    def has_noise(self) -> np.ndarray:
        return np.array([kind.has_noise for kind in self.of_task], bool)

    @functools.cached_property
    def is_label(self) -> np.ndarray:
        return np.array(
            [likelihood._reads in ("labels", "classes") for likelihood in self.of_task], bool
        )

    @functools.cached_property
    def is_class(self) -> np.ndarray:
        """Whether it is one of a target's classes, which exclude each other."""
        return np.array([likelihood._reads == "classes" for likelihood in self.of_task], bool)

    @functools.cached_property
    def is_count(self) -> np.ndarray:
        return np.array([likelihood._is_whole for likelihood in self.of_task], bool)

    @functools.cached_property
    def is_conjugate(self) -> np.ndarray:
        return np.array([likelihood._is_conjugate for likelihood in self.of_task], bool)

    @property
    def needs_variance_correction(self) -> np.ndarray:
        """Whether a task's cells can differ widely in what they say of f."""
        return ~(self.is_conjugate | self.is_label)

    @functools.cached_property
    def is_latent_normal(self) -> np.ndarray:
        """Whether a target is a function of f plus normal noise."""
        return np.array([own._defines("_latent_interval") for own in self.of_task], bool)

    @property
    def has_unit_noise(self) -> np.ndarray:
        """Whether that noise, shared part and all, has a variance of 1, as a label's has."""
        return ~self.has_noise & self.is_latent_normal

    @property
    def has_varying_curvature(self) -> np.ndarray:
        """Whether a cell can say any amount of f, as a count can. Noise would bound that."""
        return ~self.has_noise & ~self.is_latent_normal

    @functools.cached_property
    def parameters(self) -> Hyperprior:
        """Of what the tasks learn: a row for each task's first parameter, its second and so on,
        (K, P).
        """
        ranges = [list(likelihood._ranges().values()) for likelihood in self.of_task]
        most = max(map(len, ranges), default=0)
        table = [[r.hyperprior for r in own + [_UNUSED] * (most - len(own))] for own in ranges]
        return Hyperprior(*np.reshape(table, (len(self), most, 4)).T)

    def places(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The cells of the table of parameters that each name has."""
        found: dict[str, list[tuple[int, int]]] = {}
        for p, likelihood in enumerate(self.of_task):
            for k, name in enumerate(likelihood._ranges()):
                found.setdefault(name, []).append((k, p))
        return {
            name: (np.array(cells)[:, 0], np.array(cells)[:, 1]) for name, cells in found.items()
        }

    def named(self, parameters: Array) -> dict[str, Array]:
        """Tables of parameters, (..., K, P), as sites whose last axis is the tasks with each."""
        sites = {}
        for name, cells in self.places().items():
            spans = ((self.of_task[p]._ranges()[name], k, p) for k, p in zip(*cells, strict=True))
            values = [span.from_free(parameters[..., k, p]) for span, k, p in spans]
            sites[f"likelihood_{name}"] = namespace(parameters).stack(values, -1)
        return sites

    def gathered(self, parameters: Array | None) -> list[tuple[Likelihood, np.ndarray]]:
        """Each kind with its tasks' values, by default those that a search starts from."""
        free = self.parameters.centre if parameters is None else parameters
        return [
            (likelihood._at(free[:, tasks]), tasks)
            for likelihood, tasks in self.tasks_by_likelihood.items()
        ]

    def apply[T: Array | tuple[Array, ...]](
        self,
        method: Callable[[Likelihood], Callable[..., T]],
        *arrays: Array,
        parameters: Array | None = None,
    ) -> T:
        """Call each kind's ``method`` on its own tasks, the last axis of every array."""
        if len(gathered := self.gathered(parameters)) == 1:
            return method(gathered[0][0])(*arrays)
        results = [
            method(likelihood)(*(array[..., tasks] for array in arrays))
            for likelihood, tasks in gathered
        ]
        task_order = np.argsort(np.concatenate(list(self.tasks_by_likelihood.values())))
        xp = namespace(*arrays)

        def join(parts: Sequence[Array]) -> Array:
            leading_shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
            whole = [xp.broadcast_to(part, (*leading_shape, part.shape[-1])) for part in parts]
            return xp.concatenate(whole, axis=-1)[..., task_order]

        if isinstance(results[0], tuple):
            return cast(T, tuple(map(join, zip(*results, strict=True))))
        return cast(T, join(cast(list[Array], results)))

    def split_noise(self, noise: Array, proportions: Array | None) -> tuple[Array, Array]:
        """Ψ_pp as what adds to the variance of f, and the σ² that the likelihood then has."""
        shared = np.where(
            self.has_varying_curvature,
            noise - 1,
            noise * (0 if proportions is None else proportions),
        )
        return shared, noise - shared

    def slopes(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the negative curvature of each cell's log density in the mean of f.

        Both are zero for a missing cell.
        """
        step = _RELATIVE_STEP * np.sqrt(variance + noise * ~self.has_varying_curvature + 1e-6)
        with np.errstate(invalid="ignore"):
            below, at, above = (
                self.apply(
                    lambda own: own._log_density, y, mean + k * step, variance + 0 * mean, noise
                )
                for k in (-1, 0, 1)
            )
        slope, curvature = np.where(
            np.isnan(y), 0, [(above - below) / (2 * step), (2 * at - below - above) / step**2]
        )
        return slope, curvature

    def scores(
        self, y: Array, mean: Array, variance: Array, noise: Array, near: Array, parameters: Array
    ) -> tuple[Array, Array, Array]:
        """Each cell's log density, its slope in ln σ², and those in the parameters, (K, n, P).

        All are zero for a missing cell.
        """
        xp = namespace(y, mean)

        def at(noise: Array, parameters: Array) -> Array:
            arrays = y, mean, variance, noise, near
            logs = self.apply(
                lambda likelihood: likelihood._log_density, *arrays, parameters=parameters
            )
            return xp.where(xp.isnan(y), 0.0, logs)

        logs, steps = at(noise, parameters), _DIFFERENCE_STEP * np.eye(len(parameters))[..., None]
        wider = logs
        if (self.has_noise & ~self.is_conjugate).any():
            wider = at(noise * np.exp(_DIFFERENCE_STEP), parameters)
        slopes = (
            xp.stack([wider, *(at(noise, parameters + step) for step in steps)]) - logs
        ) / _DIFFERENCE_STEP
        return logs, slopes[0], slopes[1:]

    def parameter_step(
        self, parameters: Array, sums: ScoreSums, proportion: Array | float
    ) -> Array:
        """This proportion of a Newton step under the weak prior. The products of the slopes stand
        for the curvature.
        """
        xp, (start, spread, low, high) = namespace(parameters, sums.first), self.parameters
        slope = sums.first - (parameters - start) / spread**2
        curvature = sums.products + np.eye(len(start)) / spread.T[:, None] ** 2
        step = xp.linalg.solve(curvature, slope.T[..., None])[..., 0].T
        return xp.clip(
            parameters + proportion * xp.clip(step, -_LONGEST_STEP, _LONGEST_STEP), low, high
        )
