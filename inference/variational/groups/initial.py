"""This module gives the state from which an ascent starts."""

from typing import NamedTuple

import numpy as np

from ....models._arrays import correlation_of
from ....models._hierarchy import loadings_of
from ....models._search_space import SearchSpace
from ...conditionals.loadings import first_loadings, sharing_tasks
from ...conditionals.working_response import newton_step
from ...data.regression import Fits, Intercepts, Response
from ...numerics.backend import map_arrays
from ...numerics.solver import rotate_tasks
from .ascent import advance
from .fitted_values import Predictor
from .hyperparameters import update_background, update_group_covariances
from .noise import max_task_steps
from .observations import unique_variances
from .priors import BayesFactors, update_priors
from .state import Hyperparameters, Setup, State, WeightInformation
from .sweep import choose_candidates, sweep
from .targets import RowPass, information_factors, matched_response_noise
from .task_specific import SpecificPosterior
from .weights import (
    cache_sized_slices,
    conditional_posterior,
    likelihood_messages,
    shared_log_marginals,
)

# Before the first sweep, the search for the prior's hyperparameters takes this many steps.
_N_INITIAL_PRIOR_STEPS = 6
# A graphical lasso begins with this many sweeps that have no penalty...
_N_UNPENALIZED_SWEEPS = 6
# ...and with steps of this length between them.
_UNPENALIZED_STEP = 0.5
# The first working response takes this many passes over the rows to match its precision.
_N_INITIAL_PASSES = 2
# For counts, that response is a Newton step that can overshoot. It is shortened by this factor...
_FIRST_STEP_SHRINKAGE = 0.5
# ...at most this many times.
_MAX_FIRST_STEP_TRIALS = 12


class _Start(NamedTuple):
    """This is the first noise, and the first working response as a Newton step from some fit."""

    noise: np.ndarray  # Ψ
    noise_loadings: np.ndarray  # L
    response_noise: np.ndarray
    fitted: Response
    score: Response | None  # None if the targets are their own response, which is then ``fitted``
    own_information: WeightInformation | None = None

    def response(self, length: float) -> Response:
        """Give the response for this proportion of the Newton step."""
        if self.score is None:
            return self.fitted
        return newton_step(self.fitted, self.score, length * self.response_noise)


def _start_of_complete_targets(setup: Setup, *, from_zero: bool) -> _Start:
    """Start from the targets themselves, with the Ψ of the initial values if those are used."""
    problem = setup.problem
    noise = problem.initial_noise()
    if setup.hierarchy.learns_noise and not from_zero:
        noise = setup.initial_values.noise
    return _Start(noise, np.zeros((problem.n_tasks, 0)), noise, setup.data.response, score=None)


def _pass_at_known_fit(
    setup: Setup, fits: Fits, noise: np.ndarray, loadings: np.ndarray
) -> RowPass:
    """Pass over the rows with the weights taken as known, until the common precision has settled.

    Each intercept has the variance of a mean of N observations.
    """
    assert setup.row_passes is not None
    n_tasks, n_features = fits.weights.shape
    n_rows = float(setup.data.total)
    intercepts = np.asarray(fits.intercepts)
    response_noise = noise
    for _ in range(_N_INITIAL_PASSES):
        conditional_noise = 1 / np.diag(np.linalg.inv(response_noise))
        intercept_variances = np.broadcast_to(conditional_noise[:, None] / n_rows, intercepts.shape)
        predictor = Predictor(
            dual=np.asarray(fits.dual),
            intercepts=Intercepts(intercepts, intercept_variances),
            tasks=rotate_tasks(np.linalg.cholesky(response_noise), np.eye(n_tasks)),
            sparse_covariances=(np.zeros((n_features, n_tasks, 1, 1)),),
            row_rotation=setup.eigenbasis.response_rotation,
            background_fit_variances=None,
            mean_leverages=np.full(n_tasks, 1 / n_rows),
            noise=noise,
            noise_loadings=loadings,
            likelihood_parameters=setup.initial_values.parameters,
        )
        rows = setup.row_passes.run(predictor)
        response_noise = matched_response_noise(rows, n_rows, step=1.0)
    return rows


