"""This module holds the likelihoods of all P tasks together, and learns their parameters.

The learnt parameters, such as a dispersion, form a *table* of shape (K, P), on their free scales
(see ``Range``). Row k holds the k-th parameter of each task, and K is the largest number that any
task has. A task that has fewer is padded with entries that nothing reads.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from .._arrays import Array, namespace
from .._hyperparameters import Hyperprior, Range
from .base import Likelihood
from .binomial import Binomial

# An entry that only pads the table has this range. Its hyperprior keeps it at zero.
_PADDING_RANGE = Range(start=0.0, low=-1.0, high=1.0, spread=1.0)

# Scores in ln σ² and in the parameters are forward differences over this step.
_PARAMETER_DIFFERENCE_STEP = 1e-5

# No Newton step moves a parameter further than this. On a log scale it is about a factor of two.
_MAX_PARAMETER_STEP = 0.7


class ObservationScores(NamedTuple):
    """These are the log predictive density of each observation, and its derivatives."""

    log_densities: Array  # (rows, P)
    log_noise_scores: Array  # in ln σ², (rows, P)
    parameter_scores: Array  # (K, rows, P)


class ScoreSums(NamedTuple):
    """These are sums over the rows, from which the parameters take a Newton step."""

    score: Array  # the sum of the scores in the parameters, (K, P)
    information: Array  # the sum of their outer products, which estimates it, (P, K, K)

    @classmethod
    def from_scores(cls, scores: Array, sample_weights: Array) -> "ScoreSums":
        """Sum the observations' scores, (K, rows, P), with a weight for each row."""
        scores_by_task = scores.transpose(2, 0, 1)
        return cls(
            score=sample_weights @ scores,
            information=(scores_by_task * sample_weights) @ scores_by_task.mT,
        )


