"""This module makes the initial state, and repeats sweeps of the updates until the ELBO settles."""

import numpy as np

from ....models._arrays import Array, Blocks, correlation_of
from ....models._hyperparameters import is_zero
from ....models._likelihoods.tasks import ScoreSums
from ....models._search_space import SearchSpace
from ....models.priors import has_closed_forms
from ...data.batches import Batches, open_batches
from ...data.problem import Problem
from ...data.regression import Intercepts
from ...numerics.backend import NUMPY
from ...numerics.grid import start_at_variance
from ...numerics.solver import Covariance
from ...posterior.factors import GroupCovariances, QGamma, QGroupCovariance, QLatent, QLoadings
from ..stopping import Outcome, Stopping
from .acceleration import Progress, accelerated
from .elbo import divergence, expected_log_likelihood
from .state import QTargets, QTiltedGamma, QWeights, Settings, State
from .updates import gamma_under_ard, parameter_scores, sweep, update_targets

# The sparse start takes this many sweeps under ARD, to shrink the irrelevant features away.
_ARD_SWEEPS = 100
# A learnt τ starts here, so that τI and VVᵀ together start with variances of about 1.
_INITIAL_TAU = 0.5
# q(γ) starts as a gamma distribution of this shape, which is wide but has a finite ⟨1/γ⟩.
_INITIAL_GAMMA_SHAPE = 2.0
# A divisor that can be exactly zero is floored here.
_TINY = 1e-300


def _initial_loadings(problem: Problem, targets: QTargets, tau: float) -> QLoadings:
    """Start V along the leading left singular vectors of YᵀX, because V = 0 is a fixed point."""
    rank = problem.hierarchy.rank
    cross = problem.data.design.cross(np.asarray(targets.response.of_features))
    values, vectors = np.linalg.eigh(cross @ cross.T)
    leading_values = values[::-1][:rank]
    leading_vectors = vectors[:, ::-1][:, :rank]
    proportions = np.maximum(leading_values, 0) / max(values.sum(), _TINY)
    mean = leading_vectors * np.sqrt(tau * problem.n_tasks * proportions)
    n_zero_columns = rank - len(proportions)  # These are needed if K > P.
    n_features = cross.shape[1]
    return QLoadings(
        mean=np.pad(mean, [(0, 0), (0, n_zero_columns)]),
        covariance=tau * np.eye(rank) / (n_features + problem.n_tasks),
    )


def _standard_normals(
    problem: Problem, identity_blocks: Blocks
) -> tuple[QWeights, QLatent, Intercepts]:
    """Start q(W), q(Z) and q(μ) as standard normals.

    They are little more than placeholders. The first sweep reads only that M_Z is zero.
    """
    n_tasks = problem.n_tasks
    rank = problem.hierarchy.rank
    n_features = len(problem.layout.order)
    is_low_rank = problem.n_components < n_features
    covariance = Covariance(
        roots=identity_blocks,
        basis=np.zeros((problem.n_components, n_features)) if is_low_rank else np.eye(n_features),
        spectrum=np.zeros(problem.n_components),
        task_basis=np.eye(n_tasks),
        task_precision=np.ones(n_tasks),
    )
    weights = QWeights(np.zeros((n_tasks, n_features)), covariance)
    latent = QLatent(
        mean=np.zeros((rank, n_features)),
        gain=np.zeros((rank, n_tasks)),
        covariance=np.eye(rank),
        roots=identity_blocks,
    )
    intercept_shape = problem.data.response.of_intercepts.shape
    intercepts = Intercepts(np.zeros(intercept_shape), np.ones(intercept_shape))
    return weights, latent, intercepts


