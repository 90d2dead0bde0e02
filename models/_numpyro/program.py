"""The generative model of eq. 1, 6 and 13 as a NumPyro program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from .._hyperparameters import Declaration
from .._layout import Blocks, Layout, cholesky
from .._model import OFFSET_VARIANCE, Model
from ..distributions import GIG
from ..priors import Custom
from .sites import MixedTargets, grouped_normal

_HYPERPRIOR_WIDTH = 2.0


class Scales(NamedTuple):
    """Everything above W and Z in the hierarchy."""

    roots: Blocks  # Cholesky factors of Ω_i/γ_i
    loadings: Array  # V, P×K
    residual_root: Array  # √τ I, or the Cholesky factor of a fixed Σ
    task_covariance: Array  # Σ


def _sample(name: str, law: Any) -> Array:
    return jnp.asarray(numpyro.sample(name, law))


def _sample_hyperparameters[T: Declaration](declaration: T) -> T:
    """Give each value that was left out a normal prior, on the log scale if its sign is known."""
    values = {}
    for name, span in declaration._learnt().items():
        low, high = sorted([span.to_free(span.low), span.to_free(span.high)])
        law = dist.TruncatedNormal(span.to_free(span.start), _HYPERPRIOR_WIDTH, low=low, high=high)
        if high - low > 100:  # bounds this wide hold all the mass, and only distort the sampler
            law = dist.Normal(span.to_free(span.start), _HYPERPRIOR_WIDTH)
        values[name] = span.from_free(_sample(f"{name}_free", law))
        numpyro.deterministic(name, values[name])
    return declaration._with(values)


def _sample_gamma(model: Model, layout: Layout, n_tasks: int) -> Array:
    """γ_i ~ GIG(ω, χ, φ), (Q,)."""
    if isinstance(model.prior, Custom):
        law = model.prior.distribution
    else:
        law = GIG(*_sample_hyperparameters(model.prior).gig(n_tasks, layout.sizes))
    return _sample("gamma", law.expand(layout.sizes.shape).to_event(1))


def _sample_omegas(model: Model, layout: Layout) -> list[Array]:
    """Ω_i ~ InverseWishart(D_i + υ − 1, λI), one site per group size."""
    law: Any = model.group_covariance
    if any(model._has_omega(size) for _, size in layout.shapes):
        law = _sample_hyperparameters(law)
    omegas = []
    for count, size in layout.shapes:
        omega = jnp.broadcast_to(jnp.eye(size), (count, size, size))
        if model._has_omega(size):
            site = dist.InverseWishart(size + law.upsilon - 1, scale_matrix=law.lambda_ * omega)
            omega = _sample(f"Omega_{size}", site.to_event(1))
        omegas.append(omega)
    return omegas


def _sample_loadings(model: Model, n_tasks: int) -> tuple[Array, Array]:
    """V ~ MN(0, τI, I), and the root of the covariance of W around VZ."""
    rank = model._rank(n_tasks)
    loadings = jnp.zeros((n_tasks, rank))
    if model.task_covariance is not None:
        return loadings, jnp.asarray(np.linalg.cholesky(model.task_covariance))
    tau = _sample("tau", dist.LogNormal(-1.0, 1.0)) if model.tau is None else model.tau
    root = jnp.sqrt(tau) * jnp.eye(n_tasks)
    if rank:
        loadings = _sample("V", dist.MatrixNormal(loadings, root, jnp.eye(rank)))
    return loadings, root


def sample_scales(model: Model, layout: Layout, n_tasks: int) -> Scales:
    """Sample γ, Ω and V, and record the identified ``scale`` and ``task_correlation``."""
    gamma = _sample_gamma(model, layout, n_tasks)
    omegas = _sample_omegas(model, layout)
    loadings, residual_root = _sample_loadings(model, n_tasks)
    covariance = loadings @ loadings.T + residual_root @ residual_root.T
    deviation = jnp.sqrt(jnp.diag(covariance))
    spread = jnp.concatenate([jnp.einsum("gaa->g", omega) / omega.shape[1] for omega in omegas])
    spread = spread[np.argsort(layout.group_order)]
    numpyro.deterministic("scale", jnp.mean(deviation**2) * spread / gamma)
    numpyro.deterministic("task_covariance", covariance)
    numpyro.deterministic("task_correlation", covariance / jnp.outer(deviation, deviation))
    roots = tuple(
        cholesky(omega) / jnp.sqrt(gamma[groups])[:, None, None]
        for omega, groups in zip(omegas, layout.buckets, strict=True)
    )
    return Scales(roots, loadings, residual_root, covariance)


def sample_noise(model: Model, n_tasks: int) -> Array:
    """The Cholesky factor of Ψ, P×P. Labels have σ = 1."""
    is_probit = model._is_probit(n_tasks)
    if model.noise_variance is not None:
        return jnp.asarray(np.linalg.cholesky(model._fixed_noise(n_tasks)))
    root = jnp.eye(n_tasks)
    if is_probit.all():
        return root
    shape = () if model.noise == "shared" else (n_tasks,)
    variance = _sample("noise_variance", dist.LogNormal(-1.0, 3.0).expand(shape).to_event())
    if model.noise == "correlated" and n_tasks > 1:
        root = _sample("noise_correlation_root", dist.LKJCholesky(n_tasks, 1.0))
    return jnp.where(is_probit, 1.0, jnp.sqrt(variance))[:, None] * root


def sample_offsets(name: str, shape: tuple[int, ...]) -> Array:
    return _sample(name, dist.Normal(0.0, OFFSET_VARIANCE**0.5).expand(shape).to_event())


def _sample_weights(scales: Scales, layout: Layout) -> Array:
    """Z_i ~ MN(0, I, Ω_i/γ_i) and W_i ~ MN(V Z_i, τI, Ω_i/γ_i)."""
    rank = scales.loadings.shape[1]
    latent = jnp.zeros((rank, len(layout.order)))
    if rank:
        order = np.argsort(np.argsort(layout.order))
        latent = _sample("Z", grouped_normal(latent, jnp.eye(rank), scales.roots, order))[:, order]
    location = scales.loadings @ latent
    return _sample(
        "W", grouped_normal(location, scales.residual_root, scales.roots, layout.column_order)
    )


def _observe(model: Model, location: Array, Y: Any, sample_weight: Any) -> Any:
    n_rows, n_tasks = location.shape
    noise_root, is_probit = sample_noise(model, n_tasks), model._is_probit(n_tasks)
    weight = 1.0 if sample_weight is None else jnp.asarray(sample_weight, dtype=float)
    law: Any
    if model.noise == "correlated":
        law = dist.MultivariateNormal(location, scale_tril=noise_root)
    else:
        deviation = jnp.diag(noise_root)
        law = dist.Normal(location, deviation)
        if is_probit.any():
            law = MixedTargets(location, deviation, is_probit)
        if Y is not None:
            law, Y = law.mask(~jnp.isnan(Y)), jnp.nan_to_num(Y)
        law = law.to_event(1)
    with numpyro.plate("row", n_rows), numpyro.handlers.scale(scale=weight):
        return numpyro.sample("Y", law, obs=Y)


def _check_data(model: Model, X: Array, Y: Array | None, n_tasks: int | None) -> int:
    """Return P. Values are checked only where they are not being traced."""
    if X.ndim != 2:
        raise ValueError(f"X must be N×D; got shape {X.shape}.")
    if Y is None:
        if n_tasks is None:
            raise ValueError("Give Y to condition on, or n_tasks to simulate.")
    elif Y.ndim != 2 or len(Y) != len(X) or n_tasks not in (None, Y.shape[1]):
        raise ValueError(f"Y must be {len(X)}×{n_tasks or 'P'} to match X; got shape {Y.shape}.")
    else:
        n_tasks = Y.shape[1]
        if not isinstance(Y, jax.core.Tracer):
            values = np.asarray(Y)
            if model.noise == "correlated" and np.isnan(values).any():
                raise ValueError('noise="correlated" needs complete targets, but Y holds NaN.')
            labels = np.nan_to_num(values[:, model._is_probit(n_tasks)])
            if not np.isin(labels, (-1, 0, 1)).all():
                raise ValueError("Probit tasks need binary labels, as 0 and 1 or as −1 and 1.")
    model._check_tasks(n_tasks)
    return n_tasks


def program(model: Model, X: Any, Y: Any, n_tasks: int | None, sample_weight: Any) -> Any:
    """Sample the hierarchy from the top down and return Y."""
    X = jnp.asarray(X, dtype=float)
    if Y is not None:
        Y = jnp.asarray(Y, dtype=float)
        Y = Y[:, None] if Y.ndim == 1 else Y
    n_tasks = _check_data(model, X, Y, n_tasks)
    layout = model._layout(X.shape[1])
    weights = _sample_weights(sample_scales(model, layout, n_tasks), layout)
    return _observe(model, X @ weights.T + sample_offsets("mu", (n_tasks,)), Y, sample_weight)
