"""The posterior of an effect on some tasks agrees with enumeration over all the sets of tasks."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from sbmtl.inference.conditionals.task_specific import (
    TaskMessages,
    fit_components,
    log_bayes_factors_without_links,
)

N_TASKS = 6
RATES = np.array([1 / N_TASKS, 0.5])
VARIANCES = np.array([0.05, 0.6])
SIZES = pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [2, 1, 3]], ids=["single", "grouped"])


class Evidence(NamedTuple):
    """Column j has the message exp(hᵀw − c·wᵀΨ⁻¹w/2)."""

    h: np.ndarray  # (P, columns)
    c: np.ndarray  # (columns,)
    noise: np.ndarray  # Ψ
    sizes: np.ndarray

    def messages(self):
        rotation = np.linalg.inv(np.linalg.cholesky(self.noise))
        rotated_h = np.linalg.solve(rotation.T, self.h)
        information = np.tile(self.c, (N_TASKS, 1))
        return TaskMessages.from_rotated(rotated_h, information, rotation, self.sizes)


def simulate_evidence(sizes, noise_correlation, seed=0):
    """Give the first group no effect, and each later one an effect on one more task."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(sizes)), sizes)
    std = rng.uniform(0.7, 1.4, N_TASKS)
    noise = np.outer(std, std) * (noise_correlation + (1 - noise_correlation) * np.eye(N_TASKS))
    c = rng.uniform(20, 40, len(group))
    takes_part = np.arange(N_TASKS)[:, None] < group
    weights = 0.7 * takes_part * rng.choice([-1, 1], takes_part.shape)
    errors = np.linalg.cholesky(noise) @ rng.normal(size=weights.shape) / np.sqrt(c)
    return Evidence(c * np.linalg.solve(noise, weights + errors), c, noise, np.array(sizes))


def fit_all(messages):
    is_wanted = np.ones((len(RATES), len(VARIANCES), len(messages.sizes)), bool)
    return fit_components(messages, RATES, VARIANCES, is_wanted)


class Exact(NamedTuple):
    """The exact posterior of one component, or those of several along a first axis."""

    log_bayes_factor: np.ndarray
    task_probabilities: np.ndarray  # (P,)
    mean: np.ndarray  # (columns, P), which is zero outside the group
    products: np.ndarray  # ⟨wwᵀ⟩, (columns, P, P)


def enumerate_component(evidence, rate, variance, group):
    """Sum over the nonempty sets of tasks, each of which has a dense normal posterior."""
    sets = np.array(list(itertools.product([0, 1], repeat=N_TASKS))[1:])
    prior = np.prod(np.where(sets, rate, 1 - rate), axis=1)
    is_in_group = np.repeat(np.arange(len(evidence.sizes)), evidence.sizes) == group

    # The axes of these arrays are the sets, the columns and the tasks.
    prior_covariances = variance * (sets[:, None] * is_in_group[:, None])[..., None]
    prior_covariances = prior_covariances * np.eye(N_TASKS)
    information = evidence.c[:, None, None] * np.linalg.inv(evidence.noise)
    widening = np.eye(N_TASKS) + prior_covariances @ information
    covariances = np.linalg.solve(widening, prior_covariances)
    means = np.einsum("sjpq,qj->sjp", covariances, evidence.h)
    fits = np.einsum("sjp,pj->s", means, evidence.h)
    log_factors = (fits - np.linalg.slogdet(widening).logabsdet.sum(1)) / 2

    log_masses = np.log(prior / prior.sum()) + log_factors
    posterior = special.softmax(log_masses)
    products = covariances + means[..., None] * means[..., None, :]
    expectations = (np.tensordot(posterior, values, 1) for values in (sets, means, products))
    return Exact(special.logsumexp(log_masses), *expectations)


def enumerate_components(evidence, components):
    each = [
        enumerate_component(evidence, RATES[rate], VARIANCES[variance], group)
        for rate, variance, group in zip(*components.places, strict=True)
    ]
    return Exact(*map(np.array, zip(*each, strict=True)))


@SIZES
def test_with_independent_noise_the_posterior_is_exact(sizes):
    rng = np.random.default_rng(1)
    evidence = simulate_evidence(sizes, noise_correlation=0)
    messages = evidence.messages()
    components = fit_all(messages)
    exact = enumerate_components(evidence, components)
    assert exact.log_bayes_factor.min() < 0
    assert exact.log_bayes_factor.max() > 5

    without_links = log_bayes_factors_without_links(messages, RATES, VARIANCES)
    assert_allclose(without_links[components.places], exact.log_bayes_factor)
    assert_allclose(components.log_bayes_factors, exact.log_bayes_factor)

    probabilities = rng.random(len(components.groups)) / 4
    by_task = components.task_probabilities(probabilities)
    assert_allclose(by_task, probabilities * exact.task_probabilities.T)

    rotation = rng.normal(size=(N_TASKS, N_TASKS))
    mean, mean_square = components.moments(probabilities, rotation, sum(sizes))
    products = np.tensordot(probabilities, exact.products, 1)
    assert_allclose(mean, rotation @ np.tensordot(probabilities, exact.mean, 1).T)
    assert_allclose(mean_square, np.einsum("kp,jpq,kq->kj", rotation, products, rotation))


@SIZES
@pytest.mark.parametrize("noise_correlation", [-0.1, 0.5])
def test_with_shared_noise_the_bayes_factor_is_a_close_lower_bound(sizes, noise_correlation):
    evidence = simulate_evidence(sizes, noise_correlation)
    messages = evidence.messages()
    components = fit_all(messages)
    exact = enumerate_components(evidence, components).log_bayes_factor
    shortfall = exact - components.log_bayes_factors
    without_links = log_bayes_factors_without_links(messages, RATES, VARIANCES)[components.places]
    assert shortfall.min() > 0
    assert shortfall.max() < 0.5
    assert shortfall.max() < np.abs(without_links - exact).max() / 3


