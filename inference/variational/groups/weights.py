"""The factors q(γ_i, W_i) of one bucket of groups: their update, and expectations under them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...conditionals.bayes_factors import log_bayes_factors_on_grid
from ...numerics.backend import column_slices
from ...posterior.groups import Cavities

_NO_MASS = 1e-14


class Bucket(NamedTuple):
    """The G groups of one size."""

    features: np.ndarray  # X̃, (G, size, r)
    groups: slice  # among all, in solver order
    columns: slice

    def by_group(self, weights: np.ndarray) -> np.ndarray:
        """Its columns of P×D, as (G, P, size)."""
        own = weights[:, self.columns].reshape(len(weights), *self.features.shape[:2])
        return own.swapaxes(0, 1)

    def blocks(self, precisions: np.ndarray) -> np.ndarray:
        """C_ik = X̃_iᵀ diag(λ_k) X̃_i, (G, P, size, size)."""
        x = self.features
        if x.shape[1] == 1:
            return (x[:, 0] ** 2 @ precisions.T)[..., None, None]
        return np.stack([x * row @ x.mT for row in precisions], axis=1)

    def fit_variances(self, covariances: np.ndarray) -> np.ndarray:
        """V_kn = Σ_i x̃_inᵀ Cov(W_ik) x̃_in, P×r."""
        x = self.features
        if x.shape[1] == 1:
            return covariances[..., 0, 0].T @ x[:, 0] ** 2
        return np.array([(own @ x * x).sum((0, 1)) for own in covariances.swapaxes(0, 1)])


class Tilted(NamedTuple):
    """q(γ_i, W_i) ∝ p(γ_i) p(W_i | γ_i) × the group's cavity."""

    log_evidence: np.ndarray  # ln L_gi, of zero and each v_g, (1 + points, G)
    probabilities: np.ndarray  # ∝ π_gi L_gi
    mean: np.ndarray  # of the coordinates, (G, P, size)
    leverage: np.ndarray  # at least the largest eigenvalue of c·Cov(z), (G,)
    divergence: np.ndarray  # KL(q ‖ p), (G,)


def tilt(cavities: Cavities, log_masses: np.ndarray, grid: np.ndarray) -> Tilted:
    """ln L_g = Σ (h²s − ln(1 + v_g c))/2, and KL = Σ (h⟨z⟩ − c⟨z²⟩/2) − ln Σ_g π_g L_g."""
    shape = cavities.linear.shape
    c, h = (own.reshape(len(own), -1) for own in cavities[1:])
    v = np.append(0, grid)
    log_evidence, kept = log_bayes_factors_on_grid(h, c, v)
    logs = log_masses + log_evidence
    joint = np.exp(logs - (largest := logs.max(0)))
    probabilities = joint / (total := joint.sum(0))
    weighted = (probabilities.T * v)[:, None]
    s, squares = (weighted @ kept)[:, 0], (weighted * v @ kept**2)[:, 0]
    return Tilted(
        log_evidence=log_evidence,
        probabilities=probabilities,
        mean=(h * s).reshape(shape),
        leverage=(c * s).max(1) + (c * h**2 * (squares - s**2)).sum(1),
        divergence=(h**2 * s - c * (s + h**2 * squares) / 2).sum(1) - largest - np.log(total),
    )


