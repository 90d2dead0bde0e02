"""Guesses at where the sweeps are heading. A sweep from any guess gives a valid q and bound."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._numerics.anderson import Memory, extrapolate
from .factors import QGamma, Settings, State

_DEPTH = 10
_MOMENTUM = 0.95


def _slow_variables(state: State, settings: Settings) -> dict[str, Any]:
    """What a sweep reads, on scales where a straight line is a fair guess."""
    omega, chi, phi = state.gamma
    return {
        "gamma": QGamma(omega, *jax.tree.map(jnp.log, (chi, phi))),
        "latent": state.latent,
        "noise": jnp.log(state.noise),
        "tau": jnp.log(state.tau),
        **{n: getattr(state, n) for n in ("loadings", "omegas", "targets", "prior", "wishart")},
    }


def _with_slow_variables(state: State, values: dict[str, Any], settings: Settings) -> State:
    omega, chi, phi = values["gamma"]
    return state._replace(**values)._replace(
        gamma=QGamma(omega, *jax.tree.map(jnp.exp, (chi, phi))),
        noise=jnp.exp(values["noise"]) if settings.noise else state.noise,
        tau=jnp.exp(values["tau"]) if settings.learns_tau else state.tau,
    )


@functools.partial(jax.jit, static_argnames="settings")
def momentum_guess(previous: State, state: State, settings: Settings) -> State:
    """Carry on along the line through the last two accepted sweeps."""
    old, new = _slow_variables(previous, settings), _slow_variables(state, settings)
    ahead = jax.tree.map(lambda a, b: b + _MOMENTUM * (b - a), old, new)
    return _with_slow_variables(state, ahead, settings)


@functools.partial(jax.jit, static_argnames="settings")
def anderson_guess(
    memory: Memory | None, start: State, state: State, settings: Settings
) -> tuple[Memory, State]:
    """Mix the recent sweeps, given that the last led from ``start`` to ``state``."""
    old, new = _slow_variables(start, settings), _slow_variables(state, settings)
    change = jax.tree.map(jnp.subtract, new, old)
    unitless = [
        change["gamma"].phi,
        change["loadings"].mean / jnp.sqrt(state.tau),
        change["targets"].response / jnp.sqrt(jnp.mean(state.targets.response**2) + 1e-300),
        *(change[name] for name in ("noise", "tau", "prior", "wishart")),
    ]
    image, unravel = ravel_pytree(new)
    memory, move = extrapolate(memory, image, ravel_pytree(unitless)[0], _DEPTH)
    return memory, _with_slow_variables(state, unravel(image + move), settings)
