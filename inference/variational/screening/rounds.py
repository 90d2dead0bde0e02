"""This module alternates ascents on the working set with screenings of the excluded features."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...conditionals.bayes_factors import log_bayes_factor
from ...conditionals.task_specific import TaskMessages, log_bayes_factors_without_links
from ...data.opening import Opened
from ...data.problem import ExcludedFeatures, Problem, make_problem
from ...data.rows import Chunk, local_rows
from ...data.source import source_of
from ...numerics.backend import column_slices, one_blas_thread
from ...posterior.fit import InitialValues
from ...refusals import Options
from ..groups.ascent import ascend
from ..groups.initial import initial_state, state_with_added_features
from ..groups.state import Setup, State
from ..stopping import Outcome, Stopping, best_outcome
from .passes import feature_scores
from .reading import MAX_WORKING_SET_SIZE, ScreeningData

# Each round costs a pass over all features, so at most this many rounds add to the working set.
_MAX_ROUNDS = 6
# A round adds at most this many features.
_MAX_ADDED_PER_ROUND = 1500
# Screening needs only rough residuals, so every ascent but the last stops after this many sweeps.
_MAX_SWEEPS_PER_ROUND = 8
# A round starts where the last has ended, so this few sweeps are enough to show that it is steady.
_SWEEPS_PER_WINDOW = 3

# A round adds the features whose odds of an effect are over this.
_MIN_ODDS_TO_ADD = 0.003
# They also need a Bayes factor over this. Where effects are common, the prior alone would add all.
_MIN_BAYES_FACTOR_TO_ADD = 3.0
# Another round follows if any excluded feature had odds of at least this.
_MIN_ODDS_TO_CONTINUE = 0.2

# The odds are found under slabs of these sizes. Each is the mean squared z-score that an effect
# adds. Only many tasks together can show a weak effect, so that size is for effects on all tasks.
_WEAK_SIGNAL = 3.0
_DETECTABLE_SIGNAL = 8.0
_STRONG_SIGNAL = 30.0
# This is added to a squared norm, so that a constant feature does not divide by zero.
_MIN_SQUARED_NORM = 1e-9


class ScreeningResult(NamedTuple):
    """This holds the last ascent on the working set, and the scores that it leaves."""

    working_set: np.ndarray  # the features, in the order of the problem's columns
    setup: Setup
    outcome: Outcome[State]  # its history covers all the rounds
    scores: np.ndarray  # XᵀU(λ∘R) of all features, for the rotated tasks, P×D


def _problem_without_background(
    data: ScreeningData, working_set: np.ndarray, *, checks_values: bool
) -> Problem:
    """Make an ordinary problem, whose columns are the covariates and then the working set."""
    features = np.append(data.covariates, working_set)
    names = tuple(data.encoding.features[j] for j in features)
    encoding = dataclasses.replace(
        data.encoding, columns=names, levels=(None,) * len(names), impute=False
    )
    all_rows = Chunk(data.imputed_columns(features), data.targets, data.rows.sample_weights)
    opened = Opened(encoding, local_rows(all_rows), all_rows)
    model = dataclasses.replace(
        data.model, covariates=range(len(data.covariates)), background=False
    )
    source = source_of(model, opened, checks_values=checks_values, keeps_rows=True)
    problem = make_problem(model, source)
    if not problem.n_tasks:
        raise ValueError(
            "There is nothing to predict: every target is constant, or has fewer than three "
            "observed values. Check that you have named the right columns as targets."
        )
    return problem


def _working_problem(
    data: ScreeningData, working_set: np.ndarray, already_rotated: np.ndarray, *, is_last: bool
) -> Problem:
    """Make the problem of the working set, over the background of all the features.

    ``already_rotated`` holds X̃ᵀ = XᵀU for the features that were in the set in the round before.
    """
    problem = _problem_without_background(data, working_set, checks_values=is_last)
    added_columns = np.asarray(problem.data.design.matrix)[:, len(already_rotated) :]
    rotated_features = np.vstack([already_rotated, added_columns.T @ data.eigenvectors])
    background_weights = data.moments.background_weights[working_set]
    eigenbasis = (rotated_features, data.eigenvalues, background_weights, data.eigenvectors)
    n_excluded = int(data.can_have_effect.sum()) - len(working_set)
    return dataclasses.replace(
        problem,
        declared=dataclasses.replace(problem.declared, background=True),
        hierarchy=dataclasses.replace(
            problem.hierarchy,
            has_background=True,
            background_weights=background_weights,
            independent_proportion=data.independent_proportion,
        ),
        excluded=ExcludedFeatures(n_excluded, eigenbasis),
    )


def _no_effects(problem: Problem) -> InitialValues:
    """Give initial values in which no feature has an effect, and each task has its base rate."""
    weights = np.zeros((problem.n_tasks, len(problem.preprocessing.x_mean) + 1))
    weights[:, -1] = problem.intercept_only_predictor()
    return InitialValues(
        weights, problem.initial_noise(), problem.hierarchy.likelihoods.hyperprior.centre
    )


def typical_information(setup: Setup, state: State) -> np.ndarray:
    """Give each rotated task's information on the weight of a typical feature of unit norm, (P,).

    A typical feature is spread over the eigenvectors as all the features are together.
    """
    eigenvalues = setup.eigenbasis.spectrum
    return state.precisions @ eigenvalues / eigenvalues.sum()


def _log_task_specific_factors(z_scores: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Give each feature's largest log Bayes factor of an effect on some tasks, from z, P×D."""
    n_tasks = len(z_scores)
    signals = np.array([_DETECTABLE_SIGNAL, _STRONG_SIGNAL])
    parts = []
    for features in column_slices(z_scores, n_tasks):
        z = z_scores[:, features]
        sizes = np.ones(z.shape[1], int)
        messages = TaskMessages.from_rotated(z, np.ones_like(z), np.eye(n_tasks), sizes)
        parts.append(log_bayes_factors_without_links(messages, rates[rates < 1], signals))
    return np.concatenate(parts, axis=-1).max((0, 1))


