"""These tests check that the sweeps are exact: against enumeration, the prior, and NUTS."""

import dataclasses
import functools
import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from helpers import mostly_full, small_problem
from numpy.testing import assert_allclose
from scipy import special, stats

import sbmtl
from sbmtl import priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.data.regression import Response
from sbmtl.inference.gibbs import run
from sbmtl.inference.gibbs.background import draw_fits
from sbmtl.inference.gibbs.editable import EditableEffects
from sbmtl.inference.gibbs.latent_scale import draw_latent_scale
from sbmtl.inference.gibbs.moves import exchange, regroup
from sbmtl.inference.gibbs.relocation import relocate
from sbmtl.inference.gibbs.sampler import Sampler
from sbmtl.inference.gibbs.scan import scan
from sbmtl.inference.gibbs.state import (
    OFF,
    SHARED,
    TASK_SPECIFIC,
    Effects,
    Noise,
    State,
    TaskCovariance,
)
from sbmtl.inference.gibbs.sweep import conditional, sweep
from sbmtl.inference.gibbs.task_covariance import task_covariance_matrix
from sbmtl.inference.numerics.backend import NUMPY
from sbmtl.inference.posterior.fit import InitialValues
from sbmtl.inference.public import fit_of
from sbmtl.likelihoods import Censored, Ordinal
from sbmtl.models._arrays import correlation_of
from sbmtl.models._constants import TASK_RATE_CONCENTRATION

GROUPS = np.array([0, 1, 2, 3, 3])
GROUP_SIZES = np.bincount(GROUPS)
N_FEATURES = len(GROUPS)


def correlated_features(rng, n_rows):
    X = rng.normal(size=(n_rows, N_FEATURES))
    X[:, 1:4] = X[:, [0]] + [0.2, 0.3, 1.0] * X[:, 1:4]
    return X - X.mean(0)


# --- Enumeration ---

INCLUSION = 0.3
SLAB_SCALE = 0.5
PRIOR_WEIGHTS = np.array([1.0, 2.0, 0.5, 1.0])
TASK_COVARIANCE = np.array([[1, 0.7], [0.7, 2]])
NOISE_COVARIANCE = np.array([[0.5, -0.2], [-0.2, 0.8]])


class ExactPosterior(NamedTuple):
    pattern_probabilities: np.ndarray  # It has an axis for each group: off, and then on.
    mean: np.ndarray
    std: np.ndarray


def background_relative_variances(X, groups):
    """Give a_j as the manual defines it, where the features of a group share their averages."""

    def group_means(values):
        return (np.bincount(groups, values) / np.bincount(groups))[groups]

    squares = group_means((X**2).sum(0))
    squared_correlations = (X.T @ X) ** 2 / np.outer(squares, squares)
    ld_scores = group_means(squared_correlations.sum(0)) - len(groups) / len(X)
    relative_variances = 1 / np.maximum(ld_scores, 1)
    return relative_variances / relative_variances.mean()


def enumerate_posterior(X, Y, background_variance):
    """Sum over each group being off or having one of seven variances, by dense algebra."""
    n_rows = len(X)
    nodes, node_masses = special.roots_hermitenorm(7)
    node_masses = node_masses / node_masses.sum()
    variances = np.append(0, SLAB_SCALE**2 * np.exp(nodes))
    background = background_variance * background_relative_variances(X, GROUPS)
    from_intercepts = np.kron(25 * np.eye(2), np.ones((n_rows, n_rows)))
    without_weights = np.kron(NOISE_COVARIANCE, np.eye(n_rows)) + from_intercepts
    design = np.kron(np.eye(2), X)
    y = Y.T.ravel()

    pattern_masses = np.zeros((2, 2, 2, 2))
    first_moment = 0
    second_moment = 0
    for choices in map(np.array, itertools.product(range(len(variances)), repeat=4)):
        odds_if_on = PRIOR_WEIGHTS * INCLUSION / (1 - INCLUSION) * node_masses[choices - 1]
        prior_odds = np.where(choices > 0, odds_if_on, 1).prod()
        prior = np.kron(TASK_COVARIANCE, np.diag(variances[choices][GROUPS] + background))
        marginal = without_weights + design @ prior @ design.T
        deviance = y @ np.linalg.solve(marginal, y) + np.linalg.slogdet(marginal)[1]
        mass = prior_odds * np.exp(-deviance / 2)

        gain = np.linalg.solve(marginal, design @ prior).T
        mean = gain @ y
        variance = np.diag(prior - gain @ design @ prior)
        pattern_masses[tuple(np.sign(choices))] += mass
        first_moment += mass * mean
        second_moment += mass * (mean**2 + variance)

    total = pattern_masses.sum()
    mean = first_moment / total
    return ExactPosterior(pattern_masses / total, mean, np.sqrt(second_moment / total - mean**2))


