"""Guesses of where the sweeps are heading, by momentum and by Anderson acceleration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....models._arrays import Array
from ...numerics.backend import map_arrays
from ...posterior.factors import QGamma, QGroupCovariance, QLoadings
from .state import QTargets, QTiltedGamma, Settings, State

_DEPTH = 10
_MOMENTUM = 0.95


class Memory(NamedTuple):
    """The latest images g(x) and residuals g(x) − x, newest first, and how many were seen."""

    images: np.ndarray
    residuals: np.ndarray
    seen: np.ndarray


def extrapolate(
    memory: Memory | None, image: np.ndarray, residual: np.ndarray, depth: int
) -> tuple[Memory, np.ndarray]:
    """Record one step, and return the move from ``image`` to the mixture of least residual."""
    if memory is None:
        memory = Memory(
            images=np.zeros((depth, image.size)),
            residuals=np.zeros((depth, residual.size)),
            seen=np.zeros((), int),
        )
    images = np.vstack([image, memory.images[:-1]])
    residuals = np.vstack([residual, memory.residuals[:-1]])
    differences = np.where(np.arange(depth)[:, None] <= memory.seen, residuals - residual, 0)
    normal = differences @ differences.T
    ridge = (1e-10 * np.trace(normal) + 1e-300) * np.eye(depth)
    mixture = np.linalg.solve(normal + ridge, -differences @ residual)
    return Memory(images, residuals, memory.seen + 1), mixture @ images - mixture.sum() * image


class _Slow(NamedTuple):
    """What a sweep reads before it has updated it."""

    gamma: QGamma | QTiltedGamma
    latent_mean: Array
    loadings: QLoadings
    group_covariances: tuple[QGroupCovariance | None, ...]
    targets: QTargets
    noise: Array
    tau: Array
    prior_point: Array
    wishart_point: Array

    @classmethod
    def of(cls, state: State) -> "_Slow":
        shared = {name: getattr(state, name) for name in cls._fields if name != "latent_mean"}
        return cls(latent_mean=state.latent.mean, **shared)

    def put_into(self, state: State, settings: Settings) -> State:
        """Fixed values stay exactly as they are."""
        shared = self._asdict()
        latent = state.latent._replace(mean=shared.pop("latent_mean"))
        return state._replace(latent=latent, **shared)._replace(
            noise=self.noise if settings.learns_noise else state.noise,
            tau=self.tau if settings.learns_tau else state.tau,
        )

    def map_positive(self, function: Callable[[Array], Array]) -> "_Slow":
        """A straight line is a fair guess for these only on a log scale."""
        gamma = self.gamma
        if isinstance(gamma, QTiltedGamma):
            gamma = gamma._replace(mean=function(gamma.mean))
        else:
            chi, phi = map_arrays(function, (gamma.chi, gamma.phi))
            gamma = gamma._replace(chi=chi, phi=phi)
        return self._replace(gamma=gamma, noise=function(self.noise), tau=function(self.tau))


class Run(NamedTuple):
    state: State  # the last accepted sweep
    elbo: float
    guess: State  # where the next sweep starts
    streak: int = 0  # accepted sweeps since the last refusal
    memory: Memory | None = None
    uses_momentum: bool = False


def _momentum_guess(previous: State, state: State, settings: Settings) -> State:
    """Carry on along the line through the last two accepted sweeps."""
    old, new = (_Slow.of(own).map_positive(np.log) for own in (previous, state))
    moved = map_arrays(lambda a, b: b + _MOMENTUM * (b - a), old, new)
    return moved.map_positive(np.exp).put_into(state, settings)


def _anderson_guess(run: Run, state: State, settings: Settings) -> tuple[Memory, State]:
    """Mix the recent sweeps, given that the last led from the run's guess to ``state``."""
    latest = _Slow.of(state)
    old, new = _Slow.of(run.guess).map_positive(np.log), latest.map_positive(np.log)
    change, response = map_arrays(np.subtract, new, old), latest.targets.response.of_features
    unitless = [
        change.gamma.mean if isinstance(change.gamma, QTiltedGamma) else change.gamma.phi,
        change.loadings.mean / np.sqrt(latest.tau),
        change.targets.response.of_features / np.sqrt(np.mean(response**2) + 1e-300),
        change.noise,
        change.tau,
        change.prior_point,
        change.wishart_point,
    ]
    leaves: list[Array] = []
    map_arrays(leaves.append, new)
    image, residual = (np.concatenate([*map(np.ravel, parts)]) for parts in (leaves, unitless))
    memory, move = extrapolate(run.memory, image, residual, _DEPTH)
    moves = iter(np.split(move, np.cumsum([np.size(leaf) for leaf in leaves])))
    moved = map_arrays(lambda leaf: leaf + next(moves).reshape(np.shape(leaf)), new)
    return memory, moved.map_positive(np.exp).put_into(state, settings)


def accelerated(run: Run, state: State, elbo: float, settings: Settings) -> Run:
    """Keep a sweep from a guess only if the ELBO rose, and guess again.

    Anderson's guess is best near an optimum, and momentum along a slow drift, so a refusal of
    one hands over to the other.
    """
    if run.streak > 1 and not run.elbo <= elbo < np.inf:
        return Run(run.state, run.elbo, guess=run.state, uses_momentum=not run.uses_momentum)
    memory = None
    if run.uses_momentum:
        guess = _momentum_guess(run.state, state, settings) if run.streak else state
    else:
        memory, guess = _anderson_guess(run, state, settings)
    return run._replace(state=state, elbo=elbo, guess=guess, streak=run.streak + 1, memory=memory)
