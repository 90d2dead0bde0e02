"""Sweeps of the updates from a starting point, until the ELBO stops rising."""

import numpy as np

from ....models._arrays import Array, correlation_of
from ....models._hyperparameters import is_zero
from ....models._search_space import SearchSpace
from ....models.priors import has_closed_forms
from ...data.batches import Batches, open_batches
from ...data.problem import Problem
from ...data.regression import Intercepts
from ...numerics.backend import NUMPY
from ...numerics.grid import start_at_variance
from ...numerics.solver import Covariance
from ...posterior.factors import QGamma, QGroupCovariance, QLatent, QLoadings
from ..stopping import Outcome, Stopping
from .acceleration import Run, accelerated
from .elbo import divergence, expected_log_likelihood
from .state import QTargets, QTiltedGamma, QWeights, Settings, State
from .updates import parameter_scores, sweep, untilted, update_targets

_ARD_SWEEPS = 100


def _loadings(problem: Problem, targets: QTargets, tau: float) -> QLoadings:
    """V = 0 is a fixed point, so V starts along the leading singular vectors of YᵀX."""
    rank = problem.hierarchy.rank
    cross = problem.data.design.cross(np.asarray(targets.response.of_features))
    values, vectors = np.linalg.eigh(cross @ cross.T)
    proportions = np.maximum(values[::-1][:rank], 0) / max(values.sum(), 1e-300)
    mean = vectors[:, ::-1][:, :rank] * np.sqrt(tau * problem.n_tasks * proportions)
    return QLoadings(
        mean=np.pad(mean, [(0, 0), (0, rank - len(proportions))]),
        covariance=tau * np.eye(rank) / (cross.shape[1] + problem.n_tasks),
    )


def _standard_normals(problem: Problem) -> tuple[QWeights, QLatent, Intercepts]:
    """Of these, the first sweep reads only that M_Z is zero."""
    n_tasks, rank, n_features = problem.n_tasks, problem.hierarchy.rank, len(problem.layout.order)
    roots = tuple(np.tile(np.eye(size), (n, 1, 1)) for n, size in problem.layout.shapes)
    is_low_rank = problem.n_axes < n_features
    covariance = Covariance(
        roots=roots,
        basis=np.zeros((problem.n_axes, n_features)) if is_low_rank else np.eye(n_features),
        spectrum=np.zeros(problem.n_axes),
        task_basis=np.eye(n_tasks),
        task_precision=np.ones(n_tasks),
    )
    latent = QLatent(
        mean=np.zeros((rank, n_features)),
        gain=np.zeros((rank, n_tasks)),
        covariance=np.eye(rank),
        roots=roots,
    )
    shape = problem.data.response.of_intercepts.shape
    weights = QWeights(np.zeros((n_tasks, n_features)), covariance)
    return weights, latent, Intercepts(np.zeros(shape), np.ones(shape))


def _gamma(settings: Settings, n_tasks: int, variance: float) -> QGamma | QTiltedGamma:
    """Gamma(2) with the mean 1/variance, in the form that the prior's updates give."""
    shape, space = np.full(len(settings.sizes), 2.0), SearchSpace(settings.prior)
    if not has_closed_forms(settings.prior):
        return untilted(shape, variance * shape)
    chi = space.at(space.start).gig(n_tasks, settings.sizes)[1]
    return QGamma(omega=shape, chi=None if is_zero(chi) else 0 * shape, phi=2 * variance * shape)


def uniform_start(problem: Problem, settings: Settings, targets: QTargets) -> State:
    """``targets`` is q(Y) at W = 0 and μ = 0."""
    hierarchy, n_tasks = problem.hierarchy, problem.n_tasks
    correlation = correlation_of(problem.initial_noise())
    shape = correlation if hierarchy.follows_noise else np.eye(n_tasks)
    shape = shape if hierarchy.task_covariance is None else hierarchy.task_covariance
    tau = 0.5 if settings.learns_tau else hierarchy.tau or 1.0
    loadings = _loadings(problem, targets, tau)
    task_variance = (tau * np.trace(shape) + (loadings.mean**2).sum()) / n_tasks
    variance = problem.weight_variance / task_variance
    weights, latent, intercepts = _standard_normals(problem)
    return State(
        weights=weights,
        latent=latent,
        loadings=loadings,
        intercepts=intercepts,
        gamma=_gamma(settings, n_tasks, variance),
        group_covariances=tuple(
            QGroupCovariance(dof=np.array(size + 2.0), root=np.sqrt(size + 2) * identity)
            if size in hierarchy.sizes_with_covariance
            else None
            for identity, (_, size) in zip(latent.roots, settings.shapes, strict=True)
        ),
        targets=targets,
        noise=np.diag(problem.initial_noise()),
        noise_correlation=correlation if hierarchy.noise == "correlated" else None,
        tau=np.array(tau),
        prior_point=start_at_variance(settings.prior, n_tasks, variance),
        wishart_point=SearchSpace(settings.wishart).start if settings.wishart else np.zeros(0),
        parameters=hierarchy.likelihoods.parameters.centre,
        residual_shape=shape,
        residual_precision=np.linalg.inv(shape),
    )