def _noise_with_first_loadings(
    setup: Setup, fits: Fits, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give Ψ and L, from the correlations of the scores under independent noise."""
    likelihoods = setup.hierarchy.likelihoods
    n_rows = float(setup.data.total)
    rows = _pass_at_known_fit(setup, fits, np.diag(variances), np.zeros((len(variances), 0)))
    can_share = sharing_tasks(likelihoods)
    of_sharing_tasks = first_loadings(
        rows.sums.score_products[np.ix_(can_share, can_share)],
        n_rows,
        response_noise=np.diag(matched_response_noise(rows, n_rows, step=1.0))[can_share],
        noise=variances[can_share],
    )
    loadings = np.zeros((len(variances), of_sharing_tasks.shape[1]))
    loadings[can_share] = of_sharing_tasks
    unique_noise = unique_variances(np.diag(variances), loadings)
    unique_noise[likelihoods.has_unbounded_information] = 1.0
    return loadings @ loadings.T + np.diag(unique_noise), loadings


def _initial_noise(setup: Setup, fits: Fits) -> tuple[np.ndarray, np.ndarray]:
    """Give the first Ψ and L of targets that need a working response."""
    hierarchy = setup.hierarchy
    initial_values = setup.initial_values
    fixed_noise = hierarchy.noise_covariance
    noise = initial_values.noise if fixed_noise is None else fixed_noise
    no_loadings = np.zeros((len(noise), 0))
    if setup.has_full_noise:
        return noise, no_loadings
    if fixed_noise is not None:
        return noise, loadings_of(noise)
    if not (hierarchy.n_noise_factors and sharing_tasks(hierarchy.likelihoods).any()):
        return noise, no_loadings
    loadings = initial_values.noise_loadings
    if loadings is not None and loadings.size:
        return noise, loadings
    return _noise_with_first_loadings(setup, fits, np.diag(noise))


def _start_of_working_response(setup: Setup) -> _Start:
    """Start from the working response at the fit of the initial values.

    An ascent from zero uses this too, because a Newton step from no effects would throw the working
    response of a rare label far out.
    """
    fits = setup.data.fits(*setup.problem.split(setup.initial_values.weights))
    noise, loadings = _initial_noise(setup, fits)
    rows = _pass_at_known_fit(setup, fits, noise, loadings)
    response_noise = matched_response_noise(rows, float(setup.data.total), step=1.0)
    weights = np.asarray(fits.weights)
    kappa = information_factors(rows, setup.problem)
    own = None if kappa is None else WeightInformation(kappa, centre=weights)
    steps = max_task_steps(setup, rows, weights, rows.sums.score, own)
    score = map_arrays(lambda part: steps[:, None] * part, rows.sums.score)
    return _Start(noise, loadings, response_noise, fits.response, score, own)


def _initial_residual_shape(setup: Setup, noise: np.ndarray) -> np.ndarray:
    """Give the first C."""
    if setup.hierarchy.task_covariance is not None:
        return np.asarray(setup.hierarchy.task_covariance)
    if setup.hierarchy.follows_noise:
        return np.asarray(correlation_of(noise))
    return np.eye(len(noise))


def _initial_hyperparameters(
    setup: Setup, sparse_mean: np.ndarray, start: _Start, length: float
) -> Hyperparameters:
    """Give the first hyperparameters, for this mean of the sparse part and this length of step."""
    problem = setup.problem
    hierarchy = setup.hierarchy
    identities = [np.tile(np.eye(size), (count, 1, 1)) for count, size in problem.layout.shapes]
    specific_prior = setup.task_specific_prior
    hyperparameters = Hyperparameters(
        search=setup.search.start(problem.weight_variance / setup.task_variance),
        task_specific=None if specific_prior is None else specific_prior.start(),
        noise=start.noise,
        noise_loadings=start.noise_loadings,
        noise_loadings_move=np.zeros_like(start.noise_loadings),
        residual_shape=_initial_residual_shape(setup, start.noise),
        loadings=np.zeros((problem.n_tasks, hierarchy.rank)),
        background_variance=hierarchy.background_variance or 0.0,
        group_roots=tuple(identities),
        group_covariances=(None,) * len(identities),
        wishart_hyperparameters=SearchSpace(hierarchy.wishart).start,
        likelihood_parameters=setup.initial_values.parameters,
        response=start.response(length),
        response_noise=start.response_noise,
        own_information=start.own_information,
    )

    # Each q(Ω_i) starts from the scatter that P rows would have if Ω_i were I.
    scatters = [problem.n_tasks * identity for identity in identities]
    hyperparameters = update_group_covariances(setup, hyperparameters, scatters)

    tasks = setup.rotate_tasks(hyperparameters)
    residuals = setup.residuals(hyperparameters, tasks, sparse_mean)
    return update_background(setup, hyperparameters, tasks, residuals**2, step=1.0)


def _fit_priors(
    setup: Setup, hyperparameters: Hyperparameters, sparse_mean: np.ndarray
) -> Hyperparameters:
    """Fit the groups' prior to the likelihood messages that this mean of the sparse part gives."""
    tasks = setup.rotate_tasks(hyperparameters)
    rotated_mean = np.asarray(tasks.forward @ sparse_mean)
    precisions = setup.precisions(hyperparameters, tasks)
    residuals = setup.residuals(hyperparameters, tasks, sparse_mean)
    grid = setup.grid(hyperparameters.search)

    # Only the Bayes factors are needed, and they do not depend on the prior's masses.
    flat_log_masses = np.full(1, -np.log(1 + len(grid.points)))
    posteriors = []
    specific_posteriors = []
    for batch, roots in zip(setup.group_batches, hyperparameters.group_roots, strict=True):
        messages = likelihood_messages(
            batch,
            roots=np.asarray(roots),
            task_variances=np.asarray(tasks.variances),
            precisions=precisions,
            weights=rotated_mean,
            residuals=residuals,
        )
        for groups in cache_sized_slices(messages, grid.points):
            posterior = conditional_posterior(messages.take(groups), flat_log_masses, grid.points)
            posteriors.append(posterior)
        if setup.task_specific_prior is not None:
            log_factors = shared_log_marginals(messages, flat_log_masses, grid.points)
            candidates = choose_candidates(
                setup, hyperparameters, tasks, batch, messages, log_factors
            )
            components = candidates.fit(messages).components
            eigenvectors = candidates.coordinates.eigenvectors
            specific_posteriors.append(SpecificPosterior(components, eigenvectors))
    bayes_factors = BayesFactors.of(setup, posteriors, specific_posteriors)

    for _ in range(_N_INITIAL_PRIOR_STEPS):
        hyperparameters = update_priors(setup, hyperparameters, bayes_factors, grid, step=1.0)
    return hyperparameters


def _first_sweep(setup: Setup, sparse_mean: np.ndarray, start: _Start, length: float) -> State:
    """Sweep once, on the response of this length of step."""
    hyperparameters = _initial_hyperparameters(setup, sparse_mean, start, length)
    # The prior is fitted before the first sweep, or its starting values would undo those means.
    hyperparameters = _fit_priors(setup, hyperparameters, sparse_mean)._replace(lasso_strength=0.0)
    leverages = [np.zeros(batch.n_groups) for batch in setup.group_batches]
    with np.errstate(over="ignore", invalid="ignore"):
        return sweep(setup, hyperparameters, sparse_mean, leverages)


def _best_first_sweep(setup: Setup, sparse_mean: np.ndarray, start: _Start) -> State:
    """Sweep once. If the information has no bound, shorten the step for as long as that helps."""
    state = _first_sweep(setup, sparse_mean, start, length=1.0)
    if not setup.hierarchy.likelihoods.has_unbounded_information.any():
        return state
    for n_trials in range(1, _MAX_FIRST_STEP_TRIALS + 1):
        shorter = _first_sweep(setup, sparse_mean, start, _FIRST_STEP_SHRINKAGE**n_trials)
        if shorter.objective <= state.objective:
            break
        state = shorter
    return state


def initial_state(setup: Setup, *, from_zero: bool) -> State:
    """Give the state from which an ascent starts: from no effects, or from the initial values."""
    sparse_mean, _ = setup.problem.split(setup.initial_values.weights)
    if from_zero:
        sparse_mean = np.zeros_like(sparse_mean)
    if setup.row_passes is None:
        start = _start_of_complete_targets(setup, from_zero=from_zero)
    else:
        start = _start_of_working_response(setup)
    state = _best_first_sweep(setup, sparse_mean, start)

    if setup.hierarchy.task_penalty or setup.hierarchy.group_penalty:
        for _ in range(_N_UNPENALIZED_SWEEPS):
            state = advance(setup, state, _UNPENALIZED_STEP)
    return state._replace(hyperparameters=state.hyperparameters._replace(lasso_strength=1.0))


def state_with_added_features(setup: Setup, earlier: State) -> State:
    """Go on from the state of a problem that had only the first of these features.

    Every group must be a single feature. The added features start with no effect.
    """
    n_features = len(setup.problem.layout.order)
    n_added = n_features - earlier.sparse_mean.shape[1]
    hyperparameters = earlier.hyperparameters._replace(group_roots=(np.ones((n_features, 1, 1)),))
    padding = [(0, 0), (0, n_added)]
    if (own := hyperparameters.own_information) is not None:
        own = WeightInformation(
            np.pad(own.factors, padding, constant_values=1), np.pad(own.centre, padding)
        )
        hyperparameters = hyperparameters._replace(own_information=own)
    sparse_mean = np.pad(earlier.unrotated_sparse_mean(), padding)
    leverages = np.pad(earlier.leverages()[0], (0, n_added))
    return sweep(setup, hyperparameters, sparse_mean, [leverages])