def _project(features: np.ndarray, basis: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """basisᵀ X̃_iᵀ scores, (G, P, size)."""
    n_groups, size, n_axes = features.shape
    cross = features.reshape(n_groups * size, n_axes) @ scores.T
    return (cross.reshape(n_groups, size, -1).mT[..., None, :] @ basis)[..., 0, :]


def find_cavities(
    bucket: Bucket,
    roots: np.ndarray,
    task_variances: np.ndarray,
    precisions: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> Cavities:
    """With L the root of Ω_i, the eigenvalues and vectors of e_k LᵀC_ikL are c and Q. The basis is
    √e_k·LQ, and h = basisᵀ(X̃_iᵀ(λ_k∘R_k) + C_ik m_ik) for the group's present mean m.
    """
    blocks, basis = bucket.blocks(precisions), roots[:, None] * task_variances[:, None, None] ** 0.5
    values = (white := basis.mT @ blocks @ basis)[..., 0]
    if roots.shape[1] > 1:
        values, vectors = np.linalg.eigh(white)
        basis = basis @ vectors
    own = (bucket.by_group(weights)[..., None, :] @ blocks @ basis)[..., 0, :]
    linear = own + _project(bucket.features, basis, precisions * residuals)
    return Cavities(basis, values.clip(0), linear)


def slices_of(cavities: Cavities, grid: np.ndarray) -> list[slice]:
    """Of so few groups that an array by point and coordinate stays in the cache."""
    return column_slices(cavities.linear.T, len(grid) * cavities.linear[0].size, fewest=1)


def update_groups(
    bucket: Bucket,
    found: Cavities,
    precisions: np.ndarray,
    weights: np.ndarray,
    leverages: np.ndarray,
    log_masses: np.ndarray,
    grid: np.ndarray,
) -> tuple[Cavities, Tilted, np.ndarray]:
    """Give each group in turn the tilted distribution of its cavity, which maximises the ELBO.

    The clearest group goes first, so that it takes the effect from its neighbours. Groups whose
    leverages sum to under 1, before and after, cannot undo each other's gain, and go at once.
    ``found`` are the cavities before any has moved. Returns how far the fit has moved too, P×r.
    """
    x, old, (basis, c, h) = bucket.features, bucket.by_group(weights), found
    h, moved = h.copy(), np.zeros_like(precisions)
    order = np.argsort(-(h**2 / (c + 1e-9 * c.max() + 1e-300)).sum((1, 2)), kind="stable")
    log_masses = np.broadcast_to(log_masses, (1 + len(grid), len(x)))
    done, length, pieces, most = 0, 1, [], slices_of(found, grid)[0].stop
    while done < len(order):
        cavities = found.take(groups := order[done : done + length])
        lost = _project(x[groups], cavities.basis, precisions * moved)
        cavities = cavities._replace(linear=cavities.linear - lost)
        tilted = tilt(cavities, log_masses[:, groups], grid)
        used = np.cumsum(np.maximum(tilted.leverage, leverages[groups]))
        n = max(int(np.searchsorted(used, 1.0)), 1)
        groups, kept = groups[:n], slice(n)
        moves = cavities.take(kept).weights(tilted.mean[kept]) - old[groups]
        moved += np.tensordot(moves, x[groups], ([0, 2], [0, 1]))
        h[groups] = cavities.linear[kept]
        pieces.append(
            [*(part[:, kept].T for part in tilted[:2]), *(part[kept] for part in tilted[2:])]
        )
        done, length = done + n, int(min(1 + 1.2 * n / max(used[n - 1], 0.1), most))
    back = np.argsort(order)
    logs, probabilities, *rest = (
        np.concatenate(parts)[back] for parts in zip(*pieces, strict=True)
    )
    return Cavities(basis, c, h), Tilted(logs.T, probabilities.T, *rest), moved


class Component(NamedTuple):
    """Some groups, given each point of the grid that has any probability, and zero."""

    groups: slice
    cavities: Cavities
    variances: np.ndarray  # v, (points, 1)
    probabilities: np.ndarray  # (points, G, 1, 1)
    s: np.ndarray  # (points, G, P, size)


def components(
    cavities: Cavities, probabilities: np.ndarray, grid: np.ndarray
) -> Iterator[Component]:
    for groups in slices_of(cavities, grid):
        is_kept = np.append(True, probabilities[1:, groups].max(1) > _NO_MASS)
        some, v = cavities.take(groups), np.append(0, grid)[is_kept, None]
        yield Component(groups, some, v, probabilities[is_kept, groups, None, None], some.given(v))


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Σ over the first axis of outer products along the last."""
    if first.shape[-1] == 1:
        return np.einsum("g...,g...->...", first, second)[..., None]
    return np.moveaxis(first, 0, -1) @ np.moveaxis(second, 0, -2)


class Moments(NamedTuple):
    """Of the rotated weights w."""

    covariances: np.ndarray  # Cov(w_ik), (G, P, size, size)
    task_scatter: np.ndarray  # Σ_i ⟨m Ω⁻¹ mᵀ/v⟩ for the means m given v, P×P
    counts: np.ndarray  # Σ_i Σ ⟨s⟩c: how many features inform each rotated task, (P,)
    group_scatter: np.ndarray  # ⟨wᵀ diag(e)⁻¹ w/v⟩, (G, size, size)


def moments(
    cavities: Cavities,
    tilted: Tilted,
    grid: np.ndarray,
    roots: np.ndarray,
    task_variances: np.ndarray,
) -> Moments:
    parts, whiten = [], np.linalg.inv(roots)
    for groups, own, v, p, s in components(cavities, tilted.probabilities, grid):
        means, mean_s = own.weights(own.linear * s), (p * s).sum(0)
        shifts = means - own.weights(tilted.mean[groups])
        within = own.basis * mean_s[..., None, :] @ own.basis.mT
        scaled = means[1:] * np.sqrt(p[1:] / v[1:, ..., None, None])
        white = scaled / roots[groups] if s.shape[-1] == 1 else scaled @ whiten[groups].mT
        flat = white.swapaxes(-1, -2).reshape(-1, len(task_variances))
        left = own.basis * (1 - mean_s * own.precision)[..., None, :] @ own.basis.mT
        part = Moments(
            covariances=within + _products(p * shifts, shifts),
            task_scatter=flat.T @ flat,
            counts=(mean_s * own.precision).sum((0, 2)),
            group_scatter=np.tensordot(
                1 / task_variances, _products(scaled, scaled) + left, (0, 1)
            ),
        )
        parts.append(part)
    covariances, scatters, counts, of_groups = zip(*parts, strict=True)
    return Moments(
        np.concatenate(covariances),
        np.sum(scatters, axis=0),
        np.sum(counts, axis=0),
        np.concatenate(of_groups),
    )