@pytest.mark.full
@pytest.mark.parametrize("background_variance", [0, 0.02])
def test_every_state_of_a_tiny_problem_has_its_enumerated_probability(background_variance):
    rng = np.random.default_rng(0)
    X = correlated_features(rng, 14)
    Y = X[:, [0]] * [0.5, 0.6] + rng.multivariate_normal([0.3, 0], NOISE_COVARIANCE, len(X))
    exact = enumerate_posterior(X, Y, background_variance)
    assert exact.pattern_probabilities.max() < 0.4  # No single state decides the test.

    model = sbmtl.Model(
        priors.SpikeAndSlab(inclusion=INCLUSION, scale=SLAB_SCALE),
        groups=GROUPS,
        group_covariance=None,
        prior_weights=PRIOR_WEIGHTS,
        task_covariance=TASK_COVARIANCE,
        noise="correlated",
        noise_variance=NOISE_COVARIANCE,
        standardize=False,
        background=bool(background_variance),
        background_variance=background_variance or None,
    )
    posterior = sbmtl.fit_gibbs(model, X, Y, draws=1500)

    is_on = fit_of(posterior).scales.grid_indices.toarray() != 0
    pattern_frequencies = np.bincount(is_on @ [8, 4, 2, 1], minlength=16) / len(is_on)
    assert_allclose(pattern_frequencies, exact.pattern_probabilities.ravel(), atol=0.02)
    exact_pip = [exact.pattern_probabilities.take(1, axis=group).sum() for group in GROUPS]
    assert_allclose(posterior.pip, exact_pip, atol=0.025)
    assert_allclose(posterior.coef.ravel(), exact.mean, atol=0.02)
    assert_allclose(posterior.coef_std.ravel(), exact.std, atol=0.02)


# --- Enumeration, with effects on some of three tasks ---

TINY_GROUPS = np.array([0, 1, 2, 2])
TINY_PRIOR_WEIGHTS = np.array([1.0, 2.0, 1.5])
TINY_TASK_COVARIANCE = np.array([[1, 0.7, 0.5], [0.7, 2, 0.9], [0.5, 0.9, 1]])
TINY_NOISE = np.array([[0.5, 0.45, -0.2], [0.45, 0.8, -0.1], [-0.2, -0.1, 0.6]])
TINY_BACKGROUND = 0.03
# Row s marks the tasks whose bits are set in s.
TASK_SETS = np.arange(8)[:, None] >> np.arange(3) & 1


def states_of_a_group(hierarchy, rng, n_draws=1000):
    """List a group's states: their task sets, their covariances, and their prior probabilities.

    The probabilities are (groups, draws of the hyperparameters, states). The draws of π and of the
    median variance are returned last.
    """
    log_odds, log_medians = (
        stats.truncnorm.rvs(
            (low - centre) / std, (high - centre) / std, centre, std, n_draws, random_state=rng
        )
        for centre, std, low, high in hierarchy.task_specific_hyperpriors
    )
    rates = hierarchy.task_rates[:, None]
    proportions = rng.dirichlet(np.full(len(rates), TASK_RATE_CONCENTRATION), n_draws)
    sizes = TASK_SETS[1:].sum(1)
    set_masses = proportions @ (rates**sizes * (1 - rates) ** (3 - sizes) / (1 - (1 - rates) ** 3))
    log_variances = log_medians.mean() + np.linspace(-3.6, 3.6, 7)
    slab = special.softmax(-((log_variances - log_medians[:, None]) ** 2) / 2, axis=1)
    specific_masses = (set_masses[..., None] * slab[:, None]).reshape(n_draws, -1)

    nodes, node_masses = special.roots_hermitenorm(5)
    node_masses = node_masses / node_masses.sum()
    probabilities = []
    for weight in TINY_PRIOR_WEIGHTS:
        shared_odds = np.append(1, weight * INCLUSION / (1 - INCLUSION) * node_masses)
        shared = np.tile(shared_odds / shared_odds.sum(), (n_draws, 1))
        odds = weight * np.exp(log_odds)[:, None]
        probabilities.append(np.hstack([shared, odds * specific_masses]) / (1 + odds))

    task_sets = [0] + [7] * len(nodes) + np.arange(1, 8).repeat(len(log_variances)).tolist()
    covariances = [v * TINY_TASK_COVARIANCE for v in np.append(0, SLAB_SCALE**2 * np.exp(nodes))]
    covariances += [v * np.diag(tasks) for tasks in TASK_SETS[1:] for v in np.exp(log_variances)]
    hyperparameters = np.column_stack([proportions, np.exp(log_medians / 2)])
    return np.array(task_sets), np.array(covariances), np.array(probabilities), hyperparameters


