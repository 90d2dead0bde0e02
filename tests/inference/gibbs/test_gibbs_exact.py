"""The Gibbs sampler against enumeration, against its own prior, and against NUTS."""

import dataclasses
import itertools

import numpy as np
import pytest
from helpers import mostly_full, small_problem
from numpy.testing import assert_allclose
from scipy import special, stats

import sbmtl
from sbmtl import priors
from sbmtl.inference.choose_terms.reading import read_source
from sbmtl.inference.data.problem import make_problem
from sbmtl.inference.gibbs.covariances import task_matrix
from sbmtl.inference.gibbs.latent import truncated_normal
from sbmtl.inference.gibbs.state import SHARED, TASK_SPECIFIC, Effects, Noise, TaskCovariance
from sbmtl.inference.gibbs.sweep import Sampler
from sbmtl.inference.numerics.backend import NUMPY
from sbmtl.inference.posterior.fit import InitialValues
from sbmtl.inference.public import fit_of
from sbmtl.likelihoods import Censored, Ordinal
from sbmtl.models._arrays import correlation_of

GROUPS = np.array([0, 1, 2, 3, 3])


def correlated_features(rng, n_rows):
    X = rng.normal(size=(n_rows, 5))
    X[:, 1:4] = X[:, [0]] + [0.2, 0.3, 1.0] * X[:, 1:4]
    return X - X.mean(0)


@pytest.mark.full
@pytest.mark.parametrize("background", [0, 0.02])
def test_every_state_of_a_tiny_problem_has_its_enumerated_probability(background):
    rng, weights = np.random.default_rng(0), np.array([1.0, 2.0, 0.5, 1.0])
    X = correlated_features(rng, 14)
    sigma, psi = np.array([[1, 0.7], [0.7, 2]]), np.array([[0.5, -0.2], [-0.2, 0.8]])
    Y = X[:, [0]] * [0.5, 0.6] + rng.multivariate_normal([0.3, 0], psi, len(X))

    nodes, masses = special.roots_hermitenorm(7)
    variances, masses = np.append(0, 0.5**2 * np.exp(nodes)), masses / masses.sum()
    rest = np.kron(psi, np.eye(len(X))) + np.kron(25 * np.eye(2), np.ones((len(X), len(X))))
    design, y = np.kron(np.eye(2), X), Y.T.ravel()
    overlaps = (X.T @ X) ** 2 / np.outer(
        *[np.r_[(X**2).sum(0)[:3], [(X[:, 3:] ** 2).sum() / 2] * 2]] * 2
    )
    counts = np.r_[overlaps.sum(0)[:3], [overlaps[3:].sum() / 2] * 2]
    shares = 1 / np.maximum(counts - 5 / len(X), 1)
    exact, first, second = np.zeros((2,) * 4), 0, 0
    for choice in map(np.array, itertools.product(range(8), repeat=4)):
        prior = np.kron(
            sigma, np.diag(variances[choice][GROUPS] + background * shares / shares.mean())
        )
        total = rest + design @ prior @ design.T
        odds = np.where(choice > 0, weights * 0.3 / 0.7 * masses[choice - 1], 1).prod()
        mass = odds * np.exp(-(y @ np.linalg.solve(total, y) + np.linalg.slogdet(total)[1]) / 2)
        gain = np.linalg.solve(total, design @ prior).T
        exact[tuple(np.sign(choice))] += mass
        first = first + mass * gain @ y
        second = second + mass * ((gain @ y) ** 2 + np.diag(prior - gain @ design @ prior))
    exact, mean, second = (part / exact.sum() for part in (exact, first, second))

    model = sbmtl.Model(
        priors.SpikeAndSlab(inclusion=0.3, scale=0.5),
        groups=GROUPS,
        group_covariance=None,
        prior_weights=weights,
        task_covariance=sigma,
        noise="correlated",
        noise_variance=psi,
        standardize=False,
        background=bool(background),
        background_variance=background or None,
    )
    posterior = sbmtl.fit_gibbs(model, X, Y, draws=1500)
    is_on = fit_of(posterior).scales.cells.toarray() != 0
    found = np.bincount(is_on @ [8, 4, 2, 1], minlength=16) / len(is_on)
    assert exact.max() < 0.4  # no one state decides the test
    assert_allclose(found, exact.ravel(), atol=0.02)
    pip = [exact.take(1, axis=i).sum() for i in GROUPS]
    assert_allclose(posterior.pip, pip, atol=0.025)
    assert_allclose(posterior.coef.ravel(), mean, atol=0.02)
    assert_allclose(posterior.coef_std.ravel(), np.sqrt(second - mean**2), atol=0.02)


def prior_noise(rng, sampler):
    """Ψ, as the manual states its prior."""
    n_factors = sampler.noise_prior.n_factors
    variances = np.where(sampler.data.has_noise, rng.lognormal(-1, 3, 3), 1)
    relative = rng.normal(size=(3, n_factors)) / rng.gamma(1, 1 / 0.05, n_factors) ** 0.5
    diagonal = variances / (1 + (relative**2).sum(1))
    loadings = relative * diagonal[:, None] ** 0.5
    return Noise(loadings @ loadings.T + np.diag(diagonal), diagonal, loadings)


