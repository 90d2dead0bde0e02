"""Guesses at where the sweeps are heading. A sweep from any guess gives a valid q and bound."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ...models._arrays import Array
from .._numerics.anderson import Memory, extrapolate
from .._numerics.backend import JAX, map_arrays
from .._results.factors import QGamma, QGroupCovariance, QLoadings
from .state import QTargets, QTiltedGamma, Settings, State

_DEPTH = 10
_MOMENTUM = 0.95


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


def _momentum(previous: _Slow, latest: _Slow) -> _Slow:
    old, new = previous.map_positive(jnp.log), latest.map_positive(jnp.log)
    return map_arrays(lambda a, b: b + _MOMENTUM * (b - a), old, new).map_positive(jnp.exp)


def momentum_guess(previous: State, state: State, settings: Settings) -> State:
    """Carry on along the line through the last two accepted sweeps."""
    return JAX.compile(_momentum)(_Slow.of(previous), _Slow.of(state)).put_into(state, settings)


def _anderson(memory: Memory | None, start: _Slow, latest: _Slow) -> tuple[Memory, _Slow]:
    old, new = start.map_positive(jnp.log), latest.map_positive(jnp.log)
    change, response = map_arrays(jnp.subtract, new, old), latest.targets.response.of_features
    unitless = [
        change.gamma.mean if isinstance(change.gamma, QTiltedGamma) else change.gamma.phi,
        change.loadings.mean / jnp.sqrt(latest.tau),
        change.targets.response.of_features / jnp.sqrt(jnp.mean(response**2) + 1e-300),
        change.noise,
        change.tau,
        change.prior_point,
        change.wishart_point,
    ]
    image, unravel = ravel_pytree(new)
    memory, move = extrapolate(memory, image, ravel_pytree(unitless)[0], _DEPTH)
    return memory, unravel(image + move).map_positive(jnp.exp)


def anderson_guess(
    memory: Memory | None, start: State, state: State, settings: Settings
) -> tuple[Memory, State]:
    """Mix the recent sweeps, given that the last led from ``start`` to ``state``."""
    memory, guess = JAX.compile(_anderson)(memory, _Slow.of(start), _Slow.of(state))
    return memory, guess.put_into(state, settings)
