"""One iteration of EP, and where it starts from."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...models._arrays import Array, Scalar, namespace
from .._data.problem import Problem
from .._data.regression import Data, Fits
from .._numerics import gpu
from .._numerics.backend import Backend, subtract, to_host
from .._numerics.design import Design, Spectrum
from . import tuning
from .linear import Linear, Rounding, cavities, linear_stage, task_rotation
from .noise import correlation_of
from .observations import Observations
from .one_task import Slab, one_task_evidence
from .scale_prior import ScalePrior
from .state import PseudoData, Search, Settings, Sites, State
from .tilted import Tilted, relative_evidence
from .updates import match_moments


class Controls(NamedTuple):
    """What the loop varies as it goes."""

    damping: float
    cap: float  # see ``tuning.SITE_CAP``
    bounds: np.ndarray  # of the hyperparameters
    growth: float = tuning.ONE_TASK_GROWTH


class Shortcuts(NamedTuple):
    """What an iteration may do to spare an eigendecomposition in float64. By default, nothing."""

    held: Spectrum | None = None  # the last one, if the sites have kept their scale
    slack: float = 0.0  # see ``tuning.SLACK``
    rounding: Rounding | None = None  # if it may be in float32


NO_SHORTCUTS = Shortcuts()


class Iterate(NamedTuple):
    """What an iteration found, and the state that it led to."""

    linear: Linear
    tilted: Tilted
    noise: Array  # the Ψ that those two were found under
    state: State
    change: float
    sensitivity: Scalar  # see ``Observations.update``
    is_scale_held: bool  # whether the new sites have the scale of the old


def fit_distance(shifts: Fits, noise: Array, sensitivity: Scalar, data: Data) -> Array:
    """The root mean square shift of the fits, relative to the noise."""
    xp, variance = namespace(noise), data.target_variance
    unit = xp.clip(2 * xp.diag(noise), tuning.SMALLEST_NOISE_UNIT * variance, variance)
    return xp.sqrt(xp.mean(sensitivity * shifts.squares() / unit).clip(0) / data.total)


def measure_change(
    state: State, linear: Linear, new: PseudoData, sensitivity: Scalar, data: Data
) -> Array:
    """How far the fits have moved, or the noise: its logarithms, its correlations, and the
    likelihoods' parameters.
    """
    xp = namespace(linear.solution.mean)
    noise, old_noise = xp.diag(new.noise), xp.diag(state.pseudo_data.noise)
    shifts = subtract(linear.fits, state.fits)
    # In a fit that interpolates, the noise may shrink for ever and change no prediction.
    left_over = 1 - linear.solution.covariance.degrees_of_freedom().mean() / (data.total - 1)
    importance = xp.clip(left_over / tuning.INTERPOLATING_SHARE, 0, 1)
    turn = correlation_of(new.noise) - correlation_of(state.pseudo_data.noise)
    of_noise = importance * xp.maximum(
        xp.sqrt(xp.mean(xp.log(noise / old_noise) ** 2)) / tuning.NOISE_TOLERANCE,
        xp.sqrt(xp.mean(turn**2)) / tuning.CORRELATION_TOLERANCE,
    )
    moves = xp.abs(new.parameters - state.pseudo_data.parameters)
    of_noise = xp.maximum(of_noise, moves.max(initial=0) / tuning.PARAMETER_TOLERANCE)
    return xp.maximum(fit_distance(shifts, new.noise, sensitivity, data), of_noise)


def _cross_products(design: Design, response: Array) -> Array:
    """CCᵀ, P×P."""
    cross = design.cross(response)
    return cross @ cross.T


@dataclasses.dataclass(frozen=True)
class Iteration:
    problem: Problem
    backend: Backend
    data: Data  # on the backend
    observations: Observations
    scale_prior: ScalePrior
    slab: Slab | None  # if a group can act on one task
    settings: Settings

    def _linear(self, state: State, shortcuts: Shortcuts) -> Linear:
        stage, settings, tasks = self.backend.compile(linear_stage, "settings"), self.settings, None
        if self.backend.is_compiled and settings.finds_leading_only and not gpu.has_gpu():
            matrices = to_host((state.pseudo_data.site_noise, state.task_covariance))
            tasks = task_rotation(*matrices, settings)  # JAX would find every eigenvector
        return stage(state, self.data, settings, tasks, shortcuts.held, shortcuts.rounding)

    def _tilt(self, state: State, linear: Linear, controls: Controls) -> tuple[Tilted, Search]:
        """Move the hyperparameters, and weigh the components of each group under them."""
        settings, prior, compile = self.settings, self.scale_prior, self.backend.compile
        cavity = compile(cavities, "settings")(linear, state.sites, settings)
        search = to_host(state.search)
        grid = prior.grid(to_host(linear.tasks), search)
        one_task = None
        if self.slab is not None:
            one_task = compile(one_task_evidence, "settings", "dtype")(
                cavity,
                linear.tasks,
                self.slab.points,
                self.slab.tasks,
                state.pseudo_data.noise,
                settings,
                linear.dtype,
            )
        weigh = compile(relative_evidence, "settings", "dtype")
        weighed = weigh(cavity, grid.points, linear.tasks, one_task, settings, linear.dtype)
        evidence, alone = map(np.asarray, weighed)
        if self.slab is not None:
            shared = prior.joint(search, evidence, grid).sum(0)
            search = self.slab.update(search, alone, shared, controls.growth)
            alone = alone * np.outer(search.odds, self.slab.weights)

        search = prior.update(
            search, evidence + alone.sum(0), grid, controls.bounds, controls.damping
        )
        joint = prior.joint(search, evidence, grid)
        total = joint.sum(0) + alone.sum(0)
        if one_task is None or (alone.sum(0) < tuning.NEGLIGIBLE_ONE_TASK * total).all():
            return Tilted(cavity, grid.points, settings.by_feature(joint / joint.sum(0))), search
        one_task = one_task._replace(probabilities=alone / total)
        return Tilted(cavity, grid.points, settings.by_feature(joint / total), one_task), search

    def step(
        self, state: State, controls: Controls, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> Iterate:
        data, settings = self.data, self.settings
        compile, damping, cap = self.backend.compile, controls.damping, controls.cap

        linear = self._linear(state, shortcuts)
        tilted, search = self._tilt(state, linear, controls)
        sites, task_covariance = compile(match_moments, "settings")(
            state, linear, tilted, data, damping, cap, shortcuts.slack, settings
        )
        pseudo_data, sensitivity = self.observations.update(state, linear, damping, settings)
        change = compile(measure_change)(state, linear, pseudo_data, sensitivity, data)
        following = State(
            sites=sites,
            pseudo_data=pseudo_data,
            task_covariance=task_covariance,
            search=search,
            fits=linear.fits,
        )
        return Iterate(
            linear=linear,
            tilted=tilted,
            noise=state.pseudo_data.noise,
            state=following,
            change=float(change),
            sensitivity=sensitivity,
            is_scale_held=np.array_equal(sites.scale, state.sites.scale),
        )

    def _ridge_state(self, added: Scalar) -> State:
        problem, covariance = self.problem, self.problem.hierarchy.task_covariance
        if covariance is None:
            covariance = (problem.hierarchy.tau or 1.0) * np.eye(problem.n_tasks)
        else:
            nudges = tuning.TIE_BREAK * np.linspace(0, 1, problem.n_tasks)
            covariance = covariance * (1 + np.diag(nudges))
        zeros = np.zeros((problem.n_tasks, len(problem.layout.order)))
        pseudo_data, offsets = self.observations.start()
        scale = (
            np.full(zeros.shape[1], problem.weight_variance + added) / np.diag(covariance).mean()
        )
        return State(
            sites=Sites(scale=scale, ratio=np.ones(self.settings.n_classes), location=zeros),
            pseudo_data=pseudo_data,
            task_covariance=covariance,
            search=self.scale_prior.start(scale.mean()),
            fits=problem.data.null_fits(offsets),
        )

    def start(
        self, damping: float, added: Scalar = 0.0, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> tuple[State, Spectrum | None]:
        """A ridge fit, with pseudo-data that have seen the rows and a Σ that has seen CCᵀ, and its
        spectrum if that took one.

        Its weights explain half of the variance between them, and ``added`` widens each one's site.
        """
        state = self.backend.put(self._ridge_state(added))
        settings, spectrum = self.settings, None
        if not self.observations.is_exact:
            linear = self._linear(state, shortcuts)
            spectrum = linear.solution.spectrum
            state = state._replace(
                pseudo_data=self.observations.update(state, linear, damping, settings)[0],
                fits=linear.fits,
            )
        if not settings.learns_covariance:
            return state, spectrum
        of_features = state.pseudo_data.response.of_features
        products = np.array(self.backend.compile(_cross_products)(self.data.design, of_features))
        diagonal = np.asarray(state.task_covariance)
        products *= np.trace(diagonal) / (np.trace(products) + 1e-300)
        covariance = diagonal + tuning.STARTING_CROSS_PRODUCT_SHARE * (products - diagonal)
        return state._replace(task_covariance=self.backend.put(covariance)), spectrum