def prior_effects(rng, sampler, hierarchy, noise):
    """The hyperparameters, Σ and W, as the manual states their priors."""
    prior, n_tasks = sampler.updates.prior, hierarchy.n_tasks
    point = np.array(
        [
            centre
            + spread
            * special.ndtri(rng.uniform(*special.ndtr(np.subtract([low, high], centre) / spread)))
            for centre, spread, low, high in prior.hyperpriors
        ]
    )
    correlation = correlation_of(noise.matrix)
    unit = np.linalg.cholesky(correlation) @ rng.normal(size=(n_tasks, hierarchy.rank))
    tau = hierarchy.fixed_tau or rng.lognormal(-1, 1)
    tau = 1 / (1 + (unit**2).sum() / n_tasks) if hierarchy.holds_scale else tau
    root = np.linalg.cholesky(tau * (unit @ unit.T + correlation))

    def slab(log_median):
        return rng.choice(
            len(prior.log_points), p=special.softmax(-((prior.log_points - log_median) ** 2) / 2)
        )

    kinds, points, columns = [], [], []
    for size, weight in zip([1, 1, 1, 2], hierarchy.prior_weights, strict=True):
        if hierarchy.has_point_mass:
            at, kind = (
                slab(2 * point[1]),
                SHARED * (rng.logistic() < special.logit(np.exp(point[0])) + np.log(weight)),
            )
        else:
            log_v = np.log(rng.gamma(weight * np.exp(point[0]), 2 / np.exp(point[1])) + 1e-300)
            at, kind = (
                np.abs(prior.log_points - log_v).argmin(),
                SHARED * (log_v > prior.grid.edges[0]),
            )
        block = root @ rng.normal(size=(n_tasks, size))
        if hierarchy.task_specific and rng.logistic() < point[-2] + np.log(weight):
            at, kind = (
                slab(point[-1] - np.log(prior.units[0])),
                TASK_SPECIFIC + rng.integers(n_tasks),
            )
            block = np.outer(
                (np.arange(n_tasks) == kind - TASK_SPECIFIC) * prior.units**0.5,
                rng.normal(size=size),
            )
        kinds.append(kind), points.append(at)
        columns.append(block * prior.grid.points[at] ** 0.5 * bool(kind))
    W, active = np.hstack(columns), np.flatnonzero(np.array(kinds)[GROUPS])
    sigma = TaskCovariance(tau**0.5 * unit, tau)
    return point, sigma, Effects(np.array(kinds), np.array(points), active, W[:, active])


def summaries(sampler, state, Y, X, axes):
    """Bounded functions of the unknowns and the data together."""
    kind, point, columns, weights = state.effects
    fit = X[:, columns] @ weights.T + state.intercepts[:, -1] + axes @ state.dense_fits.T
    psi = state.noise.matrix
    sigma = task_matrix(sampler.hierarchy, state.task_covariance, psi)
    white = np.linalg.solve(np.linalg.cholesky(psi), np.nan_to_num(Y - fit).T)
    correlations = [m[0, 1] / np.sqrt(m[0, 0] * m[1, 1]) for m in (psi, sigma)]
    logs = [np.linalg.det(psi), psi[0, 0], np.trace(sigma), (white**2).mean() + 1e-9]
    return [
        *(kind == SHARED),
        *(kind >= TASK_SPECIFIC),
        np.count_nonzero(kind),
        np.count_nonzero(kind[:3]) == 2,
        point[kind > 0].sum(),
        np.tanh((weights**2).sum()),
        np.log(state.background + 1e-9),
        np.log((state.dense_fits**2).sum() + 1e-9),
        np.tanh(state.dense_fits[0] @ state.dense_fits[1]) * correlations[1],
        *state.hyperparameters,
        *state.parameters[:, 1],
        *(state.parameters[:, 1] - np.log(0.8)) ** 2,
        *correlations,
        *np.square(correlations),
        *np.log(logs),
        *np.tanh(state.intercepts[:, -1] / 5) ** 2,
    ]