@dataclasses.dataclass(frozen=True)
class TaskLikelihoods:
    """This holds each task's likelihood. Tasks with equal likelihoods are computed together."""

    by_task: tuple[Likelihood, ...]

    def __len__(self) -> int:
        return len(self.by_task)

    def take(self, tasks: Sequence[int] | np.ndarray) -> "TaskLikelihoods":
        """Return the likelihoods of these tasks alone."""
        return TaskLikelihoods(tuple(self.by_task[task] for task in tasks))

    @functools.cached_property
    def tasks_by_likelihood(self) -> dict[Likelihood, np.ndarray]:
        """Return the indices of the tasks that have each distinct likelihood."""
        task_lists: dict[Likelihood, list[int]] = {}
        for task, likelihood in enumerate(self.by_task):
            task_lists.setdefault(likelihood, []).append(task)
        return {likelihood: np.array(tasks) for likelihood, tasks in task_lists.items()}

    # --- Masks over the tasks, (P,) ---

    def _mask(self, condition: Callable[[Likelihood], bool]) -> np.ndarray:
        return np.array([condition(likelihood) for likelihood in self.by_task], bool)

    @functools.cached_property
    def has_noise(self) -> np.ndarray:
        """Mark the tasks whose noise variance σ² is a parameter."""
        return self._mask(lambda likelihood: likelihood.has_noise)

    @functools.cached_property
    def is_label(self) -> np.ndarray:
        """Mark the tasks that are binary, which include the classes of a categorical target."""
        return self._mask(lambda likelihood: likelihood._read_as in ("labels", "classes"))

    @functools.cached_property
    def is_class(self) -> np.ndarray:
        """Mark the tasks that are classes of a categorical target, and so exclude each other."""
        return self._mask(lambda likelihood: likelihood._is_multinomial)

    @property
    def class_blocks(self) -> list[np.ndarray]:
        """List the tasks of each categorical target."""
        return [
            tasks
            for likelihood, tasks in self.tasks_by_likelihood.items()
            if likelihood._is_multinomial
        ]

    def mask_of(self, tasks: np.ndarray) -> np.ndarray:
        """Mark the tasks that have these indices, (P,)."""
        return np.isin(np.arange(len(self)), tasks)

    @property
    def can_share_noise(self) -> np.ndarray:
        """Mark the tasks that load on the factors of correlated noise.

        The latent values of classes are independent of all else. Any other task needs a partner.
        """
        can_share = ~self.is_class
        return can_share & (can_share.sum() > 1)

    @functools.cached_property
    def is_count(self) -> np.ndarray:
        """Mark the tasks that are counts with a log link."""
        return self._mask(lambda likelihood: likelihood._is_count)

    @functools.cached_property
    def has_row_trials(self) -> np.ndarray:
        """Mark the binomial tasks whose trials are the model's exposure."""
        return self._mask(lambda each: isinstance(each, Binomial) and each.trials is None)

    @functools.cached_property
    def is_conjugate(self) -> np.ndarray:
        """Mark the tasks whose working target is Gaussian."""
        return self._mask(lambda likelihood: likelihood._is_conjugate)

    @functools.cached_property
    def is_latent_normal(self) -> np.ndarray:
        """Mark the tasks whose target is a function of f plus normal noise."""
        return self._mask(lambda likelihood: likelihood._defines("_latent_interval"))

    @property
    def has_unit_noise(self) -> np.ndarray:
        """Mark the tasks, such as labels, whose normal noise has a total variance of 1.

        That total includes any part that is shared with other tasks.
        """
        return ~self.has_noise & self.is_latent_normal

    @property
    def has_unbounded_information(self) -> np.ndarray:
        """Mark the tasks, such as counts, where one observation can hold any amount of information.

        In the other tasks the noise sets a limit on the information about f.
        """
        return ~self.has_noise & ~self.is_latent_normal

    @property
    def needs_variance_correction(self) -> np.ndarray:
        """Mark the tasks whose observations can differ widely in their information about f."""
        return ~(self.is_conjugate | self.is_label)

    # --- The table of parameters ---

    @functools.cached_property
    def hyperprior(self) -> Hyperprior:
        """Return the table's hyperprior, whose fields are (K, P). Searches start at its centre."""
        ranges_by_task = [list(likelihood._ranges().values()) for likelihood in self.by_task]
        n_parameters = max(map(len, ranges_by_task), default=0)
        hyperpriors_by_task = []
        for ranges in ranges_by_task:
            padding = [_PADDING_RANGE] * (n_parameters - len(ranges))
            hyperpriors_by_task.append([value_range.hyperprior for value_range in ranges + padding])
        shape = (len(self), n_parameters, len(Hyperprior._fields))
        return Hyperprior(*np.reshape(hyperpriors_by_task, shape).T)

    @functools.cached_property
    def is_learnt(self) -> np.ndarray:
        """Mark the entries of the table that are parameters, and not padding, (K, P)."""
        counts = np.array([len(likelihood._ranges()) for likelihood in self.by_task])
        return np.arange(counts.max(initial=0))[:, None] < counts

    def entries_by_name(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return, for the name of each parameter, the rows and the columns of its table entries."""
        entries_by_name: dict[str, list[tuple[int, int]]] = {}
        for task, likelihood in enumerate(self.by_task):
            for row, name in enumerate(likelihood._ranges()):
                entries_by_name.setdefault(name, []).append((row, task))
        indices_by_name = {}
        for name, entries in entries_by_name.items():
            rows, tasks = np.array(entries).T
            indices_by_name[name] = (rows, tasks)
        return indices_by_name

    def as_sites(self, parameters: Array) -> dict[str, Array]:
        """Convert tables, (..., K, P), to named sites such as ``likelihood_dof``.

        A site holds the parameter's values, and not their free scale. Its last axis runs over the
        tasks that have that parameter.
        """
        sites = {}
        for name, (rows, tasks) in self.entries_by_name().items():
            values = []
            for row, task in zip(rows, tasks, strict=True):
                value_range = self.by_task[task]._ranges()[name]
                values.append(value_range.from_free(parameters[..., row, task]))
            sites[f"likelihood_{name}"] = namespace(parameters).stack(values, -1)
        return sites

    def grouped_by_likelihood(
        self, parameters: Array | None
    ) -> list[tuple[Likelihood, np.ndarray]]:
        """Pair each distinct likelihood with its tasks, and fill in their parameters from a table.

        Without a table, the parameters have their initial values.
        """
        table = self.hyperprior.centre if parameters is None else parameters
        return [
            (likelihood._with_free_parameters(table[..., tasks]), tasks)
            for likelihood, tasks in self.tasks_by_likelihood.items()
        ]

    # --- Computing for all the tasks at once ---

    def apply[T: Array | tuple[Array, ...]](
        self,
        method: Callable[[Likelihood], Callable[..., T]],
        *arrays: Array,
        parameters: Array | None = None,
    ) -> T:
        """Call a method of each likelihood on its tasks' part of the arrays, and join the results.

        ``method`` picks the method, as ``lambda likelihood: likelihood._predict`` does. The tasks
        are the last axis of every array, and of the array or the arrays that the method returns.
        """
        likelihoods_and_tasks = self.grouped_by_likelihood(parameters)
        if len(likelihoods_and_tasks) == 1:
            likelihood, _ = likelihoods_and_tasks[0]
            return method(likelihood)(*arrays)

        results = []
        for likelihood, tasks in likelihoods_and_tasks:
            arguments = [array[..., tasks] for array in arrays]
            results.append(method(likelihood)(*arguments))

        xp = namespace(*arrays)
        task_order = np.argsort(np.concatenate(list(self.tasks_by_likelihood.values())))

        def join(parts: Sequence[Array]) -> Array:
            leading_shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
            parts = [xp.broadcast_to(part, (*leading_shape, part.shape[-1])) for part in parts]
            return xp.concatenate(parts, axis=-1)[..., task_order]

        if isinstance(results[0], tuple):
            return cast(T, tuple(join(parts) for parts in zip(*results, strict=True)))
        return cast(T, join(cast(list[Array], results)))

    def centre_classes(self, weights: Array) -> Array:
        """Subtract from each block of classes its mean, in each column of these weights, P×columns.

        The data say nothing of that mean, so the samplers leave it out of their draws. An effect
        that spares some class is kept as it is, because its zeros are what the other weights are
        measured from.
        """
        xp = namespace(weights)
        for tasks in self.class_blocks:
            acts_on_all = (weights[tasks] != 0).all(0)
            in_block = self.mask_of(tasks)[:, None]
            weights = xp.where(in_block & acts_on_all, weights - weights[tasks].mean(0), weights)
        return weights

    def split_noise(self, noise: Array, proportions: Array | None) -> tuple[Array, Array]:
        """Split each Ψ_pp into a shared part, which adds to the variance of f, and a remaining σ².

        ``proportions`` says how much of each task's noise is shared, or is None if none is. A count
        has no noise apart from the shared part, so its Ψ_pp is that part plus a placeholder of 1.
        """
        shared_if_noisy = 0.0 if proportions is None else noise * proportions
        shared = np.where(self.has_unbounded_information, noise - 1, shared_if_noisy)
        return shared, noise - shared

    def score_and_information(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute each observation's score and information in the mean of f.

        These are derivatives of its log predictive density. Both are zero if it is missing.
        """
        variance = variance + np.zeros_like(mean)  # with an entry for every observation
        with np.errstate(invalid="ignore"):
            score, information = self.apply(
                lambda likelihood: likelihood._predictive_derivatives, y, mean, variance, noise
            )
        is_missing = np.isnan(y)
        return np.where(is_missing, 0, score), np.where(is_missing, 0, information)

    def expected_log_likelihood(
        self, y: Array, mean: Array, variance: Array, noise: Array, parameters: Array | None = None
    ) -> np.ndarray:
        """Average each observation's log-likelihood over f ~ N(mean, variance), or bound that.

        It is zero for a missing observation.
        """
        arrays = (y, mean, variance, noise)
        with np.errstate(invalid="ignore"):
            expected = self.apply(
                lambda likelihood: likelihood._expected_log_likelihood,
                *arrays,
                parameters=parameters,
            )
        return np.where(np.isnan(y), 0.0, expected)

    def scores(
        self,
        y: Array,
        mean: Array,
        variance: Array,
        noise: Array,
        posterior_mean: Array,
        parameters: Array,
    ) -> ObservationScores:
        """Compute each observation's log predictive density, and its scores in ln σ² and the table.

        ``posterior_mean`` is the mean of f given y. Everything is zero for a missing observation.
        If no task but the Gaussian ones has noise, the score in ln σ² is not needed, and is left at
        zero.
        """
        xp = namespace(y, mean)
        step = _PARAMETER_DIFFERENCE_STEP

        # A new first axis runs over the variants: the current values, and then each one shifted.
        # The tasks do not affect each other, so a whole row of the table can be shifted at once.
        has_noise_score = bool((self.has_noise & ~self.is_conjugate).any())
        n_variants = 1 + len(parameters) + has_noise_score
        shifts = step * np.eye(1 + len(parameters), n_variants, k=1)[..., None, None]
        by_variant = self.apply(
            lambda likelihood: likelihood._log_predictive_density,
            *(array[None] for array in xp.broadcast_arrays(y, mean, variance)),
            noise * np.exp(shifts[-1]),
            posterior_mean[None],
            parameters=parameters[:, None, None] + shifts[:-1],
        )
        by_variant = xp.where(xp.isnan(y), 0.0, xp.broadcast_to(by_variant, (n_variants, *y.shape)))
        log_densities = by_variant[0]
        scores = (by_variant[1:] - log_densities) / step
        log_noise_scores = scores[-1] if has_noise_score else xp.zeros_like(log_densities)
        return ObservationScores(log_densities, log_noise_scores, scores[: len(parameters)])

    def parameter_step(
        self, parameters: Array, sums: ScoreSums, proportion: Array | float
    ) -> Array:
        """Move the table by this proportion of a Newton step towards its posterior mode.

        The outer products of the scores stand for the information, and the weak hyperprior adds to
        it.

        Those products vanish if the data press a parameter towards a limit, such as a dispersion of
        zero. The log-likelihood is then exponential in the parameter's logarithm, so its curvature
        is as large as its slope. At the mode, that slope balances the slope of the log hyperprior,
        whose size is therefore added to the information too.
        """
        xp = namespace(parameters, sums.score)
        prior = self.hyperprior
        pull = (parameters - prior.centre) / prior.std**2  # (K, P)
        added = 1 / prior.std**2 + xp.abs(pull)
        information = sums.information + np.eye(len(pull)) * added.T[:, None]  # (P, K, K)
        step = xp.linalg.solve(information, (sums.score - pull).T[..., None])[..., 0].T
        step = xp.clip(step, -_MAX_PARAMETER_STEP, _MAX_PARAMETER_STEP)
        return xp.clip(parameters + proportion * step, prior.low, prior.high)