def enumerate_task_sets(X, Y, hierarchy):
    """Give the posterior of each group's task set, and the means of W and the hyperparameters."""
    task_sets, covariances, priors_by_group, hyperparameters = states_of_a_group(
        hierarchy, np.random.default_rng(0)
    )
    # The features are centred, so the intercepts drop out.
    precision = np.linalg.inv(TINY_NOISE)
    information = np.kron(precision, X.T @ X)
    score = (precision @ Y.T @ X).ravel()
    relative_variances = background_relative_variances(X, TINY_GROUPS)
    background = TINY_BACKGROUND * np.kron(TINY_TASK_COVARIANCE, np.diag(relative_variances))
    first, second, third = (np.kron(covariances, np.diag(i == TINY_GROUPS)) for i in range(3))

    log_bayes_factors, means = [], []
    for first_covariance in first:
        prior = background + first_covariance + second[:, None] + third
        system = np.eye(len(score)) + prior @ information
        means.append(np.linalg.solve(system, (prior @ score)[..., None])[..., 0])
        log_bayes_factors.append((means[-1] @ score - np.linalg.slogdet(system)[1]) / 2)
    likelihood = special.softmax(log_bayes_factors)

    posterior = likelihood * np.einsum("ha,hb,hc->abc", *priors_by_group, optimize=True)
    posterior /= posterior.sum()
    marginals = [posterior.sum(axes) for axes in [(1, 2), (0, 2), (0, 1)]]
    evidence = np.einsum("abc,ha,hb,hc->h", likelihood, *priors_by_group, optimize=True)
    return (
        np.array([np.bincount(task_sets, marginal) for marginal in marginals]),
        np.tensordot(posterior, means, 3),
        np.average(hyperparameters, axis=0, weights=evidence),
    )


@pytest.mark.full
def test_the_tasks_that_take_part_have_their_enumerated_probabilities(monkeypatch):
    rng = np.random.default_rng(0)
    X = correlated_features(rng, 20)[:, [0, 2, 3, 4]]
    noise = rng.multivariate_normal([0.3, 0, 0], TINY_NOISE, len(X))
    Y = X[:, [0, 3]] @ [[0.8, 0, 0], [0, 0.7, -0.5]] + noise
    model = sbmtl.Model(
        priors.SpikeAndSlab(inclusion=INCLUSION, scale=SLAB_SCALE),
        groups=TINY_GROUPS,
        group_covariance=None,
        prior_weights=TINY_PRIOR_WEIGHTS,
        task_covariance=TINY_TASK_COVARIANCE,
        noise="correlated",
        noise_variance=TINY_NOISE,
        standardize=False,
        background=True,
        background_variance=TINY_BACKGROUND,
        task_specific=True,
    )
    # A fit keeps only the sum of the sparse part and the background, so the trace is read.
    to_fit = mock.Mock(wraps=run.to_fit)
    monkeypatch.setattr(run, "to_fit", to_fit)
    posterior = sbmtl.fit_gibbs(model, X, Y, draws=2000)
    problem, _, trace = to_fit.call_args.args[:3]
    set_probabilities, mean, hyperparameters = enumerate_task_sets(X, Y, problem.hierarchy)
    assert set_probabilities.max() < 0.8  # No single state decides the test.

    is_nonzero = trace.sparse_weights.matrix.toarray().reshape(8000, 3, -1)[..., :3] != 0
    drawn_sets = np.tensordot([1, 2, 4], is_nonzero, (0, 1))
    frequencies = (drawn_sets[..., None] == np.arange(8)).mean(0)
    assert_allclose(frequencies, set_probabilities, atol=0.025)
    # This is the sampler's own pip. The selection raises it where the background's sign is clear.
    pip = fit_of(posterior).estimates.pip
    assert_allclose(pip, 1 - set_probabilities[TINY_GROUPS, 0], atol=0.025)
    assert_allclose(posterior.coef.ravel(), mean, atol=0.02)
    sites = fit_of(posterior).scales.sites
    assert_allclose(sites["task_rate_proportions"].mean((0, 1)), hyperparameters[:-1], atol=0.02)
    assert_allclose(sites["task_specific_scale"].mean(), hyperparameters[-1], rtol=0.02)