JOINT_CASES = {
    "one-task effects, correlated noise": {"task_specific": True, "noise": "correlated"},
    "a label, grades, a limit and gaps, correlated": {
        "likelihood": ["probit", Ordinal(levels=[-1, 0, 1]), Censored(lower=-1)],
        "noise": "correlated",
        "task_specific": True,
    },
    "gaps, variance-gamma": {"prior": priors.VarianceGamma(), "noise": "per_task"},
    "a background, one-task effects, correlated noise": {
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
    "held scale": {"hold_scale": True, "noise": "correlated"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", mostly_full(JOINT_CASES, ["gaps, variance-gamma"]))
def test_sweeps_keep_the_joint_distribution(case):
    """Geweke's test, with a fresh start for each draw so that the draws are independent.

    The unknowns come from their prior and Y from them. Sweeps given Y must not shift any mean.
    """
    rng = np.random.default_rng(1)
    X, Y = correlated_features(rng, 12), np.sign(rng.normal(size=(12, 3)))
    is_missing = (rng.random(Y.shape) < 0.25) & ("gaps" in case)
    declared = {"prior": priors.SpikeAndSlab(), "rank": 2, "prior_weights": [3, 6, 2, 1]}
    model = sbmtl.Model(**declared | JOINT_CASES[case], groups=GROUPS)
    problem = make_problem(
        model, read_source(model, X, np.where(is_missing, np.nan, Y)), orthogonal_groups=True
    )
    X, kinds = problem.preprocessing.internal_features(X), problem.hierarchy.likelihoods
    table = kinds.parameters
    shifts = []
    with NUMPY.running(0):
        sampler = Sampler.of(problem, InitialValues(np.zeros((3, 6)), np.eye(3), table.centre))
        first = sampler.start(from_guess=False)
        shares = problem.hierarchy.background_weights
        axes = X[:, :5] * shares @ sampler.axes.features / sampler.axes.spectrum
        for _ in range(1200):
            noise, intercepts = prior_noise(rng, sampler), 5 * rng.normal(size=(3, 1))
            point, sigma, effects = prior_effects(rng, sampler, sampler.hierarchy, noise)
            root = np.linalg.cholesky(noise.matrix)
            latent = X[:, effects.columns] @ effects.weights.T + intercepts.T
            variance = rng.lognormal(-3, 2) / 5 if model.background else 0.0
            dense = np.zeros((12, 3))
            if model.background:
                of_tasks = np.linalg.cholesky(task_matrix(sampler.hierarchy, sigma, noise.matrix))
                dense = X[:, :5] * np.sqrt(variance * shares) @ rng.normal(size=(5, 3)) @ of_tasks.T
            latent += dense + rng.normal(size=Y.shape) @ root.T
            parameters = rng.normal(table.centre, table.std).clip(table.low, table.high)
            Y = kinds.apply(lambda kind: kind._observe, latent, parameters=parameters)
            Y = np.where(is_missing, np.nan, Y)
            response = type(sampler.data.response)(latent.T @ axes, latent.T @ X[:, 5:])
            data = sampler.data._replace(response=response, target_products=latent.T @ latent)
            cells = sampler.cells and sampler.cells._replace(
                rows=sampler.cells.rows._replace(targets=Y)
            )
            given = dataclasses.replace(sampler, data=data, cells=cells)
            state = type(first.state)(
                effects,
                intercepts,
                point,
                sigma,
                noise,
                variance,
                dense.T @ axes,
                latent,
                parameters,
            )
            draw = first._replace(
                state=state, masses=sampler.updates.prior.masses(point), noise_root=root
            )
            for _ in range(4):
                draw = given.sweep(rng, draw)
            shifts.append(
                np.subtract(*(summaries(sampler, own, Y, X, axes) for own in (draw.state, state)))
            )
    moves = np.std(shifts, axis=0) > 1e-9
    z = np.mean(shifts, axis=0)[moves] / stats.sem(shifts)[moves]
    assert moves[:4].all()  # every group comes and goes
    assert np.abs(z).max() < 3.6, z.round(1)


@pytest.mark.full
@pytest.mark.parametrize("targets", ["complete", "a label and gaps"])
@pytest.mark.usefixtures("long_chains")
def test_gibbs_agrees_with_nuts_under_a_continuous_prior(targets):
    X, Y, _ = small_problem(n_tasks=2, noise=1.5)
    model = sbmtl.Model(priors.Laplace(), rank=1, noise="per_task")
    if targets != "complete":
        Y[:, 1], Y[::4, 0] = Y[:, 1] > 0, np.nan
        model = dataclasses.replace(model, likelihood=["gaussian", "probit"])
    nuts = sbmtl.fit_nuts(model, X, Y, chains=2, warmup=300, draws=800, target_accept=0.95)
    draws = 14_000 if targets == "complete" else 6000  # its task correlation mixes slowly
    comparison = sbmtl.compare(sbmtl.fit_gibbs(model, X, Y, chains=2, draws=draws), nuts)
    assert (comparison.table["mean_difference"] < 0.1).all(), comparison
    assert_allclose(comparison.table["std_ratio"], 1, atol=0.1)


@pytest.mark.parametrize(
    "ends", [(-1, 0.5), (0, np.inf), (-np.inf, -50), (40, 40.1), (-np.inf, np.inf)]
)
def test_truncated_normal_however_far_out(ends):
    draws = truncated_normal(
        np.random.default_rng(0), *np.repeat(np.array(ends, float)[:, None], 4000, 1)
    )
    assert stats.kstest(draws, stats.truncnorm(*ends).cdf).pvalue > 0.01