def _initial_gamma(settings: Settings, n_tasks: int, variance: float) -> QGamma | QTiltedGamma:
    """Start each q(γ_i) as a gamma distribution with the mean 1/variance.

    It is given in the form that the prior's own updates will return.
    """
    shape = np.full(len(settings.sizes), _INITIAL_GAMMA_SHAPE)
    if not has_closed_forms(settings.prior):
        return gamma_under_ard(power=shape, rate=variance * shape)
    space = SearchSpace(settings.prior)
    _, prior_chi, _ = space.at(space.start).gig(n_tasks, settings.sizes)
    chi = None if is_zero(prior_chi) else np.zeros_like(shape)
    return QGamma(omega=shape, chi=chi, phi=2 * variance * shape)


def _initial_group_covariances(problem: Problem, identity_blocks: Blocks) -> GroupCovariances:
    """Start each q(Ω_i) as InverseWishart(ν, νI) with ν = D_i + 2, so that ⟨Ω_i⁻¹⟩ = I."""
    factors: list[QGroupCovariance | None] = []
    for identity, (_, size) in zip(identity_blocks, problem.layout.shapes, strict=True):
        if size in problem.hierarchy.sizes_with_covariance:
            dof = size + 2.0
            factors.append(QGroupCovariance(dof=np.array(dof), root=np.sqrt(dof) * identity))
        else:
            factors.append(None)
    return tuple(factors)


def _uniform_state(problem: Problem, settings: Settings, targets: QTargets) -> State:
    """Return a state in which all groups have one variance. ``targets`` is q(Y) at W = 0, μ = 0."""
    hierarchy = problem.hierarchy
    n_tasks = problem.n_tasks
    noise_correlation = correlation_of(problem.initial_noise())
    residual_shape: Array
    if hierarchy.task_covariance is not None:
        residual_shape = hierarchy.task_covariance
    elif hierarchy.follows_noise:
        residual_shape = noise_correlation
    else:
        residual_shape = np.eye(n_tasks)
    tau = _INITIAL_TAU if settings.learns_tau else (hierarchy.tau or 1.0)
    loadings = _initial_loadings(problem, targets, tau)

    # A weight's prior variance is that of its task, in Σ, times that of its group, 1/γ.
    mean_task_variance = (tau * np.trace(residual_shape) + (loadings.mean**2).sum()) / n_tasks
    group_variance = problem.weight_variance / mean_task_variance

    identity_blocks = tuple(
        np.tile(np.eye(size), (n_groups, 1, 1)) for n_groups, size in problem.layout.shapes
    )
    weights, latent, intercepts = _standard_normals(problem, identity_blocks)
    return State(
        weights=weights,
        latent=latent,
        loadings=loadings,
        intercepts=intercepts,
        gamma=_initial_gamma(settings, n_tasks, group_variance),
        group_covariances=_initial_group_covariances(problem, identity_blocks),
        targets=targets,
        noise=np.diag(problem.initial_noise()),
        noise_correlation=noise_correlation if hierarchy.noise == "correlated" else None,
        tau=np.array(tau),
        prior_point=start_at_variance(settings.prior, n_tasks, group_variance),
        wishart_point=SearchSpace(settings.wishart).start if settings.wishart else np.zeros(0),
        parameters=hierarchy.likelihoods.hyperprior.centre,
        residual_shape=residual_shape,
        residual_precision=np.linalg.inv(residual_shape),
    )


