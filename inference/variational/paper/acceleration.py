"""This module speeds up coordinate ascent, by starting each sweep from an extrapolated state.

A sweep is a map x → g(x), and the fit is its fixed point. There are two ways to extrapolate.
Anderson acceleration mixes the recent sweeps, and is best near an optimum. Momentum continues along
the last step, and is best along a slow drift. A sweep from an extrapolated state is rejected if it
lowers the ELBO.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....models._arrays import Array
from ...numerics.backend import map_arrays
from ...posterior.factors import QGamma, QGroupCovariance, QLoadings
from .state import QTargets, QTiltedGamma, Settings, State

# Anderson acceleration mixes at most this many recent sweeps, as older ones describe g less well.
_ANDERSON_DEPTH = 10
# Its least-squares problem is often singular, so a ridge of this fraction of the trace is added.
_RELATIVE_RIDGE = 1e-10
# Momentum adds this fraction of the last step. Being below 1, it lets an old direction fade.
_MOMENTUM = 0.95
# This is added to a divisor that can be exactly zero.
_TINY = 1e-300


class AndersonHistory(NamedTuple):
    """This records the latest steps of a fixed-point iteration x → g(x), the newest first."""

    images: np.ndarray  # g(x), with a row for each step
    residuals: np.ndarray  # g(x) − x, with a row for each step
    n_steps: int  # recorded in all; any rows beyond this number are zero


def extrapolate(
    history: AndersonHistory | None, image: np.ndarray, residual: np.ndarray, depth: int
) -> tuple[AndersonHistory, np.ndarray]:
    """Record one step, and return the new history and Anderson's move away from ``image``.

    With the newest image g and residual r, and those of the last ``depth`` steps, the coefficients
    c minimise ‖r + Σ_j c_j (r_j − r)‖. The move is Σ_j c_j (g_j − g).
    """
    if history is None:
        history = AndersonHistory(
            images=np.zeros((depth, image.size)),
            residuals=np.zeros((depth, residual.size)),
            n_steps=0,
        )
    images = np.vstack([image, history.images[:-1]])
    residuals = np.vstack([residual, history.residuals[:-1]])
    is_recorded = np.arange(depth)[:, None] <= history.n_steps
    differences = np.where(is_recorded, residuals - residual, 0)

    gram = differences @ differences.T
    ridge = (_RELATIVE_RIDGE * np.trace(gram) + _TINY) * np.eye(depth)
    coefficients = np.linalg.solve(gram + ridge, -differences @ residual)
    move = coefficients @ images - coefficients.sum() * image
    return AndersonHistory(images, residuals, history.n_steps + 1), move


class _SweepInputs(NamedTuple):
    """These are the fields of a state that are extrapolated.

    A sweep reads each of them before it updates it, so they carry one sweep into the next.
    """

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
    def of(cls, state: State) -> "_SweepInputs":
        return cls(
            gamma=state.gamma,
            latent_mean=state.latent.mean,
            loadings=state.loadings,
            group_covariances=state.group_covariances,
            targets=state.targets,
            noise=state.noise,
            tau=state.tau,
            prior_point=state.prior_point,
            wishart_point=state.wishart_point,
        )

    def put_into(self, state: State, settings: Settings) -> State:
        """Return the state with these inputs. A noise or τ that is fixed stays exactly as it is."""
        return state._replace(
            gamma=self.gamma,
            latent=state.latent._replace(mean=self.latent_mean),
            loadings=self.loadings,
            group_covariances=self.group_covariances,
            targets=self.targets,
            noise=self.noise if settings.learns_noise else state.noise,
            tau=self.tau if settings.learns_tau else state.tau,
            prior_point=self.prior_point,
            wishart_point=self.wishart_point,
        )

    def map_positive(self, function: Callable[[Array], Array]) -> "_SweepInputs":
        """Apply ``np.log`` or ``np.exp`` to the positive scales.

        They move along a roughly straight line only on the log scale.
        """
        gamma = self.gamma
        if isinstance(gamma, QTiltedGamma):
            gamma = gamma._replace(mean=function(gamma.mean))
        else:
            chi = None if gamma.chi is None else function(gamma.chi)
            gamma = gamma._replace(chi=chi, phi=function(gamma.phi))
        return self._replace(gamma=gamma, noise=function(self.noise), tau=function(self.tau))


class Progress(NamedTuple):
    """This holds the progress of an ascent, between two sweeps."""

    state: State  # after the last sweep that was accepted
    elbo: float  # of ``state``
    next_start: State  # where the next sweep starts
    n_accepted: int = 0  # sweeps since the last rejection
    history: AndersonHistory | None = None
    uses_momentum: bool = False  # in place of Anderson acceleration


def _extrapolate_by_momentum(previous: State, state: State, settings: Settings) -> State:
    """Continue along the line through the last two accepted states."""
    before = _SweepInputs.of(previous).map_positive(np.log)
    after = _SweepInputs.of(state).map_positive(np.log)
    moved = map_arrays(lambda old, new: new + _MOMENTUM * (new - old), before, after)
    return moved.map_positive(np.exp).put_into(state, settings)


def _concatenate_flat(arrays: Sequence[Array]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _unitless_residual(change: _SweepInputs, state: State) -> np.ndarray:
    """Return the main changes of a sweep as one vector, scaled so that none has units."""
    response = state.targets.response.of_features
    return _concatenate_flat(
        [
            change.gamma.mean if isinstance(change.gamma, QTiltedGamma) else change.gamma.phi,
            change.loadings.mean / np.sqrt(state.tau),
            change.targets.response.of_features / np.sqrt(np.mean(response**2) + _TINY),
            change.noise,
            change.tau,
            change.prior_point,
            change.wishart_point,
        ]
    )


def _extrapolate_by_anderson(
    progress: Progress, state: State, settings: Settings
) -> tuple[AndersonHistory, State]:
    """Mix the recent sweeps, the last of which led from ``progress.next_start`` to ``state``."""
    before = _SweepInputs.of(progress.next_start).map_positive(np.log)
    after = _SweepInputs.of(state).map_positive(np.log)
    residual = _unitless_residual(map_arrays(np.subtract, after, before), state)

    arrays: list[Array] = []
    map_arrays(arrays.append, after)
    history, move = extrapolate(
        progress.history, _concatenate_flat(arrays), residual, _ANDERSON_DEPTH
    )

    # Cut the move into one piece for each array, in the order in which map_arrays visits them.
    pieces = iter(np.split(move, np.cumsum([np.size(array) for array in arrays])))
    moved = map_arrays(lambda array: array + next(pieces).reshape(np.shape(array)), after)
    return history, moved.map_positive(np.exp).put_into(state, settings)


def accelerated(progress: Progress, state: State, elbo: float, settings: Settings) -> Progress:
    """Accept or reject the sweep that reached this state and ELBO, and choose the next start.

    After a rejection, the ascent returns to the last accepted state, and changes from one way of
    extrapolating to the other.
    """
    # Either way needs two accepted sweeps before it moves the start.
    was_extrapolated = progress.n_accepted > 1
    has_risen = progress.elbo <= elbo < np.inf
    if was_extrapolated and not has_risen:
        return Progress(
            progress.state,
            progress.elbo,
            next_start=progress.state,
            uses_momentum=not progress.uses_momentum,
        )

    history = None
    if not progress.uses_momentum:
        history, next_start = _extrapolate_by_anderson(progress, state, settings)
    elif progress.n_accepted > 0:
        next_start = _extrapolate_by_momentum(progress.state, state, settings)
    else:
        next_start = state
    return Progress(
        state, elbo, next_start, progress.n_accepted + 1, history, progress.uses_momentum
    )