# --- Geweke's test. The functions that draw from the prior follow the manual, not the source. ---

N_ROWS = 12
N_TASKS = 3
N_REPLICATES = 1200
N_SWEEPS = 4

JOINT_CASES = {
    "task-specific effects, correlated noise": {"task_specific": True, "noise": "correlated"},
    "a label, grades, a limit and gaps, correlated": {
        "likelihood": ["probit", Ordinal(levels=[-1, 0, 1]), Censored(lower=-1)],
        "noise": "correlated",
        "task_specific": True,
    },
    "gaps, variance-gamma": {"prior": priors.VarianceGamma(), "noise": "per_task"},
    "a background, task-specific effects, correlated noise": {
        "background": True,
        "task_specific": True,
        "noise": "correlated",
    },
    "a background, a label and gaps, variance-gamma": {
        "background": True,
        "prior": priors.VarianceGamma(),
        "likelihood": ["gaussian", "probit", "gaussian"],
        "noise": "per_task",
    },
    "a background, labels, grades and gaps, whose scale is free": {
        "background": True,
        "likelihood": ["probit", Ordinal(levels=[-1, 0, 1]), "probit"],
        "noise": "correlated",
        "task_specific": True,
    },
    "held scale": {"hold_scale": True, "noise": "correlated"},
}


def prior_noise(rng, sampler):
    n_factors = sampler.noise_sampler.n_factors
    variances = np.where(sampler.data.has_noise, rng.lognormal(-1, 3, N_TASKS), 1)
    standard_loadings = rng.normal(size=(N_TASKS, n_factors))
    relative_loadings = standard_loadings / rng.gamma(1, 1 / 0.05, n_factors) ** 0.5
    diagonal = variances / (1 + (relative_loadings**2).sum(1))
    loadings = relative_loadings * diagonal[:, None] ** 0.5
    return Noise(loadings @ loadings.T + np.diag(diagonal), diagonal, loadings)


def prior_hyperparameters(rng, sampler):
    values = []
    for centre, std, low, high in sampler.prior.hyperpriors:
        level = rng.uniform(special.ndtr((low - centre) / std), special.ndtr((high - centre) / std))
        values.append(centre + std * special.ndtri(level))
    return np.array(values)


def prior_task_covariance(rng, hierarchy, noise):
    """Give the parts of Σ, and its Cholesky factor."""
    correlation = correlation_of(noise.matrix)
    unit_loadings = np.linalg.cholesky(correlation) @ rng.normal(size=(N_TASKS, hierarchy.rank))
    tau = hierarchy.fixed_tau or rng.lognormal(-1, 1)
    if hierarchy.holds_scale:
        tau = 1 / (1 + (unit_loadings**2).sum() / N_TASKS)
    root = np.linalg.cholesky(tau * (unit_loadings @ unit_loadings.T + correlation))
    return TaskCovariance(tau**0.5 * unit_loadings, tau), root


def slab_grid_index(rng, prior, log_median):
    probabilities = special.softmax(-((prior.log_grid - log_median) ** 2) / 2)
    return rng.choice(len(prior.log_grid), p=probabilities)


def prior_shared_effect(rng, sampler, hyperparameters, prior_weight):
    """Give a group's effect type and grid index, under a spike and slab or a variance-gamma."""
    prior = sampler.prior
    if sampler.hierarchy.has_point_mass:
        log_inclusion, log_scale = hyperparameters[:2]
        grid_index = slab_grid_index(rng, prior, log_median=2 * log_scale)
        is_on = rng.logistic() < special.logit(np.exp(log_inclusion)) + np.log(prior_weight)
    else:
        shape, chi = np.exp(hyperparameters[:2])
        log_variance = np.log(rng.gamma(prior_weight * shape, 2 / chi) + 1e-300)
        grid_index = np.abs(prior.log_grid - log_variance).argmin()
        is_on = log_variance > prior.grid.edges[0]
    return SHARED if is_on else OFF, grid_index