def _rough_log_odds(
    data: ScreeningData, setup: Setup, state: State, scores: np.ndarray
) -> np.ndarray:
    """Give each feature's rough log odds of an effect, whether on all tasks or on some, (D,).

    Its Bayes factor is the largest under several slabs. If that is too small, its odds are zero.
    """
    information = typical_information(setup, state)
    n_tasks = len(information)
    unit_scores = scores / np.sqrt(data.moments.squared_norms + _MIN_SQUARED_NORM)
    # In units of a weight's standard error, its message has the z-score for h, and 1 for c.
    c = np.ones(1)

    # The first slabs are for effects on some of the original tasks.
    forward = np.asarray(state.tasks.forward)
    z_by_task = forward.T @ unit_scores / np.sqrt(forward.T**2 @ information)[:, None]
    log_bayes_factors = _log_task_specific_factors(z_by_task, setup.hierarchy.task_rates)

    # The others are for effects on all the rotated tasks, with the sizes that Σ expects or equal.
    z_by_rotated_task = unit_scores / np.sqrt(information)[:, None]
    expected_sizes = np.asarray(state.tasks.variances) * information
    for signal in (_WEAK_SIGNAL, _STRONG_SIGNAL):
        for sizes in (expected_sizes, np.ones(n_tasks)):
            slab_variances = signal * sizes[:, None] / sizes.mean()
            all_tasks = log_bayes_factor(z_by_rotated_task, c, slab_variances).sum(0)
            log_bayes_factors = np.maximum(log_bayes_factors, all_tasks)

    # The prior odds expect one more effect than the fit has so far.
    can_have_effect = data.can_have_effect
    n_specific = sum(batch.group_probabilities().sum() for batch in state.specific_posteriors)
    n_effects = 1 + state.moments[0].effective_counts.max() + n_specific
    log_prior_odds = np.log(n_effects / can_have_effect.sum())
    has_evidence = log_bayes_factors > np.log(_MIN_BAYES_FACTOR_TO_ADD)
    return np.where(can_have_effect & has_evidence, log_bayes_factors + log_prior_odds, -np.inf)


