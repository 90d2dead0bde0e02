"""How a target arises from its *linear predictor*, f = wᵀx + μ. Each kind is one class.

Methods work cell by cell on arrays that broadcast together, of NumPy or of JAX. Whatever they
return for a missing target, which is NaN, is discarded.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from ._arrays import Array, namespace, special
from ._constants import NOISE_FLOOR

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

_SMALLEST_PROBABILITY = 1e-15
_CAVITY_NEWTON_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The base class. ``noise`` is always σ², and ``mean`` and ``variance`` are those of f.

    A method of inference fits the likelihoods that define what it calls: ``distribution`` for
    NUTS, ``match_site`` for EP, ``latent_moments`` for VI and ``latent_interval`` for Gibbs.
    """

    has_noise: ClassVar[bool] = False
    """Whether σ² is a parameter. If not, it stays at 1."""
    is_standardized: ClassVar[bool] = False
    """Whether the target can be centred and scaled."""
    is_label: ClassVar[bool] = False
    """Whether any two values stand for 0 and 1."""
    is_conjugate: ClassVar[bool] = False
    """Whether means and cross-products can stand in for complete rows."""

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Likelihood, method)

    def check(self, y: np.ndarray) -> None:
        """Raise ValueError for a value that this likelihood cannot give."""

    def constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """f and σ² without features, from the average, variance and count of the targets."""
        raise NotImplementedError

    def information(self, mean: Array, noise: Array) -> Array:
        """The Fisher information of one target about f."""
        raise NotImplementedError

    def sensitivity(self, mean: Array, variance: Array) -> Array:
        """The square of the slope of the prediction in ``mean``."""
        return namespace(mean).ones_like(mean)

    def predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """The mean and variance of a new target."""
        raise NotImplementedError

    def log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """ln p(y), with f integrated out."""
        raise NotImplementedError

    def quantile(self, share: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Of what an interval is given for: a new target, or the probability of a label."""
        raise NotImplementedError

    def cdf(self, value: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """The inverse of ``quantile``."""
        raise NotImplementedError

    def simulate(self, rng: np.random.Generator, f: Array, residual: Array) -> Array:
        """A target, given f and a draw of the Gaussian noise."""
        raise NotImplementedError

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        """p(y | f) as a NumPyro distribution."""
        raise NotImplementedError

    def match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """EP's slope of ln Z, and site precision, for a cell whose tilted mean is ``mean``."""
        raise NotImplementedError

    def latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """The mean, variance and entropy of VI's factor for the latent f + noise."""
        raise NotImplementedError

    def latent_interval(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the latent f + noise lies, given the target."""
        raise NotImplementedError


class Gaussian(Likelihood):
    """y ~ N(f, σ²), eq. 1."""

    has_noise = is_standardized = is_conjugate = True

    def constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        return average, np.maximum(variance, NOISE_FLOOR * np.where(average == 0, 1, average**2))

    def information(self, mean: Array, noise: Array) -> Array:
        return 1 / noise

    def predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise

    def log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        total = variance + noise
        return -(np.log(2 * np.pi * total) + (y - mean) ** 2 / total) / 2

    def quantile(self, share: float, mean: Array, variance: Array, noise: Array) -> Array:
        return mean + special(mean).ndtri(share) * np.sqrt(variance + noise)

    def cdf(self, value: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return special(mean).ndtr((value - mean) / np.sqrt(variance + noise))

    def simulate(self, rng: np.random.Generator, f: Array, residual: Array) -> Array:
        return f + residual

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from numpyro.distributions import Normal

        return Normal(f, noise_std)

    def match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        return (y - mean) / noise, namespace(mean).broadcast_to(1 / noise, mean.shape)

    def latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        zeros = namespace(y).zeros_like(y)
        return y, zeros, zeros

    def latent_interval(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y, y


def inverse_mills(z: Array) -> Array:
    """pdf(z)/Φ(z), with finite values and gradients however far into either tail."""
    return np.sqrt(2 / np.pi) / special(z).erfcx(namespace(z).minimum(z, 25.0) / -np.sqrt(2))


class Probit(Likelihood):
    """A label that is positive with probability Φ(f), eq. 13. Below, t is its sign."""

    is_label = True

    def check(self, y: np.ndarray) -> None:
        if not ((y == 0) | (np.abs(y) == 1) | np.isnan(y)).all():
            raise ValueError("Probit tasks need binary labels, as 0 and 1 or as −1 and 1.")

    def constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        rate = (average * count + 0.5) / (count + 1)  # half a count of each keeps f finite
        return special(rate).ndtri(rate), np.ones_like(rate)

    def information(self, mean: Array, noise: Array) -> Array:
        return inverse_mills(mean) * inverse_mills(-mean)

    def sensitivity(self, mean: Array, variance: Array) -> Array:
        total = 1 + variance
        return namespace(mean).exp(-(mean**2) / total) / (2 * np.pi * total)

    def predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        probability = special(mean).ndtr(mean / np.sqrt(variance + noise))
        probability = probability.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        return probability, probability * (1 - probability)

    def log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return special(mean).log_ndtr((2 * y - 1) * mean / np.sqrt(variance + noise))

    def quantile(self, share: float, mean: Array, variance: Array, noise: Array) -> Array:
        f = mean + special(mean).ndtri(share) * np.sqrt(variance)
        return special(mean).ndtr(f / np.sqrt(noise))

    def cdf(self, value: Array, mean: Array, variance: Array, noise: Array) -> Array:
        f = special(mean).ndtri(value) * np.sqrt(noise)
        return special(mean).ndtr((f - mean) / np.sqrt(variance + 1e-300))

    def simulate(self, rng: np.random.Generator, f: Array, residual: Array) -> Array:
        return (f + residual > 0).astype(float)

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        from ._numpyro.sites import ProbitLabels

        return ProbitLabels(f)

    def match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """The cavity's margin z solves z + a·h(z) = t·mean/√(1 + v), where a = v/(1 + v), v is the
        cavity's variance and h the inverse Mills ratio. Solving for it spares a site per cell.
        """
        xp, total = namespace(mean), 1 + cavity_variance
        slope_of_margin = xp.where(y > 0, 1.0, -1.0) / xp.sqrt(total)
        share, tilted_margin = cavity_variance / total, slope_of_margin * mean
        z = tilted_margin
        for _ in range(_CAVITY_NEWTON_STEPS):
            hazard = inverse_mills(z)
            z = z - (z + share * hazard - tilted_margin) / (1 - share * hazard * (hazard + z))
        hazard = inverse_mills(z)
        curvature = xp.clip(hazard * (hazard + z), 0, 1) / total
        return slope_of_margin * hazard, curvature / (1 - curvature * cavity_variance)

    def latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Eq. 14, N(ν, 1) cut off at zero: with h = pdf(tν)/Φ(tν), its mean is ν + th and its
        variance 1 − h(h + tν).
        """
        sign = namespace(mean).where(y > 0, 1.0, -1.0)
        margin = sign * mean
        hazard = inverse_mills(margin)
        entropy = (1 + np.log(2 * np.pi) - margin * hazard) / 2 + special(mean).log_ndtr(margin)
        return mean + sign * hazard, 1 - hazard * (hazard + margin), entropy

    def latent_interval(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(y > 0, 0, -np.inf), np.where(y > 0, np.inf, 0)


BY_NAME: dict[str, Likelihood] = {"gaussian": Gaussian(), "probit": Probit()}


@dataclasses.dataclass(frozen=True)
class TaskLikelihoods:
    """The likelihood of each task. Tasks of one kind are gathered and handled at once."""

    of_task: tuple[Likelihood, ...]

    def __len__(self) -> int:
        return len(self.of_task)

    def take(self, tasks: Sequence[int] | np.ndarray) -> "TaskLikelihoods":
        return TaskLikelihoods(tuple(self.of_task[p] for p in tasks))

    @functools.cached_property
    def tasks_by_kind(self) -> dict[Likelihood, np.ndarray]:
        return {
            kind: np.flatnonzero([other == kind for other in self.of_task])
            for kind in dict.fromkeys(self.of_task)
        }

    @property
    def has_noise(self) -> np.ndarray:
        return np.array([kind.has_noise for kind in self.of_task], bool)

    @property
    def is_standardized(self) -> np.ndarray:
        return np.array([kind.is_standardized for kind in self.of_task], bool)

    @property
    def is_label(self) -> np.ndarray:
        return np.array([kind.is_label for kind in self.of_task], bool)

    @property
    def is_conjugate(self) -> np.ndarray:
        return np.array([kind.is_conjugate for kind in self.of_task], bool)

    def check(self, Y: np.ndarray) -> None:
        for kind, tasks in self.tasks_by_kind.items():
            kind.check(Y[:, tasks])

    def apply[T: Array | tuple[Array, ...]](
        self, method: Callable[[Likelihood], Callable[..., T]], *arrays: Array
    ) -> T:
        """Call each kind's ``method`` on its own tasks, the last axis of every array."""
        if len(self.tasks_by_kind) == 1:
            return method(self.of_task[0])(*arrays)
        results = [
            method(kind)(*(array[..., tasks] for array in arrays))
            for kind, tasks in self.tasks_by_kind.items()
        ]
        task_order = np.argsort(np.concatenate(list(self.tasks_by_kind.values())))
        leading_shape = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
        xp = namespace(*arrays)

        def join(parts: Sequence[Array]) -> Array:
            whole = [xp.broadcast_to(part, (*leading_shape, part.shape[-1])) for part in parts]
            return xp.concatenate(whole, axis=-1)[..., task_order]

        if isinstance(results[0], tuple):
            return cast(T, tuple(map(join, zip(*results, strict=True))))
        return cast(T, join(cast(list[Array], results)))