def prior_task_set(rng, hierarchy, rate_proportions):
    rate = rng.choice(hierarchy.task_rates, p=rate_proportions)
    while True:
        takes_part = rng.random(N_TASKS) < rate
        if takes_part.any():
            return takes_part


def prior_effects(rng, sampler, hyperparameters, rate_proportions, task_root):
    hierarchy, prior = sampler.hierarchy, sampler.prior
    types, grid_indices, blocks = [], [], []
    for size, prior_weight in zip(GROUP_SIZES, hierarchy.prior_weights, strict=True):
        effect_type, grid_index = prior_shared_effect(rng, sampler, hyperparameters, prior_weight)
        unit_weights = task_root @ rng.normal(size=(N_TASKS, size))
        if hierarchy.task_specific and rng.logistic() < hyperparameters[-2] + np.log(prior_weight):
            log_median = hyperparameters[-1] - np.log(prior.task_variance)
            grid_index = slab_grid_index(rng, prior, log_median)
            effect_type = TASK_SPECIFIC
            unit_weights = prior.task_variance**0.5 * rng.normal(size=(N_TASKS, size))
            unit_weights[~prior_task_set(rng, hierarchy, rate_proportions)] = 0
        types.append(effect_type)
        grid_indices.append(grid_index)
        blocks.append(unit_weights * prior.grid.points[grid_index] ** 0.5)

    columns = np.flatnonzero(np.array(types)[GROUPS])
    return Effects(np.array(types), np.array(grid_indices), columns, np.hstack(blocks)[:, columns])


def prior_state(rng, sampler, X, eigenvectors):
    """Draw every unknown from its prior, and the latent targets from them."""
    hierarchy = sampler.hierarchy
    noise = prior_noise(rng, sampler)
    intercepts = 5 * rng.normal(size=(N_TASKS, 1))
    hyperparameters = prior_hyperparameters(rng, sampler)
    task_covariance, task_root = prior_task_covariance(rng, hierarchy, noise)
    rate_proportions = rng.dirichlet(np.full(len(sampler.prior.rates), TASK_RATE_CONCENTRATION))
    effects = prior_effects(rng, sampler, hyperparameters, rate_proportions, task_root)

    background_variance = 0.0
    background_fits = np.zeros((N_ROWS, N_TASKS))
    if hierarchy.has_background:
        background_variance = rng.lognormal(-3, 2) / N_FEATURES
        scaled = X[:, :N_FEATURES] * np.sqrt(background_variance * hierarchy.background_weights)
        background_fits = scaled @ rng.normal(size=(N_FEATURES, N_TASKS)) @ task_root.T

    errors = rng.normal(size=(N_ROWS, N_TASKS)) @ np.linalg.cholesky(noise.matrix).T
    sparse_fits = X[:, effects.columns] @ effects.weights.T + intercepts.T
    hyperprior = hierarchy.likelihoods.hyperprior
    parameters = rng.normal(hyperprior.centre, hyperprior.std).clip(hyperprior.low, hyperprior.high)
    return State(
        effects=effects,
        intercepts=intercepts,
        hyperparameters=hyperparameters,
        rate_proportions=rate_proportions,
        task_covariance=task_covariance,
        noise=noise,
        background_variance=background_variance,
        background_fits=background_fits.T @ eigenvectors,
        latent_targets=sparse_fits + (background_fits + errors),
        likelihood_parameters=parameters,
    )


def with_targets(sampler, state, Y, X, eigenvectors):
    """Give the sampler new targets Y, whose latent values are the state's."""
    latent = state.latent_targets
    response = Response(latent.T @ eigenvectors, latent.T @ X[:, N_FEATURES:])
    data = sampler.data._replace(response=response, target_products=latent.T @ latent)
    latent_targets = sampler.latent_targets
    if latent_targets is not None:
        latent_targets = latent_targets._replace(rows=latent_targets.rows._replace(targets=Y))
    return dataclasses.replace(sampler, data=data, latent_targets=latent_targets)


