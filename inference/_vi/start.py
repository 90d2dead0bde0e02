"""The uniform start: all groups alike, explaining half of the variance between them."""

import numpy as np

from ...models._arrays import correlation_of
from ...models._hyperparameters import is_zero
from ...models._search_space import SearchSpace
from ...models.priors import has_closed_forms
from .._data.problem import Problem
from .._data.regression import Offsets
from .._numerics.profiles import start_at_variance
from .._numerics.solver import Covariance
from .._results.factors import QGamma, QGroupCovariance, QLatent, QLoadings
from .any_density import untilted
from .state import QTargets, QTiltedGamma, QWeights, Settings, State


def _loadings(problem: Problem, targets: QTargets, tau: float) -> QLoadings:
    """V = 0 is a fixed point, so V starts along the leading singular vectors of YᵀX."""
    rank = problem.hierarchy.rank
    cross = problem.data.design.cross(np.asarray(targets.response.of_features))
    values, vectors = np.linalg.eigh(cross @ cross.T)
    shares = np.maximum(values[::-1][:rank], 0) / max(values.sum(), 1e-300)
    mean = vectors[:, ::-1][:, :rank] * np.sqrt(tau * problem.n_tasks * shares)
    return QLoadings(
        mean=np.pad(mean, [(0, 0), (0, rank - len(shares))]),
        covariance=tau * np.eye(rank) / (cross.shape[1] + problem.n_tasks),
    )


def _standard_normals(problem: Problem) -> tuple[QWeights, QLatent, Offsets]:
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
    shape = problem.data.response.of_offsets.shape
    weights = QWeights(np.zeros((n_tasks, n_features)), covariance)
    return weights, latent, Offsets(np.zeros(shape), np.ones(shape))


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
    weights, latent, offsets = _standard_normals(problem)
    return State(
        weights=weights,
        latent=latent,
        loadings=loadings,
        offsets=offsets,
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
        prior_weights=hierarchy.groups.take(problem.layout.group_order).weights,
        wishart_point=SearchSpace(settings.wishart).start if settings.wishart else np.zeros(0),
        parameters=hierarchy.likelihoods.parameters.centre,
        residual_shape=shape,
        residual_precision=np.linalg.inv(shape),
    )
