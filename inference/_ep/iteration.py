"""One iteration of EP, and where it starts from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from .._data.problem import Problem
from .._data.regression import Data
from .._numerics.backend import Backend, to_host
from . import tuning
from .linear import Linear, cavities, linear_stage
from .observations import Observations
from .scale_prior import ScalePrior
from .state import PseudoData, Settings, Sites, State
from .tilted import Tilted, log_evidence
from .updates import match_moments


class Controls(NamedTuple):
    """What the loop varies as it goes."""

    damping: float
    cap: float  # see ``tuning.SITE_CAP``
    bounds: np.ndarray  # of the hyperparameters


class Iterate(NamedTuple):
    """What an iteration found, and the state that it led to."""

    linear: Linear
    tilted: Tilted
    noise: Array  # the Ψ that those two were found under
    state: State
    change: float


def measure_change(
    state: State, linear: Linear, new: PseudoData, sensitivity: Scalar, data: Data
) -> Array:
    """The root mean square change of the fits relative to the noise, or that of ln σ²/20."""
    xp = namespace(state.mean)
    noise, old_noise = xp.diag(new.noise), xp.diag(state.pseudo_data.noise)
    shifts = linear.solution.mean - state.mean, linear.offsets.mean - state.offset_mean
    unit = xp.clip(
        2 * noise, tuning.SMALLEST_NOISE_UNIT * data.target_variance, data.target_variance
    )
    of_fits = xp.mean(sensitivity * data.fit_squares(*shifts) / unit) / data.total
    # In a fit that interpolates, the noise may shrink for ever and change no prediction.
    left_over = 1 - linear.solution.covariance.degrees_of_freedom().mean() / (data.total - 1)
    importance = xp.clip(left_over / tuning.INTERPOLATING_SHARE, 0, 1) / tuning.NOISE_TOLERANCE
    of_noise = xp.mean((importance * xp.log(noise / old_noise)) ** 2)
    return xp.sqrt(xp.maximum(of_fits, of_noise))


@dataclasses.dataclass(frozen=True)
class Iteration:
    problem: Problem
    backend: Backend
    data: Data  # on the backend
    observations: Observations
    scale_prior: ScalePrior
    settings: Settings

    def step(self, state: State, controls: Controls) -> Iterate:
        data, settings, prior = self.data, self.settings, self.scale_prior
        compile, (damping, cap, bounds) = self.backend.compile, controls

        linear = compile(linear_stage, "settings")(state, data, settings)
        cavity = compile(cavities, "settings")(linear, state.sites, settings)

        grid = prior.grid(to_host(linear.tasks), to_host(state.search))
        by_feature = compile(log_evidence, "settings")(cavity, grid.points, linear.tasks, settings)
        evidence = prior.evidence(np.asarray(by_feature))
        search = prior.update(to_host(state.search), evidence, grid, bounds, damping)
        tilted = Tilted(cavity, grid.points, prior.probabilities(search, evidence, grid))

        sites, task_covariance = compile(match_moments, "settings")(
            state, linear, tilted, data, damping, cap, settings
        )
        pseudo_data, sensitivity = self.observations.update(state, linear, damping, settings)
        change = compile(measure_change)(state, linear, pseudo_data, sensitivity, data)
        following = State(
            sites=sites,
            pseudo_data=pseudo_data,
            task_covariance=task_covariance,
            search=search,
            mean=linear.solution.mean,
            offset_mean=linear.offsets.mean,
        )
        return Iterate(linear, tilted, state.pseudo_data.noise, following, float(change))

    def _ridge_state(self) -> State:
        """Sites that are all alike, and explain half of the variance between them."""
        problem, covariance = self.problem, self.problem.hierarchy.task_covariance
        if covariance is None:
            covariance = (problem.hierarchy.tau or 1.0) * np.eye(problem.n_tasks)
        else:
            nudges = tuning.TIE_BREAK * np.linspace(0, 1, problem.n_tasks)
            covariance = covariance * (1 + np.diag(nudges))
        variance = problem.weight_variance / np.diag(covariance).mean()
        zeros = np.zeros((problem.n_tasks, len(problem.layout.order)))
        pseudo_data, offsets = self.observations.start()
        scale, ratio = np.full(zeros.shape[1], variance), np.ones(self.settings.n_classes)
        return State(
            sites=Sites(scale=scale, ratio=ratio, location=zeros),
            pseudo_data=pseudo_data,
            task_covariance=covariance,
            search=self.scale_prior.start(variance),
            mean=zeros,
            offset_mean=offsets,
        )

    def start(self, damping: float) -> State:
        """A ridge fit, with pseudo-data that have seen the rows and a Σ that has seen CCᵀ."""
        state, settings = self.backend.put(self._ridge_state()), self.settings
        if not self.observations.is_exact:
            linear = self.backend.compile(linear_stage, "settings")(state, self.data, settings)
            state = state._replace(
                pseudo_data=self.observations.update(state, linear, damping, settings)[0],
                mean=linear.solution.mean,
                offset_mean=linear.offsets.mean,
            )
        if not settings.learns_covariance:
            return state
        cross = self.problem.data.design.cross(np.asarray(state.pseudo_data.response.of_features))
        products, diagonal = cross @ cross.T, np.asarray(state.task_covariance)
        products *= np.trace(diagonal) / (np.trace(products) + 1e-300)
        covariance = diagonal + tuning.STARTING_CROSS_PRODUCT_SHARE * (products - diagonal)
        return state._replace(task_covariance=self.backend.put(covariance))