def joint_statistics(sampler, state, Y, X, eigenvectors):
    """Give well-behaved functions of the unknowns and the data together."""
    types, grid_indices, columns, weights = state.effects
    background = state.background_fits
    fits = X[:, columns] @ weights.T + state.intercepts[:, -1] + eigenvectors @ background.T
    psi = state.noise.matrix
    sigma = task_covariance_matrix(sampler.hierarchy, state.task_covariance, psi)
    whitened = np.linalg.solve(np.linalg.cholesky(psi), np.nan_to_num(Y - fits).T)
    noise_correlation = correlation_of(psi)[0, 1]
    task_correlation = correlation_of(sigma)[0, 1]
    threshold_gaps = state.likelihood_parameters[:, 1]
    is_specific = types[GROUPS[columns]] == TASK_SPECIFIC
    set_sizes = np.count_nonzero(weights[:, is_specific], axis=0)
    return [
        *(types == SHARED),
        *(types == TASK_SPECIFIC),
        *np.bincount(set_sizes, minlength=N_TASKS + 1),
        *np.count_nonzero(weights[:, is_specific], axis=1),
        grid_indices[types == TASK_SPECIFIC].sum(),
        *state.rate_proportions,
        *state.rate_proportions * (set_sizes - 1).sum(),
        np.count_nonzero(types),
        np.count_nonzero(types[:3]) == 2,
        grid_indices[types != OFF].sum(),
        np.tanh((weights**2).sum()),
        np.log(state.background_variance + 1e-9),
        np.log((background**2).sum() + 1e-9),
        np.tanh(background[0] @ background[1]) * task_correlation,
        *state.hyperparameters,
        *threshold_gaps,
        *(threshold_gaps - np.log(0.8)) ** 2,
        noise_correlation,
        task_correlation,
        noise_correlation**2,
        task_correlation**2,
        *np.log([np.linalg.det(psi), psi[0, 0], np.trace(sigma), (whitened**2).mean() + 1e-9]),
        *np.tanh(state.intercepts[:, -1] / 5) ** 2,
    ]


def assert_keeps_the_joint_distribution(step, declaration, *, has_gaps=False):
    """Make Geweke's test, with a fresh start for each draw so that the draws are independent.

    The unknowns come from their prior and Y from them. Steps given Y must not shift any mean.
    The result tells which of the statistics the steps change at all.
    """
    rng = np.random.default_rng(1)
    X = correlated_features(rng, N_ROWS)
    placeholder_targets = np.sign(rng.normal(size=(N_ROWS, N_TASKS)))
    is_missing = (rng.random((N_ROWS, N_TASKS)) < 0.25) & has_gaps
    placeholder_targets[is_missing] = np.nan
    model = sbmtl.Model(**{"prior": priors.SpikeAndSlab()} | declaration, rank=2, groups=GROUPS)
    source = read_source(model, X, placeholder_targets)
    problem = make_problem(model, source, orthogonal_groups=True)
    X = problem.preprocessing.internal_features(X)
    likelihoods = problem.hierarchy.likelihoods
    initial_values = InitialValues(
        np.zeros((N_TASKS, N_FEATURES + 1)), np.eye(N_TASKS), likelihoods.hyperprior.centre
    )

    shifts = []
    with NUMPY.running(0):
        sampler = Sampler.of(problem, initial_values)
        template = sampler.start(from_fit=False)
        weighted = X[:, :N_FEATURES] * problem.hierarchy.background_weights
        eigenvectors = weighted @ sampler.components.features / sampler.components.spectrum
        for _ in range(N_REPLICATES):
            state = prior_state(rng, sampler, X, eigenvectors)
            Y = likelihoods.apply(
                lambda likelihood: likelihood._observe,
                state.latent_targets,
                parameters=state.likelihood_parameters,
            )
            Y = np.where(is_missing, np.nan, Y)
            given_targets = with_targets(sampler, state, Y, X, eigenvectors)
            draw = template._replace(
                state=state,
                log_masses=sampler.prior.log_masses(state.hyperparameters),
                noise_root=np.linalg.cholesky(state.noise.matrix),
            )
            for _ in range(N_SWEEPS):
                draw = step(rng, given_targets, draw)
            before = joint_statistics(sampler, state, Y, X, eigenvectors)
            after = joint_statistics(sampler, draw.state, Y, X, eigenvectors)
            shifts.append(np.subtract(after, before))

    varies = np.std(shifts, axis=0) > 1e-9
    z = np.mean(shifts, axis=0)[varies] / stats.sem(shifts)[varies]
    assert np.abs(z).max() < 3.6, z.round(1)
    return varies