class Ascent:
    """The paper's guide, or the joint one, on one problem."""

    def __init__(self, problem: Problem, is_joint: bool):
        hierarchy = problem.hierarchy
        self.problem, self.data = problem, problem.data
        self.batches = None if problem.is_complete else open_batches(problem, NUMPY)
        self.settings = Settings(
            prior=hierarchy.prior,
            wishart=hierarchy.wishart if hierarchy.sizes_with_covariance else None,
            shapes=problem.layout.shapes,
            is_joint=is_joint,
            noise=hierarchy.noise,
            learns_noise=hierarchy.learns_noise,
            learns_tau=hierarchy.learns_tau,
            groups=hierarchy.groups.take(problem.layout.group_order),
        )

    def targets(
        self, weights: Array, intercepts: Array, noise: Array, parameters: Array
    ) -> QTargets:
        """q(Y) given the means of W and of the intercepts."""
        data, likelihoods = self.problem.data, self.problem.hierarchy.likelihoods
        if self.batches is None:
            return QTargets(data.response, np.diag(data.target_products), entropy=np.zeros(()))
        return self.batches.sum(
            update_targets, weights, intercepts, noise, parameters, likelihoods=likelihoods
        )

    def _next_parameters(self, batches: Batches, state: State) -> np.ndarray:
        """A Newton step, which each task keeps only if it raises the ELBO."""
        likelihoods, old = self.problem.hierarchy.likelihoods, np.asarray(state.parameters)
        given = parameter_scores, state.weights.mean, state.intercepts.mean, state.noise
        before, sums = batches.sum(*given, old, likelihoods=likelihoods)
        new = likelihoods.parameter_step(old, sums, 1.0)
        return np.where(batches.sum(*given, new, likelihoods=likelihoods)[0] > before, new, old)

    def step(self, state: State, under_ard: bool = False) -> tuple[State, float]:
        """A sweep, then q(Y), and the ELBO after them, plus any declared hyperprior's penalty."""
        try:
            state = sweep(state, self.data, self.settings, under_ard)
            if self.batches is not None:
                if state.parameters.size:
                    state = state._replace(parameters=self._next_parameters(self.batches, state))
                given = state.weights.mean, state.intercepts.mean, state.noise, state.parameters
                state = state._replace(targets=self.targets(*given))
            elbo = expected_log_likelihood(state, self.data) - divergence(state, self.settings)
        except np.linalg.LinAlgError:
            return state, np.nan
        return state, float(elbo) + self.penalty(state)

    def penalty(self, state: State) -> float:
        return float(SearchSpace(self.settings.prior).penalty(np.asarray(state.prior_point)))

    def uniform_start(self) -> State:
        problem = self.problem
        targets = self.targets(
            np.zeros((problem.n_tasks, len(problem.layout.order))),
            np.zeros(problem.data.response.of_intercepts.shape),
            np.diag(problem.initial_noise()),
            problem.hierarchy.likelihoods.parameters.centre,
        )
        return uniform_start(problem, self.settings, targets)

    def sparse_start(self, max_iter: int) -> State:
        """Sweeps under ARD, which find sparse optima that the uniform start slides past."""
        state = self.uniform_start()
        for _ in range(min(_ARD_SWEEPS, max_iter)):
            state, _ = self.step(state, under_ard=True)
        return state

    def ascend(self, start: State, accelerate: bool, stopping: Stopping) -> Outcome[State]:
        def step(run: Run) -> tuple[Run, float]:
            state, elbo = self.step(run.guess)
            if accelerate and run.elbo > -np.inf:
                run = accelerated(run, state, elbo, self.settings)
            else:
                run = Run(state, elbo, guess=state)
            return run, run.elbo

        run, bounds, status = stopping.iterate(step, Run(start, -np.inf, start))
        penalty = self.penalty(run.state)
        return Outcome(run.state, [bound - penalty for bound in bounds], status)
