"""q(γ) by quadrature, for a prior that has no closed forms."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma

from ...models._arrays import Array
from ...models._mixing import precision
from ...models._search_space import SearchSpace
from .._numerics.backend import JAX
from .._numerics.newton import maximize
from .._numerics.quadrature import NODES, Tilt, tilt
from .._results.factors import QGammaTable
from .expectations import group_radii
from .state import QTiltedGamma, Settings, State, groups_of

_TOLERANCE = 1e-3


def _tilt(
    state: State, settings: Settings, point: Array, q: QTiltedGamma, n_nodes: int = NODES
) -> Tilt:
    prior = precision(SearchSpace(settings.prior).at(point), groups_of(state, settings))
    return tilt(prior, q.power, q.rate, n_nodes)


def untilted(power: Array, rate: Array) -> QTiltedGamma:
    """Gamma(a, b), which is q(γ) under ARD. Its bound is never read."""
    return QTiltedGamma(power, rate, 0 * rate, power / rate, digamma(power) - jnp.log(rate))


def update_gamma_and_prior(state: State, settings: Settings, under_ard: Array | bool) -> State:
    """q(γ_i) = p(γ_i) γ_i^a exp(−b γ_i)/Z_i, with a = (P + K)D_i/2 and b = tr(⟨Ω_i⁻¹⟩B_i)/2.

    With that q the bound is Σ_i ln Z_i plus a constant, so the hyperparameters first take a step up
    that sum. Holding q still, as eq. 10 to 12 do, could never move the edge of p's support.
    """
    power = (state.n_tasks + state.rank) * jnp.asarray(settings.sizes, float) / 2
    ard = untilted(power, group_radii(state, settings) / 2)

    def objective(point: Array) -> Array:
        tilted = _tilt(state, settings, point, ard)
        return jnp.where(tilted.is_resolved, tilted.log_normalizer, -jnp.inf).sum()

    bounds = SearchSpace(settings.prior).bounds
    point = maximize(objective, state.prior_point, bounds, most_steps=1)
    tilted = _tilt(state, settings, point, ard)
    gamma = ard._replace(
        log_normalizer=tilted.log_normalizer,
        mean=jnp.where(under_ard, ard.mean, (tilted.masses * jnp.exp(tilted.log_gamma)).sum(0)),
        mean_log=(tilted.masses * tilted.log_gamma).sum(0),
    )
    return state._replace(gamma=gamma, prior_point=point)


def tilted_divergence(q: QTiltedGamma) -> Array:
    """Σ_i KL(q(γ_i) ‖ p(γ_i))."""
    return (q.power * q.mean_log - q.rate * q.mean - q.log_normalizer).sum()


def _finer(state: State, settings: Settings) -> Tilt:
    assert isinstance(state.gamma, QTiltedGamma)
    return _tilt(state, settings, state.prior_point, state.gamma, 2 * NODES)


def tabulate(state: State, settings: Settings) -> QGammaTable:
    """q(γ) in a form that needs no prior, from twice the nodes, which checks those of the fit."""
    assert isinstance(state.gamma, QTiltedGamma)
    with JAX.float64():
        finer = Tilt(*map(np.asarray, JAX.compile(_finer, "settings")(state, settings)))
    error = np.abs(finer.log_normalizer - state.gamma.log_normalizer)
    if not (finer.is_resolved & (error < _TOLERANCE)).all():
        raise ValueError(
            f"fit_vi cannot integrate {settings.prior!r} accurately: it has a jump, or a part that "
            "is too narrow. Smooth or widen it, or use fit_ep or fit_nuts."
        )
    return QGammaTable(finer.edges, finer.masses)