@pytest.mark.slow
@pytest.mark.parametrize("case", mostly_full(JOINT_CASES, ["gaps, variance-gamma"]))
def test_sweeps_keep_the_joint_distribution(case):
    declaration = JOINT_CASES[case] | {"prior_weights": [3, 6, 2, 1]}
    varies = assert_keeps_the_joint_distribution(sweep, declaration, has_gaps="gaps" in case)
    assert varies[: len(GROUP_SIZES)].all()  # Every group comes and goes.


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_draw_of_the_latent_scale_keeps_the_joint_distribution(background):
    def step(rng, sampler, draw):
        assert sampler.has_free_scale
        state = draw.state
        data = sampler.latent_targets.completed_data(sampler.data, state.latent_targets)
        given = conditional(sampler, state, draw.noise_root, draw.log_masses, data)
        state = draw_latent_scale(rng, sampler, state, given, data)
        # The step integrates the background out, so it has to be drawn again.
        data = sampler.latent_targets.completed_data(sampler.data, state.latent_targets)
        residuals = data.response.of_features - sampler.sparse_fits(state.effects)
        row_variances = state.background_variance * sampler.components.spectrum
        fits = draw_fits(rng, residuals, row_variances, given.tasks)
        return draw._replace(state=state._replace(background_fits=fits))

    declaration = JOINT_CASES["a background, labels, grades and gaps, whose scale is free"]
    declaration = declaration | {"background": background, "prior_weights": [3, 6, 2, 4]}
    assert assert_keeps_the_joint_distribution(step, declaration, has_gaps=True).sum() > 8


def in_place(move, rng, effects, given, clusters):
    editable = EditableEffects(effects, given)
    move(rng, editable)
    return editable.effects()


MOVES = {
    "relocate": functools.partial(in_place, relocate),
    "scan": functools.partial(in_place, scan),
    "exchange": lambda rng, effects, given, clusters: exchange(rng, effects, given),
    "regroup": lambda rng, effects, given, clusters: regroup(rng, effects, clusters, given),
}


@pytest.mark.full
@pytest.mark.parametrize("move", MOVES)
def test_each_move_of_the_effects_keeps_the_joint_distribution(move):
    """Within a whole sweep, the other moves could hide an error in a rare move."""

    def step(rng, sampler, draw):
        state = draw.state
        given = conditional(sampler, state, draw.noise_root, draw.log_masses, sampler.data)
        effects = state.effects
        for _ in range(3):
            effects = MOVES[move](rng, effects, given, sampler.clusters)
        # The moves integrate the background out, so it has to be drawn again.
        residuals = sampler.data.response.of_features - sampler.sparse_fits(effects)
        row_variances = state.background_variance * sampler.components.spectrum
        fits = draw_fits(rng, residuals, row_variances, given.tasks)
        return draw._replace(state=state._replace(effects=effects, background_fits=fits))

    declaration = JOINT_CASES["a background, task-specific effects, correlated noise"]
    varies = assert_keeps_the_joint_distribution(
        step, declaration | {"prior_weights": [3, 6, 2, 4]}
    )
    assert varies[len(GROUP_SIZES) :][:3].all()  # Single features gain and lose such effects.


# --- NUTS ---


@pytest.mark.full
@pytest.mark.parametrize("targets", ["complete", "a label and gaps"])
@pytest.mark.usefixtures("long_chains")
def test_gibbs_agrees_with_nuts_under_a_continuous_prior(targets):
    X, Y, _ = small_problem(n_tasks=2, noise=1.5)
    model = sbmtl.Model(priors.Laplace(), rank=1, noise="per_task")
    if targets != "complete":
        Y[:, 1] = Y[:, 1] > 0
        Y[::4, 0] = np.nan
        model = dataclasses.replace(model, likelihood=["gaussian", "probit"])
    nuts = sbmtl.fit_nuts(model, X, Y, chains=2, warmup=300, draws=800, target_accept=0.95)
    n_draws = 14_000 if targets == "complete" else 6000  # Its task correlation mixes slowly.
    gibbs = sbmtl.fit_gibbs(model, X, Y, chains=2, draws=n_draws)
    comparison = sbmtl.compare(gibbs, nuts)
    assert (comparison.table["mean_difference"] < 0.1).all(), comparison
    assert_allclose(comparison.table["std_ratio"], 1, atol=0.1)