class Ascent:
    """This runs coordinate ascent on one problem, under the paper's guide or the joint guide."""

    def __init__(self, problem: Problem, is_joint: bool):
        hierarchy = problem.hierarchy
        self.problem = problem
        self.data = problem.data
        # Complete Gaussian targets have no q(Y) to update, so their rows are never read.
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

    def target_factor(
        self, weights: Array, intercepts: Array, noise: Array, parameters: Array
    ) -> QTargets:
        """Return q(Y) over all the rows, given the means of W and of the intercepts."""
        if self.batches is None:
            squares = np.diag(self.data.target_products)
            return QTargets(self.data.response, squares, entropy=np.zeros(()))
        likelihoods = self.problem.hierarchy.likelihoods
        return self.batches.sum(
            update_targets, weights, intercepts, noise, parameters, likelihoods=likelihoods
        )

    def _next_parameters(self, batches: Batches, state: State) -> np.ndarray:
        """Take a Newton step in the likelihoods' parameters, in each task where the ELBO rises."""
        likelihoods = self.problem.hierarchy.likelihoods

        def log_likelihoods_and_scores(parameters: Array) -> tuple[Array, ScoreSums]:
            return batches.sum(
                parameter_scores,
                state.weights.mean,
                state.intercepts.mean,
                state.noise,
                parameters,
                likelihoods=likelihoods,
            )

        present = np.asarray(state.parameters)
        present_log_likelihoods, score_sums = log_likelihoods_and_scores(present)
        proposed = likelihoods.parameter_step(present, score_sums, 1.0)
        proposed_log_likelihoods, _ = log_likelihoods_and_scores(proposed)
        return np.where(proposed_log_likelihoods > present_log_likelihoods, proposed, present)

    def log_hyperprior(self, state: State) -> float:
        """Return the log density of the hyperpriors that the user declared, or 0 if none."""
        return float(SearchSpace(self.settings.prior).penalty(np.asarray(state.prior_point)))

    def step(self, state: State, under_ard: bool = False) -> tuple[State, float]:
        """Apply a sweep, then update the likelihoods' parameters and q(Y).

        Return the new state and its objective, which is the ELBO plus ``log_hyperprior``. The
        objective is NaN if a factorisation failed.
        """
        try:
            state = sweep(state, self.data, self.settings, under_ard=under_ard)
            if self.batches is not None:
                if state.parameters.size:
                    state = state._replace(parameters=self._next_parameters(self.batches, state))
                targets = self.target_factor(
                    state.weights.mean, state.intercepts.mean, state.noise, state.parameters
                )
                state = state._replace(targets=targets)
            elbo = expected_log_likelihood(state, self.data) - divergence(state, self.settings)
        except np.linalg.LinAlgError:
            return state, np.nan
        return state, float(elbo) + self.log_hyperprior(state)

    def uniform_start(self) -> State:
        """Return the initial state in which every group has the same variance."""
        problem = self.problem
        targets = self.target_factor(
            weights=np.zeros((problem.n_tasks, len(problem.layout.order))),
            intercepts=np.zeros(problem.data.response.of_intercepts.shape),
            noise=np.diag(problem.initial_noise()),
            parameters=problem.hierarchy.likelihoods.hyperprior.centre,
        )
        return _uniform_state(problem, self.settings, targets)

    def sparse_start(self, max_iter: int) -> State:
        """Return the initial state that sweeps under the ARD prior reach from the uniform start.

        It leads to sparse optima, which an ascent from the uniform start can slide past.
        """
        state = self.uniform_start()
        for _ in range(min(_ARD_SWEEPS, max_iter)):
            state, _ = self.step(state, under_ard=True)
        return state

    def ascend(self, start: State, accelerate: bool, stopping: Stopping) -> Outcome[State]:
        """Repeat sweeps from ``start`` until ``stopping`` ends them."""

        def advance(progress: Progress) -> tuple[Progress, float]:
            state, objective = self.step(progress.next_start)
            has_swept_before = progress.elbo > -np.inf
            if accelerate and has_swept_before:
                progress = accelerated(progress, state, objective, self.settings)
            else:
                progress = Progress(state, objective, next_start=state)
            return progress, progress.elbo

        initial_progress = Progress(start, elbo=-np.inf, next_start=start)
        last_run, objectives, status = stopping.iterate(advance, initial_progress)
        # The history is shifted so that its last value is the ELBO without the hyperprior.
        log_hyperprior = self.log_hyperprior(last_run.state)
        elbos = [objective - log_hyperprior for objective in objectives]
        return Outcome(last_run.state, elbos, status)
