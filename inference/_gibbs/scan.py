"""The pass over the groups, in JAX.

Tasks are rotated, so that noise and prior are independent between them, and the features within a
group are orthogonal. With H = F(C − WG), all else then says exp(hw − cw²/2) of a weight, where
c = G_jj and h = H_kj + c·w_kj.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, ops

from ...models._arrays import Array, Scalar
from . import tuning
from .state import OFF, SHARED, TASK_SPECIFIC


class Features(NamedTuple):
    gram: Array  # G
    squares: Array  # its diagonal
    group: Array  # of each feature
    edges: Array  # the first feature of each group, and then D


class Tasks(NamedTuple):
    forward: Array  # F
    variances: Array  # e: a shared weight has the prior variance v·e_k
    units: Array  # a task-specific weight has v times its task's


class Groups(NamedTuple):
    """What the pass changes."""

    kind: Array
    variance: Array  # v
    weights: Array  # FW
    residual: Array  # H
    n_drawn: Scalar  # how many rows of the normal draws are used up


class Moves(NamedTuple):
    """The active groups to relocate."""

    n_moves: Scalar
    groups: Array
    scores: Array  # ln of the prior odds of each effect in each group, plus Gumbel noise


class Candidates(NamedTuple):
    """Variances drawn from the prior: some for a shared effect, and last one for a task-specific
    one.
    """

    variances: Array  # (candidates, Q)
    log_odds: Array  # of each, against off
    uniforms: Array  # (2, Q)


def _log_evidence(h: Array, c: Array, prior_variance: Array) -> Array:
    """ln L = (h²s − ln(1 + uc))/2 with s = u/(1 + uc), relative to a weight of zero."""
    one_plus_uc = 1 + prior_variance * c
    log = jnp.log(one_plus_uc.astype(jnp.float32))  # within 10⁻⁶, and several times quicker
    return (h**2 * prior_variance / one_plus_uc - log) / 2


class _Pass(NamedTuple):
    features: Features
    tasks: Tasks
    normals: Array  # (rows, P)
    largest_group: int

    def _task_specific(self, effect_type: Array) -> tuple[Array, Array]:
        """f = F[:, p], which turns a weight on task p into rotated ones, and that task's unit."""
        task = jnp.maximum(effect_type - TASK_SPECIFIC, 0)
        return self.tasks.forward[:, task], self.tasks.units[task]

    def assign(
        self, groups: Groups, i: Array, effect_type: Any, variance: Array, stop: Array
    ) -> Groups:
        """Draw group i's weights from N(hs, s) up to the feature ``stop``, and bring H along.

        Only the loop writes to the large arrays, and it reads neither, so XLA does not copy them.
        """
        features, (f, unit), width = (
            self.features,
            self._task_specific(effect_type),
            self.largest_group,
        )
        left = jnp.minimum(first := features.edges[i], len(features.group) - width)
        old, residual, c = (
            lax.dynamic_slice_in_dim(part, left, width, -1).T
            for part in (groups.weights, groups.residual, features.squares[None])
        )
        h, z = residual + c * old, lax.dynamic_slice_in_dim(self.normals, groups.n_drawn, width)
        z = jnp.roll(z, first - left, axis=0) if width > 1 else z
        s = 1 / (1 / (variance * self.tasks.variances) + c)
        specific_s = 1 / (1 / (variance * unit) + c * (f * f).sum())
        specific = f * (
            (f * h).sum(1, keepdims=True) * specific_s + jnp.sqrt(specific_s) * z[:, :1]
        )
        new = jnp.where(effect_type == SHARED, h * s + jnp.sqrt(s) * z, specific) * (
            effect_type != OFF
        )
        shifts = new - old

        def write(j: Array, groups: Any) -> Groups:
            return Groups(
                kind=groups.kind.at[i].set(effect_type),
                variance=groups.variance.at[i].set(variance),
                weights=lax.dynamic_update_index_in_dim(groups.weights, new[j - left], j, 1),
                residual=groups.residual - shifts[j - left, :, None] * features.gram[j],
                n_drawn=groups.n_drawn + (effect_type != OFF),
            )

        return lax.fori_loop(first, stop, write, groups)

    def relocate(self, groups: Groups, moves: Moves) -> Groups:
        """Remove an effect, and draw its place among the groups that are off, its own included."""
        features, c, n_groups = self.features, self.features.squares, len(groups.kind)

        def move(m: Array, groups: Groups) -> Groups:
            old = moves.groups[m]
            effect_type, variance = groups.kind[old], groups.variance[old]
            groups = self.assign(groups, old, OFF, variance, features.edges[old + 1])
            f, unit = self._task_specific(effect_type)
            logs = lax.cond(
                effect_type == SHARED,
                lambda h: _log_evidence(h, c, variance * self.tasks.variances[:, None]).sum(0),
                lambda h: _log_evidence(
                    (f[:, None] * h).sum(0), c * (f * f).sum(), variance * unit
                ),
                groups.residual,
            )
            if n_groups < len(c):
                logs = ops.segment_sum(logs, features.group, n_groups, indices_are_sorted=True)
            new = jnp.where(groups.kind == OFF, logs + moves.scores[m], -jnp.inf).argmax()
            return self.assign(groups, new, effect_type, variance, features.edges[new + 1])

        return lax.fori_loop(0, moves.n_moves, move, groups)

    def scan(self, groups: Groups, candidates: Candidates, has_task_specific: bool) -> Groups:
        """Draw each group's kind and variance in turn, with its weights integrated out.

        A group chooses among the candidates, of which its present variance is one; that leaves the
        posterior as it is. Most groups stay as they are, so a window of features is scored at once,
        and the pass jumps to the first that does not. Shared weights are drawn again later.
        """
        features, tasks, n_features = self.features, self.tasks, len(self.features.group)
        n_shared = len(candidates.variances) - 1
        width = min(n_features, max(tuning.WINDOW, self.largest_group))
        is_present = jnp.zeros(candidates.variances.shape, bool)
        is_present = (
            is_present.at[0].set(groups.kind == SHARED).at[-1].set(groups.kind >= TASK_SPECIFIC)
        )
        variances = jnp.where(is_present, groups.variance, candidates.variances)
        needed = jnp.log(candidates.uniforms[0] / (1 - candidates.uniforms[0]))
        by_group = variances, candidates.log_odds, needed, candidates.uniforms[1], groups.kind
        by_feature = (part[..., features.group] for part in (*by_group, features.edges[1:]))
        columns = (features.squares, features.group, groups.weights, *by_feature)

        def step(carry: tuple[Any, Groups]) -> tuple[Any, Groups]:
            start, groups = carry
            left = jnp.minimum(start, n_features - width)
            h, c, group, weights, v, log_odds, needed, level, effect_type, end = (
                lax.dynamic_slice_in_dim(part, left, width, -1)
                for part in (groups.residual, *columns)
            )
            h = h + c * weights
            logs = _log_evidence(h, c, v[:-1, None] * tasks.variances[:, None]).sum(1)
            prior = log_odds[:-1]
            if has_task_specific:
                specific_c = jnp.outer((tasks.forward**2).sum(0), c)
                specific = _log_evidence(
                    tasks.forward.T @ h, specific_c, jnp.outer(tasks.units, v[-1])
                )
                logs = jnp.vstack([logs, specific])
                prior = jnp.vstack([prior, jnp.broadcast_to(log_odds[-1], specific.shape)])
            if len(groups.kind) < n_features:
                logs = logs @ (group[:, None] == group)
            largest = (logs + prior).max(0)
            odds = jnp.exp(logs + prior - largest)
            total = odds.sum(0)
            is_on = largest + jnp.log(total) > needed
            stays = jnp.where(
                is_on, (effect_type == SHARED) & (level * total <= odds[0]), effect_type == OFF
            )
            is_inside = (end > start) & (end <= left + width)
            at = jnp.where(is_inside & ~stays, jnp.arange(width), width).min()
            is_found, at = at < width, at % width
            choice = (np.tri(len(odds))[:-1] @ odds[:, at] < level[at] * total[at]).sum()
            new = is_on[at] * jnp.where(
                choice < n_shared, SHARED, TASK_SPECIFIC + choice - n_shared
            )
            variance = v[jnp.minimum(choice, n_shared), at]
            groups = self.assign(groups, group[at], new, variance, is_found * end[at])
            return jnp.where(is_found, end[at], jnp.where(is_inside, end, 0).max()), groups

        return lax.while_loop(lambda carry: carry[0] < n_features, step, (0, groups))[1]


def pass_over_groups(
    features: Features,
    tasks: Tasks,
    groups: Groups,
    moves: Moves,
    candidates: Candidates,
    normals: Array,
    largest_group: int,
    has_task_specific: bool,
) -> tuple[Array, Array, Array]:
    """Each group's new kind and variance, and FW."""
    work = _Pass(features, tasks, normals, largest_group)
    return work.scan(work.relocate(groups, moves), candidates, has_task_specific)[:3]