@SIZES
def test_the_order_of_the_tasks_does_not_matter(sizes):
    evidence = simulate_evidence(sizes, noise_correlation=0.8)
    order = [4, 2, 5, 0, 3, 1]
    reordered = evidence._replace(h=evidence.h[order], noise=evidence.noise[np.ix_(order, order)])
    first = fit_all(evidence.messages())
    second = fit_all(reordered.messages())
    assert_allclose(second.log_bayes_factors, first.log_bayes_factors)
    assert_allclose(second.takes_part, first.takes_part[order])
    assert_allclose(second.mean, first.mean[order])


@pytest.mark.parametrize(
    ("score_factor", "information_factor"),
    [(1e4, 1), (0, 1e40), (0, 0)],
    ids=["huge", "tiny", "no information"],
)
def test_extreme_bayes_factors_are_still_exact(score_factor, information_factor):
    evidence = simulate_evidence([2, 1, 3], noise_correlation=0)
    evidence = evidence._replace(h=score_factor * evidence.h, c=information_factor * evidence.c)
    messages = evidence.messages()
    components = fit_all(messages)
    exact = enumerate_components(evidence, components)
    without_links = log_bayes_factors_without_links(messages, RATES, VARIANCES)
    assert_allclose(without_links[components.places], exact.log_bayes_factor, atol=1e-10)
    assert_allclose(components.log_bayes_factors, exact.log_bayes_factor, atol=1e-10)
    by_task = components.task_probabilities(np.ones(len(components.groups)))
    assert_allclose(by_task, exact.task_probabilities.T, atol=1e-10)


def test_a_bayes_factor_that_would_underflow_stays_finite_and_negligible():
    messages = simulate_evidence([40], noise_correlation=0.5)._replace(c=np.full(40, 1e30))
    components = fit_all(messages.messages())
    assert np.isfinite(components.log_bayes_factors).all()
    assert components.log_bayes_factors.max() < -250
    moments = components.moments(np.full(4, 0.25), np.eye(N_TASKS), n_columns=40)
    assert np.isfinite(moments).all()


@pytest.mark.parametrize("proportion_wanted", [0, 0.4])
def test_a_component_does_not_depend_on_which_others_are_fitted(proportion_wanted):
    messages = simulate_evidence([2, 1, 3], noise_correlation=0.5).messages()
    everything = fit_all(messages)
    is_wanted = np.random.default_rng(0).random((2, 2, 3)) < proportion_wanted
    some = fit_components(messages, RATES, VARIANCES, is_wanted)
    is_kept = is_wanted[everything.places]
    assert_allclose(some.log_bayes_factors, everything.log_bayes_factors[is_kept])
    assert_allclose(
        some.moments(np.ones(is_kept.sum()), np.eye(N_TASKS), n_columns=6),
        everything.moments(is_kept, np.eye(N_TASKS), n_columns=6),
    )


def test_more_information_keeps_the_gradient_at_the_mean_and_gains_nothing_at_the_mode():
    rng = np.random.default_rng(0)
    evidence = simulate_evidence([2, 1, 3], noise_correlation=0.5)
    factors = rng.uniform(1, 5, evidence.h.shape)
    mean, weights = rng.normal(size=(2, *evidence.h.shape))
    mode = mean * [1, 1, 1, 5, 5, 5]
    messages = evidence.messages().with_information_times(factors, mean, mode)

    old = evidence.c[:, None, None] * np.linalg.inv(evidence.noise)
    new = old * np.sqrt(factors.T[:, :, None] * factors.T[:, None])
    assert_allclose(messages.information, np.einsum("jpp->pj", new))
    products = messages.times_information(weights, np.arange(3))
    assert_allclose(products, np.einsum("jpq,qj->pj", new, weights))
    assert_allclose(messages.score, evidence.h + np.einsum("jpq,qj->pj", new - old, mean))

    def log_messages_at_mode(score, information):
        by_column = (score * mode).sum(0) - np.einsum("pj,jpq,qj->j", mode, information, mode) / 2
        return np.add.reduceat(by_column, [0, 2, 3])

    new_values = log_messages_at_mode(messages.score, new) + messages.log_constants
    old_values = log_messages_at_mode(evidence.h, old)
    assert_allclose(new_values[:2], old_values[:2])
    assert new_values[2] < old_values[2]
    assert messages.log_constants[2] == 0


@SIZES
def test_messages_from_a_few_factors_are_those_of_the_dense_information(sizes):
    rng = np.random.default_rng(0)
    n_columns = sum(sizes)
    own = rng.uniform(5, 9, (N_TASKS, n_columns))
    factors = rng.normal(size=(2, N_TASKS))
    of_factors = rng.uniform(-0.2, 1, (2, n_columns))
    score, weights = rng.normal(size=(2, N_TASKS, n_columns))
    messages = TaskMessages.from_factors(score, own, factors, of_factors, np.array(sizes))

    dense = np.einsum("kp,kj,kq->jpq", factors, of_factors, factors)
    dense += own.T[..., None] * np.eye(N_TASKS)
    assert_allclose(messages.information, np.einsum("jpp->pj", dense))
    products = messages.times_information(weights, np.arange(len(sizes)))
    assert_allclose(products, np.einsum("jpq,qj->pj", dense, weights))