def _features_to_add(log_odds: np.ndarray, working_set_size: int) -> np.ndarray:
    """List the promising features, the likeliest first, as far as there is room for them."""
    n_promising = np.count_nonzero(log_odds > np.log(_MIN_ODDS_TO_ADD))
    room = MAX_WORKING_SET_SIZE - working_set_size
    return np.argsort(-log_odds)[: min(n_promising, _MAX_ADDED_PER_ROUND, room)]


def _without_sparse_effects(setup: Setup, state: State) -> State:
    """Set the mean of the sparse part to zero, and return its fit to the residuals.

    The shape of Σ starts afresh too, as it was learnt while the background held every effect.
    """
    residuals = state.residuals + state.sparse_mean @ setup.eigenbasis.features
    no_loadings = np.zeros_like(state.hyperparameters.loadings)
    return state._replace(
        hyperparameters=state.hyperparameters._replace(loadings=no_loadings, n_steps=0),
        residuals=residuals,
        sparse_mean=np.zeros_like(state.sparse_mean),
    )


def _ascend_in_round(
    setup: Setup, earlier: State | None, options: Options, *, n_sweeps_done: int, is_last: bool
) -> Outcome[State]:
    """Ascend from the state of the round before, if there was one. All rounds share max_iter."""
    max_sweeps = max(options["max_iter"] - n_sweeps_done, 1)
    if not is_last:
        max_sweeps = min(max_sweeps, _MAX_SWEEPS_PER_ROUND)
    stopping = Stopping.for_problem(setup.problem, options)
    stopping = stopping._replace(max_iter=max_sweeps, window=_SWEEPS_PER_WINDOW)
    with one_blas_thread():  # A sweep's matrix products are too small to gain from more.
        if earlier is None:
            start = initial_state(setup, from_zero=True)
        else:
            start = state_with_added_features(setup, earlier)
        outcome = ascend(setup, start, stopping)
    return best_outcome([outcome])  # which refuses an ascent that diverged


def screen(data: ScreeningData, options: Options) -> ScreeningResult:
    """Grow the working set round by round, and fit it.

    Each round makes an ascent, and then scores every feature. The first round is there to fit the
    background, and has a single arbitrary feature only because a problem needs one. The last round
    runs to convergence, and adds no features.
    """
    candidates = np.flatnonzero(data.can_have_effect)
    if not len(candidates):
        raise ValueError(
            "There is nothing to fit: every feature is constant, or is determined by the "
            "covariates. Check the features, and the list of covariates."
        )
    working_set = candidates[:1]
    rotated_features = np.zeros((0, len(data.eigenvalues)))
    state = None
    history: list[float] = []
    is_last = False

    for round_number in range(1, _MAX_ROUNDS + 2):
        is_first = round_number == 1
        problem = _working_problem(data, working_set, rotated_features, is_last=is_last)
        setup = Setup(problem, _no_effects(problem))
        rotated_features = setup.eigenbasis.features
        outcome = _ascend_in_round(
            setup, state, options, n_sweeps_done=len(history), is_last=is_last
        )
        history += outcome.history
        state = outcome.state
        if is_first:
            # The arbitrary feature must not hide an effect from its correlated neighbours.
            state = _without_sparse_effects(setup, state)

        response = state.precisions * state.residuals @ data.eigenvectors.T
        scores = feature_scores(
            data.X, data.rows, data.moments, response, data.backend, progress=options["progress"]
        )
        if is_last:
            break

        log_odds = _rough_log_odds(data, setup, state, scores)
        log_odds[working_set] = -np.inf
        working_set = np.append(working_set, _features_to_add(log_odds, len(working_set)))
        has_missed_nothing = not is_first and log_odds.max() < np.log(_MIN_ODDS_TO_CONTINUE)
        is_last = has_missed_nothing or round_number == _MAX_ROUNDS
    return ScreeningResult(working_set, setup, outcome._replace(history=history), scores)
